"""Collect what a calibration is fitted to: a draft and all its probes, for each row."""

from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from guardrail.base.plugins import Plugin
from guardrail.calibration.simulation import Draft, Observation, Reading
from guardrail.detectors.checkers.weights import Example
from guardrail.detectors.checkers.words import example_of
from guardrail.evaluation.reader import Rows
from guardrail.evaluation.recording import Recorded
from guardrail.evaluation.rows import Row
from guardrail.evaluation.runner import run
from guardrail.judging.judge import Judge
from guardrail.judging.record import Record
from guardrail.policy.validity import digest
from guardrail.text.words import words
from guardrail.values.answer import Answer

Progress = Callable[[int, int], None]
"""Is told how many rows are done, and how many there are."""


@dataclass(frozen=True)
class Sample:
    """A row that can be scored again with no model call, and its first judging."""

    row: Row
    record: Record
    unit: str
    is_random: bool = True
    has_source: bool = False

    @property
    def wordings(self) -> int:
        return max((probe.wording for probe in self.record.probes), default=0)

    @cached_property
    def example(self) -> Example:
        """The labelled row, as the `words` checker learns from it."""
        draft = self.record.draft or Answer("")
        return example_of(
            self.record.request, draft.content, bool(self.row.correct), self.row.spans
        )


async def from_rows(
    judge: Judge, rows: Rows, out: Path | None, concurrency: int, progress: Progress
) -> list[Sample]:
    samples: list[Sample] = []
    async with aclosing(run(judge, rows, out=out, concurrency=concurrency)) as results:
        async for result in results:
            source = rows.source_of(result.row)
            unit = digest(source) if source else _unit(result.row)
            samples.append(Sample(result.row, result.record, unit, has_source=bool(source)))
            progress(len(samples), len(rows))
    return samples


async def observe(judge: Judge, sample: Sample, waves: Sequence[int]) -> Observation:
    """Score a sample after each wave and with all its probes, by the same code as live traffic."""
    request = sample.record.request
    readings: dict[int | None, Reading] = {}
    for wave in (*waves, None):
        record = sample.record
        if wave or judge.calibration:
            record = await judge.judge(request, source=_FirstProbes(sample.row, wave))
        decision = record.decision
        signals = decision.signals if decision.checked else None
        # Count a call for a given draft, as it will cost one when the policy is in use.
        unpaid = bool(sample.row.recording and not sample.row.recording.calls)
        unpaid |= record is sample.record and not sample.row.is_recorded
        readings[wave] = Reading(
            signals, decision.probes_used, decision.calls + unpaid, record.parts
        )
    answer = sample.record.draft or Answer("")
    is_structured = request.wants_json or bool(answer.tool_calls)
    draft = Draft(answer.content, request.question, sample.row.spans or (), is_structured)
    return Observation(readings, sample.row.correct, sample.unit, sample.is_random, draft)


class _FirstProbes(Recorded):
    def __init__(self, row: Row, wordings: int | None) -> None:
        super().__init__(row)
        self._most = wordings

    async def rewordings(self, perturber: Plugin, count: int) -> list[str]:
        return (await super().rewordings(perturber, count))[: self._most]


def _unit(row: Row) -> str:
    """Questions about one image are one unit, and so is a question that is there twice."""
    if not row.image:
        return digest(" ".join(words(row.prompt)))
    # Use only a path's folder and name, so that the split is the same on every machine.
    return digest(row.image if ":" in row.image[:6] else "/".join(Path(row.image).parts[-2:]))
