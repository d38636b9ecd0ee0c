"""The signals that need no call: those of the draft alone, and whether there is a context."""

from collections.abc import Iterable, Sequence

from guardrail.checkers.protocol import Check
from guardrail.detectors.contract import Declaration
from guardrail.inquiry import Inquiry
from guardrail.text.declining import declines
from guardrail.text.question import asks, locate
from guardrail.text.words import words
from guardrail.values.request import Request
from guardrail.values.sources import INSTRUCTIONS, USER, Source

OF_THE_DRAFT = Declaration(
    signals=("answer_length", "checkable", "refusal"), unit_signals=("refusal",)
)


def draft_signals(inquiry: Inquiry) -> dict[str, float]:
    """Compute the signals that need no call. A judge overrides `checkable` and `refusal`."""
    draft = inquiry.draft
    return {
        "answer_length": float(len(words(draft.said))),
        "checkable": float(len(inquiry.reading.statements)),
        "refusal": float(draft.refused or declines(draft.said) == 1),
    }


def judged_signals(inquiry: Inquiry, checks: Sequence[Check]) -> dict[str, float]:
    """`checkable` and `refusal`, if a judge made any of these checks."""
    judged = next((check for check in checks if check.declines is not None), None)
    if judged is None:
        return {}
    return {
        "checkable": sum(finding.claims for finding in judged.findings.values()),
        "refusal": float(inquiry.draft.refused or bool(judged.declines)),
    }


HAS_CONTEXT = "has_context"
"""The signal, 0 or 1. It comes with any detector that reads the context."""
_LONGEST_PERSONA = 12  # words, as in "You are a helpful assistant. Answer briefly."
_LONGEST_ASKING = 1000  # characters


def has_given_context(request: Request) -> bool:
    """Whether it has named passages or tool results. If not, its messages may still hold facts.

    A search or a tool that found nothing is a context: no answer can have come from it.
    """
    roles = {message["role"] for message in request.messages}
    return request.context is not None or not roles.isdisjoint({"tool", "function"})


def seems_to_hold_facts(sources: Iterable[Source]) -> bool:
    """Guess, without a judge, whether the sources hold more than a short persona and questions."""
    for source in sources:
        text = source.body.strip()
        if source.speaker == "documents":
            return True
        if source.speaker == INSTRUCTIONS:
            opening = text[:_LONGEST_ASKING]
            if any(map(str.isdigit, opening)) or len(words(opening)) > _LONGEST_PERSONA:
                return True
        elif source.speaker == USER and text:
            if len(text) > _LONGEST_ASKING or text[locate(text)] != text:
                return True
            if any(map(str.isdigit, text)) and not asks(text):
                return True
    return False
