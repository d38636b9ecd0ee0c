"""Chat models that have their whole answer before they show any of it."""

from abc import abstractmethod
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any

from langchain_core.callbacks import AsyncCallbackManagerForLLMRun, CallbackManagerForLLMRun
from langchain_core.callbacks.manager import BaseRunManager
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import ensure_config

from guardrail.base.concurrency import run_sync

from .hidden import invoke
from .messages import as_chunk


class WholeChatModel(BaseChatModel):
    """Gives LangChain its four ways of calling from one async method."""

    cache: Any = False
    """A hit would skip the guard and its audit row, or a local model's trace."""

    @abstractmethod
    async def _reply(
        self, messages: list[BaseMessage], arguments: dict[str, Any], metadata: Mapping[str, Any]
    ) -> AIMessage: ...

    async def _respond(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None,
        run: BaseRunManager | None,
        arguments: dict[str, Any],
    ) -> AIMessage:
        metadata = run.metadata if run else ensure_config()["metadata"] | (self.metadata or {})
        arguments.pop("stream", None)
        return await self._reply(messages, arguments | ({"stop": stop} if stop else {}), metadata)

    async def _agenerate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        message = await self._respond(messages, stop, run_manager, kwargs)
        return ChatResult(generations=[ChatGeneration(message=message)])

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        message = run_sync(self._respond(messages, stop, run_manager, kwargs))
        return ChatResult(generations=[ChatGeneration(message=message)])

    async def _astream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> AsyncIterator[ChatGenerationChunk]:
        message = await self._respond(messages, stop, run_manager, kwargs)
        yield ChatGenerationChunk(message=as_chunk(message))

    def _stream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> Iterator[ChatGenerationChunk]:
        message = run_sync(self._respond(messages, stop, run_manager, kwargs))
        yield ChatGenerationChunk(message=as_chunk(message))


class ReleasedAnswer(WholeChatModel):
    message: AIMessage

    @property
    def _llm_type(self) -> str:
        return "guardrail"

    async def _reply(self, *args: Any) -> AIMessage:
        return self.message


async def announce(message: AIMessage, prompt: Sequence[BaseMessage]) -> AIMessage:
    """Show a message to callbacks and streams as the one run of a chat model that they expect.

    It comes back with an id, by which LangGraph knows that it has streamed it already.
    """
    uncounted = message.model_copy(update={"usage_metadata": None})  # the hidden run was counted
    announced = await invoke(ReleasedAnswer(message=uncounted), list(prompt))
    return message.model_copy(update={"id": announced.id})
