"""Adapt one call to a LangChain wrapper into the `Model` that gives its draft and probes."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from langchain_core.messages import AIMessageChunk, BaseMessage
from langchain_core.runnables import Runnable, RunnableConfig

from guardrail.base.errors import InputError, ModelError
from guardrail.guard import Guard, GuardResult
from guardrail.values.answer import Answer, Piece
from guardrail.values.request import Request, passages_of

from ..params import hosted_turns
from .chain_io import added_up
from .errors import failure_kind, with_kind
from .hidden_calls import Watcher, detached, quietly
from .messages import reworded, sent_back, to_openai
from .model import RunnableModel, is_first_draft
from .params import QuirksByModel, flattened, generation_settings, wants_structure
from .probes import (
    SideEffectTripwire,
    check_draft,
    check_probe,
    disarmed,
    hosts_tools,
    side_effects,
)
from .runnables import Candidate, ModelRun, answering_model, candidates, writer_among
from .streaming import Send, keeping, passed_on

OUT_OF_REACH = (
    "the guard cannot reach a model that wrote this answer, and sends the sources to no other. "
    "Wrap that model in GuardedChatModel, name a judge in the checker's `model` block, or choose "
    "a local checker"
)
_RESULTS = "The tools have been run already. Their results:"
_ROLES = ("developer", "user", "assistant", "tool", "function")
"""A message with any other role, such as "context", counts as a system message."""


class Invocation(RunnableModel):
    """A `Model` for one call. It sends the caller's own messages, so no provider field is lost."""

    graph_config: RunnableConfig | None = None
    """The surrounding graph's config, for calls that need its stream writer and store."""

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
        self._watcher, self._drafting = Watcher(request), runnable
        """The watcher of the draft's call, and the Runnable that was asked, with added settings."""
        self._reply: Any = None
        """The first draft's message, which goes back to the model if its tool call is doubted."""
        self._failure: type[Exception] | None = None
        self._is_calibrated = False
        self._is_monitored = False
        model, bound = answering_model(runnable)
        self._settings = flattened(vars(model), {**bound, **arguments})
        self._is_parsed = wants_structure(request)
        """Whether the answer goes to a parser, and so must be checked whole."""
        if hasattr(self, "params"):
            self.params = {**self.params, **generation_settings(arguments)}

    async def decide(
        self, guard: Guard, metadata: Mapping[str, Any], send: Send | None = None
    ) -> GuardResult:
        """Run the guard. If its policy streams, `send` gets each chunk that may go out."""
        user, tags = metadata.get("guardrail_user"), metadata.get("guardrail_tags")
        if (context := metadata.get("guardrail_context")) is not None:
            self.request = replace(self.request, context=passages_of(context))
        if isinstance(n := self._settings.get("n"), int) and n > 1:  # for the guard to refuse
            self.request = replace(self.request, params={**self.request.params, "n": n})
        self._refuse_side_effects(guard)
        self._is_calibrated = guard.calibration is not None
        self._is_monitored = guard.policy.mode == "monitor"
        guard = self.guard(guard)
        # Checks need hosted tools' results, which arrive only at the end.
        can_stream = self._is_monitored or not (self._is_parsed or hosts_tools(self._effects))
        try:
            with quietly(detached()):  # a user's own paraphraser or detector may call LangChain too
                if not (send and guard.streams and can_stream):
                    return await guard.run(self.request, user=user, tags=tags)
                items = guard.run_stream(self.request, user=user, tags=tags)
                return cast("GuardResult", await passed_on(items, lambda p: send(self._chunk(p))))
        except ModelError as error:
            raise with_kind(error, self._failure) from None

    def _chunk(self, piece: Piece) -> Any:
        """Build a chunk: the model's own in monitor mode, or else just the checked text."""
        if not isinstance(piece.native, AIMessageChunk):
            return AIMessageChunk(content=piece.text)
        metadata = dict(piece.native.response_metadata)
        if not self._settings.get("logprobs"):
            metadata.pop("logprobs", None)
        return piece.native.model_copy(
            update={"response_metadata": metadata, "chunk_position": None}
        )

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

    async def _answer(self, request: Request, send: Send | None) -> Answer:
        if request.purpose == "aside":
            return await self._aside(request)
        if request.purpose == "probe":
            return await self._repeat(await self._with_hosted_results(request), None)
        if request.withheld_turns:
            # Its reasoning may quote the withheld call, and is signed over turns that nobody keeps.
            return replace(await self._retry(request), native=None)
        answer = await self._first_draft(request, send)
        if not (found := hosted_turns(self._watcher.hosted_results)):
            return answer
        sent = answer.request or self.request  # the model was shown these too
        return replace(answer, request=replace(sent, messages=(*sent.messages, *found)))

    async def _first_draft(self, request: Request, send: Send | None) -> Answer:
        pieces: list[Piece] = []
        try:
            answer = await self._repeat(request, send and keeping(pieces, send))
        except ModelError as error:
            self._failure = failure_kind(error)
            raise
        except asyncio.CancelledError:  # a rule stopped the stream; keep the output's shape
            self.draft = added_up([each.native for each in pieces if each.native is not None])
            raise
        self.draft = self._reply = answer.native
        self._drafted.set()
        return answer

    async def _aside(self, request: Request) -> Answer:
        return await super()._answer(request, None)

    async def _repeat(self, request: Request, send: Send | None) -> Answer:
        """Make the caller's call, for a draft or with a probe's question."""
        return await self._ask(request, self._runnable, self._arguments, self._added(request), send)

    async def _retry(self, request: Request) -> Answer:
        answer = await self._repeat(request, None)
        self.draft = answer.native
        return answer

    def _added(self, request: Request) -> dict[str, Any]:
        """The settings that the guard has added to the caller's."""
        return {k: v for k, v in request.params.items() if v != self.request.params.get(k)}

    async def _with_hosted_results(self, probe: Request) -> Request:
        """Add the draft's hosted tool results to a probe, which may not run those tools."""
        if hosts_tools(self._effects):
            await self._drafted.wait()
        if not (results := self._watcher.hosted_results):
            return probe
        return probe.as_probe(f"{probe.question}\n\n{_RESULTS}\n{results}")

    def _messages_for(self, request: Request) -> list[BaseMessage]:
        if request.purpose == "aside":
            return super()._messages_for(request)
        if request.purpose == "probe":
            return reworded(self.messages, self.request, request)
        turns = sent_back(self._reply, request) if request.withheld_turns else []
        return [*self.messages, *turns]

    def _watcher_for(self, request: Request, runnable: Runnable[Any, Any]) -> Watcher:
        watcher = Watcher(request, self.graph_config)
        if is_first_draft(request):
            self._watcher, self._drafting = watcher, runnable
        return watcher

    def _completed(self, watcher: Watcher, answer: Answer) -> Answer:
        answer = super()._completed(watcher, answer)
        if watcher is not self._watcher:
            return answer
        if answer.top_logprobs and not self._settings.get("logprobs"):  # only a detector asked
            watcher.drop_logprobs()
        # A fallback, a configurable field, a function or middleware may have chosen otherwise.
        name = (run := watcher.writer_of(answer)) and run.name
        is_other = name not in (None, self.name) and (watcher.fallback or hasattr(self, "params"))
        if settings := generation_settings(run.arguments if run else {}):
            self.params = {**({} if is_other else getattr(self, "params", {})), **settings}
        self.name = name or self.name
        if not (is_other and self._is_calibrated):
            return answer
        note = f"the calibration was not made for {self.name}, and certifies nothing of it"
        return replace(answer, notes=(*answer.notes, note))


