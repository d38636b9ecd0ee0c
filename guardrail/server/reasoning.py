"""The reasoning behind a tool call, which some upstreams want back on the loop's next turn.

Nobody has checked it, so the gateway keeps it from the caller, and puts it back itself.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic_core import from_json, to_json

from guardrail.guard import Ruling
from guardrail.values.request import Message, Request, text_of

FIELDS = (
    "reasoning_content",
    "reasoning",
    "reasoning_details",
    "reasoning_items",
    "thinking_blocks",
)


def of(message: Mapping[str, Any]) -> dict[str, Any]:
    """A message's reasoning, under whichever names its provider uses."""
    fields = {key: message[key] for key in FIELDS if message.get(key) is not None}
    if isinstance(content := message.get("content"), list):
        blocks = [part for part in content if "thinking" in str(part.get("type"))]
        return fields | ({"thinking_parts": blocks} if blocks else {})
    return fields


class ReasoningMemory:
    """The latest turns' reasoning and signatures, up to ``most_bytes`` of them."""

    def __init__(self, most_bytes: int = 64_000_000) -> None:
        self._room = most_bytes
        self._turns: OrderedDict[bytes, bytes] = OrderedDict()

    def keep(self, scope: str, request: Request, ruling: Ruling) -> None:
        match ruling.answer and ruling.answer.native:
            case {"choices": [{"message": {"tool_calls": [_, *_] as calls} as message}, *_]}:
                signatures = [call.get("extra_content") for call in calls]
                if (fields := of(message)) or any(signatures):
                    key = _keys(scope, [*request.messages, {**message, "role": "assistant"}])
                    self._store(key[len(request.messages)], to_json([fields, signatures]))

    def restore(self, scope: str, request: Request) -> Request:
        if not (self._turns and any("tool_calls" in message for message in request.messages)):
            return request
        messages = list(request.messages)
        for turn, key in _keys(scope, messages).items():
            if key in self._turns:
                self._turns.move_to_end(key)
                messages[turn] = _restored(messages[turn], *from_json(self._turns[key]))
        return replace(request, messages=tuple(messages))

    def _store(self, key: bytes, held: bytes) -> None:
        self._room += len(self._turns.pop(key, b"")) - len(held)
        self._turns[key] = held
        while self._room < 0:
            self._room += len(self._turns.popitem(last=False)[1])


def _restored(message: Message, fields: dict[str, Any], signatures: list[Any]) -> Message:
    calls = [
        {"extra_content": signature, **call} if signature else call
        for call, signature in zip(message["tool_calls"], signatures, strict=True)
    ]
    restored = {**message, "tool_calls": calls}
    if blocks := fields.pop("thinking_parts", None):
        text = text_of(message)
        restored["content"] = [*blocks, *([{"type": "text", "text": text}] if text else [])]
    return restored | {key: value for key, value in fields.items() if not message.get(key)}


def _keys(scope: str, messages: Sequence[Message]) -> dict[int, bytes]:
    """A key for each turn with tool calls, which covers the conversation that led to it.

    Some servers number their calls from 0, so an id alone would give one caller another's thoughts.
    """
    digest, keys = hashlib.sha256(to_json(scope)), {}
    for turn, message in enumerate(messages):
        calls = message.get("tool_calls")
        if message["role"] != "assistant":
            digest.update(to_json(text_of(message)))
        elif isinstance(calls, list) and all(isinstance(call, dict) for call in calls):
            digest.update(to_json([call.get("id") for call in calls]))
            keys[turn] = digest.digest()
    return keys
