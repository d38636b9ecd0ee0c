"""Pause an agent until a person has reviewed its draft, and parse what it did not write itself."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from langchain.agents.middleware import ModelResponse
from langchain.agents.structured_output import (
    AutoStrategy,
    ProviderStrategy,
    ProviderStrategyBinding,
    ToolStrategy,
)
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.func import task
from langgraph.types import interrupt
from pydantic import BaseModel, ConfigDict, ValidationError

from guardrail.audit import AlreadyResolved, AuditLog
from guardrail.audit.entry import ReviewVerdict
from guardrail.base.concurrency import caller_is_blocking, in_thread, run_sync
from guardrail.base.errors import InputError
from guardrail.guard import Ruling
from guardrail.values.answer import Answer
from guardrail.values.decision import Decision

from .messages import METADATA_KEY

_HOW = (
    'Resume with {"verdict": "approve" | "trim" | "correct" | "reject", "reviewer": NAME}. '
    'A trim needs "spans", a correction "text", and any verdict may have a "note".'
)


async def as_task(work: Callable[[], Any]) -> Any:
    """Run a coroutine function as a LangGraph task, of the kind that the running graph takes."""
    make: Any = task(name="guardrail")
    if caller_is_blocking():
        return await in_thread(lambda: make(lambda: run_sync(work()))().result())
    return await make(work)()


class Resolution(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    verdict: ReviewVerdict
    reviewer: str
    text: str | None = None
    spans: list[tuple[int, int]] | None = None
    note: str | None = None


def wait_for_review(log: AuditLog, decision: Decision, fits: Callable[[str], bool]) -> Ruling:
    """Interrupt until the decision is resolved, by the resume value or in the review queue.

    Neither the interrupt nor the checkpoint holds the draft. What is released is read back from
    the audit log, so it is the very text that the reviewer saw.
    """
    payload: dict[str, Any] = {METADATA_KEY: decision.model_dump(mode="json")}
    while True:
        # LangGraph replays each resume value in turn, so raising on a bad one would be for ever.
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
    return Ruling(reviewed, answer)


def _resolve(log: AuditLog, decision: Decision, reply: object, fits: Callable[[str], bool]) -> None:
    try:
        given = Resolution.model_validate(reply)
    except ValidationError:
        raise InputError(f"the draft has not been reviewed. {_HOW}") from None
    if given.text and not fits(given.text):
        raise InputError("the text must be JSON that fits the agent's response_format")
    with suppress(AlreadyResolved):  # someone else was quicker, and their verdict stands
        log.resolve(decision.id, **dict(given))


class ResponseFormat:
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
