"""The evidence that is gathered for one decision, and what it has cost.

Detectors share one `Inquiry`, so no call is made twice. It gets its answers from a source, whose
`Meter` counts every call, so that a budget can refuse one.
"""

from __future__ import annotations

import asyncio
import copy
import math
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Protocol, TypeAlias

from guardrail.base.concurrency import in_thread
from guardrail.base.errors import CheckFailed, GuardrailError, ModelError
from guardrail.base.plugins import Plugin
from guardrail.text.parts import Part
from guardrail.text.reading import Reading, read
from guardrail.text.unfinished import usable
from guardrail.values.answer import Answer, Usage
from guardrail.values.model import Model, ModelSpec
from guardrail.values.request import Request, text_of

_CHARACTERS_PER_TOKEN = 4

PARAPHRASE = "paraphrase"
RESAMPLE = "resample"
JUDGING_SOURCES, JUDGING_PROBES = JUDGING = ("judge of sources", "judge of probes")
"""The kinds of extra call (`Inquiry.aside`) that go to the judge."""


_Slot: TypeAlias = tuple[Plugin, float, int, int]  # perturber, temperature, wording, replication
_Key: TypeAlias = _Slot | tuple[str, str]  # or an aside's kind and prompt
_Ask: TypeAlias = Callable[[], Awaitable[Answer]]


