"""Stop an LLM application from serving answers that its model is probably making up."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from guardrail.errors import (
    AnswerWithheld,
    AuditError,
    CheckFailed,
    GuardrailError,
    InputError,
    ModelError,
    PolicyError,
)

if TYPE_CHECKING:
    from guardrail.decision import Decision
    from guardrail.detectors.base import Detector, Measurement, Perturber, Similarity
    from guardrail.guard import Guard
    from guardrail.inquiry import Inquiry
    from guardrail.model import Answer, Model, ToolCall, Usage
    from guardrail.policy import Policy
    from guardrail.request import Request

__all__ = [
    "Answer",
    "AnswerWithheld",
    "AuditError",
    "CheckFailed",
    "Decision",
    "Detector",
    "Guard",
    "GuardrailError",
    "InputError",
    "Inquiry",
    "Measurement",
    "Model",
    "ModelError",
    "Perturber",
    "Policy",
    "PolicyError",
    "Request",
    "Similarity",
    "ToolCall",
    "Usage",
]

# Imported on first use, so that `import guardrail` and `guardrail --help` cost next to nothing.
_HOMES = {
    "decision": ("Decision",),
    "detectors.base": ("Detector", "Measurement", "Perturber", "Similarity"),
    "guard": ("Guard",),
    "inquiry": ("Inquiry",),
    "model": ("Answer", "Model", "ToolCall", "Usage"),
    "policy": ("Policy",),
    "request": ("Request",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"guardrail.{module}"), name)
        raise AttributeError(f"module 'guardrail' has no attribute {name!r}")
