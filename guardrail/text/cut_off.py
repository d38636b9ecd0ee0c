"""What an answer that the length limit cut off can still say for or against a draft."""

from guardrail.text.reading import Reading, read, split
from guardrail.text.terms import CONTENT
from guardrail.text.working import announced


def usable(text: str, draft: Reading, question: str) -> str | None:
    """The text without a figure that may be half written; or None if it stops short of a result.

    The last step of an unfinished calculation is not its result, unless it is the draft's.
    """
    parts = split(text, draft.language)
    if len(parts) > 1 and text.rstrip()[-1:].isalnum():
        ending = [term for term in parts[-1].terms if term.kind in CONTENT][-1:]
        if any(term.value for term in ending) and not parts[-1].is_code:
            text = text[: parts.pop().start]
    if not draft.is_worked or announced(parts, draft.language):
        return text
    results = [term.value for part in draft.statements for term in part.terms if term.value]
    last = read(text, question, draft.language).statements[-1:]
    reached = (term.value for part in last for term in part.terms if term.value)
    return text if any(value.equals(each) for value in reached for each in results[-1:]) else None
