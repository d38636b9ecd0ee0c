"""Pause an agent until a person has reviewed its draft."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

from langgraph.func import task
from langgraph.types import interrupt
from pydantic import BaseModel, ConfigDict, ValidationError

from guardrail.audit import AlreadyResolved, AuditLog
from guardrail.base.concurrency import caller_is_blocking, in_thread, run_sync
from guardrail.base.errors import InputError
from guardrail.guard import Ruling
from guardrail.values.answer import Answer
from guardrail.values.decision import Decision

from .messages import METADATA_KEY

_HOW = (
    'Resume with {"verdict": "approve" | "correct" | "reject", "reviewer": NAME}. '
    'A correction needs "text", and any verdict may have a "note".'
)


async def as_task(work: Callable[[], Any]) -> Any:
    """Run a coroutine function as a LangGraph task, of the kind that the running graph takes."""
    make: Any = task(name="guardrail")
    if caller_is_blocking():
        return await in_thread(lambda: make(lambda: run_sync(work()))().result())
    return await make(work)()


class Resolution(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    verdict: Literal["approve", "correct", "reject"]
    reviewer: str
    text: str | None = None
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
        log.resolve(
            decision.id, given.verdict, reviewer=given.reviewer, text=given.text, note=given.note
        )
