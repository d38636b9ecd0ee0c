"""Play a judged request back with fewer probes, or to other detectors, with no model call."""

from collections import defaultdict, deque

from guardrail.errors import ModelError
from guardrail.inquiry import PARAPHRASE, Meter, Probe, Probing
from guardrail.model import Answer
from guardrail.plugins import Plugin
from guardrail.record import Record
from guardrail.request import Request


class Replay:
    """A source that gives what a record holds, failures included, up to ``wordings``."""

    def __init__(self, record: Record, wordings: int | None) -> None:
        self.meter = Meter()
        self._record = record
        self._wordings = wordings
        self._unused: dict[tuple[str, float | None, str], deque[Probe]] = defaultdict(deque)
        for probe in record.probes:
            self._unused[probe.kind, probe.temperature, probe.prompt].append(probe)

    async def draft(self) -> Answer:
        return self._spend(self._record.draft)

    async def rewordings(self, perturber: Plugin, count: int) -> list[str]:
        self.meter.calls += perturber.name == PARAPHRASE
        asked = {p.wording: p.prompt for p in self._record.probes if p.kind == perturber.name}
        return [asked[wording] for wording in sorted(asked) if wording][: self._wordings or count]

    async def probe(self, probing: Probing, question: str) -> Answer:
        unused = self._unused[probing.perturber.name, probing.temperature, question]
        return self._spend(unused.popleft().answer if unused else None)

    async def aside(self, kind: str, request: Request) -> Answer:
        return self._spend(next((p.answer for p in self._record.probes if p.kind == kind), None))

    def _spend(self, answer: Answer | None) -> Answer:
        self.meter.calls += 1
        if answer is None:
            raise ModelError("the call failed when it was recorded")
        return answer
