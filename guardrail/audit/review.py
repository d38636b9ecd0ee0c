"""Reviews and labels, which are later rows in the chain, and the outcome that follows from them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, get_args

from guardrail.audit import corrections, spans, webhooks
from guardrail.audit.chain import Appender
from guardrail.audit.content import Content
from guardrail.audit.encode import stored_calls
from guardrail.audit.entry import Entry, Outcome, ReviewVerdict, Status
from guardrail.audit.errors import AlreadyResolved
from guardrail.audit.privacy import TextFilter, key_variables
from guardrail.audit.schema import queue
from guardrail.base.errors import InputError, unknown
from guardrail.text.reasoning import without_reasoning
from guardrail.text.trimming import Span
from guardrail.values.answer import ToolCall

_REJECTED = "I cannot answer that."
_STATUS: dict[ReviewVerdict, Status] = {
    "approve": "approved",
    "trim": "trimmed",
    "correct": "corrected",
    "reject": "rejected",
}


@dataclass(frozen=True)
class Remarks:
    """What may go with a verdict or a label."""

    reviewer: str | None
    note: str | None
    spans: spans.Spans | None


def resolve(end: Appender, entry: Entry, verdict: str, text: str | None, remarks: Remarks) -> None:
    if verdict not in get_args(ReviewVerdict):
        raise InputError(unknown("verdict", verdict, get_args(ReviewVerdict)))
    _require_waiting(entry)
    if verdict == "correct" and not (text and text.strip()):
        raise InputError("a correction needs the right answer as its text")
    if verdict != "correct" and text:
        raise InputError(f"text goes with the verdict correct, not {verdict}. Use a note.")
    if verdict == "trim" and not remarks.spans:
        raise InputError("the verdict trim needs spans: mark the parts that are wrong")
    if verdict == "approve" and remarks.spans:
        raise InputError("parts are marked as wrong. Unmark them, or release the rest with trim.")
    wrong = spans.in_draft(entry, remarks.spans) if remarks.spans else ()
    is_awaited = entry.waiting == "escalation"
    calls = corrections.corrected_calls(entry, text) if text else ()
    if verdict == "trim" and is_awaited:
        text = corrections.trimmed(entry, wrong)
    content = _content(entry, calls, text=None if calls else text, note=remarks.note)
    details = {"verdict": verdict, "reviewer": remarks.reviewer}
    _append(end, entry, "review", verdict == "approve", wrong, details, content)
    end.connection.execute(queue.delete().where(queue.c.seq == entry.seq))
    if is_awaited:
        webhooks.enqueue(end, entry.seq, entry.revision)


def label(end: Appender, entry: Entry, kind: str, correct: bool, remarks: Remarks) -> None:
    if not isinstance(correct, bool):
        raise InputError(f"a label is True or False, not {type(correct).__name__}")
    # A user can judge a streamed answer before its check has ended.
    is_early_feedback = kind == "feedback" and entry.unfinished
    if entry.stored != "erased" and entry.final.draft is None and not is_early_feedback:
        raise InputError(f"decision {entry.decision.id} has no draft to be right or wrong")
    wrong: tuple[Span, ...] = ()
    if remarks.spans and correct:
        raise InputError("spans mark what is wrong, so they do not go with a label of right")
    if remarks.spans and kind == "feedback":
        wrong = spans.from_served(entry, outcome(entry).text, remarks.spans)
    elif remarks.spans:
        wrong = spans.in_draft(entry, remarks.spans)
    content = _content(entry, note=remarks.note)
    _append(end, entry, kind, correct, wrong, {"reviewer": remarks.reviewer}, content)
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
        elif review.tool_calls:
            shown |= {"released": True, "tool_calls": review.tool_calls}
        else:
            shown |= {"released": review.text is not None, "text": review.text or _REJECTED}
    return Outcome(decision_id=decision.id, action=decision.action, **shown)


def _require_waiting(entry: Entry) -> None:
    name = f"decision {entry.decision.id}"
    if review := entry.review:
        raise AlreadyResolved(
            f"{name} was already {_STATUS[review.verdict]} by {review.reviewer or 'a reviewer'} "
            f"at {review.created_at:%Y-%m-%d %H:%M:%S} UTC"
        )
    if entry.waiting is None:
        why = "It was erased." if entry.stored == "erased" else "It can be given a label."
        raise InputError(f"{name} is not waiting for review. {why}")


def _append(
    end: Appender,
    entry: Entry,
    kind: str,
    correct: bool,
    wrong: tuple[Span, ...],
    details: dict[str, Any],
    content: Content | None,
) -> None:
    """Spans are offsets and no text, so they outlast an erasure as the label does."""
    if wrong:
        details = details | {"spans": wrong}
    rest_correct = True if wrong and spans.are_all_cut(entry, wrong) else None
    end.event(kind, entry.seq, details, correct=correct, rest_correct=rest_correct, content=content)


def _content(entry: Entry, calls: tuple[ToolCall, ...] = (), **texts: str | None) -> Content | None:
    """A reviewer's words are stored as the decision's own texts are."""
    if not (calls or any(texts.values())):
        return None
    if entry.stored == "erased":
        raise InputError(f"decision {entry.decision.id} was erased, so it takes no note")
    stored = TextFilter(entry.revision.policy, key_variables(entry.revision.policy))
    body: dict[str, Any] = {name: stored.text(text) for name, text in texts.items() if text}
    if calls:
        body["tool_calls"] = stored_calls(calls, stored)
    return Content.of(stored.salt, body)
