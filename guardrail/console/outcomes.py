"""What the caller got, and how that differs from the draft."""

from guardrail.audit import Entry
from guardrail.audit.review import outcome
from guardrail.console.formats import plural

_AFTER_REVIEW = {
    "pending": "a holding message, until a reviewer decides",
    "approved": "the draft, once a reviewer had approved it",
    "trimmed": "the draft, without the parts that a reviewer marked",
    "corrected": "a reviewer's correction",
    "rejected": "a reviewer rejected the draft",
    "unfinished": "not known: the request is still running, or its process died",
}


def outcome_in_words(entry: Entry) -> str:
    decision, got, answer = entry.decision, outcome(entry), entry.final.answer
    if got.status in _AFTER_REVIEW:
        return _AFTER_REVIEW[got.status]
    if decision.unchecked == "cancelled":
        return "the caller left before the end"
    if answer is None:
        return "the model gave no draft"
    if decision.mode != "enforce":
        return f"{decision.mode} mode serves the draft, whatever the action"
    if not got.released:
        is_own = got.text == answer.said.strip()
        return "the draft's own refusal, as an abstention" if is_own else "the draft was withheld"
    draft = "the stronger model's draft" if entry.escalation else "the draft"
    if decision.removed:
        return f"{draft} without {plural(len(decision.removed), 'part')}"
    return f"{draft}, with a caveat" if decision.message else draft
