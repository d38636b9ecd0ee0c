"""The signals that come from the draft alone, and so with any detector."""

from collections.abc import Sequence

from guardrail.detectors.checkers.protocol import Check
from guardrail.detectors.contract import Declaration
from guardrail.detectors.inquiry import Inquiry
from guardrail.text.declining import declines
from guardrail.text.words import words

OF_THE_DRAFT = Declaration(
    signals=("answer_length", "checkable", "refusal"), unit_signals=("refusal",)
)


def draft_signals(inquiry: Inquiry) -> dict[str, float]:
    """By the draft's form and wording. A judge's verdicts replace the last two."""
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
