"""Compute the policy's metrics and each signal's from the columns that a run collected."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from guardrail.evaluation.extra_signals import at_temperature, is_swept
from guardrail.evaluation.metrics import ranking
from guardrail.evaluation.metrics.collector import ACTIONS, Columns
from guardrail.evaluation.metrics.ranking import (
    Array,
    Indices,
    Ranking,
    Tally,
    estimate,
    mean,
    ratio,
)
from guardrail.evaluation.results import BASELINES, CurvePoint, Estimate, Metrics, SignalMetrics

_COVERAGES = np.arange(1, 21) / 20


def summarise(
    columns: Columns, signals: Mapping[str, SignalMetrics], temperatures: Sequence[float]
) -> Metrics:
    """Compute the policy's metrics, and combine them with the metrics of `signals`."""
    facts = columns.facts
    wrong, released = facts["wrong"], facts["released"]
    averaged = {
        "coverage": released,
        "error_unguarded": wrong,
        "error_allowed": np.where(released, facts["wrong_left"], np.nan),
        **{name: facts[name] for name in ("calls", "probes", "cost_draft", "cost_checks")},
    }
    counts = np.bincount(facts["action"].astype(int))
    return Metrics(
        rows=len(wrong),
        labelled=int((~np.isnan(wrong)).sum()),
        failed=int(facts["failed"].sum()),
        actions={action: int(n) for action, n in zip(ACTIONS, counts, strict=False) if n},
        right_text_kept=_right_text_kept(columns),
        signals=dict(signals),
        tsu=_tsu(columns, temperatures),
        **_means(averaged, columns),
    )


class Measurer:
    """Computes signal metrics on any subset of rows. Probabilities are fitted once, on all."""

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
        if name == "risk":  # already a probability, so it is scored without refitting
            return values
        wrong = self._columns.facts["wrong"]
        return ranking.held_out_probability(values, wrong, self._columns.units)


def rises(values: Array) -> Array:
    """For values (temperatures × rows): 1 where v(t₁) < … < v(tₖ), else 0; NaN if one is absent.

    Its mean is TSU, from Song et al., arXiv 2506.09684.
    """
    steps = np.diff(values, axis=0)
    return np.where(np.isnan(steps).any(axis=0), np.nan, (steps > 1e-12).all(axis=0))


def _right_text_kept(columns: Columns) -> Estimate | None:
    kept, written = (columns.facts[name][:, None] for name in ("right_text_kept", "right_text"))
    return estimate(lambda weights: ratio(weights @ kept, weights @ written), columns.units)[0]


def _tsu(columns: Columns, temperatures: Sequence[float]) -> dict[str, Estimate]:
    rising = {}
    for signal in columns.signals:
        names = [at_temperature(signal, temperature) for temperature in temperatures]
        if names and all(name in columns.signals for name in names):
            rising[signal] = rises(np.array([columns.signals[name] for name in names]))
    found = _means(rising, columns) if rising else {}
    return {signal: share for signal, share in found.items() if share}


def _means(quantities: Mapping[str, Array], columns: Columns) -> dict[str, Estimate | None]:
    table = np.column_stack(list(quantities.values()))
    return dict(zip(quantities, estimate(lambda w: mean(w, table), columns.units), strict=True))


def _measure(name: str, columns: Columns, squared_errors: Array) -> SignalMetrics:
    values, wrong = columns.signals[name], columns.facts["wrong"]
    ranked = Ranking(values, wrong)
    if not len(ranked.rows):
        return SignalMetrics()
    whole = ranked.tally(np.ones((1, len(wrong))))
    cuts = _cuts(whole)
    pairs = {}
    for baseline in BASELINES:
        if baseline != name and (other := columns.signals.get(baseline)) is not None:
            shared = np.where(np.isnan(values + other), np.nan, wrong)
            if not np.isnan(shared).all():
                pairs[baseline] = Ranking(values, shared), Ranking(other, shared)

    def statistic(weights: Array) -> Array:
        tally = ranked.tally(weights)
        gains = [
            ranking.auroc(ours.tally(weights)) - ranking.auroc(theirs.tally(weights))
            for ours, theirs in pairs.values()
        ]
        ranks = [f(tally) for f in (ranking.auroc, ranking.prr_precision, ranking.prr_rejection)]
        curve = ranking.error_up_to(tally, cuts)
        return np.column_stack([*ranks, mean(weights, squared_errors), *gains, curve])

    auroc, precision, rejection, brier, *rest = estimate(statistic, columns.units)
    curve = zip(cuts, rest[len(pairs) :], strict=True)
    return SignalMetrics(
        rows=len(ranked.rows),
        auroc=auroc,
        prr_precision=precision,
        prr_rejection=rejection,
        brier=brier,
        auroc_gain={baseline: gain for baseline, gain in zip(pairs, rest, strict=False) if gain},
        risk_coverage=tuple(_point(ranked.levels, whole, at, e) for at, e in curve if e),
    )


def _cuts(whole: Tally) -> Indices:
    """Return the level that reaches each coverage, and the level before each large tie."""
    kept = (whole.right + whole.wrong)[0].cumsum()
    reaching = np.searchsorted(kept / kept[-1], _COVERAGES - 1e-9)
    return np.union1d(reaching, np.flatnonzero(np.diff(kept) > kept[-1] * _COVERAGES[0]))


def _point(levels: Array, whole: Tally, at: int, error: Estimate) -> CurvePoint:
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
