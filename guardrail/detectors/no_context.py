"""Tell a request that has no sources from one whose sources say nothing."""

from guardrail.text.acts import is_question
from guardrail.text.question import locate
from guardrail.text.words import words
from guardrail.values.request import Request

_LONGEST_PERSONA = 12  # words, as in "You are a helpful assistant. Answer briefly."


def lacks_context(request: Request) -> bool:
    """Whether the model was left to its own knowledge.

    A search or a tool that found nothing is a context: no answer can have come from it.
    """
    roles = {message["role"] for message in request.messages}
    if request.context is not None or roles & {"tool", "function"}:
        return False
    instructions = request.system_prompt
    if len(words(instructions)) > _LONGEST_PERSONA or any(map(str.isdigit, instructions)):
        return False
    return all(text in instructions or _only_asks(text) for text in request.passages)


def _only_asks(turn: str) -> bool:
    return turn[locate(turn)].strip() == turn.strip() and is_question(turn)
