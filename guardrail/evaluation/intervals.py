"""Percentile bootstrap intervals, in memory that does not grow with the number of resamples."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from guardrail.evaluation.results import Estimate

Array: TypeAlias = NDArray[np.float64]
Indices: TypeAlias = NDArray[np.int64]
Statistic: TypeAlias = Callable[[Array], Array]
"""From weights (resamples × rows) to values (resamples × quantities). NaN is undefined."""

RESAMPLES = 1000
_CELLS = 20_000  # weights that are held at a time


def estimate(statistic: Statistic, units: Indices) -> list[Estimate | None]:
    """Each quantity with its 95% interval. Rows of one unit are drawn together.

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


def _interval(value: float, resampled: Array) -> Estimate | None:
    if np.isnan(value):
        return None
    low, high = np.nanpercentile(resampled, (2.5, 97.5))
    return Estimate(value=value, low=low, high=high)
