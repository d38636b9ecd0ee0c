"""Reviews and labels, which are later rows in the chain, and the outcome that follows from them."""

from __future__ import annotations

from typing import Any, get_args

import sqlalchemy as sa

from guardrail.audit import webhooks
from guardrail.audit.chain import Appender
from guardrail.audit.content import Content
from guardrail.audit.entry import Entry, Outcome, ReviewVerdict, Status
from guardrail.audit.errors import AlreadyResolved
from guardrail.audit.privacy import TextFilter, key_variables
from guardrail.audit.schema import queue
from guardrail.base.errors import InputError, unknown
from guardrail.text.reasoning import without_reasoning

_REJECTED = "I cannot answer that."
_STATUS: dict[ReviewVerdict, Status] = {
    "approve": "approved",
    "correct": "corrected",
    "reject": "rejected",
}


def resolve(
    end: Appender,
    entry: Entry,
    verdict: str,
    reviewer: str | None,
    text: str | None,
    note: str | None,
) -> None:
    if verdict not in get_args(ReviewVerdict):
        raise InputError(unknown("verdict", verdict, get_args(ReviewVerdict)))
    if verdict == "correct" and not (text and text.strip()):
        raise InputError("a correction needs the right answer as its text")
    if verdict != "correct" and text:
        raise InputError(f"text goes with the verdict correct, not {verdict}. Use a note.")
    name = f"decision {entry.decision.id}"
    if review := entry.review:
        raise AlreadyResolved(
            f"{name} was already {_STATUS[review.verdict]} by {review.reviewer or 'a reviewer'} "
            f"at {review.created_at:%Y-%m-%d %H:%M:%S} UTC"
        )
    if entry.waiting is None:
        why = "It was erased." if entry.stored == "erased" else "It can be given a label."
        raise InputError(f"{name} is not waiting for review. {why}")
    details = {"verdict": verdict, "reviewer": reviewer}
    content = _content(entry, text=text, note=note)
    end.event("review", entry.seq, details, correct=verdict == "approve", content=content)
    end.connection.execute(queue.delete().where(queue.c.seq == entry.seq))
    if entry.waiting == "escalation":
        webhooks.enqueue(end, entry.seq, entry.revision)


def label(
    end: Appender, entry: Entry, kind: str, correct: bool, reviewer: str | None, note: str | None
) -> None:
    if not isinstance(correct, bool):
        raise InputError(f"a label is True or False, not {type(correct).__name__}")
    # A user can judge a streamed answer before its check has ended.
    is_early_feedback = kind == "feedback" and entry.unfinished
    if entry.stored != "erased" and entry.final.draft is None and not is_early_feedback:
        raise InputError(f"decision {entry.decision.id} has no draft to be right or wrong")
    content = _content(entry, note=note)
    end.event(kind, entry.seq, {"reviewer": reviewer}, correct=correct, content=content)
    if kind == "label" and entry.waiting == "spot_check":
        end.connection.execute(queue.delete().where(queue.c.seq == entry.seq))


def outcome(entry: Entry) -> Outcome:
    """A spot check only measures: it changes nothing of what the caller got."""
    decision, review, answer = entry.decision, entry.review, entry.final.answer
    shown: dict[str, Any] = {"status": "final", "released": False, "text": ""}
    if entry.stored == "erased":
        shown["status"] = "erased"
    elif entry.unfinished:
        shown["status"] = "unfinished"
    elif not (decision.awaits_review and review):
        shown["status"] = "pending" if decision.awaits_review else "final"
        if not decision.released:
            shown["text"] = decision.message or ""
        elif entry.stored == "text":
            shown |= {"released": True, "text": decision.text, "tool_calls": decision.tool_calls}
    else:
        shown |= {"status": _STATUS[review.verdict], "resolved_at": review.created_at}
        if review.verdict == "approve" and answer:
            text = without_reasoning(answer.text)
            shown |= {"released": True, "text": text, "tool_calls": answer.tool_calls}
        else:
            shown |= {"released": review.text is not None, "text": review.text or _REJECTED}
    return Outcome(decision_id=decision.id, action=decision.action, **shown)


def waiting(connection: sa.Connection, kind: str | None, limit: int, after: int) -> list[int]:
    query = sa.select(queue.c.seq).where(queue.c.seq > after).order_by(queue.c.seq).limit(limit)
    return list(connection.scalars(query.where(queue.c.kind == kind) if kind else query))


def _content(entry: Entry, **texts: str | None) -> Content | None:
    """A reviewer's words are stored as the decision's own texts are."""
    given = {name: text for name, text in texts.items() if text}
    if not given:
        return None
    if entry.stored == "erased":
        raise InputError(f"decision {entry.decision.id} was erased, so it takes no note")
    stored = TextFilter(entry.revision.policy, key_variables(entry.revision.policy))
    return Content.of(stored.salt, {name: stored.text(text) for name, text in given.items()})
