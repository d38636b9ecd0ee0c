"""Every metric of every signal, with its interval."""

import math
from typing import Any

import numpy as np

from guardrail.evaluation import metrics
from guardrail.evaluation.collector import Columns
from guardrail.evaluation.extra_signals import is_swept
from guardrail.evaluation.intervals import Array, Indices, estimate, mean
from guardrail.evaluation.results import BASELINES, CurvePoint, SignalMetrics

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
    cuts = _cuts(ranking, len(wrong))
    coverages = np.array([cut["coverage"] for cut in cuts])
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
        curve = metrics.error_at(tally, coverages)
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
        risk_coverage=tuple(CurvePoint(**cut, error=error) for cut, error in curve if error),
    )


def _cuts(ranking: metrics.Ranking, rows: int) -> list[dict[str, Any]]:
    """What each threshold gives. Tied rows stay together, so not every coverage can be had."""
    tally, levels = ranking.tally(np.ones((1, rows))), ranking.levels.tolist()
    right, wrong = tally.right[0].cumsum(), tally.wrong[0].cumsum()
    coverage = (right + wrong) / len(ranking.rows)
    reaching = np.searchsorted(coverage, _COVERAGES - 1e-9)
    before_a_tie = np.flatnonzero(np.diff(coverage) > _COVERAGES[0])
    return [
        {
            "threshold": _round_between(*[*levels[at : at + 2], math.inf][:2]),
            "coverage": coverage[at],
            "right_lost": right[-1] - right[at],
            "wrong_served": wrong[at],
        }
        for at in sorted({*reaching, *before_a_tie})
    ]


def _round_between(low: float, high: float) -> float:
    """A number with few digits in [low, high), so that it works in a policy as it is printed."""
    rounded = (math.ceil(low * 10**digits) / 10**digits for digits in range(2, 13))
    return next((each for each in rounded if low <= each < high), low)
