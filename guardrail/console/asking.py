"""A stored request, taken apart so that its question can come first."""

from collections.abc import Sequence
from dataclasses import dataclass

from guardrail.audit import Entry
from guardrail.values.request import Message


@dataclass(frozen=True)
class Asked:
    question: str
    message: str
    """The last user message without its passages, if that is more than the question."""
    passages: Sequence[str] | None
    """In the order in which quotes number them. None if no passage was named or quoted."""
    instructions: str
    earlier: Sequence[Message]
    later: Sequence[Message]
    """Tool calls, and their results."""


def asked(entry: Entry) -> Asked:
    request, messages = entry.request, entry.messages
    message = request.prompt
    for passage in entry.context or ():
        if passage.strip() not in request.question:
            message = message.replace(passage.strip(), "", 1)
    question = request.question.strip() or message.strip()
    quotes = (quote for part in (*entry.parts, *entry.final.parts) for quote in part.quotes)
    has_passages = entry.context is not None or any(q.origin.startswith("passage") for q in quotes)
    turn = max(
        (n for n, each in enumerate(messages) if each["role"] == "user"), default=len(messages)
    )
    return Asked(
        question,
        "" if message.strip() == question else message.strip(),
        request.passages if has_passages else None,
        request.system_prompt,
        [each for each in messages[:turn] if each["role"] not in ("system", "developer")],
        messages[turn + 1 :],
    )
