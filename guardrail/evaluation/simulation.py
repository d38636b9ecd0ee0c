"""Work out what a policy would do with a row that has been measured, with no further call.

Trying a threshold this way is far quicker than playing the row's recording back.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from guardrail.base.errors import CheckFailed
from guardrail.evaluation.datasets.recording import Recorded
from guardrail.evaluation.datasets.rows import Marked, Mended, Row
from guardrail.pipeline.pipeline import Pipeline
from guardrail.pipeline.record import Record
from guardrail.policy import Policy
from guardrail.policy.calibration import Calibration, Signals, Wave
from guardrail.policy.decide import RuleOutcome, Tags, decide, settled, skips, waves_of
from guardrail.policy.trimming import decide_by_part, signals_by_part
from guardrail.text.reading import Reading, read
from guardrail.text.trimming import Span
from guardrail.values.answer import Answer, is_structured
from guardrail.values.decision import BY_PART
from guardrail.values.scores import PartScore


@dataclass(frozen=True)
class RoundSignals:
    """A row's signals after some of its probes; None if the check failed there."""

    signals: Signals | None
    probes: int = 0
    calls: int = 0
    parts: Sequence[PartScore] = ()
    found: Signals = field(default_factory=dict)
    """The signals that could be measured, even if the check failed."""

    def under(self, policy: Policy) -> Signals | None:
        """Return the signals to decide on. Under `as_needed`, a failed check's are used too."""
        return self.signals or (self.found if policy.measure == "as_needed" else None) or None

    @cached_property
    def by_part(self) -> dict[Span, Signals]:
        """For each part, the answer's signals with the part's own laid over them."""
        return signals_by_part(self.signals or self.found, self.parts)


@dataclass(frozen=True)
class LabelledDraft:
    """The data needed to edit a row's draft, and to tell whether the result is wrong."""

    content: str = ""
    question: str = ""
    spans: Sequence[Span] = ()
    mended: Mended | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    """What `decide_by_part` needs to know of the request."""

    @cached_property
    def reading(self) -> Reading:
        return read(self.content, self.question)


@dataclass(frozen=True)
class Observation:
    """One row's signals after each probe round and, under the key None, after all probes."""

    readings: Mapping[int | None, RoundSignals]
    correct: bool | None
    unit: str = ""
    """Rows of one unit, such as the questions about one image, are not independent."""
    is_random: bool = True
    """False if the row got its label because of how it scored."""
    draft: LabelledDraft = LabelledDraft()
    tags: Tags = field(default_factory=dict)

    @property
    def signals(self) -> Signals | None:
        return self.readings[None].signals


@dataclass(frozen=True)
class Simulated:
    """The decision that a row would get."""

    verdict: RuleOutcome
    reading: RoundSignals
    is_wrong: bool | None
    """Whether the answer as served is wrong, or None if no label is about that text."""
    risk: float | None = None
    checked: bool = True
    is_assumed: bool = False
    """It is released only if a mended text passes its second check, which was not made."""

    @property
    def released(self) -> bool:
        return self.verdict.releases

    @property
    def is_unread(self) -> bool:
        """Whether it is a mended text that no label is about."""
        return self.verdict.action == "revise" and self.is_wrong is None


