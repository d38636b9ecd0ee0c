"""What the guard needs of a model, and how other things become one."""

from __future__ import annotations

import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, Protocol, TypeAlias, runtime_checkable

from guardrail.base import plugins
from guardrail.base.concurrency import call
from guardrail.base.errors import ModelError, PolicyError
from guardrail.text.unicode import well_formed_copy
from guardrail.values.answer import Answer, Piece
from guardrail.values.request import Message, Request


class Model(Protocol):
    """Anything that answers requests. It raises ``ModelError``, and leaves retries to the guard.

    It may also have ``async prepare()``, for slow set-up that the deadline should not cover, and
    ``takes_asides = False``, if it cannot be asked anything but the application's questions. Such
    a one, like a chain, may have a ``judge``: the model inside it, which can.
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


@runtime_checkable
class Streaming(Protocol):
    """A model that can give a draft as it is written."""

    def stream(self, request: Request) -> AsyncGenerator[Piece | Answer, None]:
        """Any number of pieces, and last the whole answer, whose text starts with theirs.

        Closing or cancelling the generator ends the call.
        """
        ...


def takes_asides(model: Model) -> bool:
    """Whether it can be asked anything but the application's questions, as most models can."""
    return getattr(model, "takes_asides", True)


def judge_of(model: Model | None) -> Model | None:
    """The model that judges this one's drafts, unless the policy names another."""
    return model if model is None or takes_asides(model) else getattr(model, "judge", None)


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
