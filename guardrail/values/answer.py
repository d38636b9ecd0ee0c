"""A model's reply to one request."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from guardrail.text.reasoning import without_reasoning
from guardrail.text.unicode import well_formed
from guardrail.values.request import Request

if TYPE_CHECKING:
    from guardrail.values.trace import Trace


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