class IndirectInvocation(Invocation):
    """A call in which a chain or middleware stands before the model, and may change its prompt."""

    _run: ModelRun | None = None
    """The run of the model that wrote the draft."""
    _sent: Request | None = None

    def _as_sent(self, watcher: Watcher, answer: Answer) -> Request | None:
        """The prompt that the model really got, for detectors, the log and a stronger model."""
        if watcher is not self._watcher:
            return None
        self._run = watcher.writer_of(answer)
        prompt, asked, self._sent = watcher.prompt_of(self._run), self.request, None
        with suppress(InputError):  # a message in a form that only its provider reads
            turns = [
                m if m["role"] in _ROLES else m | {"role": "system"} for m in to_openai(prompt)
            ]
            if turns and all(turn["role"] != "user" for turn in turns):  # a request needs one
                turns.append({"role": "user", "content": asked.question})
            sent = Request.of(turns, params=asked.params)
            reword = asked.question if asked.question in sent.prompt else None
            self._sent = replace(asked, messages=sent.messages, reword=reword)
        return self._sent

    def _candidates(self, runnable: Runnable[Any, Any]) -> list[Candidate]:
        return candidates(runnable, self._watcher.config)

    def _writer(self) -> Candidate | None:
        """The model that wrote the draft, if it is one of those that the guard can reach."""
        return self._run and writer_among(self._candidates(self._drafting), self._run)
