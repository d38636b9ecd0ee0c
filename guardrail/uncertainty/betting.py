"""Bounds on an error rate, by betting against it (Waudby-Smith and Ramdas, arXiv 2010.09686).

A gambler bets that the rate is below m. If it is not, the gambler's wealth is a supermartingale,
so by Ville's inequality it ever grows 1/δ-fold with a chance of at most δ.
"""

from bisect import bisect_left

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

_STAKE = 0.95  # the most of its wealth that a bet may lose on one unit
_STAKES = np.linspace(0.01, 0.99, 50)
_STEPS = 100_000  # a bound is rounded up to a whole number of these
_MOST_LABELS = 1_000_000


def betting_p_values(released: Array, wrong: Array, max_error: float) -> Array:
    """1 / max_t Π_{u ≤ t} (1 - λ_u x_u), where x_u = wrong_u - α · released_u for unit u.

    This tests "the error exceeds α" on a fixed number n of units, once for each column. The bets
    λ_u = √(2 ln 10 / (n σ²)) take σ² from earlier units alone.
    """
    excess = wrong - max_error * released
    seen = np.arange(1, len(excess) + 1)[:, None]
    squares = (excess - excess.cumsum(axis=0) / seen) ** 2
    variance = (max_error * (1 - max_error) + squares.cumsum(axis=0) - squares) / seen
    bets = np.minimum(np.sqrt(2 * np.log(10) / (len(excess) * variance)), _STAKE / (1 - max_error))
    log_wealth = np.log1p(-bets * excess).cumsum(axis=0)
    return np.asarray(np.exp(-log_wealth.max(axis=0, initial=0)))


def rules_out(rate: float, wrong: float, n: int, confidence: float) -> bool:
    """Whether mean_c (1 - c)ᵏ (1 + c m / (1 - m))ⁿ⁻ᵏ ≥ 1/δ, for k `wrong` of n and the `rate` m.

    That is the wealth of a gambler who spreads it evenly over constant stakes c, and so need not
    know n beforehand. It falls as k rises, so an unknown label may safely be counted as wrong.
    """
    logs = wrong * np.log1p(-_STAKES) + (n - wrong) * np.log1p(_STAKES * rate / (1 - rate))
    return bool(np.logaddexp.reduce(logs) >= np.log(len(_STAKES) / (1 - confidence)))


def upper_bound(wrong: int, n: int, confidence: float) -> float:
    """The least error rate that `wrong` of `n` rule out, or 1.

    These bounds form a confidence sequence: with that confidence, they hold for every n at once.
    """
    step = bisect_left(
        range(_STEPS), True, key=lambda step: rules_out(step / _STEPS, wrong, n, confidence)
    )
    return step / _STEPS


def labels_to_show(max_error: float, rate: float, confidence: float) -> int | None:
    """How many labels bound the error at `max_error` if a share `rate` is wrong; None if none."""
    n = bisect_left(
        range(_MOST_LABELS), True, key=lambda n: rules_out(max_error, rate * n, n, confidence)
    )
    return n if n < _MOST_LABELS else None
