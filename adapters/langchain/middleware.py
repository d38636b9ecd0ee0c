"""`GuardMiddleware`: a guard on an agent's answers, which can pause for a person's review."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain.agents.structured_output import (
    AutoStrategy,
    ProviderStrategy,
    ProviderStrategyBinding,
    ToolStrategy,
)
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.runnables import Runnable, ensure_config
from langgraph.errors import GraphBubbleUp
from langgraph.func import task
from langgraph.types import interrupt
from pydantic import BaseModel, ConfigDict, ValidationError

from guardrail.audit import AlreadyResolved, AuditLog
from guardrail.audit.entry import ReviewVerdict
from guardrail.base.concurrency import call, caller_is_blocking, in_thread, run_sync
from guardrail.base.errors import InputError, ModelError, PolicyError
from guardrail.checkers.prompts import Prompt
from guardrail.guard import Guard, GuardResult
from guardrail.policy.policy import PolicyLike
from guardrail.values.answer import Answer, Piece
from guardrail.values.decision import AnswerWithheld, Decision
from guardrail.values.request import Request
from guardrail.values.sources import readable

from .errors import langchain_kinds
from .hidden_calls import Watcher, has_checkpointer
from .invocation import Invocation
from .judge import Candidate, OtherModelTripwire, candidates, writer_among
from .messages import METADATA_KEY, is_rewritten, read, request_for, shown
from .model import RunnableModel
from .params import QuirksByModel, portable
from .runnables import serialized_of
from .streaming import ShownRun, is_listened_to

_ANSWER = "response_format"
_HOW = (
    'Resume with {"verdict": "approve" | "trim" | "correct" | "reject", "reviewer": NAME}. '
    'A trim needs "spans", a correction "text", and any verdict may have a "note".'
)


class GuardMiddleware(AgentMiddleware[Any, Any, Any]):
    """Checks each of an agent's answers before its state, stream or checkpointer gets it.

    A withheld answer is replaced by the rule's message. If the agent has a `response_format`,
    `AnswerWithheld` is raised. `ModelRetryMiddleware` retries neither that nor a permanent failure.

    Args:
        guard: A `Guard`, or a policy as `Guard` takes it.
        interrupt: Whether an escalation to a person pauses the agent until the draft is reviewed,
            which needs a checkpointer. The resume value takes `verdict`, `reviewer`, an optional
            `note`, and `spans` or `text` (JSON under a `response_format`). An unusable value pauses
            again, with the cause under `error`. With `stream_mode="updates"`, each model call adds
            an update named `guardrail`.
        raise_on_withheld: Whether to raise `AnswerWithheld` for every withheld answer.

    Raises:
        PolicyError: If the policy does not load.
    """

    def __init__(
        self, guard: Guard | PolicyLike, *, interrupt: bool = False, raise_on_withheld: bool = False
    ) -> None:
        super().__init__()
        self.guard = guard if isinstance(guard, Guard) else Guard(guard)
        self._interrupts = interrupt
        self._raises = raise_on_withheld
        self._quirks: QuirksByModel = {}

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        with langchain_kinds():
            return run_sync(self._respond(request, handler))

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        with langchain_kinds():
            return await self._respond(request, handler)

    async def _respond(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Any]
    ) -> ModelResponse[Any]:
        step = _AgentStep(request, handler, self._quirks)
        run = ShownRun(step.messages)
        send = run.add if is_listened_to() else None

        async def decide() -> GuardResult:
            try:
                return await step.decide(self.guard, step.config["metadata"], send)
            except ModelError:
                if step.pause:
                    raise step.pause from None
                raise

        async with run:
            result = await (self._reviewed(step, decide) if self._interrupts else decide())
            return await self._release(step, result, run)

    async def _reviewed(
        self, step: _AgentStep, decide: Callable[[], Awaitable[GuardResult]]
    ) -> GuardResult:
        """Decide, and pause for review if needed. On resume, the saved decision is reused."""
        if not has_checkpointer():
            raise PolicyError(
                "with interrupt=True the agent needs a checkpointer, or it could never be resumed. "
                "Pass one to create_agent."
            )
        fresh: list[GuardResult] = []

        async def held_decision() -> dict[str, Any] | None:
            fresh.append(result := await decide())
            decision = result.decision
            return decision.model_dump(mode="json") if decision.awaits_review else None

        def fits(text: str) -> bool:
            return not step.format or step.format.respond(AIMessage(text)) is not None

        # If nothing is held and nothing is fresh, a rerun has lost the answer, so ask again.
        while not (held := await _as_task(held_decision)):
            if fresh:
                return fresh[0]
        step.response = None
        decision = Decision.model_validate(held)
        return await in_thread(_wait_for_review, self.guard.audit, decision, fits)

    async def _release(
        self, step: _AgentStep, result: GuardResult, run: ShownRun
    ) -> ModelResponse[Any]:
        decision, draft = result.decision, step.response
        was_structured = draft is not None and draft.structured_response is not None
        if not decision.released and (self._raises or step.format or was_structured):
            raise AnswerWithheld(decision)
        message = shown(decision, result.answer)
        message.name = message.name or step.config["metadata"].get("lc_agent_name")
        if draft and result.answer and not decision.escalation:
            original = step.draft
            if was_structured and decision.removed and decision.mode == "enforce":
                raise AnswerWithheld(decision)
            if is_rewritten(result.answer):  # the answer's calls may have been renamed
                message.tool_calls = original.tool_calls
            elif was_structured:  # a caveat would break the JSON
                message.content = original.content
            messages = [message if m is original else m for m in draft.result]
            response = ModelResponse(messages, draft.structured_response)
        elif not step.format:
            response = ModelResponse([message])
        elif (parsed := step.format.respond(message)) is not None:
            response = parsed
        else:
            raise AnswerWithheld(decision)
        message.id = (await run.end(message)).id
        return response


class _AgentStep(Invocation):
    """One call that an agent makes to its model. Only that is repeated, so no tool runs again."""

    def __init__(
        self, asked: ModelRequest[Any], handler: Callable[..., Any], quirks: QuirksByModel
    ) -> None:
        self.format = _ResponseFormat(asked.response_format) if asked.response_format else None
        arguments = {"tool_choice": asked.tool_choice, **asked.model_settings}
        arguments |= self.format.arguments if self.format else {}
        arguments["tools"] = [*asked.tools, *arguments.get("tools", ())]
        names = self.format.names if self.format else frozenset()
        messages: list[BaseMessage] = [*filter(None, [asked.system_message]), *asked.messages]
        request = request_for(messages, portable(arguments), names | {_ANSWER})
        offered = {"tools": asked.tools, "tool_choice": asked.tool_choice}
        super().__init__(asked.model, request, messages, offered | asked.model_settings, quirks)
        self.config = ensure_config()
        """The graph's config, which inner middleware needs for its stream writer and store."""
        self.response: ModelResponse[Any] | None = None
        """The agent's response for the draft."""
        self.pause: GraphBubbleUp | None = None
        """An interrupt from inner middleware, which is not a failure and must reach the graph."""
        self._asked, self._handler = asked, handler
        self._watcher = Watcher(request)
        """The watcher of the draft's call."""
        self._drafting: Runnable[Any, Any] = asked.model
        """The model that was passed to the handler for the draft."""
        self._sent: Request | None = None
        """The draft's prompt, to which middleware further in may have added passages."""
        self._is_verbatim = True
        """Whether the draft and its probes have come back as a model wrote them."""

    def _is_read_whole(self) -> bool:
        return bool(self.format) or self.request.wants_json

    def _piece(self, chunk: Any) -> Piece:
        piece = super()._piece(chunk)
        if piece.text and self._sent is None:
            self._sent = self._as_sent(self._watcher.prompt_for(Answer(piece.text)))
        return replace(piece, request=self._sent)

    async def _aside(self, request: Request) -> Answer:
        if _is_judge_call(request) and self._writer_knows_all() and (writer := self._writer()):
            # Middleware further in would add its own instructions, passages and tools to this.
            return await RunnableModel(writer.bound, self._quirks).generate(request)
        form = {key: v for key, v in request.params.items() if key == "response_format"}
        return await self._ask(request, self._for_asides(), form, request.params)

    def _writer_knows_all(self) -> bool:
        """Whether the model has already seen everything in the judge's prompt."""
        if self._sent is None or not self._is_verbatim:
            return False
        shown = "\n".join(map(readable, self._sent.messages))
        return all(passage.strip() in shown for passage in self._sent.context or ())

    def _writer(self) -> Candidate | None:
        """The agent's own model, unless middleware further in had another one answer."""
        run = self._watcher.writer_of(read(self.draft) if self.draft else Answer(""))
        return writer_among(candidates(self._drafting, self.config), run) if run else None

    def _tripwires(self, request: Request, model: Runnable[Any, Any]) -> list[OtherModelTripwire]:
        """Restrict judge calls to the models asked for the draft. `model` is our copy."""
        writers = [run.serialized for run in self._watcher.runs.values()]
        if not (writers and _is_judge_call(request)):
            return []
        pairs = zip(*(candidates(m, self.config) for m in (self._drafting, model)), strict=True)
        copies = [
            serialized_of(new.model) for old, new in pairs if serialized_of(old.model) in writers
        ]
        return [OtherModelTripwire(self.name, [*writers, *copies])]

    async def _send(
        self, request: Request, model: Runnable[Any, Any], arguments: dict[str, Any]
    ) -> Answer:
        """Send a request through the agent's handler, so inner middleware can redact it."""
        messages = self._messages_for(request)
        settings = dict(arguments)
        changes: dict[str, Any] = {
            "model": model,
            "tools": settings.pop("tools", []),
            "tool_choice": settings.pop("tool_choice", None),
            "model_settings": settings,
        }
        if request.purpose == "aside":
            changes |= {"system_message": None, "response_format": None, "messages": messages}
        else:
            changes["messages"] = messages[-len(self._asked.messages) :]
        ask = partial(self._answer, request, self._asked.override(**changes))
        watcher = Watcher(request, self.config)
        if request.purpose == "draft":
            self._watcher, self._drafting, self._sent = watcher, model, None
        answer = await self._observe(watcher, ask, *self._tripwires(request, model))
        self._is_verbatim &= request.purpose == "aside" or watcher.is_verbatim(answer)
        if request.purpose != "draft":
            return answer
        self._sent = self._as_sent(watcher.prompt_for(answer))
        return replace(answer, request=self._sent)

    async def _answer(self, request: Request, asked: ModelRequest[Any]) -> Answer:
        try:
            response: ModelResponse[Any] = await call(self._handler, asked)
        except GraphBubbleUp as pause:
            if request.purpose == "draft":
                self.pause = pause
            raise
        if request.purpose == "draft":
            self.response = response
        answer = read(next(m for m in response.result if isinstance(m, AIMessage)))
        # The agent itself replies to a call that carries the answer. A schema with no title gets
        # a random name, and one set further in is not known here, so such calls are renamed.
        answered = {m.name for m in response.result if isinstance(m, ToolMessage)}
        unknown = answered - request.answer_tools
        calls = (replace(c, name=_ANSWER) if c.name in unknown else c for c in answer.tool_calls)
        return replace(answer, tool_calls=tuple(calls))


