"""``GuardMiddleware``: a guard on an agent's answers, which can pause for a person's review."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable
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

from guardrail.base.concurrency import call, in_thread, run_sync
from guardrail.base.errors import ModelError, PolicyError
from guardrail.guard import Guard, Ruling
from guardrail.policy.policy import PolicyLike
from guardrail.values.answer import Answer
from guardrail.values.decision import AnswerWithheld, Decision
from guardrail.values.request import Request

from .adapter_chat_model import show_to_callbacks
from .errors import langchain_kinds
from .hidden_calls import Watcher, has_checkpointer
from .invocation import Invocation
from .messages import is_rewritten, read, request_for, shown
from .params import Rejected, portable
from .review import as_task, wait_for_review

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

        async def judge() -> Ruling:
            try:
                return await step.decide(self.guard, step.config["metadata"])
            except ModelError:
                if step.pause:
                    raise step.pause from None
                raise

        ruling = await (self._reviewed(step, judge) if self._interrupts else judge())
        return await self._release(step, ruling)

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

    async def _release(self, step: _AgentStep, ruling: Ruling) -> ModelResponse[Any]:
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
        message.id = (await show_to_callbacks(message, step.messages)).id
        return response


class _AgentStep(Invocation):
    """One call that an agent makes to its model. Only that is repeated, so no tool runs again."""

    def __init__(
        self, asked: ModelRequest[Any], handler: Callable[..., Any], rejected: Rejected
    ) -> None:
        self.format = _ResponseFormat(asked.response_format) if asked.response_format else None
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

    async def _aside(self, request: Request) -> Answer:
        return await self._ask(request, self._runnable, {}, request.params)

    async def _send(
        self, request: Request, model: Runnable[Any, Any], arguments: dict[str, Any]
    ) -> Answer:
        """Asides go through the handler too, which may redact what is sent."""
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
        return await self._observe(Watcher(request, self.config), ask)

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


class _ResponseFormat:
    """An agent's ``response_format``, for answers that another model or a person wrote."""

    def __init__(self, response_format: Any) -> None:
        if isinstance(response_format, AutoStrategy):
            response_format = response_format.schema
        if isinstance(response_format, ProviderStrategy):
            self._specs = {response_format.schema_spec.name: response_format.schema_spec}
            self.arguments = response_format.to_model_kwargs()
            """What asks a chat model for this structure."""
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
        """Parse a message as the agent would have. ``None`` if it does not fit the schema."""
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
