"""LangChain's models as the guard's `Model`, and the guard's own as LangChain's chat models."""

from __future__ import annotations

import os
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseLanguageModel, LangSmithParams, LanguageModelInput
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, convert_to_messages
from langchain_core.runnables import Runnable, RunnableSequence
from pydantic import Field, field_validator

from guardrail.base import plugins
from guardrail.base.errors import InputError, PolicyError, needs_extra
from guardrail.guard import Guard
from guardrail.policy.policy import PolicyLike
from guardrail.values import model as models
from guardrail.values.answer import Answer, Piece
from guardrail.values.model import Model, ModelSpec, Streaming, WhiteBox
from guardrail.values.request import Request
from guardrail.values.tools import for_probe

from ..openai.requests import for_chat, unmarked
from ..params import Params, Quirks, with_instructions
from .hidden_calls import Watcher, current_watcher, invoke
from .messages import ChunkReader, read, remainder, to_openai, write
from .params import (
    QuirksByModel,
    for_asides,
    generation_settings,
    openai_params,
    sampling_settings,
    tuned,
    uncached,
    without_answer_form,
)
from .probes import SideEffectTripwire, check_repeatable, disarmed, disarmed_arguments
from .runnables import answering_model, name_of, replace_models, unbind
from .streaming import ChunkListener, OneMethodChatModel, Send, passed_on, relayed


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
        model, bound = answering_model(runnable)
        self._is_claude = "anthropic" in type(model).__name__.lower()
        self._adapter = model.model if isinstance(model, AdapterChatModel) else None
        self.service = getattr(self._adapter, "service", self._adapter or model)
        """Identifies the provider, so that all its wrappers share rate-limit pauses."""
        if isinstance(model, BaseLanguageModel):  # otherwise it is hidden in a function
            inner = getattr(self._adapter, "params", {})
            self.params = generation_settings(inner, dict(model), bound)
        if isinstance(self._adapter, WhiteBox):
            self.read = self._adapter.read  # by which the guard recognises a white-box model

    def guard(self, policy: Guard | PolicyLike) -> Guard:
        """Return a guard over this model, or raise if the policy cannot work with it."""
        return policy.using(self) if isinstance(policy, Guard) else Guard(policy, model=self)

    async def prepare(self) -> None:
        await plugins.prepare(self._adapter)

    async def generate(self, request: Request) -> Answer:
        return await self._answer(request, None)

    def stream(self, request: Request) -> AsyncGenerator[Piece | Answer, None]:
        return relayed(partial(self._answer, request))

    async def _answer(self, request: Request, send: Send | None) -> Answer:
        """Turn the request's params into a Runnable and its arguments, and ask that."""
        runnable, params = self._runnable, request.params
        if request.purpose == "aside":  # without the caller's tools and format
            runnable = replace_models(runnable, for_asides, without_answer_form)
        if request.purpose != "draft":
            params = for_probe(params)
        arguments = {key: params[key] for key in ("stop", "response_format") if params.get(key)}
        if isinstance(arguments.get("stop"), str):
            arguments["stop"] = [arguments["stop"]]
        if params.get("tools"):
            runnable = self._with_tools(runnable, params)
        return await self._ask(request, runnable, arguments, params, send)

    async def _ask(
        self,
        request: Request,
        runnable: Runnable[Any, Any],
        arguments: Mapping[str, Any],
        wanted: Mapping[str, Any],
        send: Send | None,
    ) -> Answer:
        """Call the model with the `wanted` settings, adjusting and retrying if they fail."""
        if not is_first_draft(request):
            runnable = replace_models(disarmed(runnable, arguments), uncached)
            arguments = disarmed_arguments(arguments)
        keywords = {*arguments, *unbind(runnable)[1]}

        async def call(settings: dict[str, Any]) -> Answer:
            # A keyword, such as a bound temperature, would win over the copy's field.
            overrides = {key: settings[key] for key in settings.keys() & keywords}
            model = replace_models(runnable, partial(tuned, settings=settings))
            watcher = self._watcher_for(request, model)
            listeners = [ChunkListener(self._in_pieces(watcher, send))] if send else []
            ask = partial(self._invoke, request, model, {**arguments, **overrides})
            handlers = [*listeners, *self._tripwires(request, model)]
            return self._completed(watcher, await watcher.observe(self.name, ask, *handlers))

        quirks = self._quirks.setdefault(self.name, Quirks())
        return await Params(sampling_settings(wanted), request.purpose, quirks).ask(self.name, call)

    async def _invoke(
        self, request: Request, model: Runnable[Any, Any], arguments: dict[str, Any]
    ) -> Answer:
        reply = await invoke(model, self._messages_for(request), **arguments)
        return read(AIMessage(reply) if isinstance(reply, str) else reply)

    def _messages_for(self, request: Request) -> list[BaseMessage]:
        return convert_to_messages((unmarked if self._is_claude else for_chat)(request.messages))

    def _watcher_for(self, request: Request, runnable: Runnable[Any, Any]) -> Watcher:
        return Watcher(request)

    def _tripwires(self, request: Request, model: Runnable[Any, Any]) -> list[BaseCallbackHandler]:
        return [self._draft_tripwire if is_first_draft(request) else SideEffectTripwire()]

    def _completed(self, watcher: Watcher, answer: Answer) -> Answer:
        """Take in what the watcher saw of a finished call."""
        return replace(answer, request=self._as_sent(watcher, answer))

    def _as_sent(self, watcher: Watcher, answer: Answer) -> Request | None:
        """The request as the model really got it, if that is not the one that it was given."""
        run = watcher.last_run
        return with_instructions(watcher.request, run.instructions) if run else None

    def _in_pieces(self, watcher: Watcher, send: Send) -> Send:
        """Pass a stream's chunks on as pieces. The first with text says what the model got."""
        reader, has_begun = ChunkReader(), False

        def send_piece(chunk: Any) -> None:
            nonlocal has_begun
            piece = self._piece(chunk, reader)
            if piece.text and not has_begun:
                piece = replace(piece, request=self._as_sent(watcher, Answer(piece.text)))
                has_begun = True
            send(piece)

        return send_piece

    def _piece(self, chunk: Any, reader: ChunkReader) -> Piece:
        return reader.read(chunk)

    def _with_tools(self, runnable: Any, params: Mapping[str, Any]) -> Runnable[Any, Any]:
        choice = params.get("tool_choice")
        if isinstance(choice, Mapping):
            choice = choice.get("function", {}).get("name")
        chosen = {"tool_choice": "any" if choice == "required" else choice} if choice else {}
        try:
            bound: Runnable[Any, Any] = runnable.bind_tools(unmarked(params["tools"]), **chosen)
        except (NotImplementedError, AttributeError):
            raise InputError(f"{self.name} cannot call tools") from None
        return bound


