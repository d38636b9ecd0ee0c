"""The weights by which the `words` checker turns what it measured into a probability."""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict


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
