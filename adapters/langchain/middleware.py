"""`GuardMiddleware`: a guard on an agent's answers, which can pause for a person's review."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain.agents.structured_output import (
    AutoStrategy,
    ProviderStrategy,
    ProviderStrategyBinding,
    ToolStrategy,
)
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.runnables import Runnable, RunnableConfig, ensure_config
from langgraph.errors import GraphBubbleUp
from langgraph.func import task
from langgraph.types import interrupt
from pydantic import BaseModel, ConfigDict, ValidationError

from guardrail.audit import AlreadyResolved, AuditLog
from guardrail.audit.entry import ReviewVerdict
from guardrail.base.concurrency import call, caller_is_blocking, in_thread, run_sync
from guardrail.base.errors import GuardrailError, InputError, ModelError, PolicyError
from guardrail.checkers.prompts import Prompt
from guardrail.guard import Guard, GuardResult
from guardrail.policy.policy import PolicyLike
from guardrail.values.answer import Answer
from guardrail.values.decision import AnswerWithheld, Decision
from guardrail.values.request import Request
from guardrail.values.sources import readable

from .errors import langchain_kinds, model_error
from .hidden_calls import Watcher, has_checkpointer
from .invocation import OUT_OF_REACH, IndirectInvocation
from .messages import METADATA_KEY, is_rewritten, read, request_for, shown
from .model import RunnableModel, is_first_draft
from .params import QuirksByModel, fits, openai_params
from .runnables import serialized_of
from .streaming import ShownRun, is_listened_to

_ANSWER = "response_format"
_HOW = (
    'Resume with {"verdict": "approve" | "trim" | "correct" | "reject", "reviewer": NAME}. '
    'A trim needs "spans", a correction "text", and any verdict may have a "note".'
)


class GuardMiddleware(AgentMiddleware[Any, Any, Any]):
    """Checks each of an agent's answers before its state, stream or checkpointer gets it.

    A withheld answer or tool call is replaced by the rule's message. If the agent has a
    `response_format`, `AnswerWithheld` is raised, and a mended answer is parsed again.
    `ModelRetryMiddleware` retries neither that error nor a permanent failure.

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
                return await step.decide(self.guard, step.graph_config["metadata"], send)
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

        def parses(text: str) -> bool:
            return not step.format or step.format.respond(AIMessage(text)) is not None

        # If nothing is held and nothing is fresh, a rerun has lost the answer, so ask again.
        while not (held := await _as_task(held_decision)):
            if fresh:
                return fresh[0]
        step.response = None
        decision = Decision.model_validate(held)
        return await in_thread(_wait_for_review, self.guard.audit, decision, parses)

    async def _release(
        self, step: _AgentStep, result: GuardResult, run: ShownRun
    ) -> ModelResponse[Any]:
        decision, answer, draft = result.decision, result.answer, step.response
        was_structured = draft is not None and draft.structured_response is not None
        if not decision.released and (self._raises or step.format or was_structured):
            raise AnswerWithheld(decision)
        if decision.message and (step.format or was_structured):  # a caveat would break the JSON
            bare = decision.text.removesuffix(f"\n\n{decision.message}")
            decision = decision.model_copy(update={"text": bare})
        message = shown(decision, answer)
        message.name = message.name or step.graph_config["metadata"].get("lc_agent_name")
        is_mended = was_structured and decision.removed and decision.mode == "enforce"
        if draft and answer and not (decision.escalation or is_mended):
            if is_rewritten(answer):  # its calls may have been renamed
                message.tool_calls = step.draft.tool_calls
            messages = [message if m is step.draft else m for m in draft.result]
            response = ModelResponse(messages, draft.structured_response)
        elif not (step.format or is_mended):
            response = ModelResponse([message])
        elif step.format and (parsed := step.format.respond(message)):
            response = parsed
        else:
            raise AnswerWithheld(decision)
        message.id = (await run.end(message)).id
        return response


