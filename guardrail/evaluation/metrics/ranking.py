"""Metrics of how well a signal ranks wrong answers above right ones, with bootstrap intervals.

Each metric takes a `Tally` with one line for each bootstrap resample, and gives one value for each.
That is why scikit-learn's metrics are not called here: one at a time, a thousand resamples of every
signal and group would take minutes. The tests compare these with scikit-learn's values.
"""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from guardrail.evaluation.results import Estimate

Array: TypeAlias = NDArray[np.float64]
Indices: TypeAlias = NDArray[np.int64]
Statistic: TypeAlias = Callable[[Array], Array]
"""Maps weights (resamples × rows) to values (resamples × quantities), NaN where undefined."""

RESAMPLES = 1000
_FOLDS = 5
_CELLS = 20_000  # weights that are held at a time


def estimate(statistic: Statistic, units: Indices) -> list[Estimate | None]:
    """Estimate each quantity with a 95% cluster bootstrap interval, resampling whole units.

    The draws are seeded and depend on the units alone, so a run can be repeated exactly.
    """
    unit_of = np.unique(units, return_inverse=True)[1]
    count = int(unit_of.max()) + 1
    random, batch = np.random.default_rng(0), max(1, _CELLS // len(units))
    resampled = []
    for done in range(0, RESAMPLES, batch):
        draws = random.integers(count, size=(min(batch, RESAMPLES - done), count))
        weights = np.array([np.bincount(draw, minlength=count) for draw in draws], dtype=float)
        resampled.append(statistic(weights[:, unit_of]))
    values = statistic(np.ones((1, len(units))))[0]
    return list(map(_interval, values, np.concatenate(resampled).T))


def mean(weights: Array, values: Array) -> Array:
    """The weighted mean of the values that are not NaN."""
    return ratio(weights @ np.nan_to_num(values), weights @ ~np.isnan(values))


def ratio(above: Array, below: Array) -> Array:
    """A quotient that is NaN where it is undefined."""
    return above / np.where(below > 0, below, np.nan)


@dataclass(frozen=True)
class Tally:
    """The right and wrong answers at each distinct value of a signal, lowest value first."""

    right: Array
    wrong: Array


class Ranking:
    """Rows in the order of a signal. Those that lack it, or lack a label, are left out."""

    def __init__(self, values: Array, wrong: Array) -> None:
        usable = np.flatnonzero(~np.isnan(values + wrong))
        self.rows = usable[np.argsort(values[usable], kind="stable")]
        self.levels, self._starts = np.unique(values[self.rows], return_index=True)
        self._wrong = wrong[self.rows]

    def tally(self, weights: Array) -> Tally:
        """Count the rows, each as often as `weights` (resamples × rows) says."""
        drawn = weights[:, self.rows]
        wrong = np.add.reduceat(drawn * self._wrong, self._starts, axis=1)
        return Tally(np.add.reduceat(drawn, self._starts, axis=1) - wrong, wrong)


def auroc(tally: Tally) -> Array:
    """P(a wrong answer scores above a right one) + P(they tie) / 2."""
    below = tally.right.cumsum(axis=1) - tally.right / 2
    pairs = tally.right.sum(axis=1) * tally.wrong.sum(axis=1)
    return ratio((tally.wrong * below).sum(axis=1), pairs)


def prr_precision(tally: Tally) -> Array:
    """The average precision of the right answers, surest first: Σ Δrecall · precision.

    This is what Song et al. (arXiv 2506.09684) report as PRR. Chance is the accuracy.
    """
    right = tally.right.cumsum(axis=1)
    precision = right / np.maximum(right + tally.wrong.cumsum(axis=1), 1)
    return ratio((tally.right * precision).sum(axis=1), right[:, -1])


def prr_rejection(tally: Tally) -> Array:
    """(A − A_random) / (A_oracle − A_random), where A = Σₖ accuracy of the k surest answers.

    This is LM-Polygraph's prediction rejection ratio. Tied answers are taken in random order: m of
    them with accuracy p, after n answers of which r are right, add p·m + (r − p·n)(Hₙ₊ₘ − Hₙ),
    where H is the harmonic number.
    """
    tied = tally.right + tally.wrong
    kept, right = tied.cumsum(axis=1), tally.right.cumsum(axis=1)
    harmonic = np.append(0, (1 / np.arange(1, kept.max() + 1)).cumsum())
    steps = np.diff(harmonic[kept.astype(int)], axis=1, prepend=0)
    lead = right - kept * tally.right / np.maximum(tied, 1)
    best = right[:, -1] * (steps.sum(axis=1) - harmonic[right[:, -1].astype(int)])
    return ratio((lead * steps).sum(axis=1), best)


def error_up_to(tally: Tally, levels: Indices) -> Array:
    """The share of wrong answers up to and with each of these levels: resamples × levels."""
    kept = (tally.right + tally.wrong).cumsum(axis=1)
    return ratio(tally.wrong.cumsum(axis=1)[:, levels], kept[:, levels])


def held_out_probability(values: Array, wrong: Array, units: Indices) -> Array:
    """Each row's P(wrong), from an isotonic fit of the signal on rows of other units.

    It is NaN where a row lacks the signal or a label, where there are no other units, and
    without the `eval` extra.
    """
    probability = np.full(len(values), np.nan)
    rows = np.flatnonzero(~np.isnan(values + wrong))
    folds = min(_FOLDS, len(np.unique(units[rows])))
    if folds > 1 and find_spec("sklearn"):
        from sklearn.isotonic import IsotonicRegression
        from sklearn.model_selection import GroupKFold

        splits = GroupKFold(folds, shuffle=True, random_state=0).split(rows, groups=units[rows])
        for train, test in splits:
            fit = IsotonicRegression(out_of_bounds="clip")
            fit.fit(values[rows[train]], wrong[rows[train]])
            probability[rows[test]] = fit.predict(values[rows[test]])
    return probability


def _interval(value: float, resampled: Array) -> Estimate | None:
    if np.isnan(value):
        return None
    low, high = np.nanpercentile(resampled, (2.5, 97.5))
    return Estimate(value=value, low=low, high=high)
