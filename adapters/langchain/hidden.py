"""Make calls that the application's callbacks, streams and checkpoints do not see."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler, UsageMetadataCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langchain_core.outputs import ChatGeneration, LLMResult
from langchain_core.runnables import Runnable, RunnableConfig, ensure_config
from langchain_core.runnables.config import var_child_runnable_config

from guardrail.base.concurrency import caller_is_blocking, in_thread
from guardrail.base.errors import GuardrailError, ModelError
from guardrail.values.answer import Answer, Usage
from guardrail.values.request import Request
from guardrail.values.trace import Trace

from .._http import is_retryable, retry_after
from .messages import read

_GRAPH_KEYS = ("__pregel", "checkpoint_", "langgraph_", "ls_integration")


class Watcher(BaseCallbackHandler):
    """Sees one hidden call, and so knows what a chain's output no longer tells."""

    run_inline = True

    def __init__(self, request: Request) -> None:
        self.purpose = request.purpose
        self.prompt: list[BaseMessage] = []
        """What the last model was asked."""
        self.trace: Trace | None = None
        self._replies: list[BaseMessage] = []

    def on_chat_model_start(
        self, serialized: dict[str, Any], messages: list[list[BaseMessage]], **run: Any
    ) -> None:
        self.prompt, self.trace = messages[-1], None

    def on_llm_start(self, serialized: dict[str, Any], prompts: list[str], **run: Any) -> None:
        self.prompt, self.trace = [HumanMessage(prompts[-1])], None

    def on_llm_end(self, response: LLMResult, **run: Any) -> None:
        self._replies += [
            reply.message if isinstance(reply, ChatGeneration) else AIMessage(reply.text)
            for replies in response.generations
            for reply in replies[:1]
        ]

    @property
    def refusal(self) -> Answer | None:
        last = read(self._replies[-1]) if self._replies else None
        return replace(last, native=None) if last and last.refused else None

    def complete(self, answer: Answer) -> Answer:
        """Add what was seen of the models to the answer that was read from the output."""
        if not self._replies:
            return answer
        # LangChain marks a cache hit in this way alone.
        usage = getattr(self._replies[-1], "usage_metadata", None) or {}
        if self.purpose == "probe" and usage.get("total_cost") == 0:
            raise ModelError("LangChain's cache answered the probe; give the model cache=False")
        *_, last = replies = list(map(read, self._replies))
        return replace(
            answer,
            finish_reason=last.finish_reason,
            refused=last.refused,
            top_logprobs=last.top_logprobs,
            usage=sum((reply.usage for reply in replies), Usage()),
            calls=len(replies),
            trace=self.trace,
        )


current_watcher: ContextVar[Watcher | None] = ContextVar("guardrail_watcher", default=None)


def detached() -> RunnableConfig:
    """The config in force, without what ties a call to the surrounding graph."""
    config = ensure_config()
    config["configurable"] = _without_graph_keys(config["configurable"])
    config["metadata"] = _without_graph_keys(config["metadata"])
    return config


@contextmanager
def quietly(config: RunnableConfig, *handlers: BaseCallbackHandler) -> Iterator[None]:
    """Calls inherit callbacks from the context even when given none, so replace them there.

    Token counters are kept, since they hold no text.
    """
    callbacks = config.get("callbacks") or []
    inherited = callbacks if isinstance(callbacks, list) else callbacks.inheritable_handlers
    counters = [handler for handler in inherited if type(handler) is UsageMetadataCallbackHandler]
    quiet = config.copy()
    quiet["callbacks"] = [*counters, *handlers]
    quiet.pop("run_id", None)
    quiet.pop("run_name", None)
    token = var_child_runnable_config.set(quiet)
    try:
        yield
    finally:
        var_child_runnable_config.reset(token)


async def observe(
    name: str,
    watcher: Watcher,
    ask: Callable[[], Awaitable[Answer]],
    *,
    config: RunnableConfig | None = None,
    handlers: Sequence[BaseCallbackHandler] = (),
) -> Answer:
    """Get an answer under nobody's eyes but the watcher's. A failure becomes a ``ModelError``."""
    token = current_watcher.set(watcher)
    try:
        with quietly(config or detached(), watcher, *handlers):
            answer = await ask()
    except GuardrailError:
        raise
    except Exception as error:
        if getattr(error, "code", None) == "content_filter":
            return Answer("", finish_reason="content_filter", refused=True)
        if refusal := watcher.refusal:  # which a parser then tripped over
            return refusal
        raise _model_error(name, error) from None
    finally:
        current_watcher.reset(token)
    return watcher.complete(answer)


async def invoke(runnable: Runnable[Any, Any], value: Any, /, **arguments: Any) -> Any:
    """Call as the application does: a provider's async client belongs to a single event loop."""
    if caller_is_blocking():
        return await in_thread(lambda: runnable.invoke(value, **arguments))
    return await runnable.ainvoke(value, **arguments)


def _model_error(name: str, error: Exception) -> ModelError:
    """Each provider has its own exceptions, and any of their messages may quote the model."""
    kind, response = type(error).__name__, getattr(error, "response", None)
    candidates = (
        getattr(error, "status_code", None),
        getattr(response, "status_code", None),
        getattr(error, "code", None),
    )
    status = next(
        (code for code in candidates if isinstance(code, int) and 400 <= code < 600), None
    )
    is_passing = getattr(error, "is_retryable", False) or any(
        word in base.__name__ for base in type(error).__mro__ for word in ("Connect", "Timeout")
    )
    return ModelError(
        f"{name} answered with status {status}" if status else f"{name} raised {kind}",
        status=status,
        retryable=is_retryable(status, getattr(error, "code", None)) if status else is_passing,
        retry_after=retry_after(getattr(response, "headers", None) or {}),
        detail=f"{kind}: {error}"[:2000],
    )


def _without_graph_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if not key.startswith(_GRAPH_KEYS)}
