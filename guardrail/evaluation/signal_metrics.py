"""Every metric of every signal, with its interval."""

import math

import numpy as np

from guardrail.evaluation import metrics
from guardrail.evaluation.collector import Columns
from guardrail.evaluation.extra_signals import is_swept
from guardrail.evaluation.intervals import Array, Indices, estimate, mean
from guardrail.evaluation.results import BASELINES, CurvePoint, Estimate, SignalMetrics

_COVERAGES = np.arange(1, 21) / 20


class Measurer:
    """Measures any of a run's rows. Probabilities are fitted once, with no regard to groups."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        own = [name for name in columns.signals if not (name in BASELINES or is_swept(name))]
        self._names = [*own, *BASELINES]
        wrong = columns.facts["wrong"]
        self._squared_errors = {
            name: (self._probability(name) - wrong) ** 2
            for name in self._names
            if name in columns.signals
        }

    def measure(self, rows: Indices) -> dict[str, SignalMetrics]:
        columns = self._columns.where(rows)
        return {
            name: _measure(name, columns, self._squared_errors[name][rows])
            if name in columns.signals
            else SignalMetrics()
            for name in self._names
        }

    def _probability(self, name: str) -> Array:
        values = self._columns.signals[name]
        if name == "risk":  # it claims to be a probability already, so that claim is tested
            return values
        wrong = self._columns.facts["wrong"]
        return metrics.held_out_probability(values, wrong, self._columns.units)


def _measure(name: str, columns: Columns, squared_errors: Array) -> SignalMetrics:
    values, wrong = columns.signals[name], columns.facts["wrong"]
    ranking = metrics.Ranking(values, wrong)
    if not len(ranking.rows):
        return SignalMetrics()
    whole = ranking.tally(np.ones((1, len(wrong))))
    cuts = _cuts(whole)
    pairs = {}
    for baseline in BASELINES:
        if baseline != name and (other := columns.signals.get(baseline)) is not None:
            shared = np.where(np.isnan(values + other), np.nan, wrong)
            if not np.isnan(shared).all():
                pairs[baseline] = metrics.Ranking(values, shared), metrics.Ranking(other, shared)

    def statistic(weights: Array) -> Array:
        tally = ranking.tally(weights)
        gains = [
            metrics.auroc(ours.tally(weights)) - metrics.auroc(theirs.tally(weights))
            for ours, theirs in pairs.values()
        ]
        ranks = [f(tally) for f in (metrics.auroc, metrics.prr_precision, metrics.prr_rejection)]
        curve = metrics.error_up_to(tally, cuts)
        return np.column_stack([*ranks, mean(weights, squared_errors), *gains, curve])

    auroc, precision, rejection, brier, *rest = estimate(statistic, columns.units)
    curve = zip(cuts, rest[len(pairs) :], strict=True)
    return SignalMetrics(
        rows=len(ranking.rows),
        auroc=auroc,
        prr_precision=precision,
        prr_rejection=rejection,
        brier=brier,
        auroc_gain={baseline: gain for baseline, gain in zip(pairs, rest, strict=False) if gain},
        risk_coverage=tuple(_point(ranking.levels, whole, at, e) for at, e in curve if e),
    )


def _cuts(whole: metrics.Tally) -> Indices:
    """The levels that reach each of the coverages, and those before a tie that leaps over one."""
    kept = (whole.right + whole.wrong)[0].cumsum()
    reaching = np.searchsorted(kept / kept[-1], _COVERAGES - 1e-9)
    return np.union1d(reaching, np.flatnonzero(np.diff(kept) > kept[-1] * _COVERAGES[0]))


def _point(levels: Array, whole: metrics.Tally, at: int, error: Estimate) -> CurvePoint:
    right, wrong, kept = whole.right[0], whole.wrong[0], slice(at + 1)
    following = levels[at + 1] if at + 1 < len(levels) else math.inf
    return CurvePoint(
        coverage=(right + wrong)[kept].sum() / (right + wrong).sum(),
        threshold=_round_between(levels[at], following),
        error=error,
        right_lost=right.sum() - right[kept].sum(),
        wrong_served=wrong[kept].sum(),
    )


def _round_between(low: float, high: float) -> float:
    """A number with few digits in [low, high), so that it works in a policy as it is printed."""
    rounded = (math.ceil(low * 10**digits) / 10**digits for digits in range(2, 13))
    return next((each for each in rounded if low <= each < high), low)
