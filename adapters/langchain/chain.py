"""`guarded`: a guard around any Runnable that can be run again for each probe."""

from __future__ import annotations

import copy
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, cast

from langchain_core.language_models import BaseLLM
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.runnables import Runnable, RunnableConfig, ensure_config
from langchain_core.runnables.base import RunnableLike, coerce_to_runnable
from langchain_core.runnables.utils import ConfigurableFieldSpec

from guardrail.base.concurrency import iterate_sync, run_sync
from guardrail.base.errors import CheckFailed, PolicyError
from guardrail.guard import Guard, GuardResult
from guardrail.policy.policy import PolicyLike
from guardrail.values.answer import Answer, Piece
from guardrail.values.decision import AnswerWithheld, Decision
from guardrail.values.model import Model
from guardrail.values.request import Request

from .chain_io import (
    ChainInput,
    added_up,
    answer_in,
    answer_in_chunk,
    check_input_key,
    parsed_like,
    read_output,
    with_answer,
    without_draft,
)
from .errors import langchain_kinds
from .hidden_calls import Watcher, invoke, stream
from .invocation import OUT_OF_REACH, IndirectInvocation, Invocation
from .messages import ChunkReader, as_chunk, is_rewritten, read, remainder, request_for, shown
from .model import RunnableModel
from .params import (
    QuirksByModel,
    is_cached,
    is_internal_call,
    openai_params,
    sampling_settings,
    tuned,
    uncached,
    wants_structure,
)
from .probes import RepeatTripwire, check_repeatable, disarmed, disarmed_arguments
from .runnables import (
    Candidate,
    answering_model,
    candidates,
    is_chat_model,
    parses,
    replace_models,
    walk,
)
from .streaming import Send, ShownRun, is_listened_to, keeping, relayed

In = TypeVar("In")
Out = TypeVar("Out")

_NOTHING = object()


def guarded(
    chain: RunnableLike[In, Out],
    policy: Guard | PolicyLike,
    *,
    input_key: str | None = None,
    output_key: str | None = None,
    raise_on_withheld: bool = False,
) -> GuardedRunnable[In, Out]:
    """Check a chain's answers for hallucinations. The chain itself also answers the probes.

    The input is text, a message, a list of messages or content blocks, or a dict with one of
    those under `input_key`. Probes reword only the question. Detectors, the audit log and an
    escalation get the prompt of the model whose reply is the answer, or else the last model's. If
    the chain calls a provider's client directly, they get the last prompt template that was
    filled, or only the question.

    A withheld text or message is replaced by the rule's message. A call raises `AnswerWithheld`
    for any other output, if the provider's filter rejects the prompt, or if structured output was
    escalated to a model (whose answer is in `.decision.text`). A message that was cut, mended or
    retried is built anew, without the provider's metadata, log probabilities or reasoning blocks.
    Mended structured output is validated as the type that the chain gave. `<think>` text is taken
    out of every answer.

    A doubted tool call goes back to the model that wrote it, without running the chain again. If a
    later step has edited the call, it is withheld.

    Under `stream: sentences`, structured output, any parser but `StrOutputParser`, and answers
    with hosted tools are checked whole. Closing a stream stops the model, and is still logged.

    For a model that a function inside the chain calls, set `store=False` and `cache=False`
    yourself. Otherwise the provider stores the probes, and a probe that hits LangChain's cache
    fails. If such a model has hosted tools and the policy has probes, a call raises `PolicyError`.

    Args:
        chain: A Runnable, or anything that LangChain can make one of.
        policy: A `Guard`, or a policy as `Guard` takes it.
        input_key: Where the question is in a dict. It can be left out if the dict has one key, or
            exactly one of `question`, `input`, `query` and `messages`.
        output_key: Where the answer is in a dict. By default the whole output is the answer.
        raise_on_withheld: Whether to raise `AnswerWithheld` for every withheld answer. Once a part
            has been streamed, nothing is raised and the rule's message ends the text.

    Returns:
        A Runnable that takes and returns what the chain does.

    Raises:
        PolicyError: If the chain runs tools, keeps a history or is a graph, if the key of the
            question is unclear, or if the policy cannot work on a chain.
    """
    try:
        runnable: Runnable[In, Out] = coerce_to_runnable(cast("Any", chain))
    except TypeError:
        raise PolicyError(f"guarded needs a Runnable, not {type(chain).__name__}") from None
    return GuardedRunnable(runnable, policy, input_key, output_key, raise_on_withheld)


