"""The scores that Inv-Entropy's paper compares itself with. Higher is always less certain.

Several read *relations* between n answers: an n × n × 3 array whose [i, j] holds the probabilities
that answer i entails, is neutral to, and contradicts answer j.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import combinations
from statistics import fmean

import numpy as np

from guardrail.uncertainty.random_walk import Array, entropy_terms

ENTAILS, NEUTRAL, CONTRADICTS = range(3)


def relations_of(similarity: Array) -> Array:
    """Read a similarity s as: entails with probability s, and otherwise contradicts."""
    return np.stack([similarity, np.zeros_like(similarity), 1 - similarity], axis=-1)


def semantic_entropy(relations: Array) -> float:
    """−Σ p ln p over meanings, where p is a meaning's share of the answers.

    An answer joins the first meaning whose first answer it entails and is entailed by.
    Kuhn, Gal and Farquhar, arXiv 2302.09664, in the discrete form that needs no likelihoods.
    """
    entails = relations[..., ENTAILS] > relations[..., NEUTRAL:].max(axis=-1)
    same = entails & entails.T
    meanings: Counter[int] = Counter()
    for answer in range(len(same)):
        meanings[next((first for first in meanings if same[first, answer]), answer)] += 1
    return abs(entropy_terms(np.array([*meanings.values()]) / len(same)))  # not −0.0


def degree_matrix(relations: Array) -> float:
    """trace(nI − D) / n², where D holds the row sums of the entailment probabilities.

    Lin, Trivedi and Sun, arXiv 2305.19187.
    """
    return float(1 - relations[..., ENTAILS].mean())


def luq(relations: Array) -> float:
    """1 − the mean of P(entails) / (P(entails) + P(contradicts)) over pairs of different answers.

    Zhang, Liu, Basaldella and Collier, arXiv 2403.20279, with each answer taken whole.
    """
    pairs = relations[~np.eye(len(relations), dtype=bool)] + np.finfo(float).tiny
    return float(1 - np.mean(pairs[:, ENTAILS] / (pairs[:, ENTAILS] + pairs[:, CONTRADICTS])))


def kernel_entropy(relations: Array, time: float) -> float:
    """The von Neumann entropy of the heat kernel exp(−tL), divided by its maximum, ln n.

    L is the Laplacian of the graph with weights P(entails) + P(neutral) / 2, summed over both
    directions. The kernel is scaled to a diagonal of 1/n. Nikitin et al., arXiv 2405.20003.
    """
    one_way = relations[..., ENTAILS] + relations[..., NEUTRAL] / 2
    weights = one_way + one_way.T
    rates, modes = np.linalg.eigh(np.diag(weights.sum(axis=1)) - weights)
    kernel = (modes * np.exp(-time * rates)) @ modes.T
    scale = np.sqrt(kernel.diagonal() * len(kernel))
    spectrum = np.linalg.eigvalsh(kernel / np.outer(scale, scale))
    return float(np.clip(entropy_terms(spectrum) / math.log(len(kernel)), 0, 1))


def lexical_distance(answers: Sequence[Sequence[str]]) -> float:
    """1 − the mean ROUGE-L over pairs of answers, each given as its words.

    ROUGE-L = 2 |longest common subsequence| / (|a| + |b|). Fomicheva et al., arXiv 2005.10608.
    """
    return 1 - fmean(
        2 * _common_subsequence(a, b) / (len(a) + len(b) or 1) for a, b in combinations(answers, 2)
    )


def top_entropy(logprobs: Iterable[float]) -> float:
    """A token's entropy from its likeliest candidates. All others count as one: a lower bound."""
    shown = np.exp(np.minimum([*logprobs], 0))
    return abs(entropy_terms(np.append(shown, 1 - shown.sum())))


def _common_subsequence(a: Sequence[str], b: Sequence[str]) -> int:
    """The length of the longest one. A row of the usual table is held in one integer's bits."""
    places: dict[str, int] = {}
    for place, word in enumerate(a):
        places[word] = places.get(word, 0) | 1 << place
    row = every = (1 << len(a)) - 1
    for word in b:
        matched = row & places.get(word, 0)
        row = ((row + matched) | (row - matched)) & every
    return len(a) - row.bit_count()
