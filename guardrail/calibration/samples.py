"""Collect what a calibration is fitted to: a draft and all its probes, for each row."""

from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from guardrail.base.plugins import Plugin
from guardrail.calibration.simulation import LabelledDraft, Observation, RoundSignals
from guardrail.calibration.status import unit_of
from guardrail.checkers.weights import Example
from guardrail.checkers.words import example_of
from guardrail.evaluation.datasets.reader import Rows
from guardrail.evaluation.datasets.recording import Recorded
from guardrail.evaluation.datasets.rows import Row
from guardrail.evaluation.runner import run
from guardrail.pipeline.pipeline import Pipeline
from guardrail.pipeline.record import Record
from guardrail.policy.validity import digest
from guardrail.values.answer import Answer, is_structured

Progress = Callable[[int, int], None]
"""A callback that receives the number of rows done and their total."""


@dataclass(frozen=True)
class Sample:
    """A row that can be scored again with no model call, and the record of its first run."""

    row: Row
    record: Record
    unit: str
    is_random: bool = True
    has_source: bool = False

    @property
    def is_waiting(self) -> bool:
        return self.row.made_under.spot_check == "waiting"

    @property
    def is_draft_free(self) -> bool:
        """Whether the draft came with the row, so that no call was counted for it."""
        recording = self.row.recording
        return not recording.calls if recording else not self.row.is_recorded

    @property
    def tested_label(self) -> bool | None:
        """Return the label for certification. A spot check is wrong until labelled right.

        Hard cases wait longest, and risky drafts go to a stronger model, whose answer then gets
        the label. To leave those out would hide the worst drafts from the certificate.
        """
        if self.row.made_under.spot_check:
            return bool(self.row.correct) and not self.is_waiting
        return self.row.correct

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
    pipeline: Pipeline,
    rows: Rows,
    out: Path | None,
    concurrency: int,
    progress: Progress,
    chosen: Sequence[Row] | None = None,
) -> list[Sample]:
    """Measure the `chosen` rows; by default, all."""
    samples: list[Sample] = []
    taken = rows if chosen is None else chosen
    async with aclosing(run(pipeline, taken, out=out, concurrency=concurrency)) as results:
        async for result in results:
            row, record, source = result.row, result.record, rows.source_of(result.row)
            made = row.made_under
            if made.spot_check == "labelled" and row.correct is None:
                row = row.model_copy(update={"correct": False})
            unit = digest(source) if source else unit_of(record.request, row.image)
            is_random = made.policy is None or made.spot_check is not None
            samples.append(Sample(row, record, unit, is_random, bool(source)))
            progress(len(samples), len(taken))
    return samples


async def observe(pipeline: Pipeline, sample: Sample, waves: Sequence[int]) -> Observation:
    """Score a sample after each probe round and with all probes, as live traffic is scored."""
    request, row = sample.record.request, sample.row
    readings: dict[int | None, RoundSignals] = {}
    for wave in (*(waves if sample.record.probes else ()), None):
        record = sample.record
        if wave or pipeline.calibration:
            record = await pipeline.run(request, source=_FirstProbes(row, wave), tags=row.tags)
        decision = record.decision
        signals = decision.signals if decision.checked else None
        # Count a call for a given draft, as it will cost one when the policy is in use.
        unpaid = sample.is_draft_free and (row.is_recorded or record is sample.record)
        readings[wave] = RoundSignals(
            signals, decision.probes_used, decision.calls + unpaid, record.parts, decision.signals
        )
    readings = {wave: readings.get(wave, readings[None]) for wave in (*waves, None)}
    answer = sample.record.draft or Answer("")
    draft = LabelledDraft(
        answer.content,
        request.question,
        () if sample.is_waiting else row.spans or (),
        is_structured(request, answer),
    )
    return Observation(readings, row.correct, sample.unit, sample.is_random, draft, row.tags)


class _FirstProbes(Recorded):
    def __init__(self, row: Row, wordings: int | None) -> None:
        super().__init__(row)
        self._most = wordings

    async def rewordings(self, perturber: Plugin, count: int) -> list[str]:
        return (await super().rewordings(perturber, count))[: self._most]