class GuardedRunnable(Runnable[In, Out]):
    """A chain with a guard around it. `guarded` builds one, and describes the arguments.

    It is invoked, batched and streamed like any other Runnable.

    Attributes:
        guard: The `Guard` that checks the chain's answers.
    """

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
        self._quirks: QuirksByModel = {}
        self._input_key, self._output_key = input_key, output_key
        self._raises = raise_on_withheld
        self._gives_decision = False
        model = RunnableModel(chain)
        model.takes_asides = is_chat_model(chain)
        if found := candidates(chain, {}):  # each call then finds the one that wrote its draft
            model.judge = RunnableModel(found[-1].bound)
        self.guard = model.guard(policy)

    def as_decision(self) -> Runnable[In, Decision]:
        """Get the guard's decisions in place of the chain's output.

        Returns:
            The same chain, which returns the `Decision` whether or not the answer was released.
        """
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
            yield from iterate_sync(self._chunks(next(values), kwargs))

        return self._transform_stream_with_config(iter([input]), run, config)

    def astream(
        self, input: In, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Out]:
        async def once() -> AsyncIterator[In]:
            yield input

        async def run(values: AsyncIterator[In]) -> AsyncIterator[Out]:
            async with aclosing(self._chunks(await anext(values), kwargs)) as chunks:
                async for chunk in chunks:
                    yield chunk

        return self._atransform_stream_with_config(once(), run, config)

    async def _chunks(self, value: In, arguments: dict[str, Any]) -> AsyncGenerator[Any, None]:
        async with aclosing(relayed(partial(self._run, value, arguments))) as chunks:
            async for chunk in chunks:
                if chunk is not _NOTHING:
                    yield chunk

    async def _run(self, value: In, arguments: dict[str, Any], send: Send | None = None) -> Any:
        """Run the guarded chain and return its output, or only the last chunk if streaming."""
        with langchain_kinds():
            given = ChainInput(value, self._input_key)
            call = self._invocation(given, arguments)
            decide = partial(call.decide, self.guard, ensure_config()["metadata"])
            if self._gives_decision:
                return (await decide()).decision
            async with ShownRun(given.messages) as run:
                stream = _OutputStream(run, self._output_key, send)
                is_streamed = send or (is_listened_to() and not parses(self._chain))
                result = await decide(stream.add if is_streamed else None)
                output = await self._output(result, given, call, run)
                return stream.last(output, result.decision) if send else output

    def _invocation(self, given: ChainInput, arguments: dict[str, Any]) -> Invocation:
        is_chat = is_chat_model(self._chain)
        params = openai_params(answering_model(self._chain)[1] | (arguments if is_chat else {}))
        request = request_for(given.messages, params)
        if is_chat:
            return Invocation(self._chain, request, given.messages, arguments, self._quirks)
        return _ChainInvocation(
            self._chain, request, given, arguments, self._output_key, self._quirks
        )

    async def _output(
        self, result: GuardResult, given: ChainInput, call: Invocation, run: ShownRun
    ) -> Any:
        """Give the result the shape of the chain's own output."""
        decision, answer, key, draft = result.decision, result.answer, self._output_key, call.draft
        is_internal = is_internal_call(ensure_config()["metadata"])
        if not decision.released and (self._raises or wants_structure(call.request) or is_internal):
            raise AnswerWithheld(decision)
        is_own = decision.released and not decision.escalation and draft is not None
        is_whole = is_own and not is_rewritten(answer)  # or the output still has what was cut
        value = answer_in(draft, key) if draft is not None else None
        if isinstance(value, str | BaseMessage):
            answer = replace(answer, native=value) if answer and is_whole else answer
            message = await run.end(shown(decision, answer))
            value = decision.text if isinstance(value, str) else message
        elif not is_whole:
            value = parsed_like(value, answer.text, call.request) if answer and is_own else None
            if value is None:
                raise AnswerWithheld(decision)
        if key is None:
            return value
        return {**(draft if is_whole else without_draft(draft, given.whole)), key: value}


class _OutputStream:
    """Forwards a chain's chunks to the caller, and their answer text to the callbacks."""

    def __init__(self, run: ShownRun, key: str | None, send: Send | None) -> None:
        self._run, self._key, self._send = run, key, send
        self._has_begun = False

    def add(self, chunk: Any) -> None:
        self._has_begun = True
        value = answer_in_chunk(chunk, self._key)
        if isinstance(value, AIMessageChunk):
            chunk = with_answer(chunk, self._key, self._run.add(value))
        elif isinstance(value, str):
            self._run.add(AIMessageChunk(content=value))
        if self._send:
            self._send(chunk)

    def last(self, output: Any, decision: Decision) -> Any:
        """Return the final chunk, if one is needed for the stream to add up to the output."""
        if not self._has_begun:
            return as_chunk(output)
        value, is_monitored = answer_in(output, self._key), decision.mode == "monitor"
        if isinstance(value, AIMessage) and self._run.chunks:
            rest = as_chunk(remainder(value, self._run.chunks))
        elif is_monitored:
            return _NOTHING
        else:
            rest = value.removeprefix("".join(chunk.text for chunk in self._run.chunks))
        return with_answer({} if is_monitored else output, self._key, rest)


