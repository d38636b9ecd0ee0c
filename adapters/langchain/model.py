"""Any LangChain chat model as a ``Model``: to be guarded, to paraphrase, or to escalate to."""

import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from langchain_core.messages import AIMessage, BaseMessage, convert_to_messages
from langchain_core.runnables import Runnable, RunnableSequence

from guardrail.base.errors import InputError, ModelError, PolicyError, needs_extra
from guardrail.policy.settings import ModelSpec
from guardrail.values.answer import Answer
from guardrail.values.model import Model
from guardrail.values.request import Request

from .hidden import Watcher, invoke, observe
from .messages import read
from .params import Settings, tuned, uncached
from .repeatable import check_repeatable
from .structure import name_of, replace_models, unbind
from .wrapped import Wrapped

Send: TypeAlias = Callable[[Runnable[Any, Any], dict[str, Any]], Awaitable[Answer]]
"""Gets an answer from a chat model, called with these arguments."""


class ChatModel:
    """Asks a chat model with the settings of each request, as far as it can take them."""

    def __init__(self, runnable: Runnable[Any, Any], settings: Settings | None = None) -> None:
        self.name = name_of(runnable)
        self._runnable = runnable
        self._settings = settings or Settings()

    async def generate(self, request: Request) -> Answer:
        # The caller's tools and format have no place in a request for paraphrases.
        runnable = unbind(self._runnable)[0] if request.purpose == "aside" else self._runnable
        params = request.params
        arguments = {key: params[key] for key in ("stop", "response_format") if params.get(key)}
        if isinstance(arguments.get("stop"), str):
            arguments["stop"] = [arguments["stop"]]
        if params.get("tools"):
            runnable = self._with_tools(runnable, params)
        send = partial(self.send, request, convert_to_messages(request.messages))
        return await self.ask(request, send, arguments, runnable=runnable)

    async def ask(
        self,
        request: Request,
        send: Send,
        arguments: Mapping[str, Any],
        *,
        given: Mapping[str, Any] | None = None,
        runnable: Runnable[Any, Any] | None = None,
    ) -> Answer:
        """Call ``send`` with the model set to the request's params, beyond those ``given``."""
        runnable = runnable or self._runnable
        if request.purpose != "draft":
            runnable = replace_models(runnable, uncached)
        wanted = {k: v for k, v in request.params.items() if v != (given or {}).get(k)}
        keywords = {*arguments, *unbind(runnable)[1]}
        failures = 0
        while True:
            settings = self._settings.usable(self.name, wanted)
            # A keyword, such as a bound temperature, would win over the copy's field.
            overrides = {key: settings[key] for key in settings.keys() & keywords}
            model = replace_models(runnable, partial(tuned, settings=settings))
            try:
                answer = await send(model, {**arguments, **overrides})
                break
            except ModelError as error:
                if not self._settings.learn(self.name, settings, error):
                    raise
                failures += 1
        notes = self._settings.notes(self.name, wanted)
        return replace(answer, calls=answer.calls + failures, notes=answer.notes + notes)

    async def send(
        self,
        request: Request,
        messages: Sequence[BaseMessage],
        model: Runnable[Any, Any],
        arguments: dict[str, Any],
    ) -> Answer:
        async def ask() -> Answer:
            reply = await invoke(model, list(messages), **arguments)
            return read(AIMessage(reply) if isinstance(reply, str) else reply)

        return await observe(self.name, Watcher(request), ask)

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


def as_model(model: object) -> Model:
    """Wrap a chat model, be it bare, bound, configurable or with fallbacks."""
    if isinstance(model, Runnable):
        check_repeatable(model)
    if not isinstance(model, Runnable) or isinstance(unbind(model)[0], RunnableSequence):
        raise PolicyError(
            f"{type(model).__name__} is not a chat model. "
            "To guard a chain, use guardrail.adapters.langchain.guarded(chain, policy)."
        )
    return Wrapped(model).answering(ChatModel(model).generate)


def from_spec(spec: ModelSpec) -> Model:
    """Build a policy's model block, whose name is such as ``anthropic:claude-sonnet-4-5``."""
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
