"""The model protocol, and how a function, a library's model or a policy's block becomes one."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Annotated, Any, Protocol, Self, TypeAlias, runtime_checkable
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    Field,
    JsonValue,
    ModelWrapValidatorHandler,
    PrivateAttr,
    field_validator,
    model_validator,
)

from guardrail.base import plugins
from guardrail.base.concurrency import call
from guardrail.base.errors import ModelError, PolicyError, unknown
from guardrail.base.options import Options, Problem
from guardrail.text.words import well_formed_copy
from guardrail.values.answer import Answer, Piece
from guardrail.values.request import Message, Request

if TYPE_CHECKING:
    import httpx2


class Model(Protocol):
    """Anything that has a name and turns a `Request` into an `Answer`.

    A model may also have these members:

    - `async prepare()`, for slow set-up that the deadline should not cover.
    - `stream(request)`, an async generator of any number of `Piece`s and then the whole `Answer`.
      Without it, the answer comes as one piece. Probes and the judge always use `generate`.
    - `takes_asides = False`, if it can be asked only the application's questions. Such a model,
      like a chain, may have a `judge`: the model inside it, which can be asked anything. It is
      sent no retried tool call either, unless it has `takes_retries = True`.

    The judge's requests have the purpose `aside`. A model that refuses their `response_format`
    with a `ModelError` of status 400 is asked again without one.

    All guards in a process share what they learn of a model. After a `Retry-After`, calls wait if
    that takes under half of their remaining time, and otherwise fail at once. While 64 calls to one
    blocking function hang, further ones fail with status 503.
    """

    @property
    def name(self) -> str:
        """The name that decisions and the audit log give the model."""
        ...

    async def generate(self, request: Request) -> Answer:
        """Answer one request, and leave any retries to the guard.

        Args:
            request: The messages and settings.

        Returns:
            The whole reply.

        Raises:
            ModelError: The call failed.
        """
        ...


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


@runtime_checkable
class Relaying(Model, Streaming, Protocol):
    """A model behind an HTTP API, to which a monitoring gateway forwards requests as they are."""

    service: object
    """What all models with the same name, address and key have in common."""
    routes: tuple[str, ...]
    """The routes that it takes, such as `chat/completions`. The model's own API is the first."""

    def post(
        self, route: str, body: dict[str, Any], headers: Mapping[str, str]
    ) -> AbstractAsyncContextManager[httpx2.Response]:
        """Send the body unchanged, and open the response, whatever its status."""
        ...

    def read_reply(self, route: str, reply: bytes | Sequence[dict[str, Any]]) -> Answer:
        """Read a whole reply or a stream's events, or raise `ModelError` if it has no answer."""
        ...


def takes_asides(model: Model) -> bool:
    """Whether the model takes arbitrary prompts, and not only the application's questions."""
    return getattr(model, "takes_asides", True)


def judge_of(model: Model | None) -> Model | None:
    """The model that judges this one's drafts, unless the policy names another."""
    return model if model is None or takes_asides(model) else getattr(model, "judge", None)


ModelFunction: TypeAlias = Callable[[list[Message]], str | Answer | Awaitable[str | Answer]]
ModelLike: TypeAlias = Model | ModelFunction | object
"""`object` stands for the models of libraries that have a wrapper, such as LangChain."""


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


_BLACK_BOXES = ("openai", "anthropic", "langchain")
_LOCAL = ("transformers", "owlvit")
_ONLY_FOR = {
    "base_url": _BLACK_BOXES,
    "api_key_env": _BLACK_BOXES,
    "device": _LOCAL,
    "dtype": _LOCAL,
    "revision": _LOCAL,
}
_OUR_PROVIDERS = (*_BLACK_BOXES, *_LOCAL)
_MODEL_NAME = re.compile(r"(?!.*\.\.)[\w@/][\w@/.:+~ -]{0,199}", re.ASCII)  # Azure's go in a path
_REFERENCE = re.compile(r"\$\{([A-Za-z_]\w*)\}")


def expanded(written: str) -> str:
    """Replace each `${NAME}` with the value of that environment variable."""
    if "${" in _REFERENCE.sub("", written) or re.fullmatch(r"\$[A-Z_]+", written):
        raise Problem("write an environment variable as ${NAME}, with nothing else inside")
    return _REFERENCE.sub(_value_of, written)


