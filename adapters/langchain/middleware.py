"""``GuardMiddleware``: a guard on an agent's answers, which can pause for a person's review."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.runnables import Runnable, ensure_config
from langgraph.errors import GraphBubbleUp

from guardrail.base.concurrency import call, in_thread, run_sync
from guardrail.base.errors import ModelError, PolicyError
from guardrail.detectors.checkers.prompts import Prompt
from guardrail.guard import Guard, Ruling
from guardrail.policy.policy import PolicyLike
from guardrail.values.answer import Answer, Piece
from guardrail.values.decision import AnswerWithheld, Decision
from guardrail.values.request import Request
from guardrail.values.sources import readable

from .errors import langchain_kinds
from .hidden_calls import Watcher, has_checkpointer
from .invocation import Invocation
from .judge import Candidate, StrangerTripwire, candidates, writer_among
from .messages import is_rewritten, read, request_for, shown
from .model import RunnableModel
from .params import Rejected, portable
from .review import ResponseFormat, as_task, wait_for_review
from .runnables import account_of
from .streaming import ShownRun, is_listened_to

_ANSWER = "response_format"


class GuardMiddleware(AgentMiddleware[Any, Any, Any]):
    """Checks each answer before the agent's state, stream or checkpointer gets it.

    With ``interrupt``, an escalation to a person pauses the agent until the draft is reviewed.
    A withheld answer is replaced by the rule's message. If the agent has a ``response_format``, or
    with ``raise_on_withheld``, ``AnswerWithheld`` is raised.
    """

    def __init__(
        self, guard: Guard | PolicyLike, *, interrupt: bool = False, raise_on_withheld: bool = False
    ) -> None:
        super().__init__()
        self.guard = guard if isinstance(guard, Guard) else Guard(guard)
        self._interrupts = interrupt
        self._raises = raise_on_withheld
        self._rejected: Rejected = set()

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
        step = _AgentStep(request, handler, self._rejected)
        run = ShownRun(step.messages)
        send = run.add if is_listened_to() else None

        async def judge() -> Ruling:
            try:
                return await step.decide(self.guard, step.config["metadata"], send)
            except ModelError:
                if step.pause:
                    raise step.pause from None
                raise

        async with run:
            ruling = await (self._reviewed(step, judge) if self._interrupts else judge())
            return await self._release(step, ruling, run)

    async def _reviewed(self, step: _AgentStep, judge: Callable[[], Awaitable[Ruling]]) -> Ruling:
        """Resuming runs this again. A task's result is saved, so no second draft is made."""
        if not has_checkpointer():
            raise PolicyError(
                "with interrupt=True the agent needs a checkpointer, or it could never be resumed. "
                "Pass one to create_agent."
            )
        fresh: list[Ruling] = []

        async def held_decision() -> dict[str, Any] | None:
            fresh.append(ruling := await judge())
            decision = ruling.decision
            return decision.model_dump(mode="json") if decision.awaits_review else None

        def fits(text: str) -> bool:
            return not step.format or step.format.respond(AIMessage(text)) is not None

        # With neither, the node was rerun for another reason, and its answer is gone: ask anew.
        while not (held := await as_task(held_decision)):
            if fresh:
                return fresh[0]
        step.response = None
        decision = Decision.model_validate(held)
        return await in_thread(wait_for_review, self.guard.audit, decision, fits)

    async def _release(self, step: _AgentStep, ruling: Ruling, run: ShownRun) -> ModelResponse[Any]:
        decision, draft = ruling.decision, step.response
        was_structured = draft is not None and draft.structured_response is not None
        if not decision.released and (self._raises or step.format or was_structured):
            raise AnswerWithheld(decision)
        message = shown(decision, ruling.answer)
        message.name = message.name or step.config["metadata"].get("lc_agent_name")
        if draft and ruling.answer and not decision.escalation:
            original = step.draft
            if was_structured and decision.removed and decision.mode == "enforce":
                raise AnswerWithheld(decision)
            if is_rewritten(ruling.answer):  # the answer's calls may have been renamed
                message.tool_calls = original.tool_calls
            elif was_structured:  # a caveat would break the JSON
                message.content = original.content
            result = [message if m is original else m for m in draft.result]
            response = ModelResponse(result, draft.structured_response)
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
        self, asked: ModelRequest[Any], handler: Callable[..., Any], rejected: Rejected
    ) -> None:
        self.format = ResponseFormat(asked.response_format) if asked.response_format else None
        arguments = {"tool_choice": asked.tool_choice, **asked.model_settings}
        arguments |= self.format.arguments if self.format else {}
        arguments["tools"] = [*asked.tools, *arguments.get("tools", ())]
        names = self.format.names if self.format else frozenset()
        messages: list[BaseMessage] = [*filter(None, [asked.system_message]), *asked.messages]
        request = request_for(messages, portable(arguments), names | {_ANSWER})
        offered = {"tools": asked.tools, "tool_choice": asked.tool_choice}
        super().__init__(asked.model, request, messages, offered | asked.model_settings, rejected)
        self.config = ensure_config()
        """The graph's own, which middleware further in needs for its stream writer and store."""
        self.response: ModelResponse[Any] | None = None
        """What the agent made of the draft."""
        self.pause: GraphBubbleUp | None = None
        """An interrupt raised further in, which is no failure and must reach the graph."""
        self._asked, self._handler = asked, handler
        self._watcher = Watcher(request)
        """That of the draft."""
        self._drafting: Runnable[Any, Any] = asked.model
        """The model as it was handed on for the draft."""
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
        if _is_for_verdicts(request) and self._writer_knows_all() and (writer := self._writer()):
            # Middleware further in would add its own instructions, passages and tools to this.
            return await RunnableModel(writer.bound, self._rejected).generate(request)
        form = {key: v for key, v in request.params.items() if key == "response_format"}
        return await self._ask(request, self._for_asides(), form, request.params)

    def _writer_knows_all(self) -> bool:
        """Whether the judge is shown only what its model has read or written, and so no secret."""
        if self._sent is None or not self._is_verbatim:
            return False
        shown = "\n".join(map(readable, self._sent.messages))
        return all(passage.strip() in shown for passage in self._sent.context or ())

    def _writer(self) -> Candidate | None:
        """The agent's own model, unless middleware further in had another one answer."""
        run = self._watcher.writer_of(read(self.draft) if self.draft else Answer(""))
        return writer_among(candidates(self._drafting, self.config), run) if run else None

    def _tripwires(self, request: Request, model: Runnable[Any, Any]) -> list[StrangerTripwire]:
        """Keep verdicts to the models that were asked for the draft. ``model`` is our copy."""
        accounts = [run.account for run in self._watcher.runs.values()]
        if not (accounts and _is_for_verdicts(request)):
            return []
        pairs = zip(*(candidates(m, self.config) for m in (self._drafting, model)), strict=True)
        copies = [account_of(new.model) for old, new in pairs if account_of(old.model) in accounts]
        return [StrangerTripwire(self.name, [*accounts, *copies])]

    async def _send(
        self, request: Request, model: Runnable[Any, Any], arguments: dict[str, Any]
    ) -> Answer:
        """Asides may go through the handler too, which may redact what is sent."""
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


def _is_for_verdicts(request: Request) -> bool:
    return request.purpose == "aside" and Prompt.read(request.messages) is not None