def is_first_draft(request: Request) -> bool:
    """Whether this is the application's own call. Only that may have side effects."""
    return request.purpose == "draft" and not request.withheld_turns


class AdapterChatModel(OneMethodChatModel):
    """One of the guard's own models as a LangChain chat model. It checks nothing itself.

    Over `TransformersModel` it passes its trace to the enclosing guard, so EUQ works if this is
    the last model in the chain. Over a model from `guardrail.testing` it tells drafts from probes,
    so that a chain can be tested.

    Attributes:
        model: A `Model`, or a function from chat messages to text.
        temperature: The sampling temperature.
        max_tokens: The most tokens in an answer.
        top_p: The share of probability that tokens are sampled from.
        seed: The seed for sampling.
        stop: Texts that end an answer.
    """

    model: Any = Field(exclude=True)
    temperature: float | None = None
    max_tokens: int | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: list[str] | None = None

    _is_a_model = field_validator("model")(staticmethod(models.as_model))

    @property
    def _llm_type(self) -> str:
        return "guardrail-adapter"

    @property
    def _identifying_params(self) -> dict[str, Any]:
        return generation_settings(getattr(self.model, "params", {}), dict(self))

    def bind_tools(
        self, tools: Sequence[Any], *, tool_choice: str | None = None, **kwargs: Any
    ) -> Runnable[LanguageModelInput, AIMessage]:
        return self.bind(**kwargs, **openai_params({"tools": tools, "tool_choice": tool_choice}))

    def _get_ls_params(self, stop: list[str] | None = None, **kwargs: Any) -> LangSmithParams:
        return super()._get_ls_params(stop or self.stop, **{"model": self.model.name, **kwargs})

    async def _reply(
        self,
        messages: list[BaseMessage],
        arguments: dict[str, Any],
        metadata: Mapping[str, Any],
        send: Send | None,
    ) -> AIMessage:
        watcher = current_watcher.get()
        request = Request.of(to_openai(messages), params=openai_params(dict(self) | arguments))
        await plugins.prepare(self.model)
        request = replace(request, purpose=watcher.request.purpose) if watcher else request
        sent: list[AIMessageChunk] = []

        def send_text(piece: Piece) -> None:
            if send and piece.text:
                sent.append(AIMessageChunk(content=piece.text))
                send(sent[-1])

        if send and isinstance(self.model, Streaming):
            answer = await passed_on(self.model.stream(request), send_text)
        else:
            answer = await self.model.generate(request)
        if watcher:  # not in the message, which histories and checkpoints would store
            watcher.trace = answer.trace
        return remainder(write(answer, self.model.name), sent)


def as_model(model: object) -> Model:
    """Make a `Model` of a chat model, which may be bound, configurable or have fallbacks.

    A chain, an agent or anything else raises `PolicyError`.
    """
    if isinstance(model, Runnable):
        check_repeatable(model)
    if not isinstance(model, Runnable) or isinstance(unbind(model)[0], RunnableSequence):
        raise PolicyError(
            f"{type(model).__name__} is not a chat model. "
            "To guard a chain, use guardrail.adapters.langchain.guarded(chain, policy)."
        )
    return RunnableModel(model)


def from_spec(spec: ModelSpec) -> Model:
    """Build the model that a policy's `provider: langchain` block describes.

    Its `name`, such as `anthropic:claude-sonnet-4-5`, its `params` and its `options` are passed to
    `init_chat_model`. That needs the `langchain` extra, and the provider's package and key.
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
