"""Read and replace the question in a chain's input and the answer in its output."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from typing import Any

from langchain_core.documents import Document
from langchain_core.messages import (
    BaseMessage,
    HumanMessage,
    convert_to_messages,
    message_chunk_to_message,
)
from langchain_core.prompt_values import ChatPromptValue, PromptValue
from langchain_core.prompts import BasePromptTemplate
from langchain_core.runnables import AddableDict, Runnable, RunnableSequence
from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from guardrail.base.errors import InputError, PolicyError, unknown
from guardrail.values.answer import Answer
from guardrail.values.request import Request

from .messages import read, reworded
from .params import fits
from .runnables import unbind

_USUAL_KEYS = ("question", "input", "query", "messages")


class ChainInput:
    """What a chain was called with, and the question in it."""

    def __init__(self, whole: Any, key: str | None) -> None:
        self.whole = self._question = whole
        self._key: str | None = None
        if isinstance(whole, Mapping):
            self._key = _question_key(list(whole), key)
            # Copy its lists, which the caller may change before monitor mode probes.
            self._fields = {k: list(v) if isinstance(v, list) else v for k, v in whole.items()}
            self._question = self._fields[self._key]
        self.messages = _as_messages(self._question)

    def reworded(self, draft: Request, probe: Request) -> Any:
        """Return the input in its original shape, with the probe's question substituted."""
        value = self._question
        messages = reworded(self.messages, draft, probe)
        match value:
            case str():
                value = probe.prompt
            case BaseMessage():
                value = messages[0]
            case PromptValue():
                value = ChatPromptValue(messages=messages)
            case _ if _is_content(value):
                value = messages[0].content
            case _:
                value = list(map(_in_shape, value, self.messages, messages))
        return value if self._key is None else self._fields | {self._key: value}


def check_input_key(chain: Runnable[Any, Any], key: str | None) -> None:
    """Validate `input_key` early if the chain starts with a prompt, whose keys are known."""
    first = unbind(chain)[0]
    first = first.first if isinstance(first, RunnableSequence) else first
    if isinstance(first, BasePromptTemplate):
        optional = [name for name in first.optional_variables if name in (key, *_USUAL_KEYS)]
        try:
            _question_key([*first.input_variables, *optional], key)
        except InputError as error:
            raise PolicyError(str(error)) from None


def read_output(output: Any, key: str | None) -> Answer:
    """Convert a chain's output to an `Answer`. Anything but text or a message becomes JSON."""
    value = answer_in(output, key)
    if isinstance(value, BaseMessage):
        return replace(read(value), native=output)
    if not isinstance(value, str):
        value = "" if value is None else json.dumps(_plain(value), ensure_ascii=False)
    return Answer(str(value), native=output)


def parsed_like(value: Any, mended: str, request: Request) -> Any:
    """Parse mended JSON as the type of the draft's `value`, or return `None` if it does not fit."""
    draft = read_output(value, None).text
    schemas = [tool["function"].get("parameters", {}) for tool in request.params.get("tools", ())]
    with suppress(ValueError, TypeError):
        kind: Any = list[type(value[0])] if isinstance(value, list) and value else type(value)  # type: ignore[misc]
        parse = TypeAdapter(kind).validate_json
        # The type must be all that there is to know, and a tool's schema must still hold.
        if parse(draft) == value and all(fits(mended, s) for s in schemas if fits(draft, s)):
            return parse(mended)
    return None


def answer_in(output: Any, key: str | None) -> Any:
    if key is None:
        return output
    if not isinstance(output, Mapping) or key not in output:
        # The keys are not listed: a model may have written them.
        raise PolicyError(f'output_key is "{key}", but the chain\'s output has no such key')
    return output[key]


def answer_in_chunk(chunk: Any, key: str | None) -> Any:
    """Return the answer's part of a chunk, or `None` if the chunk has only other keys."""
    if key is None:
        return chunk
    return chunk.get(key) if isinstance(chunk, Mapping) else None


def with_answer(chunk: Any, key: str | None, answer: Any) -> Any:
    return answer if key is None else AddableDict({**chunk, key: answer})


def added_up(chunks: Sequence[Any]) -> Any:
    """Sum a stream's chunks. As in LangChain, one that cannot be added replaces the total."""

    def add(total: Any, chunk: Any) -> Any:
        try:
            return total + chunk
        except TypeError:
            return chunk

    def whole(value: Any) -> Any:
        return message_chunk_to_message(value) if isinstance(value, BaseMessage) else value

    total = reduce(add, chunks) if chunks else None
    return {k: whole(v) for k, v in total.items()} if isinstance(total, dict) else whole(total)


def without_draft(output: Mapping[str, Any], given: Any) -> dict[str, Any]:
    """Set all but passed-through inputs and documents to `None`, as it may leak the draft."""
    inputs = given if isinstance(given, Mapping) else dict.fromkeys(output, given)

    def is_safe(key: str, value: Any) -> bool:
        is_documents = isinstance(value, list) and all(isinstance(v, Document) for v in value)
        return is_documents or value is inputs.get(key)

    return {key: value if is_safe(key, value) else None for key, value in output.items()}


def _question_key(keys: Sequence[str], key: str | None) -> str:
    if key is not None:
        if key not in keys:
            raise InputError(unknown("input_key", key, keys))
        return key
    candidates = keys if len(keys) == 1 else [name for name in keys if name in _USUAL_KEYS]
    if len(candidates) != 1:
        raise InputError(
            f"which of the keys {list(keys)} holds the question? "
            'Say so: guarded(chain, policy, input_key="...").'
        )
    return candidates[0]


def _as_messages(value: Any) -> list[BaseMessage]:
    if isinstance(value, PromptValue):
        return value.to_messages()
    if isinstance(value, str) or _is_content(value):
        return [HumanMessage(value)]
    try:
        if isinstance(value, BaseMessage | list | tuple):
            return convert_to_messages([value] if isinstance(value, BaseMessage) else value)
    except (ValueError, NotImplementedError):
        pass
    raise InputError(
        f"the question must be text, a message or a list of messages, not {type(value).__name__}"
    )


def _is_content(value: Any) -> bool:
    """Whether this is one message's list of text and image blocks."""
    return isinstance(value, list) and all(
        isinstance(block, dict) and "type" in block and "content" not in block for block in value
    )


def _in_shape(given: Any, before: BaseMessage, after: BaseMessage) -> Any:
    """Return the reworded message in the caller's form, as a chain may index into it."""
    if after is before:
        return given
    match given:
        case str():
            return after.content
        case (role, _):
            return role, after.content
        case dict():
            return given | {"content": after.content}
    return after


def _plain(value: Any) -> Any:
    if isinstance(value, BaseMessage):  # its id and metadata would differ in every probe
        return replace(read(value), text=str(value.text)).content
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return to_jsonable_python(value, fallback=str)
