"""The weights by which the `words` checker turns what it measured into a probability."""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict

_PENALTY = 3.0
_STEPS = 25


class Weights(BaseModel):
    """P(the part is unsupported) = 1 / (1 + exp(-(intercept + Σ weight · feature)))."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    intercept: float = 0
    weights: dict[str, float] = {}

    def probability(self, features: Mapping[str, float]) -> float:
        terms = (self.weights.get(name, 0) * value for name, value in features.items())
        return float(1 + np.tanh((self.intercept + sum(terms)) / 2)) / 2


class Example(NamedTuple):
    """What was measured of each statement of one answer, and which of them are wrong."""

    features: Sequence[Mapping[str, float]]
    wrong: Sequence[bool] | None
    """None if the answer is wrong, and it is not known where."""


@cache
def shipped() -> Weights:
    source = files("guardrail.checkers") / "words.json"
    return Weights.model_validate(json.loads(source.read_bytes()))


def fit(examples: Sequence[Example], prior: Weights) -> Weights:
    """Logistic regression by Newton's method, with a ridge penalty on the distance from ``prior``.

    Few rows therefore change little. Where it is not known which part of a wrong answer is wrong,
    the one that the prior doubts most is taken, and the others are left out.
    """
    rows: list[tuple[Mapping[str, float], bool]] = []
    for features, wrong in examples:
        if wrong is not None:
            rows += zip(features, wrong, strict=True)
        elif features:
            rows.append((max(features, key=prior.probability), True))
    if not rows:
        return prior
    names = sorted({*prior.weights, *(name for features, _ in rows for name in features)})
    x = np.array([[1, *(features.get(name, 0) for name in names)] for features, _ in rows])
    y = np.array([is_wrong for _, is_wrong in rows])
    start = np.array([prior.intercept, *(prior.weights.get(name, 0) for name in names)])
    w = np.zeros(len(start))  # from where the curvature is greatest, no step overshoots
    for _ in range(_STEPS):
        p = (1 + np.tanh(x @ w / 2)) / 2
        curvature = (x.T * p * (1 - p)) @ x + _PENALTY * np.eye(len(w))
        w -= np.linalg.solve(curvature, x.T @ (p - y) + _PENALTY * (w - start))
    intercept, *weights = w.round(3).tolist()
    return Weights(intercept=intercept, weights=dict(zip(names, weights, strict=True)))
