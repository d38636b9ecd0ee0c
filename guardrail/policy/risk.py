"""The risk model as it is stored and applied: a logistic function of the signals."""

import math
from collections.abc import Mapping

from pydantic import BaseModel, ConfigDict


class Stored(BaseModel):
    """A part of a calibration file."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class RiskModel(Stored):
    """risk = 1 / (1 + exp(-(intercept + Σ weight · asinh(signal)))).

    asinh is nearly linear from 0 to 1, and logarithmic for counts such as an answer's length.
    """

    intercept: float
    weights: dict[str, float]

    def reads(self, signals: Mapping[str, float]) -> bool:
        """Whether all that it needs was measured."""
        return self.weights.keys() <= signals.keys()

    def log_odds(self, signals: Mapping[str, float]) -> float:
        """The log-odds that the answer is wrong."""
        terms = (weight * math.asinh(signals[name]) for name, weight in self.weights.items())
        return self.intercept + sum(terms)


def probability(log_odds: float) -> float:
    """The logistic function, in a form that cannot overflow."""
    return (1 + math.tanh(log_odds / 2)) / 2
