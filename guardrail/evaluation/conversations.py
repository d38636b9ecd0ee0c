"""Read the messages in a row, as OpenAI, LangChain or Ragas write them."""

from collections.abc import Mapping, Sequence
from typing import Any

from guardrail.base.errors import InputError
from guardrail.values.request import Message, Request, text_of

_ROLES = {"human": "user", "ai": "assistant", "system": "system", "tool": "tool"}


def as_message(value: object) -> object:
    """In OpenAI's format, if it is a message in LangChain's or Ragas's. Else as it is."""
    match value:
        case {"role": _}:
            return value
        case {"kwargs": {"content": _} as inner}:
            return as_message(inner)
        case {"type": kind, "data": {"content": content}}:
            return as_message({"type": kind, "content": content})
        case {"type": str(kind), "content": content} if kind in _ROLES:
            return {"role": _ROLES[kind], "content": content}
    return value


def is_message(value: object) -> bool:
    return isinstance(message := as_message(value), Mapping) and "role" in message


def is_conversation(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(map(is_message, value))


def checked(turns: object) -> list[Message]:
    if not isinstance(turns, list | tuple):
        raise ValueError('write a list of messages, as in [{"role": "user", "content": "..."}]')
    messages: list[Any] = [*map(as_message, turns)]
    try:
        return [*Request.of(messages).messages] if messages else []
    except InputError as error:
        raise ValueError(str(error)) from None


def said(value: object) -> object:
    """The text of a message, or of a conversation's last. Anything else stays as it is."""
    if is_message(value):
        value = [value]
    return text_of(checked(value)[-1]) if is_conversation(value) else value


def prompt_of(messages: Sequence[Message]) -> str:
    """The last user message; or, as some evaluations have none, the last message."""
    asked = [message for message in messages if message["role"] == "user"] or messages
    return text_of(asked[-1])