class _ChainInvocation(IndirectInvocation):
    """One call to a chain. It runs drafts and probes, but takes no other prompts (asides)."""

    takes_asides, takes_retries = False, True

    def __init__(
        self,
        chain: Runnable[Any, Any],
        request: Request,
        given: ChainInput,
        arguments: dict[str, Any],
        output_key: str | None,
        quirks: QuirksByModel,
    ) -> None:
        super().__init__(chain, request, given.messages, arguments, quirks)
        self._judge: Model | None = None
        self._given, self._output_key = given, output_key
        self._gives_text = False
        self._is_parsed |= parses(chain)

    @property
    def judge(self) -> Model:  # type: ignore[override]
        """The model that wrote the draft, or if unknown `self`, whose judge calls raise."""
        if not self._judge and (writer := self._writer() or self._cached_writer()):
            self._judge = judge = RunnableModel(writer.bound, self._quirks)
            is_lasting = any(part is writer.model for part in walk(self._runnable))
            # A temporary copy of a model would lose its rate-limit state, so use the chain's.
            judge.service = RunnableModel(writer.model).service if is_lasting else self.service
        return self._judge or self

    def _cached_writer(self) -> Candidate | None:
        """The chain's only model, if that is a text model, which reports no run on a cache hit."""
        if self._run or not (self._drafted.is_set() or self._sent):
            return None
        match self._candidates(self._drafting):
            case [only] if isinstance(only.model, BaseLLM) and is_cached(only.model):
                return only
        return None

    async def _aside(self, request: Request) -> Answer:
        raise PolicyError(OUT_OF_REACH)

    async def _retry(self, request: Request) -> Answer:
        """Send the calls back to the model that wrote them, as the chain has no place for that."""
        reply, writer = answer_in(self._reply, self._output_key), self._writer()
        if not (writer and self._run and self._watcher.author_of(read(reply))):
            raise CheckFailed("the call cannot go back to a model that the chain hides or edits")
        call = Invocation(writer.bound, self.request, self._run.prompt, {}, self._quirks)
        call._reply = reply
        return await call.generate(request)

    async def _repeat(self, request: Request, send: Send | None) -> Answer:
        chain, value, arguments = self._runnable, self._given.whole, dict(self._arguments)
        if request.purpose == "probe":
            chain = replace_models(disarmed(chain, arguments), uncached)
            value = self._given.reworded(self.request, request)
            arguments = disarmed_arguments(arguments)
        elif settings := sampling_settings(self._added(request)):  # such as a detector's logprobs
            answering = answering_model(chain)[0]
            chain = replace_models(chain, lambda m: tuned(m, settings) if m is answering else m)
        watcher = self._watcher_for(request, chain)

        async def ask() -> Answer:
            if not send:
                output = await invoke(chain, copy.copy(value), **arguments)
                return read_output(output, self._output_key)
            chunks: list[Any] = []  # the chain's own, as later steps may change the model's
            pass_on = keeping(chunks, self._in_pieces(watcher, send))
            await stream(chain, copy.copy(value), pass_on, **arguments)
            return read_output(added_up(chunks), self._output_key)

        handlers = [RepeatTripwire(), *self._tripwires(request, chain)]
        return self._completed(watcher, await watcher.observe(self.name, ask, *handlers))

    def _as_sent(self, watcher: Watcher, answer: Answer) -> Request | None:
        if watcher is self._watcher:
            self._judge = None  # the whole draft may show that another model wrote it
        return super()._as_sent(watcher, answer)

    def _piece(self, chunk: Any, reader: ChunkReader) -> Piece:
        value = answer_in_chunk(chunk, self._output_key)
        if isinstance(value, AIMessageChunk):
            return replace(reader.read(value), native=chunk)
        self._gives_text |= isinstance(value, str)
        return Piece(str(value) if isinstance(value, str) else "", native=chunk)

    def _chunk(self, piece: Piece) -> Any:
        if piece.native is None:
            answer = piece.text if self._gives_text else AIMessageChunk(content=piece.text)
            return with_answer({}, self._output_key, answer)
        value = answer_in_chunk(piece.native, self._output_key)
        if not isinstance(value, AIMessageChunk):
            return piece.native
        answer = super()._chunk(replace(piece, native=value))
        return with_answer(piece.native, self._output_key, answer)
