"""Fit the risk model to labelled rows, with as few free parameters as they can support."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.model_selection import GroupKFold

from guardrail.policy.risk import RiskModel

Array = NDArray[np.float64]


class _Penalty(NamedTuple):
    ridge: float
    monotone: bool  # every signal is defined so that higher is worse


# From the most cautious. A few hundred rows seldom justify more than the first.
_PENALTIES = (_Penalty(30, monotone=True), _Penalty(1, monotone=True), _Penalty(1, monotone=False))
_SCALING = _Penalty(0.5, monotone=True)
_FOLDS = 5


def fit_risk(
    names: Sequence[str], signals: Array, wrong: Array, units: Sequence[str]
) -> list[RiskModel]:
    """One model for each wave, from `signals[wave, row, name]`.

    The waves share one weight per signal, from a ridge logistic regression whose penalty is
    chosen by cross-validation over the units. Each wave adds a slope and an intercept (Platt,
    1999), which undo the shrinkage and allow for the noise of fewer probes.
    """
    features = np.arcsinh(signals)
    centre = features.mean(axis=1, keepdims=True)
    spread = features.std(axis=1, keepdims=True)
    spread[spread < 1e-12] = np.inf  # a constant signal gets no weight
    features = (features - centre) / spread
    direction = _direction(features, wrong, _choose_penalty(features, wrong, units))
    models = []
    for wave, score in enumerate(features @ direction):
        intercept, slope = _logistic(score[:, None], wrong, _SCALING)
        weights = slope * direction / spread[wave, 0]
        used = {name: float(w) for name, w in zip(names, weights, strict=True) if w}
        models.append(RiskModel(intercept=intercept - weights @ centre[wave, 0], weights=used))
    return models


def _choose_penalty(features: Array, wrong: Array, units: Sequence[str]) -> _Penalty:
    """The most cautious penalty that no other beats by two standard errors of held-out log loss."""
    losses = np.zeros((len(_PENALTIES), len(wrong)))
    for train, test in GroupKFold(min(_FOLDS, len(set(units)))).split(wrong, groups=units):
        for loss, penalty in zip(losses, _PENALTIES, strict=True):
            score = features[-1] @ _direction(features[:, train], wrong[train], penalty)
            intercept, slope = _logistic(score[train, None], wrong[train], _SCALING)
            loss[test] = _log_loss(intercept + slope * score[test], wrong[test])
    best = 0
    for other in range(1, len(_PENALTIES)):
        gain = losses[best] - losses[other]
        if gain.mean() > 2 * gain.std() / np.sqrt(len(gain)):
            best = other
    return _PENALTIES[best]


def _direction(features: Array, wrong: Array, penalty: _Penalty) -> Array:
    """Weights over all waves together, scaled so that the score has unit variance."""
    waves = len(features)
    stacked = np.concatenate(list(features))
    weights = _logistic(
        stacked, np.tile(wrong, waves), penalty._replace(ridge=penalty.ridge * waves)
    )
    return weights[1:] / (float((stacked @ weights[1:]).std()) or 1)


def _logistic(features: Array, wrong: Array, penalty: _Penalty) -> Array:
    """The intercept, then the weights. scikit-learn's regression cannot bound their signs."""
    design = np.column_stack([np.ones(len(wrong)), features])
    ridge = np.r_[1e-3, np.full(features.shape[1], penalty.ridge)]

    def objective(weights: Array) -> tuple[float, Array]:
        log_odds = design @ weights
        loss = _log_loss(log_odds, wrong).sum() + ridge @ weights**2 / 2
        return loss, design.T @ (expit(log_odds) - wrong) + ridge * weights

    bounds = [(None, None), *[(0 if penalty.monotone else None, None)] * features.shape[1]]
    return np.asarray(minimize(objective, np.zeros(len(ridge)), jac=True, bounds=bounds).x)


def _log_loss(log_odds: Array, wrong: Array) -> Array:
    return np.asarray(np.logaddexp(0, log_odds) - wrong * log_odds)
