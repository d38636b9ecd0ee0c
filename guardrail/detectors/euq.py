"""EUQ (Huang et al., arXiv 2602.05535): the output head's features, read as evidence."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import PrivateAttr

from guardrail.base.errors import CheckFailed, InputError, PolicyError
from guardrail.base.options import Options, one_of
from guardrail.detectors.contract import Declaration, Measurement
from guardrail.detectors.pooling import Pooling, by_part, pool, said
from guardrail.inquiry import Inquiry
from guardrail.text.reading import Reading
from guardrail.uncertainty import belief
from guardrail.uncertainty.belief import Array
from guardrail.uncertainty.familiarity import FEWEST_INPUTS, Familiarity, discount_rate
from guardrail.values.answer import Answer, Trace, pack, unpack
from guardrail.values.scores import TokenScore

_SHARES = ("conflict", "ignorance", "habit", "surprise", "released_conflict")
_OF_PARTS = ("conflict", "ignorance", "surprise")


@dataclass(frozen=True, eq=False)
class _Traffic:
    """Statistics of the calibration's traffic: the mean head features μ, and the inputs' spread."""

    mean: Array
    familiarity: Familiarity | None


class EUQ(Options):
    """Conflict and ignorance of a local model, from the pass that wrote the draft."""

    pooling: Annotated[Pooling, one_of("pooling", Pooling)] = "doubt"
    """How the tokens' scores become the answer's: weighted by doubt, their mean, or the worst."""
    discounting: bool = True
    """With a calibration, raise ignorance as the input departs from the calibration's traffic."""

    declaration: ClassVar[Declaration] = Declaration(
        signals=(*_SHARES, "released_ignorance", "token_entropy"),
        unit_signals=_SHARES,
        part_signals=_OF_PARTS,
        needs_trace=True,
    )

    _traffic: _Traffic | None = PrivateAttr(None)

    async def measure(self, inquiry: Inquiry) -> Measurement:
        return self.score(inquiry.draft.trace, inquiry.reading)

    def score(self, trace: Trace | None, reading: Reading | None = None) -> Measurement:
        """Score a draft, each of its tokens and, if `reading` is given, each of its parts."""
        if trace is None or not trace.tokens:
            raise CheckFailed("the draft has no trace of its tokens for euq to read")
        scores = self._token_scores(trace)
        tokens = tuple(
            TokenScore(text, {name: float(values[index]) for name, values in scores.items()})
            for index, text in enumerate(trace.tokens)
        )
        own = {name: scores[name] for name in _OF_PARTS}
        parts = by_part(trace.tokens, own, self.pooling, reading, "conflict") if reading else ()
        return Measurement(self._pooled(scores, trace), tokens, parts)

    def fit(self, drafts: Sequence[Answer]) -> dict[str, Any]:
        traces = [draft.trace for draft in drafts if draft.trace and draft.trace.tokens]
        if not traces:
            raise InputError("euq is calibrated on a local model's drafts, and there are none")
        mean = np.concatenate([trace.features for trace in traces]).mean(0)
        seen = [row for trace in traces for row in trace.input_features]
        # A picture that is asked about ten times is still one picture.
        inputs = np.unique(np.round(seen, 3), axis=0)
        if len(inputs) < FEWEST_INPUTS:
            return {"mean": pack(mean), "familiarity": None}
        familiarity = vars(Familiarity.fit(inputs))
        return {"mean": pack(mean), "familiarity": {k: pack(v) for k, v in familiarity.items()}}

    def fitted(self, state: Mapping[str, Any]) -> Self:
        try:
            stored = state["familiarity"]
            parts = [_array(stored[field.name]) for field in fields(Familiarity)] if stored else []
            traffic = _Traffic(_array(state["mean"]), Familiarity(*parts) if parts else None)
        except (KeyError, TypeError, ValueError):
            raise PolicyError("the calibration's part for euq is damaged. Make it again.") from None
        detector = self.model_copy()
        detector._traffic = traffic
        return detector

    def _token_scores(self, trace: Trace) -> dict[str, Array]:
        width = trace.features.shape[1]
        mean = self._traffic.mean if self._traffic else np.zeros(width)
        if len(mean) != width:
            raise CheckFailed("the calibration was made for a model of another width")
        frame = belief.contender(trace.frame_weight, trace.frame_bias, trace.features, mean)
        support, against = trace.released_weights.T
        released_conflict, released_ignorance = belief.released(support, against, width)
        ignorance = belief.scaled_ignorance(frame.log_ignorance)
        return {
            "conflict": belief.scaled_conflict(frame.conflict, trace.frame_weight.shape[1]),
            "ignorance": belief.discounted(ignorance, self._discount(trace)),
            "habit": belief.prior(trace.frame_weight, trace.frame_bias, mean)[:, 0],
            "surprise": 1 - trace.probability.astype(np.float64),
            "released_conflict": released_conflict,
            "released_ignorance": released_ignorance,
            "token_entropy": trace.entropy.astype(np.float64),
        }

    def _discount(self, trace: Trace) -> float:
        """Return the discount rate: the share of evidence dropped for the least familiar input."""
        familiarity = self._traffic.familiarity if self._traffic and self.discounting else None
        if familiarity is None or not len(trace.input_features):
            return 0
        if trace.input_features.shape[1] != len(familiarity.centre):
            raise CheckFailed("the calibration was made for a model of another width")
        return float(discount_rate(familiarity.distance(trace.input_features).max()))

    def _pooled(self, scores: Mapping[str, Array], trace: Trace) -> dict[str, float]:
        among = said(trace.tokens)
        # The baselines keep their published definition: a mean, and for EUQ over the end too.
        support, against = np.concatenate([trace.released_weights[among], trace.end_weights]).T
        conflict, ignorance = belief.released(support, against, trace.features.shape[1])
        return pool(trace.tokens, scores, self.pooling, among) | {
            "released_conflict": float(conflict.mean()),
            "released_ignorance": float(ignorance.mean()),
            "token_entropy": float(scores["token_entropy"][among].mean()),
        }


def _array(packed: Mapping[str, Any]) -> Array:
    return unpack(packed).astype(np.float64)
