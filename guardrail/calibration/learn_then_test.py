"""Learn-then-Test (Angelopoulos et al., arXiv 2110.01052) over a sequence of thresholds."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.stats import binom, norm

from guardrail.uncertainty.betting import betting_p_values

Array = NDArray[np.float64]

_POWER = 0.8  # the chance of success that an estimate of the rows needed aims for


@dataclass(frozen=True)
class Counts:
    """What the whole policy does with some rows at each threshold, from the strictest."""

    released: Array
    wrong: Array  # among those released
    by_unit: tuple[Array, Array] | None = None
    """The same two as shares of each unit's rows (units × thresholds), if units have several."""


def p_values(counts: Counts, max_error: float) -> Array:
    """P(Binomial(released, max_error) <= wrong), against "the true error exceeds max_error".

    Rows that come in units are not binomial, so they are tested by betting.
    """
    if counts.by_unit:
        return betting_p_values(*counts.by_unit, max_error)
    return np.asarray(binom.cdf(counts.wrong, counts.released, max_error))


def certify(planning: Counts, testing: Counts, max_error: float, confidence: float) -> int | None:
    """The index of the certified threshold, or None.

    Thresholds are tested in a fixed order and testing stops at the first failure, so the chance
    of certifying a bad one is at most 1 - confidence however many there are. The strictest
    release too few rows to pass, so the order starts where `planning`, which must come from
    other rows, promises the clearest pass. The error need not rise with the threshold, and under
    trimming it does not: each threshold that is certified has passed a test of its own.
    """
    start = _most_promising(planning, max_error)
    passed = p_values(testing, max_error)[start:] <= 1 - confidence
    run = int(np.cumprod(passed).sum())
    return start + run - 1 if run else None


def least_certifiable(
    planning: Counts, testing: Counts, max_error: float, confidence: float
) -> tuple[float, int] | None:
    """Return the lowest whole percentage that passes with all above it, and its threshold index.

    A lower one that passes by itself would be a lucky draw among many tries.
    """
    least = None
    for percent in range(99, int(max_error * 100), -1):
        if (index := certify(planning, testing, percent / 100, confidence)) is None:
            break
        least = percent / 100, index
    return least


def fewest_released(max_error: float, confidence: float) -> int:
    """How many released rows pass if none is wrong: the least n with (1 - α)ⁿ <= 1 - c."""
    return math.ceil(math.log1p(-confidence) / math.log1p(-max_error))


def growth_needed(seen: Counts, max_error: float, confidence: float) -> float:
    """Estimate the factor by which the rows must grow to certify; infinite if none would do.

    At true error e, a one-sided test needs n = ((z_c √(α(1-α)) + z_p √(e(1-e))) / (α - e))² rows
    for confidence c and power p. e is estimated with up to half a wrong row added, so that a few
    rows without an error do not read as e = 0. A source counts as one row, to ask for enough.
    """
    released, wrong = np.sum(seen.by_unit, axis=1) if seen.by_unit else (seen.released, seen.wrong)
    error = (wrong + min(1, 10 * max_error) / 2) / (released + 1)
    error = np.where(wrong > 0, error, np.minimum(error, max_error / 4))
    hopeful = (released > 0) & (error < max_error)
    error, released = error[hopeful], released[hopeful]
    noise = norm.ppf(confidence) * math.sqrt(max_error * (1 - max_error))
    noise += norm.ppf(_POWER) * np.sqrt(error * (1 - error))
    needed = np.maximum((noise / (max_error - error)) ** 2, fewest_released(max_error, confidence))
    return float((needed / released).min(initial=np.inf))


def _most_promising(planning: Counts, max_error: float) -> int:
    margin = (max_error * planning.released - planning.wrong - 1) / np.sqrt(planning.released + 1)
    return int(np.argmax(np.where(planning.released > 0, margin, -np.inf)))
