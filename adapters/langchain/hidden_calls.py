"""Make calls that the application's callbacks, streams and checkpoints do not see.

All that relies on how LangChain and LangGraph keep their context is here.
"""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import replace
from typing import Any, cast
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler, UsageMetadataCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage
from langchain_core.outputs import ChatGeneration, LLMResult
from langchain_core.prompt_values import PromptValue
from langchain_core.runnables import Runnable, RunnableConfig, ensure_config
from langchain_core.runnables.config import var_child_runnable_config

from guardrail.base.concurrency import caller_is_blocking, in_thread
from guardrail.base.errors import GuardrailError, ModelError
from guardrail.values.answer import Answer, Trace, Usage
from guardrail.values.request import Request

from .errors import model_error
from .messages import has_failed, hosted_results, read
from .runnables import ModelRun

_GRAPH_KEYS = ("__pregel", "checkpoint_", "langgraph_", "ls_integration")


class Watcher(BaseCallbackHandler):
    """Records the prompts, replies and settings of the models within one hidden call."""

    run_inline = True

    def __init__(self, request: Request, config: RunnableConfig | None = None) -> None:
        self.request, self.config = request, config or detached()
        self.trace: Trace | None = None
        self.hosted_results = ""
        self.fallback: str | None = None
        """The model that answered after another had failed."""
        self.runs: dict[UUID, ModelRun] = {}
        self._failed: list[str | None] = []
        self._filled_template: list[BaseMessage] = []
        self._replies: dict[UUID, BaseMessage] = {}

    def on_chain_end(self, outputs: Any, **run: Any) -> None:
        if isinstance(outputs, PromptValue):
            self._filled_template = outputs.to_messages()

    def on_chat_model_start(
        self, serialized: dict[str, Any], messages: list[list[BaseMessage]], **run: Any
    ) -> None:
        self._start(serialized, messages[-1], run)

    def on_llm_start(self, serialized: dict[str, Any], prompts: list[str], **run: Any) -> None:
        self._start(serialized, [HumanMessage(prompts[-1])], run)

    def _start(self, serialized: dict[str, Any], prompt: list[BaseMessage], run: Any) -> None:
        name = (run.get("metadata") or {}).get("ls_model_name")
        started = ModelRun(serialized, name, run.get("invocation_params") or {}, prompt)
        self.runs[run["run_id"]], self.trace = started, None

    def _name(self, run: UUID) -> str | None:
        return self.runs[run].name if run in self.runs else None

    def on_llm_end(self, response: LLMResult, **run: Any) -> None:
        for reply in (replies[0] for replies in response.generations if replies):
            message = reply.message if isinstance(reply, ChatGeneration) else AIMessage(reply.text)
            self._replies[run["run_id"]] = message
            self.hosted_results += hosted_results(message)
        name = self._name(run["run_id"])
        self.fallback = name if self._failed and name not in self._failed else None

    def on_llm_error(self, error: BaseException, **run: Any) -> None:
        self._failed.append(self._name(run["run_id"]))

    @property
    def last_run(self) -> ModelRun | None:
        return next(reversed(self.runs.values()), None)

    def author_of(self, answer: Answer) -> ModelRun | None:
        """Return the run of the model whose reply is this answer, unchanged by any later step."""
        for run, reply in reversed(self._replies.copy().items()):
            if read(reply).content.strip() == answer.content.strip():
                return self.runs.get(run)
        return None

    def writer_of(self, answer: Answer) -> ModelRun | None:
        """Return the run of the answer's author, or else of the last model."""
        return self.author_of(answer) or self.last_run

    def prompt_of(self, run: ModelRun | None) -> list[BaseMessage]:
        """A cached text model and a provider's bare client report no run: the template counts."""
        if run is None:
            return self._filled_template
        return [SystemMessage(run.instructions), *run.prompt] if run.instructions else run.prompt

    async def observe(
        self, name: str, ask: Callable[[], Awaitable[Answer]], *handlers: BaseCallbackHandler
    ) -> Answer:
        """Get an answer that only this watcher sees. A failure becomes a `ModelError`."""
        token = current_watcher.set(self)
        try:
            with quietly(self.config, self, *handlers):
                answer = await ask()
        except GuardrailError:
            raise
        except Exception as error:
            if getattr(error, "code", None) == "content_filter":
                return Answer("", finish_reason="content_filter", refused=True)
            is_cut_off = type(error).__name__ == "LengthFinishReasonError"
            if is_cut_off and self.request.purpose == "aside":
                # OpenAI's client raises this when structured output hits the token limit.
                text = cast("Any", error).completion.choices[0].message.content
                return Answer(text or "", finish_reason="length")
            last = next(map(read, reversed(self._replies.values())), None)
            if last and last.refused:  # the error came from parsing a refusal
                return replace(last, native=None)
            raise model_error(name, error) from None
        finally:
            current_watcher.reset(token)
        return self._complete(answer)

    def drop_logprobs(self) -> None:
        """Remove log probabilities from the replies in place, so the chain's output has none."""
        for reply in self._replies.values():
            reply.response_metadata.pop("logprobs", None)

    def _complete(self, answer: Answer) -> Answer:
        """Add the recorded usage, finish reason, log probabilities and trace to the answer."""
        messages = list(self._replies.values())
        if not messages:
            return answer
        # A total cost of 0 is LangChain's only sign of a cache hit.
        usage = getattr(messages[-1], "usage_metadata", None) or {}
        if self.request.purpose == "probe" and usage.get("total_cost") == 0:
            raise ModelError("LangChain's cache answered the probe; give the model cache=False")
        if has_failed(messages[-1]):
            raise ModelError("the model broke off its answer with an error", retryable=True)
        *_, last = replies = list(map(read, messages))
        note = f"{self.fallback} answered in place of a model that failed"
        return replace(
            answer,
            notes=(note,) if self.fallback else (),
            finish_reason=last.finish_reason,
            refused=last.refused,
            top_logprobs=last.top_logprobs,
            token_logprobs=last.token_logprobs,
            usage=sum((reply.usage for reply in replies), Usage()),
            calls=len(replies) + len(self._failed),
            trace=self.trace,
        )


