"""LangChain's models as the guard's `Model`: to be guarded, to paraphrase, or to escalate to."""

from __future__ import annotations

import copy
import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseLanguageModel
from langchain_core.messages import AIMessage, BaseMessage, convert_to_messages
from langchain_core.runnables import Runnable, RunnableSequence

from guardrail.base import plugins
from guardrail.base.errors import InputError, PolicyError, needs_extra
from guardrail.guard import Guard
from guardrail.policy.policy import PolicyLike
from guardrail.values.answer import Answer, Piece
from guardrail.values.model import Model, ModelSpec, WhiteBox
from guardrail.values.request import Request
from guardrail.values.tools import for_probe

from ..params import Params, Quirks, with_instructions
from .adapter_chat_model import AdapterChatModel
from .hidden_calls import Watcher, invoke
from .messages import read, read_chunk
from .params import (
    QuirksByModel,
    for_asides,
    instructions_in,
    sampling_settings,
    shaping,
    tuned,
    uncached,
    without_answer_form,
)
from .probes import SideEffectTripwire, check_repeatable, disarmed, disarmed_arguments
from .runnables import answering_model, name_of, replace_models, unbind
from .streaming import ChunkListener, Send, relayed


class RunnableModel:
    """Asks a Runnable with the settings of each request, as far as its chat models take them."""

    takes_asides = True
    judge: Model | None = None
    """For a chain, which cannot take the judge's prompts, the model inside it that can."""
    params: Mapping[str, Any]
    """The model's own settings, to compare with a calibration's. Unset while unknown."""

    def __init__(self, runnable: Runnable[Any, Any], quirks: QuirksByModel | None = None) -> None:
        self.name = name_of(runnable)
        self._runnable = runnable
        self._quirks = {} if quirks is None else quirks
        self._draft_tripwire = SideEffectTripwire(allowed=None)
        self._send_chunk: Send | None = None
        model, bound = answering_model(runnable)
        self._adapter = model.model if isinstance(model, AdapterChatModel) else None
        self.service = getattr(self._adapter, "service", self._adapter or model)
        """Identifies the provider, so that all its wrappers share rate-limit pauses."""
        self._instructions = instructions_in(bound)
        self._instructed: Request | None = None
        """A streamed draft's request, with the model's own `instructions` added."""
        if isinstance(model, BaseLanguageModel):  # otherwise it is hidden in a function
            self._instructions = self._instructions or instructions_in(dict(model))
            inner = getattr(self._adapter, "params", {})
            self.params = shaping(inner) | shaping(dict(model)) | shaping(bound)

    def with_abilities(self) -> Model:
        """Return `self`, wrapped as a `WhiteBox` if the underlying model is one."""
        return _WhiteBoxModel(self, self._adapter) if isinstance(self._adapter, WhiteBox) else self

    def guard(self, policy: Guard | PolicyLike) -> Guard:
        """Return a guard over this model, or raise if the policy cannot work with it."""
        model = self.with_abilities()
        return policy.using(model) if isinstance(policy, Guard) else Guard(policy, model=model)

    async def prepare(self) -> None:
        await plugins.prepare(self._adapter)

    async def generate(self, request: Request) -> Answer:
        runnable = self._for_asides() if request.purpose == "aside" else self._runnable
        params = request.params if request.purpose == "draft" else for_probe(request.params)
        arguments = {key: params[key] for key in ("stop", "response_format") if params.get(key)}
        if isinstance(arguments.get("stop"), str):
            arguments["stop"] = [arguments["stop"]]
        if params.get("tools"):
            runnable = self._with_tools(runnable, params)
        return await self._ask(request, runnable, arguments, params)

    def stream(self, request: Request) -> AsyncGenerator[Piece | Answer, None]:
        return relayed(partial(copy.copy(self)._streamed, request))

    def _for_asides(self) -> Runnable[Any, Any]:
        """Return the model without the caller's tools and format, for paraphrasing or judging."""
        plain: Runnable[Any, Any] = replace_models(self._runnable, for_asides, without_answer_form)
        return plain

    async def _streamed(self, request: Request, send: Send) -> Answer:
        self._instructed = with_instructions(request, self._instructions)
        self._send_chunk = lambda chunk: send(self._piece(chunk))
        return await self.generate(request)

    def _piece(self, chunk: Any) -> Piece:
        return replace(read_chunk(chunk), request=self._instructed)

    def _listeners(self) -> list[BaseCallbackHandler]:
        return [ChunkListener(self._send_chunk)] if self._send_chunk else []

    async def _ask(
        self,
        request: Request,
        runnable: Runnable[Any, Any],
        arguments: Mapping[str, Any],
        wanted: Mapping[str, Any],
    ) -> Answer:
        """Call the model with the `wanted` settings, adjusting and retrying if they fail."""
        if request.purpose != "draft":
            runnable = replace_models(disarmed(runnable, arguments), uncached)
            arguments = disarmed_arguments(arguments)
        keywords = {*arguments, *unbind(runnable)[1]}
        quirks = self._quirks.setdefault(self.name, Quirks())

        async def call(settings: dict[str, Any]) -> Answer:
            # A keyword, such as a bound temperature, would win over the copy's field.
            overrides = {key: settings[key] for key in settings.keys() & keywords}
            model = replace_models(runnable, partial(tuned, settings=settings))
            return await self._send(request, model, {**arguments, **overrides})

        params = Params(sampling_settings(wanted), request.purpose, quirks)
        answer = await params.ask(self.name, call)
        sent = answer.request or with_instructions(request, self._instructions)
        return replace(answer, request=sent)

    async def _send(
        self, request: Request, model: Runnable[Any, Any], arguments: dict[str, Any]
    ) -> Answer:
        async def ask() -> Answer:
            reply = await invoke(model, self._messages_for(request), **arguments)
            return read(AIMessage(reply) if isinstance(reply, str) else reply)

        return await self._observe(Watcher(request), ask)

    async def _observe(
        self, watcher: Watcher, ask: Callable[[], Awaitable[Answer]], *handlers: BaseCallbackHandler
    ) -> Answer:
        tripwire = self._draft_tripwire if watcher.purpose == "draft" else SideEffectTripwire()
        listeners = self._listeners() if watcher.purpose == "draft" else []
        answer = await watcher.observe(self.name, ask, tripwire, *listeners, *handlers)
        if not watcher.fallback:
            return answer
        note = f"{watcher.fallback} answered in place of a model that failed"
        return replace(answer, notes=(*answer.notes, note))

    def _messages_for(self, request: Request) -> list[BaseMessage]:
        return convert_to_messages(request.messages)

    def _with_tools(self, runnable: Any, params: Mapping[str, Any]) -> Runnable[Any, Any]:
        choice = params.get("tool_choice")
        if isinstance(choice, Mapping):
            choice = choice.get("function", {}).get("name")
        chosen = {"tool_choice": "any" if choice == "required" else choice} if choice else {}
        try:
            bound: Runnable[Any, Any] = runnable.bind_tools(params["tools"], **chosen)
        except (NotImplementedError, AttributeError):
            raise InputError(f"{self.name} cannot call tools") from None
        return bound


