"""The closed forms behind the error estimate and the drift alarm. They work without SciPy."""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist

import numpy as np


def wilson_interval(wrong: int, n: int, confidence: float = 0.95) -> tuple[float, float]:
    """(p + z²/2n ± z √(p(1 − p)/n + z²/4n²)) / (1 + z²/n), with p = wrong/n. Wilson (1927)."""
    z, p = NormalDist().inv_cdf((1 + confidence) / 2), wrong / n
    centre, half = p + z * z / (2 * n), z * math.sqrt(p * (1 - p) / n + z * z / (4 * n * n))
    low, high = ((centre + side * half) / (1 + z * z / n) for side in (-1, 1))
    return low if wrong else 0.0, high if wrong < n else 1.0


def excess_p_value(count: int, n: int, limit: float) -> float:
    """The chance of ``count`` or more in ``n``, at a rate of ``limit``: Σ C(n, k) pᵏ (1 − p)ⁿ⁻ᵏ."""
    if count == 0 or limit in (0, 1):
        return float(count == 0 or limit == 1)
    terms = [
        _log_choose(n, k) + k * math.log(limit) + (n - k) * math.log1p(-limit)
        for k in range(count, n + 1)
    ]
    return min(1.0, math.fsum(map(math.exp, terms)))


def higher_p_value(count: int, n: int, reference: int, m: int) -> float:
    """Fisher's exact test that ``count`` in ``n`` is no higher a rate than ``reference`` in ``m``.

    With t = count + reference, it is Σ over k ≥ count of C(n, k) C(m, t − k) / C(n + m, t).
    """
    total = count + reference
    terms = [
        _log_choose(n, k) + _log_choose(m, total - k) - _log_choose(n + m, total)
        for k in range(count, min(n, total) + 1)
    ]
    return min(1.0, math.fsum(map(math.exp, terms)))


def shift_p_value(values: Sequence[float], percentiles: Sequence[float], m: int) -> float:
    """A two-sample Kolmogorov-Smirnov test, against the 0th to 100th percentile of ``m`` values.

    At its k-th percentile, the reference's distribution function passes k/100, give or take 1/m.
    That bounds the distance D from below, ties included, and p = 2 exp(−2 D² nm / (n + m)).
    """
    ordered, marks, n = np.sort(values), np.asarray(percentiles), len(values)
    slack = 1e-5 * np.maximum(abs(marks), 1)  # the percentiles may have been rounded
    levels = np.linspace(0, 1, len(marks))
    under = np.searchsorted(ordered, marks - slack) / n
    up_to = np.searchsorted(ordered, marks + slack, side="right") / n
    distance = max(0.0, float(np.maximum(levels - up_to, under - levels).max()) - 1 / m)
    return min(1.0, 2 * math.exp(-2 * distance**2 * n * m / (n + m)))


def percentile(counts: Mapping[int, int], percent: float) -> int:
    """The least value that at least ``percent`` of a histogram's values do not exceed."""
    values = sorted(counts)
    reached = np.cumsum([counts[value] for value in values])
    return values[int(np.searchsorted(reached * 100, reached[-1] * percent))]


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
