"""The signals that come from reading the draft alone, and so with any detector."""

from guardrail.detectors.contract import Declaration
from guardrail.detectors.inquiry import Inquiry
from guardrail.text.declining import declining
from guardrail.text.words import words

OF_THE_DRAFT = Declaration(
    signals=("answer_length", "checkable", "refusal"), unit_signals=("refusal",)
)


def draft_signals(inquiry: Inquiry) -> dict[str, float]:
    draft = inquiry.draft
    return {
        "answer_length": float(len(words(draft.said))),
        "checkable": float(len(inquiry.reading.statements)),
        "refusal": float(draft.refused or declining(inquiry.reading) == 1),
    }