def _is_judge_call(request: Request) -> bool:
    return request.purpose == "aside" and Prompt.read(request.messages) is not None


class _ResponseFormat:
    """An agent's `response_format`, for answers that another model or a person wrote."""

    def __init__(self, response_format: Any) -> None:
        if isinstance(response_format, AutoStrategy):
            response_format = response_format.schema
        if isinstance(response_format, ProviderStrategy):
            self._specs = {response_format.schema_spec.name: response_format.schema_spec}
            self.arguments = response_format.to_model_kwargs()
            """The arguments that ask a chat model for this structure."""
        else:
            is_strategy = isinstance(response_format, ToolStrategy)
            strategy = response_format if is_strategy else ToolStrategy(response_format)
            self._specs = {spec.name: spec for spec in strategy.schema_specs}
            tools = [
                {"name": spec.name, "description": spec.description, "parameters": spec.json_schema}
                for spec in self._specs.values()
            ]
            self.arguments = {"tools": tools, "tool_choice": "any"}
        self.names = frozenset(self._specs)

    def respond(self, message: AIMessage) -> ModelResponse[Any] | None:
        """Parse a message as the agent would have. `None` if it does not fit the schema."""
        calls = [call for call in message.tool_calls if call["name"] in self.names]
        if message.tool_calls and not calls:  # ordinary tools, which the agent goes on to run
            return ModelResponse([message])
        if len(calls) > 1:
            return None
        text = json.dumps(calls[0]["args"]) if calls else message.text
        for spec in [self._specs[calls[0]["name"]]] if calls else self._specs.values():
            try:
                parsed = ProviderStrategyBinding.from_schema_spec(spec).parse(AIMessage(text))
            except ValueError:
                continue
            receipts = [ToolMessage(text, tool_call_id=c["id"], name=c["name"]) for c in calls]
            return ModelResponse([message, *receipts], parsed)
        return None


