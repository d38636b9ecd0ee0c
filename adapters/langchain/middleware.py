"""A guard on the answers of an agent made by ``create_agent``."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain_core.messages import AIMessage
from langgraph.func import task

from guardrail.base.concurrency import caller_is_blocking, in_thread, run_sync
from guardrail.base.errors import ModelError
from guardrail.guard import Guard, Ruling
from guardrail.values.decision import AnswerWithheld, Decision

from .agent_step import AgentStep
from .messages import shown
from .params import Settings
from .review import check_resumable, wait_for_review
from .whole import announce
from .wrapped import Wrapped, decide

if TYPE_CHECKING:
    from guardrail.policy.policy import PolicyLike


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
        self._settings = Settings()

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        return run_sync(self._respond(request, handler))

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        return await self._respond(request, handler)

    async def _respond(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Any]
    ) -> ModelResponse[Any]:
        step = AgentStep(request, handler, self._settings)
        model = Wrapped(request.model).answering(step.generate)

        async def judge() -> Ruling:
            try:
                return await decide(self.guard, model, step.request, step.config["metadata"])
            except ModelError:
                if step.pause:
                    raise step.pause from None
                raise

        ruling = await (self._reviewed(step, judge) if self._interrupts else judge())
        return await self._release(step, ruling)

    async def _reviewed(self, step: AgentStep, judge: Callable[[], Awaitable[Ruling]]) -> Ruling:
        """Resuming runs this again. A task's result is saved, so no second draft is made."""
        check_resumable()
        fresh: list[Ruling] = []

        async def held_decision() -> dict[str, Any] | None:
            fresh.append(ruling := await judge())
            decision = ruling.decision
            return decision.model_dump(mode="json") if decision.awaits_review else None

        def fits(text: str) -> bool:
            return not step.structure or step.structure.respond(AIMessage(text)) is not None

        # With neither, the node was rerun for another reason, and its answer is gone: ask anew.
        while not (held := await _as_task(held_decision)):
            if fresh:
                return fresh[0]
        step.response = None
        decision = Decision.model_validate(held)
        return await in_thread(wait_for_review, self.guard.audit, decision, fits)

    async def _release(self, step: AgentStep, ruling: Ruling) -> ModelResponse[Any]:
        decision, draft = ruling.decision, step.response
        was_structured = draft is not None and draft.structured_response is not None
        if not decision.released and (self._raises or step.structure or was_structured):
            raise AnswerWithheld(decision)
        message = shown(decision, ruling.answer)
        message.name = message.name or step.config["metadata"].get("lc_agent_name")
        if draft and ruling.answer and not decision.escalation:
            original = ruling.answer.native
            if was_structured:  # a caveat would break the JSON
                message.content = original.content
            result = [message if m is original else m for m in draft.result]
            response = ModelResponse(result, draft.structured_response)
        elif not step.structure:
            response = ModelResponse([message])
        elif (parsed := step.structure.respond(message)) is not None:
            response = parsed
        else:
            raise AnswerWithheld(decision)
        message.id = (await announce(message, step.messages)).id
        return response


async def _as_task(work: Callable[[], Any]) -> Any:
    """Run a coroutine function as a LangGraph task, of the kind that the running graph takes."""
    as_task: Any = task(name="guardrail")
    if caller_is_blocking():
        return await in_thread(lambda: as_task(lambda: run_sync(work()))().result())
    return await as_task(work)()
