"""Tell a request that has no sources from one whose sources say nothing."""

from guardrail.text.asking import Wish, wish
from guardrail.text.question import locate
from guardrail.text.words import words
from guardrail.values.request import Request

HAS_CONTEXT = "has_context"
"""The signal, 0 or 1. It comes with any detector that reads the context, and costs no run of it."""
_LONGEST_PERSONA = 12  # words, as in "You are a helpful assistant. Answer briefly."
_LONGEST_ASKING = 1000  # characters


def has_context(request: Request) -> bool:
    """Whether the model had more to go on than its own knowledge.

    A search or a tool that found nothing is a context: no answer can have come from it.
    """
    roles = {message["role"] for message in request.messages}
    if request.context is not None or roles & {"tool", "function"}:
        return True
    if any(len(text) > _LONGEST_ASKING for text in request.passages):
        return True
    instructions = request.system_prompt
    if len(words(instructions)) > _LONGEST_PERSONA or any(map(str.isdigit, instructions)):
        return True
    return not all(text in instructions or _only_asks(text) for text in request.passages)


def _only_asks(turn: str) -> bool:
    is_one_sentence = turn[locate(turn)].strip() == turn.strip()
    return is_one_sentence and wish(turn) is not Wish.UNSTATED
