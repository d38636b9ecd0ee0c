"""A guard around any Runnable that can be run again for each probe."""

from __future__ import annotations

import copy
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar, cast

from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.runnables import Runnable, RunnableConfig, ensure_config
from langchain_core.runnables.base import RunnableLike, coerce_to_runnable
from langchain_core.runnables.utils import ConfigurableFieldSpec

from guardrail.base.concurrency import run_sync
from guardrail.base.errors import InputError, PolicyError
from guardrail.guard import Guard, Ruling
from guardrail.values.answer import Answer
from guardrail.values.decision import AnswerWithheld, Decision
from guardrail.values.request import Request

from .chain_io import ChainInput, answer_in, check_input_key, read_output, without_draft
from .conversation import Conversation, request_for
from .hidden import Watcher, invoke, observe
from .messages import as_chunk, shown
from .model import ChatModel
from .params import portable, uncached, wants_structure
from .repeatable import Tripwire, check_repeatable
from .structure import answering_model, is_chat_model, replace_models
from .whole import announce
from .wrapped import Wrapped, decide, guard_for

if TYPE_CHECKING:
    from guardrail.policy.policy import PolicyLike

In = TypeVar("In")
Out = TypeVar("Out")


def guarded(
    chain: RunnableLike[In, Out],
    policy: Guard | PolicyLike,
    *,
    input_key: str | None = None,
    output_key: str | None = None,
    raise_on_withheld: bool = False,
) -> GuardedRunnable[In, Out]:
    """Guard a chain, which also answers the probes. The result returns what the chain returns.

    ``input_key`` and ``output_key`` say where the question and the answer are in a dict. Withheld
    text and messages are replaced by the rule's message. For any other output, or with
    ``raise_on_withheld``, ``AnswerWithheld`` is raised.
    """
    try:
        runnable: Runnable[In, Out] = coerce_to_runnable(cast("Any", chain))
    except TypeError:
        raise PolicyError(f"guarded needs a Runnable, not {type(chain).__name__}") from None
    return GuardedRunnable(runnable, policy, input_key, output_key, raise_on_withheld)


class GuardedRunnable(Runnable[In, Out]):
    """What ``guarded`` returns."""

    def __init__(
        self,
        chain: Runnable[In, Out],
        policy: Guard | PolicyLike,
        input_key: str | None,
        output_key: str | None,
        raise_on_withheld: bool,
    ) -> None:
        check_repeatable(chain)
        check_input_key(chain, input_key)
        self.name = "Guarded"
        self._chain = chain
        self._chat = ChatModel(chain) if is_chat_model(chain) else None
        self._model = Wrapped(chain, takes_asides=self._chat is not None)
        self._bound = answering_model(chain)[1]
        self._input_key, self._output_key = input_key, output_key
        self._raises = raise_on_withheld
        self._gives_decision = False
        self.guard = guard_for(policy, self._model)

    def as_decision(self) -> Runnable[In, Decision]:
        """The same chain, returning the ``Decision`` whether or not it released the answer."""
        deciding = copy.copy(self)
        deciding._gives_decision = True
        return cast("Runnable[In, Decision]", deciding)

    @property
    def InputType(self) -> type[In]:
        return self._chain.InputType

    @property
    def OutputType(self) -> Any:
        return Decision if self._gives_decision else self._chain.OutputType

    @property
    def config_specs(self) -> list[ConfigurableFieldSpec]:
        return self._chain.config_specs

    def get_input_schema(self, config: RunnableConfig | None = None) -> Any:
        return self._chain.get_input_schema(config)

    def invoke(self, input: In, config: RunnableConfig | None = None, **kwargs: Any) -> Out:
        return self._call_with_config(lambda i: run_sync(self._run(i, kwargs)), input, config)

    async def ainvoke(self, input: In, config: RunnableConfig | None = None, **kwargs: Any) -> Out:
        async def run(value: In) -> Any:
            return await self._run(value, kwargs)

        return await self._acall_with_config(run, input, config)

    def stream(
        self, input: In, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[Out]:
        def run(values: Iterator[In]) -> Iterator[Out]:
            yield _chunk(run_sync(self._run(next(values), kwargs)))

        return self._transform_stream_with_config(iter([input]), run, config)

    def astream(
        self, input: In, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Out]:
        async def once() -> AsyncIterator[In]:
            yield input

        async def run(values: AsyncIterator[In]) -> AsyncIterator[Out]:
            yield _chunk(await self._run(await anext(values), kwargs))

        return self._atransform_stream_with_config(once(), run, config)

    async def _run(self, value: In, arguments: dict[str, Any]) -> Any:
        given = ChainInput.of(value, self._input_key)
        call: Conversation | _ChainCall
        if self._chat:
            params = portable(self._bound | arguments)
            call = Conversation(self._chat, given.messages, arguments, params)
        else:
            call = _ChainCall(self, given, arguments)
        drafts: list[Answer] = []

        async def generate(request: Request) -> Answer:
            answer = await call.generate(request)
            if request.purpose == "draft":
                drafts.append(answer)
            return answer

        model = self._model.answering(generate)
        ruling = await decide(self.guard, model, call.request, ensure_config()["metadata"])
        if self._gives_decision:
            return ruling.decision
        if not ruling.decision.released and (self._raises or wants_structure(call.request)):
            raise AnswerWithheld(ruling.decision)
        return await self._output(ruling, given, drafts[-1].native)

    async def _output(self, ruling: Ruling, given: ChainInput, draft: Any) -> Any:
        """Give the ruling the shape of the chain's own output."""
        decision, answer, key = ruling.decision, ruling.answer, self._output_key
        is_own = decision.released and not decision.escalation and draft is not None
        value = answer_in(draft, key) if draft is not None else None
        if not isinstance(value, str | BaseMessage):
            if is_own:
                return draft
            raise AnswerWithheld(decision)
        if answer and is_own:
            answer = replace(answer, native=value)
        message = await announce(shown(decision, answer), given.messages)
        value = decision.text if isinstance(value, str) else message
        if key is None:
            return value
        return {**(draft if is_own else without_draft(draft, given.whole)), key: value}


class _ChainCall:
    """One input to a chain, which keeps its own settings and is only ever asked that input."""

    def __init__(
        self, owner: GuardedRunnable[Any, Any], given: ChainInput, arguments: dict[str, Any]
    ) -> None:
        self.request = request_for(given.messages, portable(owner._bound))
        self._owner = owner
        self._given = given
        self._arguments = arguments

    async def generate(self, request: Request) -> Answer:
        chain, value = self._owner._chain, self._given.whole
        if request.purpose == "aside":
            raise PolicyError("a chain cannot be asked about its answer. Use GuardedChatModel.")
        if request.purpose == "probe":
            chain = replace_models(chain, uncached)
            value = self._given.reworded(self.request, request)

        async def ask() -> Answer:
            output = await invoke(chain, copy.copy(value), **self._arguments)
            return read_output(output, self._owner._output_key)

        watcher = Watcher(request)
        answer = await observe(self._owner._model.name, watcher, ask, handlers=[Tripwire()])
        if request.purpose == "draft":
            answer = replace(answer, request=self._as_sent(watcher.prompt))
        return answer

    def _as_sent(self, messages: list[BaseMessage]) -> Request | None:
        """The prompt that the chain built, for the audit log and for a stronger model."""
        try:
            sent = request_for(messages, self.request.params)
        except InputError:  # no model was called, or none with a user's message
            return None
        question = self.request.question
        return replace(sent, reword=question) if question in sent.prompt else sent


def _chunk(output: Any) -> Any:
    return as_chunk(output) if isinstance(output, AIMessage) else output
