"""Tell a request that has no sources from one whose sources say nothing."""

from collections.abc import Iterable

from guardrail.text.question import asks, locate
from guardrail.text.words import words
from guardrail.values.request import Request
from guardrail.values.sources import INSTRUCTIONS, USER, Source

HAS_CONTEXT = "has_context"
"""The signal, 0 or 1. It comes with any detector that reads the context."""
_LONGEST_PERSONA = 12  # words, as in "You are a helpful assistant. Answer briefly."
_LONGEST_ASKING = 1000  # characters


def has_context(request: Request) -> bool | None:
    """Whether the model had more to go on than its own knowledge; None if the form does not show.

    A search or a tool that found nothing is a context: no answer can have come from it.
    """
    roles = {message["role"] for message in request.messages}
    if request.context is not None or roles & {"tool", "function"}:
        return True
    return None if request.passages or any(each.media for each in request.sources) else False


def seems_to_hold_facts(sources: Iterable[Source]) -> bool:
    """The guess of a checker that cannot read: is there more than a short persona and questions?"""
    for source in sources:
        text = source.text.strip()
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
