"""What the guard needs of a model, and how other things become one."""

from __future__ import annotations

import inspect
import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, runtime_checkable

from guardrail import plugins
from guardrail.concurrency import call
from guardrail.errors import ModelError, PolicyError
from guardrail.request import Message, Request
from guardrail.text.unicode import well_formed, well_formed_copy

if TYPE_CHECKING:
    from guardrail.trace import Trace


@dataclass(frozen=True)
class Usage:
    """Tokens, as far as the model reports them."""

    input_tokens: int = 0
    output_tokens: int = 0

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.input_tokens + other.input_tokens, self.output_tokens + other.output_tokens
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

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", well_formed(self.text))

    @property
    def content(self) -> str:
        """What is compared: the text, and any tool calls as JSON."""
        if not self.tool_calls:
            return self.text
        calls = [{call.name: _parsed(call.arguments)} for call in self.tool_calls]
        as_json = json.dumps(calls if len(calls) > 1 else calls[0], ensure_ascii=False)
        return well_formed(f"{self.text}\n{as_json}".strip())

    @property
    def is_empty(self) -> bool:
        return not (self.refused or self.content.strip())


class Model(Protocol):
    """Anything that answers requests. It raises ``ModelError``, and leaves retries to the guard.

    It may also have ``async prepare()``, for slow set-up that the deadline should not cover, and
    ``takes_asides = False``, if it cannot be asked anything but the application's questions.
    """

    @property
    def name(self) -> str: ...

    async def generate(self, request: Request) -> Answer: ...


@runtime_checkable
class WhiteBox(Protocol):
    """A model whose drafts carry a trace."""

    async def read(self, request: Request, text: str) -> Answer:
        """Trace an answer that is already written."""
        ...


ModelFunction: TypeAlias = Callable[[list[Message]], str | Answer | Awaitable[str | Answer]]
ModelLike: TypeAlias = Model | ModelFunction | object
"""``object`` stands for the models of libraries that have a wrapper, such as LangChain."""


class FunctionModel:
    """A blocking or async function from chat messages to text. It keeps its own settings."""

    def __init__(self, function: ModelFunction) -> None:
        self._function = function
        self.name: str = getattr(function, "__name__", type(function).__name__)

    async def generate(self, request: Request) -> Answer:
        reply = await call(self._function, well_formed_copy(request.messages))
        if not isinstance(reply, str | Answer):
            raise ModelError(f"{self.name} returned {type(reply).__name__}, not text")
        return Answer(reply) if isinstance(reply, str) else reply


def as_model(model: Any) -> Model:
    """Accept an adapter, another library's model, or a plain function."""
    if inspect.iscoroutinefunction(getattr(model, "generate", None)) and hasattr(model, "name"):
        adapter: Model = model
        return adapter
    for base in type(model).__mro__:
        if (library := base.__module__.partition(".")[0]) in plugins.names("wrappers"):
            wrapped: Model = plugins.find("wrappers", library)(model)
            return wrapped
        if library == "transformers":
            raise PolicyError(
                "wrap a loaded model with its processor first: "
                "guardrail.adapters.transformers.TransformersModel"
            )
    if callable(model):
        return FunctionModel(model)
    raise PolicyError(
        "a model is an adapter, a LangChain chat model or a function of chat messages, "
        f"not {type(model).__name__}. To choose one by name, use the policy's model block."
    )


def _parsed(arguments: str) -> Any:
    try:
        return json.loads(arguments)
    except (ValueError, RecursionError):
        return arguments
