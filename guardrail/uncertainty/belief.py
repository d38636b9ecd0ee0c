"""Conflict and ignorance from weights of evidence, by Dempster's rule.

Sources: Denœux, "Logistic regression, neural networks and Dempster-Shafer theory" (2019), and
Huang et al., arXiv 2602.05535 (EUQ). Real weights reach the hundreds, so everything is done with
logarithms. Leading axes are a batch, usually of tokens.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]

_LARGE = 600.0
"""A weight whose exp(-weight) is still a normal float, but negligible when added to 1."""


@dataclass(frozen=True)
class Belief:
    """The degree of conflict κ, and ln m(Ω), where m(Ω) is the mass left on "could be any"."""

    conflict: Array
    log_ignorance: Array


def combine(support: ArrayLike, against: ArrayLike, copies: int = 1) -> Belief:
    """Combine the weights w⁺ₖ for and w⁻ₖ against each hypothesis k on the last axis.

        η⁺ = 1 / (Σₖ (exp(w⁺ₖ) - 1) + 1)        η⁻ = 1 / (1 - Πₖ (1 - exp(-w⁻ₖ)))
        κ  = Σₖ η⁺ (exp(w⁺ₖ) - 1) (1 - η⁻ exp(-w⁻ₖ))
        m(Ω) = η⁺ η⁻ exp(-Σₖ w⁻ₖ) / (1 - κ)

    1 - κ is summed as η⁺ (1 + η⁻ Σₖ (exp(w⁺ₖ) - 1) exp(-w⁻ₖ)), in which nothing cancels.
    Each hypothesis stands for `copies` identical ones.
    """
    plus, minus = np.asarray(support, np.float64), np.asarray(against, np.float64)
    log_gain = plus + _log_one_minus_exp(plus) + np.log(copies)
    log_eta_plus = -np.logaddexp(0, _log_sum(log_gain))
    # Once every w⁻ is large, 1 / η⁻ is Σₖ exp(-w⁻ₖ), so a common excess factors out exactly.
    excess = np.maximum(minus.min(-1) - _LARGE, 0)
    log_product = copies * _log_one_minus_exp(minus - excess[..., None]).sum(-1)
    log_eta_minus = excess - _log_one_minus_exp(-log_product)
    log_agreement = np.logaddexp(0, log_eta_minus + _log_sum(log_gain - minus))
    return Belief(
        conflict=np.clip(-np.expm1(log_eta_plus + log_agreement), 0, 1),
        log_ignorance=np.minimum(log_eta_minus - copies * minus.sum(-1) - log_agreement, 0),
    )


def contender(weight: ArrayLike, bias: ArrayLike, features: ArrayLike, mean: ArrayLike) -> Belief:
    """The contender form, whose hypotheses are K tokens with head rows `weight` (K, d).

    With W and b centred across the K tokens, and μ the `mean` of h over ordinary traffic,
    eₖⱼ = Wₖⱼ (hⱼ - μⱼ) + (Wₖ · μ + bₖ) / d. w⁺ₖ and w⁻ₖ sum its positive and negative parts over j.
    """
    w, b, h = (np.asarray(array, np.float64) for array in (weight, bias, features))
    mu = np.broadcast_to(np.asarray(mean, np.float64), h.shape)[..., None, :]
    w, b = w - w.mean(-2, keepdims=True), b - b.mean(-1, keepdims=True)
    prior = ((w * mu).sum(-1) + b) / h.shape[-1]
    evidence = w * (h[..., None, :] - mu) + prior[..., None]
    return combine(np.maximum(evidence, 0).sum(-1), np.maximum(-evidence, 0).sum(-1))


def prior(weight: ArrayLike, bias: ArrayLike, mean: ArrayLike) -> Array:
    """softmax(W μ + b): how the K tokens would be chosen with no evidence from this input.

    A model's bias towards an answer shows in what it says to an input without content (Zhao et
    al., "Calibrate before use", 2021). The `mean` features μ are such an input, at no cost.
    """
    logits = np.asarray(weight, np.float64) @ np.asarray(mean, np.float64) + np.asarray(bias)
    return np.asarray(np.exp(logits - _log_sum(logits)[..., None]))


def released(support: ArrayLike, against: ArrayLike, width: int) -> tuple[Array, Array]:
    """Conflict and ignorance as the authors' code computes them, in closed form.

    With c = W h - rowmean(W) Σⱼ hⱼ, `support` is p = mean(max(c, 0)) and `against` is
    q = mean(max(-c, 0)). There are d = `width` hypotheses, each with w⁺ = p and w⁻ = q.
    Conflict is κ. Ignorance is d exp(-q) η⁺ η⁻ / (1 - κ), which can exceed 1.
    """
    p, q = np.asarray(support, np.float64), np.asarray(against, np.float64)
    belief = combine(p[..., None], q[..., None], copies=width)
    return belief.conflict, width * np.exp(belief.log_ignorance + (width - 1) * q)


def scaled_conflict(conflict: ArrayLike, hypotheses: int) -> Array:
    """κ / (1 - 1/K), capped at 1: with K hypotheses, κ stays below about 1 - 1/K."""
    return np.minimum(np.asarray(conflict, np.float64) / (1 - 1 / hypotheses), 1)


def scaled_ignorance(log_ignorance: ArrayLike) -> Array:
    """1 / (1 - ln m(Ω) / 2): m(Ω), which is about e⁻¹⁴ on real answers, on a readable scale."""
    return 1 / (1 - np.asarray(log_ignorance, np.float64) / 2)


def discounted(ignorance: ArrayLike, rate: ArrayLike) -> Array:
    """Shafer's discounting, a + (1 - a) m: the share a of all belief is moved to Ω."""
    share = np.asarray(rate, np.float64)
    return share + (1 - share) * np.asarray(ignorance, np.float64)


def _log_sum(logs: Array) -> Array:
    return np.asarray(np.logaddexp.reduce(logs, axis=-1))


def _log_one_minus_exp(x: Array) -> Array:
    """ln(1 - exp(-x)) for x ≥ 0, accurate at both ends (Mächler, 2012)."""
    with np.errstate(divide="ignore"):
        return np.where(x < np.log(2), np.log(-np.expm1(-x)), np.log1p(-np.exp(-x)))
