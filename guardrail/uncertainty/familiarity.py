"""How far an input lies from ordinary traffic, in a model's own features."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from guardrail.uncertainty.belief import Array

FEWEST_INPUTS = 20
"""With fewer distinct inputs, the 95th percentile of their distances cannot be estimated."""

_FOLDS = 5
_FLOOR = 1e-12


@dataclass(frozen=True, eq=False)
class Familiarity:
    """A Gaussian over standardised features, with k principal axes and one variance for the rest.

    This is probabilistic PCA (Tipping and Bishop, 1999). Unlike a set of neighbours, it keeps no
    single input, and its size does not grow with the traffic.
    """

    centre: Array
    scale: Array
    axes: Array
    variances: Array
    """Along each of the k axes, and last in every other direction."""

    @classmethod
    def fit(cls, inputs: ArrayLike, rank: int = 32) -> Familiarity:
        """Fit to distinct `inputs` (n, e), so that one new input in twenty lies beyond distance 1.

        Inputs lie closer to a fit that they were part of, so that unit is cross-validated.
        """
        rows = np.asarray(inputs, np.float64)
        rank = min(rank, len(rows) // 4, rows.shape[1] - 1)
        fold = np.arange(len(rows)) % _FOLDS
        held_out = [
            cls._gaussian(rows[fold != k], rank).distance(rows[fold == k]) for k in range(_FOLDS)
        ]
        whole = cls._gaussian(rows, rank)
        unit = np.percentile(np.concatenate(held_out), 95)
        return replace(whole, variances=whole.variances * unit)

    def distance(self, inputs: ArrayLike) -> Array:
        """The squared Mahalanobis distance, Σᵢ (z · vᵢ)² / λᵢ + |z - Σᵢ (z · vᵢ) vᵢ|² / σ²."""
        z = (np.asarray(inputs, np.float64) - self.centre) / self.scale
        along = z @ self.axes.T
        rest = ((z - along @ self.axes) ** 2).sum(-1)
        return np.asarray((along**2 / self.variances[:-1]).sum(-1) + rest / self.variances[-1])

    @classmethod
    def _gaussian(cls, rows: Array, rank: int) -> Familiarity:
        centre, scale = rows.mean(0), np.maximum(rows.std(0), _FLOOR)
        _, singular, axes = np.linalg.svd((rows - centre) / scale, full_matrices=False)
        spread = singular**2 / len(rows)
        rest = spread[rank:].sum() / (rows.shape[1] - rank)
        return cls(centre, scale, axes[:rank], np.maximum([*spread[:rank], rest], _FLOOR))


def discount_rate(distance: ArrayLike) -> Array:
    """r⁴ / (1 + r⁴): near 0 for ordinary inputs, a half at distance r = 1, and near 1 beyond."""
    return 1 - 1 / (1 + np.asarray(distance, np.float64) ** 4)
