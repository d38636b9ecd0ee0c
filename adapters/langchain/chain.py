"""``guarded``: a guard around any Runnable that can be run again for each probe."""

from __future__ import annotations

import copy
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, cast

from langchain_core.messages import BaseMessage
from langchain_core.runnables import Runnable, RunnableConfig, ensure_config
from langchain_core.runnables.base import RunnableLike, coerce_to_runnable
from langchain_core.runnables.utils import ConfigurableFieldSpec

from guardrail.base.concurrency import run_sync
from guardrail.base.errors import InputError, PolicyError
from guardrail.guard import Guard, Ruling
from guardrail.policy.policy import PolicyLike
from guardrail.values.answer import Answer
from guardrail.values.decision import AnswerWithheld, Decision
from guardrail.values.request import Request

from .adapter_chat_model import show_to_callbacks
from .chain_io import ChainInput, answer_in, check_input_key, read_output, without_draft
from .errors import langchain_kinds
from .hidden_calls import Watcher, invoke
from .invocation import Invocation
from .messages import as_chunk, is_rewritten, request_for, shown, to_openai
from .model import RunnableModel
from .params import Rejected, is_summary, portable, uncached, wants_structure
from .probes import RepeatTripwire, check_repeatable, disarmed, disarmed_arguments
from .runnables import (
    answering_model,
    is_chat_model,
    replace_models,
)

In = TypeVar("In")
Out = TypeVar("Out")

_ROLES = ("developer", "user", "assistant", "tool", "function")
"""A message with any other role, such as "context", counts as a system message."""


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
        self._rejected: Rejected = set()
        self._input_key, self._output_key = input_key, output_key
        self._raises = raise_on_withheld
        self._gives_decision = False
        model = RunnableModel(chain)
        model.takes_asides = is_chat_model(chain)
        self.guard = model.guard(policy)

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
        return await self._acall_with_config(partial(self._run, arguments=kwargs), input, config)

    def stream(
        self, input: In, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[Out]:
        def run(values: Iterator[In]) -> Iterator[Out]:
            yield as_chunk(run_sync(self._run(next(values), kwargs)))

        return self._transform_stream_with_config(iter([input]), run, config)

    def astream(
        self, input: In, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Out]:
        async def once() -> AsyncIterator[In]:
            yield input

        async def run(values: AsyncIterator[In]) -> AsyncIterator[Out]:
            yield as_chunk(await self._run(await anext(values), kwargs))

        return self._atransform_stream_with_config(once(), run, config)

    async def _run(self, value: In, arguments: dict[str, Any]) -> Any:
        with langchain_kinds():
            return await self._guarded(value, arguments)

    async def _guarded(self, value: In, arguments: dict[str, Any]) -> Any:
        given = ChainInput.of(value, self._input_key)
        is_chat = is_chat_model(self._chain)
        params = portable(answering_model(self._chain)[1] | (arguments if is_chat else {}))
        request = request_for(given.messages, params)
        if is_chat:
            call = Invocation(self._chain, request, given.messages, arguments, self._rejected)
        else:
            call = _ChainInvocation(self._chain, request, given, arguments, self._output_key)
        metadata = ensure_config()["metadata"]
        ruling = await call.decide(self.guard, metadata)
        if self._gives_decision:
            return ruling.decision
        raises = self._raises or wants_structure(call.request) or is_summary(metadata)
        if raises and not ruling.decision.released:
            raise AnswerWithheld(ruling.decision)
        return await self._output(ruling, given, call.draft)

    async def _output(self, ruling: Ruling, given: ChainInput, draft: Any) -> Any:
        """Give the ruling the shape of the chain's own output."""
        decision, answer, key = ruling.decision, ruling.answer, self._output_key
        is_own = decision.released and not decision.escalation and draft is not None
        is_own = is_own and not is_rewritten(answer)  # or the output still has what was cut
        value = answer_in(draft, key) if draft is not None else None
        if not isinstance(value, str | BaseMessage):
            if is_own:
                return draft
            raise AnswerWithheld(decision)
        if answer and is_own:
            answer = replace(answer, native=value)
        message = await show_to_callbacks(shown(decision, answer), given.messages)
        value = decision.text if isinstance(value, str) else message
        if key is None:
            return value
        return {**(draft if is_own else without_draft(draft, given.whole)), key: value}


class _ChainInvocation(Invocation):
    """One input to a chain, which keeps its own settings and is only ever asked that input."""

    takes_asides = False

    def __init__(
        self,
        chain: Runnable[Any, Any],
        request: Request,
        given: ChainInput,
        arguments: dict[str, Any],
        output_key: str | None,
    ) -> None:
        super().__init__(chain, request, given.messages, arguments)
        self._given, self._output_key = given, output_key

    async def _aside(self, request: Request) -> Answer:
        raise PolicyError("a chain cannot be asked about its answer. Use GuardedChatModel.")

    async def _repeat(self, request: Request) -> Answer:
        chain, value, arguments = self._runnable, self._given.whole, dict(self._arguments)
        if request.purpose == "probe":
            chain = replace_models(disarmed(chain, arguments), uncached)
            value = self._given.reworded(self.request, request)
            arguments = disarmed_arguments(arguments)

        async def ask() -> Answer:
            output = await invoke(chain, copy.copy(value), **arguments)
            return read_output(output, self._output_key)

        watcher = Watcher(request)
        answer = await self._observe(watcher, ask, RepeatTripwire())
        if request.purpose != "draft":
            return answer
        return replace(answer, request=self._as_sent(watcher.prompt_for(answer)))

    def _as_sent(self, prompt: list[BaseMessage]) -> Request | None:
        """The prompt that the chain built, for detectors, the audit log and a stronger model."""
        if not prompt:
            return None
        try:
            turns = [
                m if m["role"] in _ROLES else m | {"role": "system"} for m in to_openai(prompt)
            ]
            question = self.request.question
            if all(turn["role"] != "user" for turn in turns):  # a request needs one
                turns.append({"role": "user", "content": question})
            sent = Request.of(turns, params=self.request.params)
        except InputError:  # a message in a form that only its provider reads
            return None
        reword = question if question in sent.prompt else None
        asked = self.request
        return replace(sent, reword=reword, answer_tools=asked.answer_tools, context=asked.context)
