"""Capture a hidden model's chunks, and replay the released ones as a chat model's stream.

Work that streams is a coroutine function that is given `send`. It sends chunks as they come,
and returns what is left. Without `send` the same function returns the whole.
"""

import asyncio
from abc import abstractmethod
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator, Mapping
from contextlib import aclosing
from contextvars import copy_context
from functools import partial
from typing import Any, Self, cast
from uuid import UUID, uuid4

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.callbacks.manager import BaseRunManager
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, message_chunk_to_message
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import ensure_config

from guardrail.base import concurrency
from guardrail.values.answer import Piece

from ..params import Send as Send
from .hidden_calls import invoke
from .messages import as_chunk, remainder
from .params import is_internal_call


def relayed(work: Callable[[Send], Coroutine[Any, Any, Any]]) -> AsyncGenerator[Any, None]:
    """Yield what `work` sends from any thread, then its result. Closing this cancels it."""

    async def from_any_thread(put: Send) -> Any:
        loop, has_ended = asyncio.get_running_loop(), False

        def send(item: Any) -> None:
            if has_ended:  # a blocking call can be stopped only from within
                raise asyncio.CancelledError
            loop.call_soon_threadsafe(put, item)

        try:
            return await work(send)
        finally:
            has_ended = True

    return concurrency.relayed(from_any_thread)


async def passed_on(items: AsyncGenerator[Any, None], send: Callable[[Piece], object]) -> Any:
    """The reverse of `relayed`: send a stream's pieces, and return the result that ends it."""
    async with aclosing(items):
        async for item in items:
            if isinstance(item, Piece):
                send(item)
    return item


def keeping(kept: list[Any], send: Send) -> Send:
    """Return a `send` that also keeps what it sends."""

    def keep_and_send(item: Any) -> None:
        kept.append(item)
        send(item)

    return keep_and_send


class ChunkListener(BaseCallbackHandler):
    """Makes a chat model stream though it is invoked, and passes its chunks on.

    LangChain does that for a handler with the two `tap` methods, which it does not document.
    """

    run_inline = True

    def __init__(self, send: Send) -> None:
        self._send = send
        self._answering: set[UUID] = set()

    def on_chat_model_start(self, *args: Any, **run: Any) -> None:
        # Middleware marks the calls whose raw text it does not want streamed.
        if "nostream" not in run["tags"] and not is_internal_call(run["metadata"]):
            self._answering.add(run["run_id"])

    def on_llm_new_token(self, *args: Any, **run: Any) -> None:
        if run["run_id"] in self._answering and isinstance(run["chunk"], ChatGenerationChunk):
            self._send(run["chunk"].message)

    def tap_output_iter(self, run_id: UUID, output: Any) -> Any:
        return output

    tap_output_aiter = tap_output_iter


def is_listened_to() -> bool:
    """Whether the caller streams events or messages, and so wants chunks from `invoke` too."""
    callbacks = ensure_config().get("callbacks") or []
    handlers = callbacks if isinstance(callbacks, list) else callbacks.handlers
    return any(hasattr(handler, "tap_output_iter") for handler in handlers)


class OneMethodChatModel(BaseChatModel):
    """A base class whose `_reply` implements blocking, async, streamed and whole calls."""

    cache: Any = False
    """Off, since a cache hit would skip the guard and its audit row, or a local model's trace."""

    @abstractmethod
    async def _reply(
        self,
        messages: list[BaseMessage],
        arguments: dict[str, Any],
        metadata: Mapping[str, Any],
        send: Send | None,
    ) -> AIMessage: ...

    def _work(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: BaseRunManager | None = None,
        **kwargs: Any,
    ) -> Callable[[Send | None], Coroutine[Any, Any, AIMessage]]:
        inherited = ensure_config()["metadata"] | (self.metadata or {})
        kwargs.pop("stream", None)
        arguments = kwargs | ({"stop": stop} if stop else {})
        metadata = run_manager.metadata if run_manager else inherited
        return partial(self._reply, messages, arguments, metadata)

    # LangChain passes `run_manager` only to a method that names it.
    async def _agenerate(
        self, messages: Any, stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> ChatResult:
        message = await self._work(messages, stop, run_manager, **kwargs)(None)
        return ChatResult(generations=[ChatGeneration(message=message)])

    def _generate(
        self, messages: Any, stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> ChatResult:
        return concurrency.run_sync(self._agenerate(messages, stop, run_manager, **kwargs))

    async def _astream(
        self, *args: Any, **kwargs: Any
    ) -> AsyncGenerator[ChatGenerationChunk, None]:
        async with aclosing(relayed(self._work(*args, **kwargs))) as messages:
            async for message in messages:
                yield ChatGenerationChunk(message=as_chunk(message))

    def _stream(self, *args: Any, **kwargs: Any) -> Iterator[ChatGenerationChunk]:
        return concurrency.iterate_sync(self._astream(*args, **kwargs))


class ShownRun:
    """Reports the released answer to callbacks and streams as a single model run."""

    def __init__(self, prompt: list[BaseMessage]) -> None:
        self.chunks: list[AIMessageChunk] = []
        self._prompt = prompt
        self._model = ReleasedAnswer(messages=asyncio.Queue())
        self._context = copy_context()  # chunks are added from where callbacks are hidden
        self._run: asyncio.Task[AIMessage] | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._run and error:
            self._model.messages.put_nowait(error)
            await asyncio.gather(self._run, return_exceptions=True)

    def add(self, chunk: AIMessageChunk) -> AIMessageChunk:
        """Report a chunk, and return it with the run's id."""
        if self._run is None:
            showing = invoke(self._model, self._prompt, stream=True)
            self._run = asyncio.create_task(showing, context=self._context)
        first = self.chunks[0].id if self.chunks else chunk.id
        run_id = first if first and not first.startswith("lc_") else uuid4().hex
        self.chunks.append(chunk := chunk.model_copy(update={"id": run_id}))
        self._show(chunk)
        return chunk

    async def end(self, message: AIMessage) -> AIMessage:
        """End the run, and return the message with its id, so LangGraph streams it only once."""
        self._show(remainder(cast("AIMessage", message_chunk_to_message(message)), self.chunks))
        shown = await (self._run or invoke(self._model, self._prompt))
        return message.model_copy(update={"id": shown.id})

    def _show(self, message: AIMessage) -> None:
        uncounted = message.model_copy(update={"usage_metadata": None})  # already counted
        self._model.messages.put_nowait(uncounted)


class ReleasedAnswer(OneMethodChatModel):
    messages: Any
    """A queue: any chunks, and then the rest of the message or an error."""

    @property
    def _llm_type(self) -> str:
        return "guardrail"

    async def _reply(self, *args: Any) -> AIMessage:
        *_, send = args
        while isinstance(item := await self.messages.get(), AIMessageChunk):
            send(item)
        if isinstance(item, BaseException):
            raise item
        message: AIMessage = item
        return message
