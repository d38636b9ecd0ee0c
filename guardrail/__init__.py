"""Middleware that stops an LLM application from serving hallucinations."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from guardrail.base.errors import (
    AuditError,
    CheckFailed,
    GuardrailError,
    InputError,
    ModelError,
    PolicyError,
)

if TYPE_CHECKING:
    from guardrail.detectors.contract import Declaration, Detector, Measurement
    from guardrail.detectors.probing import Perturber, Similarity
    from guardrail.guard import Guard
    from guardrail.inquiry import Inquiry
    from guardrail.policy import Policy
    from guardrail.values.answer import Answer, Piece, ToolCall, Usage
    from guardrail.values.decision import AnswerWithheld, Citation, Decision
    from guardrail.values.model import Model
    from guardrail.values.request import Request

__all__ = [
    "Answer",
    "AnswerWithheld",
    "AuditError",
    "CheckFailed",
    "Citation",
    "Decision",
    "Declaration",
    "Detector",
    "Guard",
    "GuardrailError",
    "InputError",
    "Inquiry",
    "Measurement",
    "Model",
    "ModelError",
    "Perturber",
    "Piece",
    "Policy",
    "PolicyError",
    "Request",
    "Similarity",
    "ToolCall",
    "Usage",
]

# Imported on first use, so that `import guardrail` and `guardrail --help` cost next to nothing.
_HOMES = {
    "values.decision": ("AnswerWithheld", "Citation", "Decision"),
    "detectors.contract": ("Declaration", "Detector", "Measurement"),
    "detectors.probing": ("Perturber", "Similarity"),
    "guard": ("Guard",),
    "inquiry": ("Inquiry",),
    "values.answer": ("Answer", "Piece", "ToolCall", "Usage"),
    "values.model": ("Model",),
    "policy": ("Policy",),
    "values.request": ("Request",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"guardrail.{module}"), name)
        raise AttributeError(f"module 'guardrail' has no attribute {name!r}")