def _value_of(reference: re.Match[str]) -> str:
    if not (value := os.environ.get(reference[1], "").strip()):
        raise Problem(f"the environment variable {reference[1]} is not set")
    return value


def _http_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise Problem("expected an address that starts with http:// or https://")
    if parts.password:
        raise Problem("keys come from the environment only; take the password out of the address")
    return url


def _variable(name: str) -> str:
    if not name.isidentifier():
        raise Problem("expected the name of an environment variable, not the key itself")
    return name


HttpUrl = Annotated[str, AfterValidator(_http_url)]
Variable = Annotated[str, AfterValidator(_variable)]


class ModelSpec(Options):
    """A model, and how to reach it."""

    provider: str
    """openai (any compatible API), anthropic, transformers, langchain, or an installed plug-in."""
    name: str = Field(min_length=1)
    base_url: HttpUrl | None = None
    api_key_env: Variable | None = None
    """The environment variable that holds the key."""
    device: str | None = None
    dtype: str | None = None
    revision: str | None = None
    """The branch, tag or commit of a hub model."""
    params: dict[str, JsonValue] = Field(default_factory=dict)
    """Defaults for every request, such as temperature and max_tokens."""
    options: dict[str, JsonValue] = Field(default_factory=dict)
    """Further arguments for the provider's adapter."""

    _references: dict[str, str] = PrivateAttr(default_factory=dict)

    @model_validator(mode="wrap")
    @classmethod
    def _keep_references(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        spec = validate(data)
        if isinstance(data, Mapping):
            spec._references = {
                k: data[k] for k in ("name", "base_url") if "${" in str(data.get(k))
            }
        return spec

    @field_validator("name", "base_url", mode="before")
    @classmethod
    def _from_the_environment(cls, written: object) -> object:
        return expanded(written) if isinstance(written, str) else written

    @field_validator("provider")
    @classmethod
    def _is_installed(cls, provider: str) -> str:
        if ":" in provider:
            return provider
        if provider.lower() not in plugins.names("providers"):
            raise Problem(unknown("provider", provider, plugins.names("providers")))
        return provider.lower()

    @field_validator("params", "options")
    @classmethod
    def _holds_no_key(cls, values: dict[str, Any]) -> dict[str, Any]:
        for key in values:
            if key.lower().endswith(("api_key", "secret", "password")) or key == "token":
                raise Problem("keys come from the environment only; use api_key_env", key)
        return values

    @model_validator(mode="after")
    def _suits_the_provider(self) -> Self:
        for key, providers in _ONLY_FOR.items():
            is_ignored = self.provider in _OUR_PROVIDERS and self.provider not in providers
            if is_ignored and getattr(self, key) is not None:
                raise Problem(f"{key} has no meaning for the provider {self.provider}", key)
        return self

    @property
    def is_black_box(self) -> bool:
        return self.provider in _BLACK_BOXES

    def as_written(self) -> dict[str, Any]:
        """The keys that the policy sets, with each `${NAME}` in place of this machine's value."""
        return (
            self.model_dump(mode="json", exclude_none=True, exclude_unset=True) | self._references
        )

    def build(self) -> Model:
        model: Model = plugins.find("providers", self.provider)(self)
        return model


class ServedModelSpec(ModelSpec, from_attributes=True):
    """The model that answers, which the gateway's clients may be allowed to choose."""

    name: str = ""
    """Without a name, the gateway passes on the model that its client names."""
    allow: tuple[str, ...] | None = Field(None, min_length=1)
    """The names, or patterns such as "gpt-5*", that the gateway passes on beside `name`."""

    @model_validator(mode="after")
    def _is_safe_to_pass_on(self) -> Self:
        # A name would choose another provider, or weights to download.
        if self.passes_on and self.provider in ("langchain", *_LOCAL):
            message = f"the provider {self.provider} needs a name, and serves no other"
            raise Problem(message, "allow" if self.allow else "name")
        return self

    @property
    def passes_on(self) -> bool:
        """Whether a client of the gateway can choose the model."""
        return bool(self.allow) or not self.name

    def allows(self, name: str) -> bool:
        """Whether a client may choose the model of this name."""
        is_listed = any(fnmatchcase(name, pattern) for pattern in self.allow or ["*"])
        return is_listed and _MODEL_NAME.fullmatch(name) is not None

    def named(self, name: str) -> ModelSpec:
        """The block for one model of this provider."""
        return self.model_copy(update={"name": name, "allow": None})