class Inquiry:
    """What a detector or checker may look at and ask for: the request, the draft and more calls.

    The guard makes one for each decision, and passes it to `Detector.measure`.
    """

    draft: Answer
    """The answer that is being checked."""
    is_mended = False
    """Whether `draft` holds a judge's replacements, and this is its second check."""

    def __init__(
        self,
        request: Request,
        source: AnswerSource,
        probings: Iterable[Probing],
        cutoff: float,
        other_models: Sequence[tuple[ModelSpec, Model]] = (),
        *,
        needed: Collection[str] | None = None,
        memory: dict[object, Any] | None = None,
        may_probe: bool = True,
        skips_tool: Callable[[str], bool] = lambda name: False,
    ) -> None:
        """`needed` are the signals that the policy reads; None stands for all."""
        self.memory = {} if memory is None else memory
        """A checker's cache, kept across probe rounds and across the checks of one stream."""
        self._needed, self._may_probe, self._skips_tool = needed, may_probe, skips_tool
        self._request = request
        self.round_size: int | None = None
        """Under early stopping, how many wordings the current probe round may ask."""
        self._source = source
        self._probings = tuple(probings)
        self._cutoff = cutoff
        self._other_models = other_models
        self._over_budget: BudgetSpent | None = None
        self._rewordings: dict[Plugin, asyncio.Task[list[str]]] = {}
        self._calls: dict[_Key, asyncio.Task[Probe]] = {}
        self._head_starts: list[asyncio.Task[list[asyncio.Task[Probe]]]] = []
        self._sent: dict[_Key, Probe] = {}
        self._some_fell_short = False

    @property
    def request(self) -> Request:
        """What the model was asked. Under a chain, that is the prompt which the chain built."""
        return self.draft.request or self._request

    @property
    def question(self) -> str:
        """The words of the request that probes may reword."""
        return self._request.question

    @cached_property
    def reading(self) -> Reading:
        """The draft, split into parts such as sentences, list items and a call's arguments."""
        reading = read(self.draft.content, self.question)
        if self.calls_start is None:
            return reading
        parts = (part for part in reading.parts if not self._is_exempt(part))
        return replace(reading, parts=tuple(parts))

    @cached_property
    def calls_start(self) -> int | None:
        """The offset in `reading.text` of the tools that the draft would run, if there are any."""
        acts = self.request.would_act(self.draft.tool_calls)
        return self.draft.content.rfind("\n") + 1 if acts else None

    def about(self, draft: Answer, *, is_mended: bool) -> Inquiry:
        """Turn to another answer to the same request. The guard does that, and no detector need.

        Args:
            draft: The mended draft, or the model's second reply.
            is_mended: Which of these it is.

        Returns:
            An inquiry that shares this one's calls, so that no probe is sent again.
        """
        other = copy.copy(self)
        for cached in ("reading", "calls_start"):
            vars(other).pop(cached, None)
        other.draft, other.is_mended, other.memory = draft, is_mended, {}
        return other

    @property
    def all_answered(self) -> bool:
        """Whether every call so far returned an answer that can be used as evidence."""
        usable_calls = (probe.answer and self._is_evidence(probe) for probe in self._sent.values())
        return all(usable_calls) and not self._some_fell_short

    def needs(self, signals: Iterable[str]) -> bool:
        """Say whether a call for some signals is worth making.

        Args:
            signals: The names of the signals that the call would give.

        Returns:
            Whether the policy needs any of them.
        """
        return self._needed is None or any(signal in self._needed for signal in signals)

    async def probes(self, probing: Probing) -> list[Probe]:
        """Ask the model the question again, in other words.

        Args:
            probing: The probes that the detector declared.

        Returns:
            The probes that were answered in time, each with its `prompt` and `answer`.

        Raises:
            CheckFailed: Too few were answered, the budget is spent, or the draft is not yet whole.
        """
        if not self._may_probe:
            raise CheckFailed("probes are compared with a whole draft only")
        asked = [await asyncio.shield(call) for call in await self._send(probing)]
        if self._over_budget:
            raise self._over_budget
        asked = [await self._as_evidence(probe) for probe in asked if self._is_evidence(probe)]
        answered = [probe for probe in asked if probe.answer]
        wanted = len({probe.wording for probe in asked} - {0})
        got = len({probe.wording for probe in answered} - {0})
        needed = max(1, min(probing.min_probes or math.ceil(wanted / 2), wanted))
        if got < needed:
            causes = "; ".join(dict.fromkeys(probe.error for probe in asked if probe.error))
            raise CheckFailed(
                f"{got} of {wanted} probes were answered, and {needed} must be"
                + (f" ({causes})" if causes else "")
            )
        return answered

    async def aside(self, kind: str, request: Request, model: ModelSpec | None = None) -> Answer:
        """Put another request to the guarded model, or to one that the detector declared.

        Args:
            kind: The call's name in the audit log. It is sent once for each kind and prompt.
            request: What to ask.
            model: One of the declaration's `other_models`. By default, the guarded model.

        Returns:
            The model's answer.

        Raises:
            CheckFailed: The call failed, or the model was not declared.
        """
        other = [built for spec, built in self._other_models if spec == model][:1]
        if model and not other:
            raise CheckFailed(f"the {kind} call is for a model that was not declared")
        key = kind, request.prompt
        ask = partial(self._source.aside, kind, replace(request, purpose="aside"), *other)
        probe = await asyncio.shield(self._call(key, Probe(*key), ask))
        if probe.answer is None:
            if kind in JUDGING:
                raise JudgeFailed(f"the call to the judge failed ({probe.error})")
            raise CheckFailed(f"the {kind} call failed ({probe.error})")
        return probe.answer

    def start(self, probings: Iterable[Probing]) -> None:
        """Send the first round of these probes without waiting for it."""
        self._head_starts = [asyncio.create_task(self._send(p)) for p in probings]

    def start_rewording(self, probings: Iterable[Probing]) -> None:
        """Start rewording the question now, in case the probes turn out to be needed."""
        for probing in probings:
            self._rewording(probing)

    def close(self) -> tuple[Probe, ...]:
        """Cancel the calls that are still running, and return every call that was sent."""
        started = (*self._head_starts, *self._rewordings.values())
        for task in (*started, *self._calls.values()):
            if not task.cancel() and not task.cancelled():
                task.exception()  # already reported, or no longer of interest
        return tuple(self._sent.values())

    def _is_exempt(self, part: Part) -> bool:
        """Whether the part is an argument of a tool that the policy does not check."""
        if self.calls_start is None or part.start < self.calls_start or part.field is None:
            return False
        index = part.field.path[0]
        return self._skips_tool(self.draft.tool_calls[index if isinstance(index, int) else 0].name)

    def _is_evidence(self, probe: Probe) -> bool:
        """Whether a probe counts. One that calls a tool counts only if the draft does too."""
        return bool(self.draft.tool_calls) or not (probe.answer and probe.answer.tool_calls)

    async def _as_evidence(self, probe: Probe) -> Probe:
        """Reduce a truncated probe to its usable text. The audit log keeps all of it."""
        answer = probe.answer
        if answer is None or answer.finish_reason != "length" or answer.tool_calls:
            return probe
        text = await in_thread(lambda: usable(answer.text, self.reading, self.question))
        if text is not None:
            return replace(probe, answer=replace(answer, text=text))
        self._some_fell_short = True
        return replace(probe, answer=None, error="max_tokens cut it off before its result")

    async def _send(self, probing: Probing) -> list[asyncio.Task[Probe]]:
        rewordings = await asyncio.shield(self._rewording(probing))
        most = min(probing.probes, self.round_size or probing.probes)
        perturber, temperature = probing.perturber, probing.temperature
        calls = []
        for number, wording in enumerate([self.question, *rewordings[:most]]):
            probe = Probe(perturber.name, wording, wording=number, temperature=temperature)
            ask = partial(self._source.probe, probing, wording)
            for replication in range(number == 0, probing.replications):
                calls.append(self._call((perturber, temperature, number, replication), probe, ask))
        return calls

    def _rewording(self, probing: Probing) -> asyncio.Task[list[str]]:
        perturber = probing.perturber
        if perturber not in self._rewordings:
            most = max(p.probes for p in (probing, *self._probings) if p.perturber == perturber)
            self._rewordings[perturber] = asyncio.create_task(
                self._source.rewordings(perturber, most)
            )
        return self._rewordings[perturber]

    def _call(self, key: _Key, probe: Probe, ask: _Ask) -> asyncio.Task[Probe]:
        """Start a call, unless it was started before."""

        async def observe() -> Probe:
            try:
                async with asyncio.timeout_at(self._cutoff):
                    answer = await ask()
                if answer.is_empty and probe.kind not in JUDGING:  # the checker asks again
                    raise ModelError("the answer was empty")
                self._sent[key] = replace(probe, answer=answer)
            except TimeoutError:
                self._sent[key] = replace(probe, error="no answer by the deadline")
            except GuardrailError as error:
                self._sent[key] = replace(probe, error=str(error))
                if isinstance(error, BudgetSpent):
                    self._over_budget = error
            return self._sent[key]

        if key not in self._calls:
            self._sent[key] = replace(probe, error="cancelled")
            self._calls[key] = asyncio.create_task(observe())
        return self._calls[key]