class _AgentStep(IndirectInvocation):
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
        request = request_for(messages, openai_params(arguments), names | {_ANSWER})
        offered = {"tools": asked.tools, "tool_choice": asked.tool_choice}
        super().__init__(asked.model, request, messages, offered | asked.model_settings, quirks)
        self.graph_config: RunnableConfig = ensure_config()
        self.response: ModelResponse[Any] | None = None
        """The agent's response for the draft."""
        self.pause: GraphBubbleUp | None = None
        """An interrupt from inner middleware, which is not a failure and must reach the graph."""
        self._asked, self._handler = asked, handler
        self._is_parsed = bool(self.format) or request.wants_json
        self._is_verbatim = True
        """Whether the draft and its probes have come back as a model wrote them."""

    async def _aside(self, request: Request) -> Answer:
        if _is_judge_call(request) and self._writer_knows_all() and (writer := self._writer()):
            # Middleware further in would add its own instructions, passages and tools to this.
            return await RunnableModel(writer.bound, self._quirks).generate(request)
        return await super()._aside(request)

    def _writer_knows_all(self) -> bool:
        """Whether the model has already seen everything in the judge's prompt."""
        if self._sent is None or not self._is_verbatim:
            return False
        shown = "\n".join(map(readable, self._sent.messages))
        return all(passage.strip() in shown for passage in self._sent.context or ())

    def _tripwires(self, request: Request, model: Runnable[Any, Any]) -> list[BaseCallbackHandler]:
        """Restrict judge calls to the models asked for the draft. `model` is our copy."""
        usual = super()._tripwires(request, model)
        writers = [run.serialized for run in self._watcher.runs.values()]
        if not (writers and _is_judge_call(request)):
            return usual
        pairs = zip(self._candidates(self._drafting), self._candidates(model), strict=True)
        copies = [
            serialized_of(new.model) for old, new in pairs if serialized_of(old.model) in writers
        ]
        return [*usual, _OtherModelTripwire(self.name, [*writers, *copies])]

    def _completed(self, watcher: Watcher, answer: Answer) -> Answer:
        self._is_verbatim &= watcher.request.purpose == "aside" or bool(watcher.author_of(answer))
        return super()._completed(watcher, answer)

    async def _invoke(
        self, request: Request, model: Runnable[Any, Any], arguments: dict[str, Any]
    ) -> Answer:
        """Send a request through the agent's handler, so inner middleware can redact it."""
        messages = self._messages_for(request)
        changes: dict[str, Any] = {
            "model": model,
            "tools": arguments.pop("tools", []),
            "tool_choice": arguments.pop("tool_choice", None),
            "model_settings": arguments,
        }
        if request.purpose == "aside":
            changes |= {"system_message": None, "response_format": None, "messages": messages}
        else:
            changes["messages"] = messages[1:] if self._asked.system_message else messages
        asked = self._asked.override(**changes)
        try:
            response: ModelResponse[Any] = await call(self._handler, asked)
        except GraphBubbleUp as pause:
            if is_first_draft(request):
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


class _OtherModelTripwire(BaseCallbackHandler):
    """Stops the judge's call as it starts, if middleware has given it to another model."""

    raise_error = True
    run_inline = True

    def __init__(self, name: str, writers: list[Mapping[str, Any]]) -> None:
        self._name, self._writers = name, writers
        self._error: GuardrailError = PolicyError(OUT_OF_REACH)

    def on_llm_error(self, error: BaseException, **run: Any) -> None:
        """Keep the primary model's error, to raise it if its fallback is then blocked."""
        if isinstance(error, Exception):
            self._error = model_error(self._name, error)

    def on_chat_model_start(self, serialized: dict[str, Any], *args: Any, **run: Any) -> None:
        if serialized not in self._writers:
            raise self._error from None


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
            if spec.schema_kind == "json_schema" and not fits(text, spec.json_schema):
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


def _wait_for_review(
    log: AuditLog, decision: Decision, parses: Callable[[str], bool]
) -> GuardResult:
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
                _resolve(log, decision, reply, parses)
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


def _resolve(
    log: AuditLog, decision: Decision, reply: object, parses: Callable[[str], bool]
) -> None:
    try:
        given = _Resolution.model_validate(reply)
    except ValidationError:
        raise InputError(f"the draft has not been reviewed. {_HOW}") from None
    if given.text and not parses(given.text):
        raise InputError("the text must be JSON that fits the agent's response_format")
    with suppress(AlreadyResolved):  # someone else was quicker, and their verdict stands
        log.resolve(decision.id, **dict(given))
