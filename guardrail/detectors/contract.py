"""The contract between a detector and the guard: what it needs, and what it gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from guardrail.base.options import Options
from guardrail.inquiry import Inquiry, Probing
from guardrail.values.answer import Answer
from guardrail.values.model import ModelSpec
from guardrail.values.scores import PartScore, TokenScore

SIGNAL_VERSION = 3
"""Rises when the same evidence would give another signal value; calibrations are tied to it."""


class Declaration(Options):
    """What a detector gives and needs. The guard validates a policy and plans its calls by it.

    A policy does not load if two detectors declare one signal, or one declares `answer_length`.
    """

    signals: tuple[str, ...]
    """The signals that it may give. To give any other but `judged_signals` fails the check."""
    unit_signals: tuple[str, ...] = ()
    """Those that run from 0 to 1, so that a threshold outside that range does not load."""
    part_signals: tuple[str, ...] = ()
    """Those that it also scores for each part of the draft."""
    probing: Probing | None = None
    """The probes that it will need, so that they can be sent in parallel with the draft."""
    draft_params: Mapping[str, Any] = {}
    """Settings that the draft's request needs, such as logprobs."""
    needs_trace: bool = False
    """It reads the output head, and so works on white-box models only."""
    reads_context: bool = False
    """It checks against what the model was shown. The policy then has the signal `has_context`."""
    asks_aside: bool = False
    """It puts questions of its own to the model, with `Inquiry.aside`. A chain refuses that."""
    other_models: tuple[ModelSpec, ...] = ()
    """Models of its own that it puts questions to, in the same way."""
    judged_signals: tuple[str, ...] = ()
    """Those that come from a judge: one of `other_models`, or else the drafting model."""

    @property
    def makes_calls(self) -> bool:
        """Whether measuring may call any model."""
        return bool(self.probing or self.asks_aside or self.other_models or self.judged_signals)

    @property
    def asks_drafting_model_to_judge(self) -> bool:
        """Whether its judge is the model that wrote the draft."""
        return bool(self.judged_signals) and not self.other_models


@dataclass(frozen=True)
class Measurement:
    """A detector's signals (higher is worse), and where in the draft they come from."""

    signals: Mapping[str, float]
    """The value of each signal, by its name."""
    tokens: tuple[TokenScore, ...] = ()
    """Scores for the draft's tokens, which the console shades."""
    parts: tuple[PartScore, ...] = ()
    """Scores for the draft's parts, by which `trim` cuts."""


class Detector(Protocol):
    """Measures a draft, and gives signals for a policy's rules to read.

    Its options in the policy are its constructor's keyword arguments. It may have
    `async prepare()`, for slow set-up that the deadline should not cover.
    """

    @property
    def signals(self) -> Sequence[str]:
        """The names of its signals. One with more to declare has a `declaration` in its place."""
        ...

    async def measure(self, inquiry: Inquiry) -> Measurement:
        """Measure one draft.

        Args:
            inquiry: The request and the draft, and the way to ask for probes.

        Returns:
            The signals, of which it may leave some out.

        Raises:
            CheckFailed: It cannot measure this draft. The policy's `on_error` then applies.
        """
        ...


def declaration_of(detector: Any) -> Declaration:
    """Return a detector's `declaration`, or one of its `signals` if it needs nothing else."""
    if isinstance(declaration := getattr(detector, "declaration", None), Declaration):
        return declaration
    if [name for name in Declaration.model_fields if hasattr(detector, name)] != ["signals"]:
        raise TypeError(
            f"{type(detector).__name__} must say what it gives and needs in one attribute, as in "
            '`declaration = Declaration(signals=("my_signal",))`'
        )
    return Declaration(signals=detector.signals)


@runtime_checkable
class Fitted(Protocol):
    """A detector that can use what a calibration learned for it."""

    def fitted(self, state: Mapping[str, Any]) -> Detector: ...


@runtime_checkable
class Fittable(Fitted, Protocol):
    """A detector that learns what ordinary traffic looks like."""

    def fit(self, drafts: Sequence[Answer]) -> dict[str, Any]:
        """Return JSON data for the calibration file."""
        ...
