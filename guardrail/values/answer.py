"""A model's reply to one request.

What a local model saw and weighed while it wrote a draft.
"""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from guardrail.text.reasoning import without_reasoning
from guardrail.text.words import well_formed
from guardrail.values.request import Request


@dataclass(frozen=True)
class Usage:
    """Tokens, as far as the model reports them."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    """Those of the input tokens that the provider read from its cache."""

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
        )


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    """JSON text, as the model wrote it."""
    id: str = ""


@dataclass(frozen=True)
class Answer:
    """A model's reply to one request."""

    text: str
    finish_reason: str = "stop"
    usage: Usage = Usage()
    tool_calls: tuple[ToolCall, ...] = ()
    refused: bool = False
    """The provider marked the reply as a refusal, or filtered it."""
    top_logprobs: tuple[Mapping[str, float], ...] = ()
    """For each token, the likeliest candidates, if they were asked for."""
    trace: Trace | None = field(default=None, repr=False)
    """What a white-box model's output head saw."""
    notes: tuple[str, ...] = ()
    """Remarks for the decision, such as a parameter that the upstream would not take."""
    calls: int = 1
    """The upstream requests that it took."""
    request: Request | None = field(default=None, repr=False)
    """What the model was really asked, if a chain built the prompt. The record keeps this one."""
    native: Any = field(default=None, repr=False, compare=False)
    """The library's own reply, handed back on release and never stored."""
    token_logprobs: tuple[tuple[str, float], ...] = field(default=(), repr=False)
    """For each token that was written, its text and log probability, if they were asked for."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", well_formed(self.text))

    @property
    def content(self) -> str:
        """The text, and any tool calls as JSON. The offsets of parts count from its start."""
        if not self.tool_calls:
            return self.text
        calls = [{call.name: _parsed(call.arguments)} for call in self.tool_calls]
        as_json = json.dumps(calls if len(calls) > 1 else calls[0], ensure_ascii=False)
        return well_formed(f"{self.text}\n{as_json}" if self.text.strip() else as_json)

    @property
    def said(self) -> str:
        """What is compared: the content, without the thinking of a reasoning model."""
        return without_reasoning(self.content)

    @property
    def is_empty(self) -> bool:
        return not (self.refused or self.said.strip())

    def showing(self, text: str) -> Answer:
        """This answer with the text that may be shown, and nothing that could spell out more."""
        if text == self.text:
            return self
        return replace(self, text=text, native=None, top_logprobs=(), token_logprobs=(), trace=None)


@dataclass(frozen=True)
class Piece:
    """The next stretch of a reply that is still being written."""

    text: str
    """It is empty if ``native`` holds something else, such as a bit of a tool call."""
    native: Any = field(default=None, repr=False, compare=False)
    """The library's own chunk. Only a monitor passes it on."""
    request: Request | None = field(default=None, repr=False)
    """What the model was really asked, if a chain built the prompt. The first piece says it."""
    top_logprobs: tuple[Mapping[str, float], ...] = field(default=(), repr=False)
    token_logprobs: tuple[tuple[str, float], ...] = field(default=(), repr=False)
    """Both as in an ``Answer``, for the tokens of this piece."""


def is_structured(request: Request, draft: Answer | None) -> bool:
    """Whether a program reads the answer, so that no words can be added or cut."""
    return request.wants_json or bool(draft and draft.tool_calls)


def _parsed(arguments: str) -> Any:
    try:
        return json.loads(arguments)
    except (ValueError, RecursionError):
        return arguments


Floats = NDArray[np.float32]


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """The output head's view of each of a draft's T tokens, for features of width d.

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
