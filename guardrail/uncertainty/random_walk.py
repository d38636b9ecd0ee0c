"""Inv-Entropy and its paper's other measures: random walks over wordings and over their answers.

Song, Ji, Shi, Lai and Al Kontar, arXiv 2506.09684. Index i stands for wording xᵢ and its answer yᵢ.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]


def _transitions(similarity: ArrayLike) -> Array:
    """A random walk's matrix: each row of non-negative similarities divided by its sum."""
    matrix = np.asarray(similarity, dtype=np.float64)
    walk: Array = matrix / matrix.sum(axis=1, keepdims=True)
    return walk


def entropy_terms(p: Array) -> float:
    """−Σ pᵢ ln pᵢ, with 0 ln 0 = 0. The pᵢ need not sum to 1."""
    positive = p[p > 0]
    return float(-(positive * np.log(positive)).sum())


@dataclass(frozen=True)
class Walks:
    """The transition matrices Px and Py, and the distributions that they define."""

    px: Array
    py: Array

    @classmethod
    def of(cls, input_similarity: ArrayLike, output_similarity: ArrayLike) -> "Walks":
        return cls(_transitions(input_similarity), _transitions(output_similarity))

    @cached_property
    def x_given_y(self) -> Array:
        """[j, i] is P(X = xᵢ | Y = yⱼ) = (Py Px)[j, i]."""
        return self.py @ self.px

    @cached_property
    def p_y(self) -> Array:
        """P(Y) = uniform · Py."""
        marginal: Array = self.py.mean(axis=0)
        return marginal

    @cached_property
    def p_x(self) -> Array:
        """P(X) = P(Y) · Py Px."""
        return self.p_y @ self.x_given_y

    @cached_property
    def y_given_x(self) -> Array:
        """[i, j] is P(Y = yⱼ | X = xᵢ), by Bayes' rule."""
        return (self.x_given_y * self.p_y[:, None] / self.p_x).T

    @property
    def inv_entropy(self) -> float:
        """H(X|Y) = −Σ pᵢ ln pᵢ with pᵢ = P(xᵢ | yᵢ)."""
        return entropy_terms(self.x_given_y.diagonal())

    @property
    def forward_entropy(self) -> float:
        """H(Y|X) = −Σ pᵢ ln pᵢ with pᵢ = P(yᵢ | xᵢ)."""
        return entropy_terms(self.y_given_x.diagonal())

    @property
    def instability(self) -> float | None:
        """(Σ pᵢ − 1) / (trace Px − 1): Inv-Entropy's first-order term, on a scale from 0 to 1.

        It is undefined when the wordings are all alike, since the answers then change nothing.
        """
        spread = self.px.trace() - 1
        if spread < 1e-5:  # embeddings of one text differ by float32 rounding
            return None
        return float(np.clip((self.x_given_y.trace() - 1) / spread, 0, 1))


def bootstrap(
    input_similarity: Array, output_similarity: Array, groups: Sequence[Sequence[int]], draws: int
) -> Iterator[Walks]:
    """The walks for `draws` choices of one answer to each wording.

    `groups[i]` lists the rows of `output_similarity` that answer wording i. The generator is
    seeded, so the same evidence always gives the same signals.
    """
    px = _transitions(input_similarity)
    if all(len(group) == 1 for group in groups):
        choices = np.array(groups).T
    else:
        generator = np.random.default_rng(0)
        choices = np.array([generator.choice(group, draws) for group in groups]).T
    for chosen in choices:
        yield Walks(px, _transitions(output_similarity[np.ix_(chosen, chosen)]))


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
