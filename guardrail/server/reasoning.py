"""Keep the reasoning behind tool calls, which some upstreams want back on the next turn.

Nobody has checked it, so the gateway withholds it from the caller, and puts it back into the
request itself.
"""

import hashlib
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from cachetools import LRUCache
from pydantic_core import from_json, to_json

from guardrail.values.answer import Answer, Piece
from guardrail.values.request import Message, Request, text_of

REASONING_FIELDS = (
    "reasoning_content",
    "reasoning",
    "reasoning_details",
    "reasoning_items",
    "thinking_blocks",
)
_MARKS = ("anthropic", "cache_control")


class ReasoningMemory:
    """The reasoning and signatures behind the latest tool calls, up to `most_bytes`."""

    def __init__(self, most_bytes: int = 64_000_000) -> None:
        self._turns: LRUCache[bytes, bytes] = LRUCache(most_bytes, getsizeof=len)

    def keep(self, scope: str, request: Request, answer: Answer | None) -> None:
        """Remember what led to the calls of a released answer. `scope` says whose they are."""
        match answer and answer.native:
            case {"choices": [{"message": {"tool_calls": [_, *_] as calls} as message}, *_]}:
                fields, signatures = reasoning_of(message), [c.get("extra_content") for c in calls]
                held = to_json([fields, signatures])
                if (fields or any(signatures)) and len(held) <= self._turns.maxsize:
                    keys = _keys(scope, [*request.messages, {**message, "role": "assistant"}])
                    self._turns[keys[len(request.messages)]] = held

    def restore(self, scope: str, request: Request) -> Request:
        """Put what is remembered back into the turns of a later request."""
        if not (self._turns and any("tool_calls" in message for message in request.messages)):
            return request
        messages = list(request.messages)
        for turn, key in _keys(scope, messages).items():
            if held := self._turns.get(key):
                messages[turn] = _restored(messages[turn], *from_json(held))
        return replace(request, messages=tuple(messages))


class LastDraft:
    """Stands in for a model that streams, in one request, and notes its last draft.

    The released answer is not enough: it has no reasoning once the words beside its calls are cut.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._draft: Answer | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    async def generate(self, request: Request) -> Answer:
        answer: Answer = await self._model.generate(request)
        if request.purpose == "draft":
            self._draft = answer
        return answer

    async def stream(self, request: Request) -> AsyncGenerator[Piece | Answer, None]:
        async with aclosing(self._model.stream(request)) as items:
            async for item in items:
                if isinstance(item, Answer):
                    self._draft = item
                yield item

    def behind(self, released: Answer | None) -> Answer | None:
        """Return the model's own reply that made a released answer's calls."""
        if released and not released.native and self._draft:
            return self._draft if self._draft.tool_calls == released.tool_calls else None
        return released


def reasoning_of(message: Mapping[str, Any]) -> dict[str, Any]:
    """A message's reasoning, under whichever names its provider uses."""
    fields = {key: message[key] for key in REASONING_FIELDS if message.get(key) is not None}
    if isinstance(content := message.get("content"), list):
        blocks = [part for part in content if "thinking" in str(part.get("type"))]
        return fields | ({"thinking_parts": blocks} if blocks else {})
    return fields


def _restored(message: Message, fields: dict[str, Any], signatures: list[Any]) -> Message:
    calls = [
        {"extra_content": signature, **call} if signature else call
        for call, signature in zip(message["tool_calls"], signatures, strict=True)
    ]
    restored = {**message, "tool_calls": calls}
    if blocks := fields.pop("thinking_parts", None):
        text = text_of(message)
        restored["content"] = [*blocks, *([{"type": "text", "text": text}] if text else [])]
    return restored | fields  # a client that streamed sentences has it after them, out of place


def _keys(scope: str, messages: Sequence[Message]) -> dict[int, bytes]:
    """A key for each turn with tool calls, which covers the conversation that led to it.

    Some servers number their calls from 0, so an id alone could leak another caller's reasoning.
    """
    digest, keys = hashlib.sha256(to_json(scope)), {}
    for turn, message in enumerate(messages):
        calls = message.get("tool_calls")
        if message["role"] != "assistant":
            digest.update(to_json(_shown(message.get("content"))))
        elif isinstance(calls, list) and all(isinstance(call, dict) for call in calls):
            digest.update(to_json([call.get("id") for call in calls]))
            keys[turn] = digest.digest()
    return keys


def _shown(content: object) -> object:
    """All of a message's content but its cache marks, which move from turn to turn."""
    if not isinstance(content, list):
        return [content]
    parts = ({key: v for key, v in part.items() if key not in _MARKS} for part in content)
    return [part["text"] if part.get("type") == "text" else part for part in parts]
