"""Every metric of every signal, with its interval."""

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
        curve = metrics.error_at(tally, _COVERAGES)
        return np.column_stack([*ranks, mean(weights, squared_errors), *gains, curve])

    auroc, precision, rejection, brier, *rest = estimate(statistic, columns.units)
    thresholds = np.quantile(values[ranking.rows], _COVERAGES, method="inverted_cdf")
    curve = zip(_COVERAGES, thresholds, rest[len(pairs) :], strict=True)
    return SignalMetrics(
        rows=len(ranking.rows),
        auroc=auroc,
        prr_precision=precision,
        prr_rejection=rejection,
        brier=brier,
        auroc_gain={baseline: gain for baseline, gain in zip(pairs, rest, strict=False) if gain},
        risk_coverage=tuple(CurvePoint(coverage=c, threshold=t, error=e) for c, t, e in curve if e),
    )