async def observe(
    pipeline: Pipeline, row: Row, record: Record, waves: Sequence[int], *, is_complete: bool
) -> Observation:
    """Play a row back after each probe round, and with all probes unless `record` is complete."""
    request, answer = record.request, record.draft or Answer("")
    readings: dict[int | None, RoundSignals] = {}
    for wave in (*(waves if record.decision.probes_used else ()), None):
        played = record
        if wave or not is_complete:
            played = await pipeline.run(request, source=Recorded(row, most=wave), tags=row.tags)
        decision = played.decision
        calls = decision.calls + (not row.details.calls)  # in use, the draft costs a call too
        signals = decision.signals if decision.checked else None
        readings[wave] = RoundSignals(
            signals, decision.probes_used, calls, played.parts, decision.signals
        )
    if record.wave and readings[None].probes <= record.decision.probes_used:  # the rest never went
        readings = {
            n: r if n and n <= record.wave else RoundSignals(None) for n, r in readings.items()
        }
    readings = {wave: readings.get(wave, readings[None]) for wave in (*waves, None)}
    would_act = request.would_act(answer.tool_calls)
    options = {
        "structured": is_structured(request, answer),
        "calls_start": answer.content.rfind("\n") + 1 if would_act else None,
        "question": request.asking,
    }
    draft = LabelledDraft(answer.content, request.question, row.spans or (), row.mended, options)
    return Observation(readings, row.correct, draft=draft, tags=row.tags)


def rounds_of(policy: Policy, calibration: Calibration | None) -> dict[int, Wave | None]:
    """Return the probe counts at which the policy may stop, with the calibration of each."""
    if calibration is None:
        return dict.fromkeys(waves_of(policy))
    return {wave.probes: wave for wave in calibration.waves if policy.early_stopping}


def simulate(policy: Policy, calibration: Calibration | None, row: Observation) -> Simulated:
    """Simulate the guard's decision on a row, one probe round at a time."""
    is_wrong = None if row.correct is None else not row.correct
    if skipped := skips(policy, row.tags):
        return Simulated(skipped, RoundSignals(None, 0, 1), is_wrong, checked=False)
    levels = calibration.threshold if calibration else None
    for probes, wave in (*rounds_of(policy, calibration).items(), (None, None)):
        reading = row.readings[probes]
        if (signals := reading.signals if probes else reading.under(policy)) is None:
            continue
        signals = calibration.with_risk(signals, wave) if calibration else signals
        if calibration and wave:
            if not calibration.settled(policy, signals, wave, row.tags):
                continue
        elif probes and (reading.probes < probes or not settled(policy, signals, probes, row.tags)):
            continue
        try:
            verdict = decide(policy, signals, levels, tags=row.tags)
            if verdict.action in BY_PART:
                return _edited(policy, calibration, row, signals)
        except CheckFailed:
            break
        return Simulated(verdict, reading, is_wrong, signals.get("risk"))
    failed = RuleOutcome(policy.on_error, "The check failed.")
    return Simulated(failed, reading, is_wrong, checked=False)


def _edited(
    policy: Policy, calibration: Calibration | None, row: Observation, signals: Signals
) -> Simulated:
    """Simulate `trim` or `revise`. Neither stops early, so these signals are from all probes."""
    reading, draft = row.readings[None], row.draft
    options = {"tags": row.tags, **draft.options}
    cut = decide_by_part(policy, signals, reading.parts, draft.reading, calibration, **options)
    marked = Marked(draft.content, row.correct, draft.spans, draft.mended)
    if proposal := cut.proposal:
        seen = draft.mended.signals if draft.mended and draft.mended.text == proposal.text else None
        if not seen or _passes(policy, calibration, seen, row.tags):
            is_cut = seen and not proposal.replaced
            mended = replace(cut, action="trim" if is_cut else "revise", trimmed=proposal)
            is_wrong = marked.is_wrong(proposal.removed, None if is_cut else proposal.text)
            return Simulated(mended, reading, is_wrong, is_assumed=not (seen or cut.releases))
    return Simulated(cut, reading, marked.is_wrong(cut.trimmed.removed if cut.trimmed else ()))


def _passes(policy: Policy, calibration: Calibration | None, signals: Signals, tags: Tags) -> bool:
    """Whether a mended text with these signals is served whole."""
    signals = calibration.with_risk(signals) if calibration else signals
    try:
        second = decide(policy, signals, calibration.threshold if calibration else None, tags=tags)
    except CheckFailed:
        return False
    return second.action in ("allow", "warn")
