"""The guard's own models and answers, as LangChain chat models."""

from abc import abstractmethod
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from langchain_core.callbacks.manager import BaseRunManager
from langchain_core.language_models import BaseChatModel, LangSmithParams, LanguageModelInput
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable, ensure_config
from pydantic import Field, field_validator

from guardrail.base import plugins
from guardrail.base.concurrency import run_sync
from guardrail.values.model import as_model
from guardrail.values.request import Request

from .hidden_calls import current_watcher, invoke
from .messages import as_chunk, to_openai, write
from .params import portable


class BufferedChatModel(BaseChatModel):
    """Has its whole answer before it shows any, so one method serves every way of calling."""

    cache: Any = False
    """A hit would skip the guard and its audit row, or a local model's trace."""

    @abstractmethod
    async def _reply(
        self, messages: list[BaseMessage], arguments: dict[str, Any], metadata: Mapping[str, Any]
    ) -> AIMessage: ...

    async def _agenerate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: BaseRunManager | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        inherited = ensure_config()["metadata"] | (self.metadata or {})
        kwargs.pop("stream", None)
        arguments = kwargs | ({"stop": stop} if stop else {})
        metadata = run_manager.metadata if run_manager else inherited
        message = await self._reply(messages, arguments, metadata)
        return ChatResult(generations=[ChatGeneration(message=message)])

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: BaseRunManager | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        return run_sync(self._agenerate(messages, stop, run_manager, **kwargs))

    async def _astream(self, *args: Any, **kwargs: Any) -> AsyncIterator[ChatGenerationChunk]:
        yield _only_chunk(await self._agenerate(*args, **kwargs))

    def _stream(self, *args: Any, **kwargs: Any) -> Iterator[ChatGenerationChunk]:
        yield _only_chunk(self._generate(*args, **kwargs))


def _only_chunk(result: ChatResult) -> ChatGenerationChunk:
    return ChatGenerationChunk(message=as_chunk(result.generations[0].message))


class AdapterChatModel(BufferedChatModel):
    """A chat model over an adapter. It guards nothing itself.

    Over ``TransformersModel`` it hands its trace to a guard around it, so that EUQ works. Over a
    model from ``guardrail.testing`` it tells drafts from probes, so that a chain can be tested.
    """

    model: Any = Field(exclude=True)
    temperature: float | None = None
    max_tokens: int | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: list[str] | None = None

    _is_a_model = field_validator("model")(staticmethod(as_model))

    @property
    def _llm_type(self) -> str:
        return "guardrail-adapter"

    def bind_tools(
        self, tools: Sequence[Any], *, tool_choice: str | None = None, **kwargs: Any
    ) -> Runnable[LanguageModelInput, AIMessage]:
        return self.bind(**kwargs, **portable({"tools": tools, "tool_choice": tool_choice}))

    def _get_ls_params(self, stop: list[str] | None = None, **kwargs: Any) -> LangSmithParams:
        return super()._get_ls_params(stop or self.stop, **{"model": self.model.name, **kwargs})

    async def _reply(
        self, messages: list[BaseMessage], arguments: dict[str, Any], metadata: Mapping[str, Any]
    ) -> AIMessage:
        watcher = current_watcher.get()
        request = Request.of(to_openai(messages), params=portable(dict(self) | arguments))
        await plugins.prepare(self.model)
        answer = await self.model.generate(
            replace(request, purpose=watcher.purpose) if watcher else request
        )
        if watcher:  # not in the message, which histories and checkpoints would store
            watcher.trace = answer.trace
        return write(answer, self.model.name)


class ReleasedAnswer(BufferedChatModel):
    message: AIMessage

    @property
    def _llm_type(self) -> str:
        return "guardrail"

    async def _reply(self, *args: Any) -> AIMessage:
        return self.message


async def show_to_callbacks(message: AIMessage, prompt: Sequence[BaseMessage]) -> AIMessage:
    """Show a message to callbacks and streams as the one run of a chat model that they expect.

    It comes back with an id, by which LangGraph knows that it has streamed it already.
    """
    uncounted = message.model_copy(update={"usage_metadata": None})  # the hidden run was counted
    replayed = await invoke(ReleasedAnswer(message=uncounted), list(prompt))
    return message.model_copy(update={"id": replayed.id})
