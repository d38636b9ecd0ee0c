"""Measured rows, and what a calibrated policy would do with them."""

from bisect import bisect
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean

from guardrail.base.errors import CheckFailed
from guardrail.policy import Policy
from guardrail.policy.calibration import Calibration, Forecast, Signals
from guardrail.policy.decide import Verdict, decide
from guardrail.policy.rules import CERTIFIED
from guardrail.values.decision import RELEASING


@dataclass(frozen=True)
class Reading:
    """A row's signals after some of its probes; None if the check failed there."""

    signals: Signals | None
    probes: int
    calls: int


@dataclass(frozen=True)
class Observation:
    """One row, read after each wave and, under the key None, with all probes in."""

    readings: Mapping[int | None, Reading]
    correct: bool | None
    unit: str
    """Rows of one unit, such as the questions about one image, are not independent."""
    is_random: bool = True
    """False if the row got its label because of how it scored."""

    @property
    def signals(self) -> Signals | None:
        return self.readings[None].signals


@dataclass(frozen=True)
class Simulated:
    verdict: Verdict
    reading: Reading
    risk: float | None = None

    @property
    def released(self) -> bool:
        return self.verdict.action in RELEASING


def simulate(policy: Policy, calibration: Calibration, row: Observation) -> Simulated:
    """Go through a row's waves as the guard would."""
    for wave in (*(calibration.waves if policy.early_stopping else ()), None):
        reading = row.readings[wave.probes if wave else None]
        if reading.signals is None:
            continue
        signals = calibration.with_risk(reading.signals, wave)
        if wave is None or calibration.settled(policy, signals, wave):
            try:
                verdict = decide(policy, signals, calibration.threshold)
            except CheckFailed:
                break
            return Simulated(verdict, reading, signals.get("risk"))
    return Simulated(Verdict(policy.on_error, "The check failed."), reading)


def sweep(
    policy: Policy, candidates: Sequence[Calibration], row: Observation
) -> Iterator[Simulated]:
    """`simulate` for calibrations that differ only in their certified threshold.

    The outcome changes only where the threshold passes a risk that the row can be tested at.
    """
    first = candidates[0]
    tested: list[Signals] = [first.with_risk(row.signals or {})]
    for wave in first.waves:
        tested += wave.outlooks(first.with_risk(row.readings[wave.probes].signals or {}, wave))
    risks = sorted(signals["risk"] for signals in tested if "risk" in signals)
    for _, alike in groupby(candidates, lambda c: bisect(risks, c.threshold("risk", CERTIFIED))):
        group = list(alike)
        yield from [simulate(policy, group[0], row)] * len(group)


def forecast(policy: Policy, calibration: Calibration, rows: Sequence[Observation]) -> Forecast:
    outcomes = [simulate(policy, calibration, row) for row in rows]
    labels = [row.correct for row, o in zip(rows, outcomes, strict=True) if o.released]
    wrong = [not correct for correct in labels if correct is not None]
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
