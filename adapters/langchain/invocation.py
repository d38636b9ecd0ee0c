"""Adapt one call to a LangChain wrapper into the `Model` that gives its draft and probes."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessageChunk, BaseMessage
from langchain_core.runnables import Runnable

from guardrail.base.errors import InputError, ModelError
from guardrail.guard import Guard, GuardResult
from guardrail.values.answer import Answer, Piece
from guardrail.values.request import Request, passages_of

from .chain_io import added_up
from .errors import failure_kind, with_kind
from .hidden_calls import Watcher, detached, quietly
from .messages import reworded, to_openai
from .model import RunnableModel
from .params import QuirksByModel, choices, instructions_in, setting, shaping, wants_structure
from .probes import (
    SideEffectTripwire,
    check_draft,
    check_probe,
    disarmed,
    hosts_tools,
    side_effects,
)
from .runnables import answering_model
from .streaming import Send, relayed

_RESULTS = "The tools have been run already. Their results:"
_ROLES = ("developer", "user", "assistant", "tool", "function")
"""A message with any other role, such as "context", counts as a system message."""


class Invocation(RunnableModel):
    """A `Model` for one call. It sends the caller's own messages, so no provider field is lost."""

    def __init__(
        self,
        runnable: Runnable[Any, Any],
        request: Request,
        messages: list[BaseMessage],
        arguments: Mapping[str, Any],
        quirks: QuirksByModel | None = None,
    ) -> None:
        super().__init__(runnable, quirks)
        self.request, self.messages, self._arguments = request, messages, arguments
        self.draft: Any = None
        """The draft in LangChain's own form, once there is one."""
        self._effects = side_effects(runnable, arguments)
        self._drafted = asyncio.Event()
        self._hosted_results = ""
        self._failure: type[Exception] | None = None
        self._is_calibrated = False
        self._is_monitored = False
        model, bound = answering_model(runnable)
        self._choices = choices(model, {**bound, **arguments})
        self._wants_logprobs = bool(setting(model, {**bound, **arguments}, "logprobs"))
        self._instructions = instructions_in(arguments) or self._instructions
        if hasattr(self, "params"):
            self.params = {**self.params, **shaping(arguments)}

    async def decide(
        self, guard: Guard, metadata: Mapping[str, Any], send: Send | None = None
    ) -> GuardResult:
        """Run the guard. If its policy streams, `send` gets each chunk that may go out."""
        user, tags = metadata.get("guardrail_user"), metadata.get("guardrail_tags")
        if (context := metadata.get("guardrail_context")) is not None:
            self.request = replace(self.request, context=passages_of(context))
        if self._choices > 1:  # for the guard to refuse
            self.request = replace(self.request, params={**self.request.params, "n": self._choices})
        self._refuse_side_effects(guard)
        self._is_calibrated = guard.calibration is not None
        self._is_monitored = guard.policy.mode == "monitor"
        guard = self.guard(guard)
        try:
            with quietly(detached()):  # a user's own paraphraser or detector may call LangChain too
                if not (send and guard.streams and self._can_stream()):
                    return await guard.run(self.request, user=user, tags=tags)
                return await self._relay(guard.run_stream(self.request, user=user, tags=tags), send)
        except ModelError as error:
            raise with_kind(error, self._failure) from None

    def _can_stream(self) -> bool:
        """Whether to stream. Checks need hosted tools' results, which arrive only at the end."""
        return self._is_monitored or not (self._is_read_whole() or hosts_tools(self._effects))

    def _is_read_whole(self) -> bool:
        """Whether the answer goes to a parser, and so must be checked whole."""
        return wants_structure(self.request)

    async def _relay(
        self, items: AsyncGenerator[Piece | GuardResult, None], send: Send
    ) -> GuardResult:
        async with aclosing(items):
            async for item in items:
                if isinstance(item, GuardResult):
                    result = item
                else:
                    send(self._chunk(item))
        return result

    def _chunk(self, piece: Piece) -> Any:
        """Build a chunk: the model's own in monitor mode, or else just the checked text."""
        if not isinstance(piece.native, AIMessageChunk):
            return AIMessageChunk(content=piece.text)
        metadata = dict(piece.native.response_metadata)
        if not self._wants_logprobs:
            metadata.pop("logprobs", None)
        return piece.native.model_copy(
            update={"response_metadata": metadata, "chunk_position": None}
        )

    def stream(self, request: Request) -> AsyncGenerator[Piece | Answer, None]:
        return relayed(partial(self._streamed, request))

    async def _streamed(self, request: Request, send: Send) -> Answer:
        chunks: list[Any] = []

        def keep_and_send(piece: Piece) -> None:
            chunks.append(piece.native)
            send(piece)

        try:
            return await super()._streamed(request, keep_and_send)
        except asyncio.CancelledError:  # a rule stopped the stream; keep the output's shape
            self.draft = added_up([chunk for chunk in chunks if chunk is not None])
            raise

    def _refuse_side_effects(self, guard: Guard) -> None:
        """In enforce mode, reject side effects before drafting. Other modes let probes fail."""
        if guard.policy.mode != "enforce":
            return
        check_draft(self._effects)
        has_probes = any(each.probing for each in guard.policy.declarations.values())
        if has_probes and self._effects:
            check_probe(side_effects(disarmed(self._runnable, self._arguments), {}))
        allowed = self._effects if has_probes else None
        self._draft_tripwire = SideEffectTripwire(allowed, may_withhold=True)

    async def generate(self, request: Request) -> Answer:
        if request.purpose == "aside":
            return await self._aside(request)
        if request.purpose == "probe":
            return await self._repeat(await self._with_hosted_results(request))
        try:
            answer = await self._repeat(request)
        except ModelError as error:
            self._failure = failure_kind(error)
            raise
        self.draft = answer.native
        self._drafted.set()
        if not self._hosted_results:
            return answer
        sent = answer.request or self.request  # the model was shown these too
        results = {"role": "system", "content": f"{_RESULTS}\n{self._hosted_results}"}
        return replace(answer, request=replace(sent, messages=(results, *sent.messages)))

    async def _aside(self, request: Request) -> Answer:
        return await super().generate(request)

    async def _repeat(self, request: Request) -> Answer:
        """Make the caller's call, for the draft or with a probe's question."""
        return await self._ask(request, self._runnable, self._arguments, self._added(request))

    def _added(self, request: Request) -> dict[str, Any]:
        """The settings that the guard has added to the caller's."""
        return {k: v for k, v in request.params.items() if v != self.request.params.get(k)}

    async def _with_hosted_results(self, probe: Request) -> Request:
        """Add the draft's hosted tool results to a probe, which may not run those tools."""
        if hosts_tools(self._effects):
            await self._drafted.wait()
        if not self._hosted_results:
            return probe
        return probe.as_probe(f"{probe.question}\n\n{_RESULTS}\n{self._hosted_results}")

    async def _observe(
        self, watcher: Watcher, ask: Callable[[], Awaitable[Answer]], *handlers: BaseCallbackHandler
    ) -> Answer:
        answer = await super()._observe(watcher, ask, *handlers)
        if watcher.purpose != "draft":
            return answer
        self._hosted_results = watcher.hosted_results
        if watcher.settings:  # a fallback, a configurable field or a function may have chosen them
            known = {} if watcher.fallback else getattr(self, "params", {})
            self.params = {**known, **watcher.settings}
        if not self._wants_logprobs and answer.top_logprobs:  # only a detector asked for them
            watcher.drop_logprobs()
        self.name = watcher.fallback or self.name
        if not (watcher.fallback and self._is_calibrated):
            return answer
        note = f"the calibration was not made for {self.name}, and certifies nothing of it"
        return replace(answer, notes=(*answer.notes, note))

    def _as_sent(self, prompt: list[BaseMessage]) -> Request | None:
        """The prompt that the model really got, for detectors, the log and a stronger model."""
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

    def _messages_for(self, request: Request) -> list[BaseMessage]:
        if request.purpose == "probe":
            return reworded(self.messages, self.request, request)
        return list(self.messages) if request.purpose == "draft" else super()._messages_for(request)