class _WhiteBoxModel:
    """Adds `read`, the method by which the guard recognises a white-box model."""

    def __init__(self, model: RunnableModel, reader: WhiteBox) -> None:
        self.name, self.takes_asides, self.params = model.name, model.takes_asides, model.params
        self.prepare, self.generate, self.stream = model.prepare, model.generate, model.stream
        self.service, self.judge, self._reader = model.service, model.judge, reader

    async def read(self, request: Request, text: str) -> Answer:
        return await self._reader.read(request, text)


def as_model(model: object) -> Model:
    """Make a LangChain chat model usable wherever the guard takes a `Model`.

    Args:
        model: A chat model, which may be bound, configurable or have fallbacks.

    Returns:
        The model as the guard calls it.

    Raises:
        PolicyError: If it is a chain, an agent or anything else but a chat model.
    """
    if isinstance(model, Runnable):
        check_repeatable(model)
    if not isinstance(model, Runnable) or isinstance(unbind(model)[0], RunnableSequence):
        raise PolicyError(
            f"{type(model).__name__} is not a chat model. "
            "To guard a chain, use guardrail.adapters.langchain.guarded(chain, policy)."
        )
    return RunnableModel(model).with_abilities()


def from_spec(spec: ModelSpec) -> Model:
    """Build the model that a policy's `provider: langchain` block describes.

    This needs the `langchain` extra and the provider's package.

    Args:
        spec: The block. Its `name`, such as `anthropic:claude-sonnet-4-5`, its `params` and its
            `options` are passed to `init_chat_model`.

    Returns:
        The model.

    Raises:
        PolicyError: If a package or key is missing, or LangChain cannot build the model.
    """
    with needs_extra("langchain", "the provider langchain"):
        from langchain.chat_models import init_chat_model
    arguments: dict[str, Any] = {"max_retries": 0, **spec.params, **spec.options}  # we retry
    if spec.base_url:
        arguments["base_url"] = spec.base_url
    if spec.api_key_env:
        arguments["api_key"] = os.environ.get(spec.api_key_env, "").strip()
        if not arguments["api_key"]:
            raise PolicyError(f"{spec.name} needs a key: set {spec.api_key_env}.")
    try:
        return as_model(init_chat_model(spec.name, **arguments))
    except Exception as error:  # each provider has its own, for a missing package or key
        cause = str(error).split("\n\n")[0]
        if spec.api_key_env:
            cause = cause.replace(arguments["api_key"], "[key]")
        raise PolicyError(
            f'LangChain cannot build the model "{spec.name}" (written as provider:model): {cause}'
        ) from None