current_watcher: ContextVar[Watcher | None] = ContextVar("guardrail_watcher", default=None)


def has_checkpointer() -> bool:
    """Whether the surrounding graph can be resumed. LangGraph has no public way to ask."""
    return bool(ensure_config()["configurable"].get("__pregel_checkpointer"))


def detached() -> RunnableConfig:
    """The config in force, without what ties a call to the surrounding graph."""
    config = ensure_config()
    config["configurable"] = _without_graph_keys(config["configurable"])
    config["metadata"] = _without_graph_keys(config["metadata"])
    return config


@contextmanager
def quietly(config: RunnableConfig, *handlers: BaseCallbackHandler) -> Iterator[None]:
    """Replace the callbacks in the context, which calls inherit even when given none.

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


@contextmanager
def uncounted() -> Iterator[None]:
    """Hide a call from token counters too, which LangChain keeps in context variables."""
    config = detached()
    config["callbacks"] = None
    with quietly(config), ExitStack() as restore:
        for variable, value in copy_context().items():
            if isinstance(value, UsageMetadataCallbackHandler):
                restore.callback(variable.reset, variable.set(None))
        yield


async def invoke(runnable: Runnable[Any, Any], value: Any, /, **arguments: Any) -> Any:
    """Invoke in the caller's style, blocking or async: async clients are tied to one loop."""
    if caller_is_blocking():
        return await in_thread(lambda: runnable.invoke(value, **arguments))
    return await runnable.ainvoke(value, **arguments)


async def stream(
    runnable: Runnable[Any, Any], value: Any, send: Callable[[Any], object], /, **arguments: Any
) -> None:
    """Stream in the caller's style, blocking or async, and pass each chunk to `send`."""

    def blocking() -> None:
        for chunk in runnable.stream(value, **arguments):
            send(chunk)

    if caller_is_blocking():
        await in_thread(blocking)
    else:
        async for chunk in runnable.astream(value, **arguments):
            send(chunk)


def _without_graph_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if not key.startswith(_GRAPH_KEYS)}