async def _as_task(work: Callable[[], Any]) -> Any:
    """Run a coroutine function as a LangGraph task, of the kind that the running graph takes."""
    make: Any = task(name="guardrail")
    if caller_is_blocking():
        return await in_thread(lambda: make(lambda: run_sync(work()))().result())
    return await make(work)()


class _Resolution(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    verdict: ReviewVerdict
    reviewer: str
    text: str | None = None
    spans: list[tuple[int, int]] | None = None
    note: str | None = None


def _wait_for_review(log: AuditLog, decision: Decision, fits: Callable[[str], bool]) -> GuardResult:
    """Interrupt until the decision is resolved, by the resume value or in the review queue.

    Neither the interrupt nor the checkpoint holds the draft. What is released is read back from
    the audit log, so it is the very text that the reviewer saw.
    """
    payload: dict[str, Any] = {METADATA_KEY: decision.model_dump(mode="json")}
    while True:
        # LangGraph replays every resume value, so raising on a bad one would fail every resume.
        reply = interrupt(payload)
        try:
            if log.outcome(decision.id).status == "pending":
                _resolve(log, decision, reply, fits)
            break
        except InputError as error:
            payload = payload | {"error": str(error)}
    result = log.outcome(decision.id)
    text = decision.text if result.status == "erased" else result.text
    reviewed = decision.model_copy(
        update={
            "text": text,
            "message": None if result.released else text,
            "tool_calls": result.tool_calls,
            "released": result.released,
            "awaits_review": False,
            "notes": (*decision.notes, f"review: {result.status}"),
        }
    )
    answer = Answer(result.text, tool_calls=result.tool_calls) if result.released else None
    return GuardResult(reviewed, answer)


def _resolve(log: AuditLog, decision: Decision, reply: object, fits: Callable[[str], bool]) -> None:
    try:
        given = _Resolution.model_validate(reply)
    except ValidationError:
        raise InputError(f"the draft has not been reviewed. {_HOW}") from None
    if given.text and not fits(given.text):
        raise InputError("the text must be JSON that fits the agent's response_format")
    with suppress(AlreadyResolved):  # someone else was quicker, and their verdict stands
        log.resolve(decision.id, **dict(given))
