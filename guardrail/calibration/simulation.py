"""Simulate what a calibrated policy would do with rows that have been measured."""

from bisect import bisect
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from statistics import fmean

from guardrail.base.errors import CheckFailed
from guardrail.evaluation.datasets.rows import Marked
from guardrail.policy import Policy
from guardrail.policy.calibration import Calibration, Forecast, Signals
from guardrail.policy.decide import RuleOutcome, Tags, decide, skips
from guardrail.policy.rules import CERTIFIED
from guardrail.policy.trimming import decide_by_part
from guardrail.text.reading import Reading, read
from guardrail.text.trimming import Span
from guardrail.values.decision import RELEASING
from guardrail.values.scores import PartScore


@dataclass(frozen=True)
class RoundSignals:
    """A row's signals after some of its probes; None if the check failed there."""

    signals: Signals | None
    probes: int
    calls: int
    parts: Sequence[PartScore] = ()
    found: Signals = field(default_factory=dict)
    """The signals that could be measured, even if the check failed."""

    def under(self, policy: Policy) -> Signals | None:
        """Return the signals to decide on. Under `as_needed`, a failed check's are used too."""
        if self.signals is None and policy.measure == "as_needed":
            return self.found or None
        return self.signals

    @cached_property
    def by_part(self) -> dict[Span, Signals]:
        """For each part, the answer's signals with the part's own laid over them."""
        blank = {
            **(self.signals or self.found),
            **{name: 0.0 for p in self.parts for name in p.signals},
        }
        laid: dict[Span, Signals] = {}
        for part in self.parts:
            if part.start is not None and part.end is not None and part.signals:
                span = part.start, part.end
                laid[span] = {**laid.get(span, blank), **part.signals}
        return laid


@dataclass(frozen=True)
class LabelledDraft:
    """The data needed to trim a row's draft, and to tell whether the rest is wrong."""

    content: str = ""
    question: str = ""
    spans: Sequence[Span] = ()
    is_structured: bool = False

    @cached_property
    def reading(self) -> Reading:
        return read(self.content, self.question)


@dataclass(frozen=True)
class Observation:
    """One row's signals after each probe round and, under the key None, after all probes."""

    readings: Mapping[int | None, RoundSignals]
    correct: bool | None
    unit: str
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
    verdict: RuleOutcome
    reading: RoundSignals
    is_wrong: bool | None
    """Whether the answer as served is wrong, or None if the row has no label."""
    risk: float | None = None

    @property
    def released(self) -> bool:
        return self.verdict.action in RELEASING


def simulate(policy: Policy, calibration: Calibration, row: Observation) -> Simulated:
    """Simulate the guard's decision on a row, one probe round at a time."""
    is_wrong = None if row.correct is None else not row.correct
    if skipped := skips(policy, row.tags):
        return Simulated(skipped, RoundSignals(None, 0, 1), is_wrong)
    for wave in (*(calibration.waves if policy.early_stopping else ()), None):
        reading = row.readings[wave.probes if wave else None]
        if (measured := reading.signals if wave else reading.under(policy)) is None:
            continue
        signals = calibration.with_risk(measured, wave)
        if wave is None or calibration.settled(policy, signals, wave, row.tags):
            try:
                verdict = decide(policy, signals, calibration.threshold, tags=row.tags)
                if verdict.action == "trim":
                    return _trimmed(policy, calibration, row, signals)
            except CheckFailed:
                break
            return Simulated(verdict, reading, is_wrong, signals.get("risk"))
    return Simulated(RuleOutcome(policy.on_error, "The check failed."), reading, is_wrong)


def _trimmed(
    policy: Policy, calibration: Calibration, row: Observation, signals: Signals
) -> Simulated:
    """Simulate a trim. It never stops early, so it uses the signals from all probes."""
    reading, draft = row.readings[None], row.draft
    verdict = decide_by_part(
        policy,
        signals,
        reading.parts,
        draft.reading,
        calibration,
        structured=draft.is_structured,
        tags=row.tags,
    )
    if row.correct is None:
        return Simulated(verdict, reading, None)
    removed = verdict.trimmed.removed if verdict.trimmed else ()
    marked = Marked(draft.content, row.correct, draft.spans)
    return Simulated(verdict, reading, marked.is_wrong(removed))


def sweep(
    policy: Policy, candidates: Sequence[Calibration], row: Observation
) -> Iterator[Simulated]:
    """`simulate` for calibrations that differ only in their certified threshold.

    The outcome changes only where the threshold passes a risk that the row, or one of its parts,
    can be tested at; unless a certified rule judges what a trim has left.
    """
    if trims(policy) and _judges_the_rest(policy):
        yield from (simulate(policy, candidate, row) for candidate in candidates)
        return
    first = candidates[0]
    tested: list[Signals] = [first.with_risk(row.readings[None].under(policy) or {})]
    if trims(policy):
        tested += map(first.with_risk, row.readings[None].by_part.values())
    for wave in first.waves:
        tested += wave.outlooks(first.with_risk(row.readings[wave.probes].signals or {}, wave))
    risks = sorted(signals["risk"] for signals in tested if "risk" in signals)
    for _, alike in groupby(candidates, lambda c: bisect(risks, c.threshold("risk", CERTIFIED))):
        group = list(alike)
        yield from [simulate(policy, group[0], row)] * len(group)


def _judges_the_rest(policy: Policy) -> bool:
    """Whether a certified threshold may be applied after another rule has trimmed."""
    first = next(n for n, rule in enumerate(policy.rules) if rule.action == "trim")
    others = [rule for n, rule in enumerate(policy.rules) if n != first]
    bounds = (bound for rule in others for _, _, bound in rule.when.walk())
    return any(CERTIFIED in bound.limits.values() for bound in bounds)


def trims(policy: Policy) -> bool:
    return any(rule.action == "trim" for rule in policy.rules)


def forecast(policy: Policy, calibration: Calibration, rows: Sequence[Observation]) -> Forecast:
    outcomes = [simulate(policy, calibration, row) for row in rows]
    labels = [outcome.is_wrong for outcome in outcomes if outcome.released]
    wrong = [is_wrong for is_wrong in labels if is_wrong is not None]
    actions = Counter(outcome.verdict.action for outcome in outcomes)
    fired = Counter(outcome.verdict.rule.name for outcome in outcomes if outcome.verdict.rule)
    return Forecast(
        rows=len(rows),
        coverage=len(labels) / len(rows),
        error=fmean(wrong) if wrong else None,
        probes=fmean(outcome.reading.probes for outcome in outcomes),
        calls=fmean(outcome.reading.calls for outcome in outcomes),
        actions={action: count / len(rows) for action, count in actions.most_common()},
        rules={str(rule.name): fired[rule.name] / len(rows) for rule in policy.rules},
    )
