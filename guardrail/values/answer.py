"""A model's reply to a request: its text, tool calls and usage, and a local model's trace."""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any
from uuid import uuid4

import numpy as np
from numpy.typing import NDArray

from guardrail.text.reasoning import with_reasoning_closed, without_reasoning
from guardrail.text.words import well_formed
from guardrail.values.request import Message, Request


@dataclass(frozen=True)
class Usage:
    """Token counts, as far as the model reports them. Two can be added with `+`.

    Attributes:
        input_tokens: The tokens of the prompt.
        output_tokens: The tokens that the model wrote, its reasoning included.
        cached_tokens: Those of the input tokens that the provider read from its cache.
        cache_write_tokens: Those of the input tokens that it wrote to its cache.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0

    def __add__(self, other: Usage) -> Usage:
        return Usage(**{name: count + getattr(other, name) for name, count in vars(self).items()})


@dataclass(frozen=True)
class ToolCall:
    """A model's request to run a tool.

    Attributes:
        name: The tool's name.
        arguments: JSON text, as the model wrote it.
        id: The provider's id, which the tool's result refers to.
    """

    name: str
    arguments: str
    id: str = ""


@dataclass(frozen=True)
class Answer:
    """A model's reply to one request.

    Attributes:
        text: What the model wrote, with any thinking in its tags.
        finish_reason: Why it stopped, in OpenAI's words, such as `stop` or `length`.
        usage: The tokens that the call used.
        tool_calls: The tools that it asks to run.
        refused: Whether the provider marked the reply as a refusal, or filtered it.
        top_logprobs: For each token, the likeliest candidates, if they were asked for.
        trace: What a white-box model's output head saw.
        notes: Remarks for the decision, such as a parameter that the provider would not take.
        calls: How many requests to the provider it took.
        request: What the model was really asked, if a chain built the prompt. The log keeps it.
        native: The library's own reply, which is handed back on release and never stored.
        token_logprobs: Each written token's text and log probability, if they were asked for.
    """

    text: str
    finish_reason: str = "stop"
    usage: Usage = Usage()
    tool_calls: tuple[ToolCall, ...] = ()
    refused: bool = False
    top_logprobs: tuple[Mapping[str, float], ...] = ()
    trace: Trace | None = field(default=None, repr=False)
    notes: tuple[str, ...] = ()
    calls: int = 1
    request: Request | None = field(default=None, repr=False)
    native: Any = field(default=None, repr=False, compare=False)
    token_logprobs: tuple[tuple[str, float], ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", well_formed(self.text))

    @property
    def content(self) -> str:
        """The text, and any tool calls as JSON. The offsets of parts count from its start."""
        if not self.tool_calls:
            return self.text
        calls = [{call.name: _parsed(call.arguments)} for call in self.tool_calls]
        as_json = json.dumps(calls if len(calls) > 1 else calls[0], ensure_ascii=False)
        text = with_reasoning_closed(self.text)
        return well_formed(f"{text}\n{as_json}" if text.strip() else as_json)

    @property
    def said(self) -> str:
        """The content without a reasoning model's thinking. This is the text that is compared."""
        return without_reasoning(self.content)

    @property
    def is_empty(self) -> bool:
        """Whether it has no text, tool call or refusal. Thinking does not count."""
        return not (self.refused or self.said.strip())

    def as_message(self) -> Message:
        """Return the answer as the assistant's turn in a further request to the same model.

        It keeps the reasoning and signatures that providers want back. Every call has an id.
        """
        message: Message = {"role": "assistant", "content": self.text}
        match self.native:
            case {"anthropic": {"content": blocks}}:
                message["anthropic"] = {"content": blocks}
            case {"choices": [{"message": dict(own)}, *_]}:
                message |= {key: value for key, value in own.items() if value}
        if self.tool_calls:
            given = message.get("tool_calls") or [
                {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
            ids = (call.id or f"call_{uuid4().hex[:24]}" for call in self.tool_calls)
            message["tool_calls"] = [c | {"id": id} for c, id in zip(given, ids, strict=True)]
        return message

    def showing(self, text: str) -> Answer:
        """Replace the text by what may be shown.

        Args:
            text: The text to show.

        Returns:
            The answer with that text, and without anything that could spell out the old one.
        """
        if text == self.text:
            return self
        return replace(self, text=text, native=None, top_logprobs=(), token_logprobs=(), trace=None)


@dataclass(frozen=True)
class Piece:
    """The next stretch of a reply, which a model yields as it streams, before the whole `Answer`.

    Attributes:
        text: The new text. It is empty if `native` holds something else, such as a tool call.
        native: The library's own chunk. Only monitor mode passes it on.
        request: In the first piece, what the model was really asked, if a chain built the prompt.
        top_logprobs: As in an `Answer`, for the tokens of this piece.
        token_logprobs: As in an `Answer`, for the tokens of this piece.
    """

    text: str
    native: Any = field(default=None, repr=False, compare=False)
    request: Request | None = field(default=None, repr=False)
    top_logprobs: tuple[Mapping[str, float], ...] = field(default=(), repr=False)
    token_logprobs: tuple[tuple[str, float], ...] = field(default=(), repr=False)


def is_structured(request: Request, draft: Answer | None) -> bool:
    """Whether a program reads the answer, so that no words can be added or cut."""
    return request.wants_json or bool(draft and draft.tool_calls)


def _parsed(arguments: str) -> Any:
    try:
        return json.loads(arguments, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError):
        return arguments


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a repeated key would hide its first value from the check")
    return found


Floats = NDArray[np.float32]


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """What the output head saw at each of a draft's T tokens, for features of width d.

    It depends on no calibration, so a recorded trace can be scored again under any. It has no
    `repr` of its own, because it holds the draft's text.
    """

    tokens: tuple[str, ...]
    """The text that each token adds to the draft."""
    features: Floats
    """(T, d): what entered the output head."""
    frame_weight: Floats
    """(T, 2, d): the head's rows for the two likeliest different words, likeliest first."""
    frame_bias: Floats
    """(T, 2): the head's bias for those two."""
    entropy: Floats
    """(T,): of the whole next-token distribution, in nats."""
    probability: Floats
    """(T,): of the token itself, in any of its spellings."""
    released_weights: Floats
    """(T, 2): the weights for and against, p and q, in the authors' released form."""
    input_features: Floats
    """(inputs, e): a mid-depth summary of each image or, for a text model, of the question."""
    end_weights: Floats = field(default_factory=lambda: np.zeros((0, 2), np.float32))
    """(1, 2): p and q at the step that ended the draft; or (0, 2), if it was cut off."""

    def to_json(self) -> dict[str, Any]:
        """A JSON value from which `from_json` restores the trace exactly."""
        return {"tokens": list(self.tokens)} | {name: pack(getattr(self, name)) for name in _ARRAYS}

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> Trace:
        """Restore a trace, or raise `ValueError` if `value` is not one."""
        try:
            arrays = {name: unpack(value[name]) for name in _ARRAYS if name in value}
            trace = cls(tuple(value["tokens"]), **arrays)
        except (KeyError, TypeError) as error:
            raise ValueError(f"not a recorded trace: {error!r}") from error
        if len(trace.features) != len(trace.tokens):
            raise ValueError("not a recorded trace: its tokens and features differ in number")
        return trace


_ARRAYS = [each.name for each in fields(Trace) if each.name != "tokens"]


def pack(array: NDArray[Any]) -> dict[str, Any]:
    """An array as compact JSON: little-endian float32, deflated, in base64."""
    data = zlib.compress(array.astype("<f4").tobytes())
    return {"shape": list(array.shape), "data": base64.b64encode(data).decode()}


def unpack(value: Mapping[str, Any]) -> Floats:
    """The array that `pack` wrote, or `ValueError`."""
    try:
        data = zlib.decompress(base64.b64decode(value["data"]))
        return np.frombuffer(data, "<f4").reshape(value["shape"])
    except (KeyError, TypeError, zlib.error) as error:
        raise ValueError(f"not a packed array: {error!r}") from error
