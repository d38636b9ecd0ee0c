"""The other measures of Inv-Entropy's paper (arXiv 2506.09684), on the same two random walks."""

import math
from collections.abc import Callable
from typing import Literal, TypeAlias

import numpy as np

from guardrail.uncertainty.random_walk import Array, Walks

Measure: TypeAlias = Literal[
    "forward_entropy", "wasserstein", "kl_divergence", "js_divergence", "max_p_y"
]


def wasserstein(p: Array, q: Array) -> float:
    """mean |p₍ᵢ₎ − q₍ᵢ₎| over the sorted probabilities: W₁ between the two sets of values.

    A distance between positions would depend on the order of the probes, which means nothing.
    """
    return float(np.abs(np.sort(p) - np.sort(q)).mean())


def kl_divergence(p: Array, q: Array) -> float:
    """Σ pᵢ ln(pᵢ / qᵢ), for positive p and q."""
    return max(0.0, float(p @ np.log(p / q)))


def js_divergence(p: Array, q: Array) -> float:
    """The mean KL divergence of p and q from their midpoint, in bits, so from 0 to 1."""
    middle = (p + q) / 2
    return (kl_divergence(p, middle) + kl_divergence(q, middle)) / (2 * math.log(2))


MEASURES: dict[Measure, Callable[[Walks], float]] = {
    "forward_entropy": lambda walks: walks.forward_entropy,
    "wasserstein": lambda walks: wasserstein(walks.p_x, walks.p_y),
    "kl_divergence": lambda walks: kl_divergence(walks.p_x, walks.p_y),
    "js_divergence": lambda walks: js_divergence(walks.p_x, walks.p_y),
    "max_p_y": lambda walks: float(walks.p_y.max()),
}
UNIT_MEASURES: tuple[Measure, ...] = ("wasserstein", "js_divergence", "max_p_y")
