"""The contract between a detector and the guard: what it needs, and what it gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, runtime_checkable

from guardrail.base.options import Options
from guardrail.detectors.inquiry import Inquiry, Probing
from guardrail.values.answer import Answer
from guardrail.values.model_spec import ModelSpec
from guardrail.values.scores import PartScore, TokenScore

SIGNAL_VERSION = 3
"""Rises when the same evidence would give another signal value; calibrations are tied to it."""


class Declaration(Options):
    """All that the guard knows of a detector before it measures."""

    signals: tuple[str, ...]
    """The signals that it may give. To give any other but ``judged_signals`` fails the check."""
    unit_signals: tuple[str, ...] = ()
    """Those that run from 0 to 1, so that a threshold outside that range does not load."""
    part_signals: tuple[str, ...] = ()
    """Those that it also scores for each part of the draft."""
    probing: Probing | None = None
    """The probes that it will want, so that they can be sent beside the draft."""
    draft_params: Mapping[str, Any] = {}
    """Settings that the draft's request needs, such as logprobs."""
    needs_trace: bool = False
    """It reads the output head, and so works on white-box models only."""
    reads_context: bool = False
    """It checks against what the model was shown. The policy then has the signal `has_context`."""
    asks_aside: bool = False
    """It puts questions of its own to the model, through ``Inquiry.aside``."""
    other_models: tuple[ModelSpec, ...] = ()
    """Models of its own that it puts questions to, in the same way."""
    judged_signals: tuple[str, ...] = ()
    """Those that come from a judge: one of ``other_models``, or else the drafting model."""

    @property
    def makes_calls(self) -> bool:
        return bool(self.probing or self.asks_aside or self.other_models or self.judged_signals)

    @property
    def asks_drafting_model_to_judge(self) -> bool:
        return bool(self.judged_signals) and not self.other_models


@dataclass(frozen=True)
class Measurement:
    """A detector's signals (higher is worse), and where in the draft they come from."""

    signals: Mapping[str, float]
    tokens: tuple[TokenScore, ...] = ()
    parts: tuple[PartScore, ...] = ()


@runtime_checkable
class Detector(Protocol):
    """Measures a draft. Its options in the policy are its constructor's keyword arguments.

    It may have ``async prepare()``, for slow set-up that the deadline should not cover.
    """

    @property
    def signals(self) -> Sequence[str]: ...

    async def measure(self, inquiry: Inquiry) -> Measurement: ...


@runtime_checkable
class DeclaringDetector(Protocol):
    """A detector with more to say than the names of its signals."""

    @property
    def declaration(self) -> Declaration: ...

    async def measure(self, inquiry: Inquiry) -> Measurement: ...


AnyDetector: TypeAlias = Detector | DeclaringDetector


def declaration_of(detector: AnyDetector) -> Declaration:
    """Its declaration; or one that is made of its attributes of the same names, and defaults."""
    declared: Declaration | None = getattr(detector, "declaration", None)
    return declared or Declaration.model_validate(detector, from_attributes=True)


@runtime_checkable
class Fitted(Protocol):
    """A detector that can use what a calibration learned for it."""

    def fitted(self, state: Mapping[str, Any]) -> AnyDetector: ...


@runtime_checkable
class Fittable(Fitted, Protocol):
    """A detector that learns what ordinary traffic looks like."""

    def fit(self, drafts: Sequence[Answer]) -> dict[str, Any]:
        """Return JSON data for the calibration file."""
        ...
