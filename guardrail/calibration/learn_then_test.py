"""Learn-then-Test (Angelopoulos et al., arXiv 2110.01052) over a sequence of thresholds."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.stats import binom, norm

Array = NDArray[np.float64]

_POWER = 0.8  # the chance of success that an estimate of the rows needed aims for


@dataclass(frozen=True)
class Counts:
    """What the whole policy does with some rows at each threshold, from the strictest."""

    released: Array
    wrong: Array  # among those released


def p_values(counts: Counts, max_error: float) -> Array:
    """P(Binomial(released, max_error) <= wrong), against "the true error exceeds max_error"."""
    return np.asarray(binom.cdf(counts.wrong, counts.released, max_error))


def certify(planning: Counts, testing: Counts, max_error: float, confidence: float) -> int | None:
    """The index of the certified threshold, or None.

    Thresholds are tested in a fixed order and testing stops at the first failure, so the chance
    of certifying a bad one is at most 1 - confidence however many there are. The strictest
    release too few rows to pass, so the order starts where `planning`, which must come from
    other rows, promises the clearest pass.
    """
    start = _most_promising(planning, max_error)
    passed = p_values(testing, max_error)[start:] <= 1 - confidence
    run = int(np.cumprod(passed).sum())
    return start + run - 1 if run else None


def least_certifiable(
    planning: Counts, testing: Counts, max_error: float, confidence: float
) -> tuple[float, int] | None:
    """The lowest whole percentage that passes as all above it do, and its threshold's index.

    A lower one that passes by itself would be a lucky draw among many tries.
    """
    least = None
    for percent in range(99, int(max_error * 100), -1):
        if (index := certify(planning, testing, percent / 100, confidence)) is None:
            break
        least = percent / 100, index
    return least


def growth_needed(seen: Counts, max_error: float, confidence: float) -> float:
    """How many times as many rows would probably certify; infinite if none looks good enough.

    At true error e, a one-sided test needs n = ((z_c √(α(1-α)) + z_p √(e(1-e))) / (α - e))²
    released rows for confidence c and power p. e is estimated with up to half a wrong row added,
    so that a few rows without an error do not read as e = 0.
    """
    error = (seen.wrong + min(1, 10 * max_error) / 2) / (seen.released + 1)
    hopeful = (error < max_error) & (seen.released > 0)
    if not hopeful.any():
        return np.inf
    error = error[hopeful]
    noise = norm.ppf(confidence) * np.sqrt(max_error * (1 - max_error))
    noise += norm.ppf(_POWER) * np.sqrt(error * (1 - error))
    needed = np.maximum((noise / (max_error - error)) ** 2, fewest_released(max_error, confidence))
    return float((needed / seen.released[hopeful]).min())


def fewest_released(max_error: float, confidence: float) -> int:
    """How many released rows pass if none is wrong: the least n with (1 - α)ⁿ <= 1 - c."""
    return int(np.ceil(np.log(1 - confidence) / np.log(1 - max_error)))


def _most_promising(planning: Counts, max_error: float) -> int:
    margin = (max_error * planning.released - planning.wrong - 1) / np.sqrt(planning.released + 1)
    return int(np.argmax(np.where(planning.released > 0, margin, -np.inf)))
