"""`GuardedChatModel`: a chat model whose every answer has passed a guard."""

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

from langchain_core.language_models import (
    BaseChatModel,
    LangSmithParams,
    LanguageModelInput,
    ModelProfile,
)
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.messages.ai import UsageMetadata, add_usage
from langchain_core.runnables import Runnable, RunnableBinding, RunnableConfig, ensure_config
from pydantic import Field, PrivateAttr, model_validator

from guardrail.base.errors import PolicyError
from guardrail.guard import GuardResult
from guardrail.values.answer import Answer, Piece
from guardrail.values.decision import AnswerWithheld
from guardrail.values.request import Request

from .errors import langchain_kinds
from .hidden_calls import invoke, uncounted
from .invocation import Invocation
from .messages import ChunkReader, is_rewritten, parse_json, remainder, request_for, shown
from .model import RunnableModel
from .params import (
    QuirksByModel,
    answer_tools,
    is_internal_call,
    openai_params,
    response_format,
    tuned,
    wants_structure,
)
from .runnables import is_chat_model, replace_models, tracing_params, unbind, walk
from .streaming import OneMethodChatModel, Send, keeping


class GuardedChatModel(OneMethodChatModel):
    """A chat model whose answers are checked for hallucinations. Use it in place of `model`.

    The decision is in `response_metadata["guardrail"]`. A withheld answer is replaced by the rule's
    message, but where structured output was asked for, `AnswerWithheld` is raised.

    A spoken reply is checked by its transcript, and `n` above 1 is refused. Probes are sent with
    `store=False`. With `previous_response_id`, a reply that was withheld, cut, mended or retried
    has no id to continue from. The decision's `usage` is the full cost;
    `get_usage_metadata_callback` can be off by one call after an escalation or `AnswerWithheld`. A
    decision has a note if the model's settings differ from those of the policy's calibration.

    Like the other wrappers, it can be deep-copied or pickled with `cloudpickle` if its model can
    (`ChatOpenAI` cannot). The copy writes to the same audit log.

    Attributes:
        model: A chat model, which may have tools or settings bound to it.
        guard: A `Guard`, or a policy as `Guard` takes it.
        raise_on_withheld: Whether to raise `AnswerWithheld` for every withheld answer.
        temperature: Takes the place of the inner model's temperature.
        max_tokens: Takes the place of the inner model's token cap.
        stop: Takes the place of the inner model's stop sequences.

    Raises:
        PolicyError: If `model` is not a chat model, or this wrapper is given a cache.
    """

    model: Any = Field(exclude=True)
    guard: Any = Field(exclude=True)
    raise_on_withheld: bool = False
    temperature: float | None = None
    max_tokens: int | None = None
    stop: list[str] | None = None

    _quirks: QuirksByModel = PrivateAttr(default_factory=dict)
    _answer_tools: frozenset[str] | None = None
    _response_format: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _can_work(self) -> Self:
        if not (isinstance(self.model, Runnable) and is_chat_model(self.model)):
            raise PolicyError(
                f"model must be a chat model, not {type(self.model).__name__}. "
                "For a chain, or a model with fallbacks, use guarded(chain, policy)."
            )
        if self.cache is not False:
            raise PolicyError("a cache here would skip the guard. Set it on the inner model.")
        settings = openai_params({"temperature": self.temperature, "max_tokens": self.max_tokens})
        self.model = replace_models(self.model, partial(tuned, settings=settings))
        if self.stop:
            self.model = self.model.bind(stop=self.stop)
        self.guard = RunnableModel(self.model).guard(self.guard)
        return self

    @property
    def _llm_type(self) -> str:
        return "guarded"

    @property
    def _unbound(self) -> Any:
        return unbind(self.model)[0]

    def _resolve_model_profile(self) -> ModelProfile | None:
        return getattr(self._unbound, "profile", None)

    def _get_ls_params(self, stop: list[str] | None = None, **kwargs: Any) -> LangSmithParams:
        arguments = unbind(self.model)[1] | kwargs | ({"stop": stop} if stop else {})
        return tracing_params(self._unbound, arguments)

    def get_num_tokens_from_messages(
        self, messages: list[BaseMessage], tools: Sequence[Any] | None = None
    ) -> int:
        return int(self._unbound.get_num_tokens_from_messages(messages, tools))

    def get_token_ids(self, text: str) -> list[int]:
        return list(self._unbound.get_token_ids(text))

    def bind_tools(
        self, tools: Sequence[Any], *, tool_choice: Any = None, **kwargs: Any
    ) -> Runnable[LanguageModelInput, AIMessage]:
        if tool_choice is not None:
            kwargs["tool_choice"] = tool_choice
        template = self.model_copy()
        template._answer_tools = answer_tools(tools, tool_choice)
        bound = template._guard_models_in(self._unbound.bind_tools(tools, **kwargs))
        return bound if isinstance(bound, RunnableBinding) else bound.bind()

    def with_structured_output(
        self, schema: Any = None, *, include_raw: bool = False, **kwargs: Any
    ) -> Runnable[LanguageModelInput, Any]:
        template = self.model_copy()
        template._answer_tools = answer_tools([schema] if schema else [], "any")
        template._response_format = response_format(schema or {"type": "json_object"})
        structured = self._unbound.with_structured_output(schema, include_raw=include_raw, **kwargs)
        return template._guard_models_in(structured)

    def invoke(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AIMessage:
        return BaseChatModel.invoke(self._with_metadata(config), input, config, **kwargs)

    async def ainvoke(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AIMessage:
        return await BaseChatModel.ainvoke(self._with_metadata(config), input, config, **kwargs)

    def stream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[AIMessageChunk]:
        return BaseChatModel.stream(self._with_metadata(config), input, config, **kwargs)

    def astream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[AIMessageChunk]:
        return BaseChatModel.astream(self._with_metadata(config), input, config, **kwargs)

    def _with_metadata(self, config: RunnableConfig | None) -> Self:
        """Copy the model with the config's metadata.

        LangChain omits that when it streams, as it also does in `invoke` if a graph listens.
        """
        metadata = ensure_config(config)["metadata"] | (self.metadata or {})
        return self.model_copy(update={"metadata": metadata})

    def _guard_models_in(self, built: Runnable[Any, Any]) -> Runnable[Any, Any]:
        """Keep the bindings and parsers that the provider built, and guard the model in them."""

        def guard_model(model: BaseChatModel) -> BaseChatModel:
            rebound = replace_models(self.model, lambda _: model)
            return self.model_copy(update={"model": rebound})

        guarded: Runnable[Any, Any] = replace_models(built, guard_model)
        models = [part for part in walk(guarded) if isinstance(part, BaseChatModel)]
        if not models or not all(isinstance(model, GuardedChatModel) for model in models):
            raise PolicyError(
                f"{type(self._unbound).__name__} binds in a way that would bypass the guard. "
                "Bind first, and wrap the result with guarded(...)."
            )
        return guarded

    async def _reply(
        self,
        messages: list[BaseMessage],
        arguments: dict[str, Any],
        metadata: Mapping[str, Any],
        send: Send | None,
    ) -> AIMessage:
        if is_internal_call(metadata):
            with uncounted():
                reply: AIMessage = await invoke(self.model, messages, **arguments)
            return reply
        params = openai_params(unbind(self.model)[1] | arguments)
        if self._response_format and "tools" not in params:  # set in a provider's own format
            params.setdefault("response_format", self._response_format)
        model = self.model.bind(model=arguments["model"]) if "model" in arguments else self.model
        sent: list[AIMessageChunk] = []
        with langchain_kinds():
            request = request_for(messages, params, self._answer_tools)
            call = _ChatInvocation(model, request, messages, arguments, self._quirks)
            result = await call.decide(self.guard, metadata, send and keeping(sent, send))
            return remainder(self._release(result, call), sent)

    def _release(self, result: GuardResult, call: "_ChatInvocation") -> AIMessage:
        decision, request = result.decision, call.request
        if not decision.released and (self.raise_on_withheld or wants_structure(request)):
            raise AnswerWithheld(decision)
        message = shown(decision, result.answer)
        if call.draft and (decision.retried or not decision.released):
            message.usage_metadata = call.usage or call.draft.usage_metadata
            message.response_metadata["model_name"] = call.draft.response_metadata.get("model_name")
        is_new = decision.escalation or is_rewritten(result.answer)
        if is_new and result.answer and request.wants_json:  # where OpenAI's parser looks for it
            parsed = {"parsed": parse_json(result.answer.text)}
            message.additional_kwargs = message.additional_kwargs | parsed
        return message


class _ChatInvocation(Invocation):
    """One call to a chat model. Draft tokens are counted from the released message only."""

    usage: UsageMetadata | None = None
    """The tokens of the draft, and of the second reply if its tool call was sent back."""
    _is_held = False

    async def _repeat(self, request: Request, send: Send | None) -> Answer:
        if request.purpose != "draft":
            return await super()._repeat(request, send)
        with uncounted():
            answer = await super()._repeat(request, send)
        if usage := getattr(answer.native, "usage_metadata", None):
            self.usage = add_usage(self.usage, usage)
        return answer

    def _piece(self, chunk: Any, reader: ChunkReader) -> Piece:
        """With tools, stop streaming once reasoning appears: it must precede the text."""
        if "tools" in self.request.params and not self._is_monitored:
            self._is_held |= isinstance(chunk.content, list) and any(
                block["type"] == "reasoning" for block in chunk.content_blocks
            )
        return Piece("") if self._is_held else reader.read(chunk)