class JudgeFailed(CheckFailed):
    """The judge gave no usable verdicts. Further probes would not make up for that."""


@dataclass(frozen=True)
class Probing:
    """The probes that a detector wants."""

    perturber: Plugin
    probes: int
    temperature: float
    min_probes: int | None = None
    replications: int = 1
    """Answers to each wording. The draft is the first answer to the original."""


@dataclass(frozen=True)
class Probe:
    """One extra call. It has an answer or an error."""

    kind: str
    """The perturber's name, or the kind of an aside."""
    prompt: str
    answer: Answer | None = None
    error: str | None = None
    wording: int = 0
    """Which wording of the question was asked, from 1. The original is 0."""
    temperature: float | None = None


class AnswerSource(Protocol):
    """Where answers come from: a live model, or a recording of one. It raises `ModelError`."""

    meter: Meter

    async def draft(self) -> Answer: ...

    async def rewordings(self, perturber: Plugin, count: int) -> list[str]:
        """The question in `count` wordings. A recording may have fewer."""
        ...

    async def probe(self, probing: Probing, question: str) -> Answer:
        """A fresh answer to the request, with its question in these words."""
        ...

    async def aside(self, kind: str, request: Request, model: Model | None = None) -> Answer:
        """The answer of this model, or by default of the guarded one."""
        ...


class BudgetSpent(CheckFailed):
    """A call that a check needs would pass a cap."""


class Allowance(Protocol):
    """What is left of a budget."""

    def __call__(self, calls: int, tokens: int, may_refuse: bool) -> None:
        """Spend this much, which may be negative, or raise `BudgetSpent` and spend nothing."""


@dataclass(frozen=True)
class Charge:
    """The tokens of one answered call."""

    model: str
    usage: Usage
    is_check: bool


@dataclass
class Meter:
    """Counts a decision's calls and tokens, and collects notes on how it was made."""

    calls: int = 0
    usage: Usage = field(default_factory=Usage)
    notes: list[str] = field(default_factory=list)
    charges: list[Charge] = field(default_factory=list)
    allowance: Allowance | None = None

    def admit(self, request: Request) -> None:
        """Count an attempt that is about to be sent. No budget ever refuses a draft."""
        if self.allowance and request.purpose != "draft":
            self.allowance(1, _estimate(request), may_refuse=True)
        self.calls += 1

    def count(self, model: str, request: Request, answer: Answer) -> None:
        """Count what an admitted attempt came back with."""
        is_check = request.purpose != "draft"
        self.calls += answer.calls - 1
        self.notes += answer.notes
        self.charge(model, answer.usage, is_check=is_check)
        if self.allowance and is_check:
            reported = answer.usage.input_tokens + answer.usage.output_tokens
            taken = _estimate(request)
            spent = reported or taken + len(answer.content) // _CHARACTERS_PER_TOKEN
            self.allowance(answer.calls - 1, spent - taken, may_refuse=False)

    def charge(self, model: str, usage: Usage, *, is_check: bool) -> None:
        """Add tokens, to be priced as this model's."""
        self.usage += usage
        self.charges.append(Charge(model, usage, is_check))


def _estimate(request: Request) -> int:
    """Estimate a call's tokens from its prompt, to charge the budget before usage is known."""
    return sum(len(text_of(message)) for message in request.messages) // _CHARACTERS_PER_TOKEN
