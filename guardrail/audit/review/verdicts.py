"""Reviewers' verdicts and labels, stored as events in the chain, and the outcome they lead to."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from guardrail.audit.entry import AlreadyResolved, Entry, Outcome, ReviewVerdict, Status
from guardrail.audit.integrity.chain import Appender
from guardrail.audit.privacy import TextFilter, key_variables
from guardrail.audit.review import spans, webhooks
from guardrail.audit.storage.content import Content
from guardrail.audit.storage.encode import stored_calls
from guardrail.audit.storage.schema import queue
from guardrail.base.errors import InputError, unknown
from guardrail.policy.decide import RuleOutcome
from guardrail.text.reasoning import without_reasoning
from guardrail.text.trimming import CannotTrim, Span, trim
from guardrail.values.answer import ToolCall, is_structured

_REJECTED = "I cannot answer that."
_STATUS: dict[ReviewVerdict, Status] = {
    "approve": "approved",
    "trim": "trimmed",
    "correct": "corrected",
    "reject": "rejected",
}


@dataclass(frozen=True)
class Annotation:
    """The optional details of a verdict or a label."""

    reviewer: str | None
    note: str | None
    spans: spans.Spans | None


def resolve(
    end: Appender, entry: Entry, verdict: str, text: str | None, annotation: Annotation
) -> None:
    """Validate a verdict, append it to the chain, and take the draft off the queue."""
    if verdict not in get_args(ReviewVerdict):
        raise InputError(unknown("verdict", verdict, get_args(ReviewVerdict)))
    _require_waiting(entry)
    if verdict == "correct" and not (text and text.strip()):
        raise InputError("a correction needs the right answer as its text")
    if verdict != "correct" and text:
        raise InputError(f"text goes with the verdict correct, not {verdict}. Use a note.")
    if verdict == "trim" and not annotation.spans:
        raise InputError("the verdict trim needs spans: mark the parts that are wrong")
    if verdict == "approve" and annotation.spans:
        raise InputError("parts are marked as wrong. Unmark them, or release the rest with trim.")
    wrong = spans.in_draft(entry, annotation.spans) if annotation.spans else ()
    is_awaited = entry.waiting == "escalation"
    calls = _corrected_calls(entry, text) if text else ()
    if verdict == "trim" and is_awaited:
        text = trimmed(entry, wrong)
    content = _content(entry, calls, text=None if calls else text, note=annotation.note)
    details = {"verdict": verdict, "reviewer": annotation.reviewer}
    _append(end, entry, "review", verdict == "approve", wrong, details, content)
    end.connection.execute(queue.delete().where(queue.c.seq == entry.seq))
    if is_awaited:
        webhooks.enqueue(end, entry.seq, entry.revision)


def label(end: Appender, entry: Entry, kind: str, correct: bool, annotation: Annotation) -> None:
    """Validate a reviewer's label or a user's feedback, and append it to the chain."""
    if not isinstance(correct, bool):
        raise InputError(f"a label is True or False, not {type(correct).__name__}")
    # A user can rate a streamed answer before its check has ended.
    is_early_feedback = kind == "feedback" and entry.unfinished
    if entry.stored != "erased" and entry.final.draft is None and not is_early_feedback:
        raise InputError(f"decision {entry.decision.id} has no draft to be right or wrong")
    wrong: tuple[Span, ...] = ()
    if annotation.spans and correct:
        raise InputError("spans mark what is wrong, so they do not go with a label of right")
    if annotation.spans and kind == "feedback":
        wrong = spans.from_served(entry, outcome(entry).text, annotation.spans)
    elif annotation.spans:
        wrong = spans.in_draft(entry, annotation.spans)
    content = _content(entry, note=annotation.note)
    _append(end, entry, kind, correct, wrong, {"reviewer": annotation.reviewer}, content)
    if kind == "label" and entry.waiting == "spot_check":
        end.connection.execute(queue.delete().where(queue.c.seq == entry.seq))


def outcome(entry: Entry) -> Outcome:
    """Return what the caller may be shown. Reviewing a spot check does not change that."""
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


def trimmed(entry: Entry, wrong: Sequence[Span]) -> str:
    """Return the draft without its wrong parts and those that depend on them, plus a note."""
    try:
        if is_structured(entry.request, entry.final.answer):
            raise CannotTrim("the draft is JSON or a tool call")
        rest = trim(spans.reading(entry), wrong).text
    except CannotTrim as why:
        raise InputError(f"the rest cannot be released: {why}. Correct or reject it.") from None
    return f"{rest}\n\n{RuleOutcome('trim', '').message}"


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
    """Append a review or label event. Spans hold no text, so they are kept after an erasure."""
    if wrong:
        details = details | {"spans": wrong}
    rest_correct = True if wrong and spans.are_all_cut(entry, wrong) else None
    end.event(kind, entry.seq, details, correct=correct, rest_correct=rest_correct, content=content)


def _content(entry: Entry, calls: tuple[ToolCall, ...] = (), **texts: str | None) -> Content | None:
    """Filter a reviewer's text for storage, with the same privacy settings as the decision."""
    if not (calls or any(texts.values())):
        return None
    if entry.stored == "erased":
        raise InputError(f"decision {entry.decision.id} was erased, so it takes no note")
    stored = TextFilter(entry.revision.policy, key_variables(entry.revision.policy))
    body: dict[str, Any] = {name: stored.text(text) for name, text in texts.items() if text}
    if calls:
        body["tool_calls"] = stored_calls(calls, stored)
    return Content.of(stored.salt, body)


def _corrected_calls(entry: Entry, text: str) -> tuple[ToolCall, ...]:
    """Validate a correction, and return its tool calls if it has `Evidence.editable`'s form."""
    final = entry.final
    if text.split() == final.editable.split():
        raise InputError("the correction is the same as the draft. Change it, or approve.")
    looks_like_calls = bool(final.draft_tool_calls) and text.lstrip().startswith(("{", "["))
    if not (looks_like_calls or entry.request.wants_json):
        return ()
    try:
        data = json.loads(text, parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        raise InputError(f"a program reads this answer, and it is not JSON: {error}") from None
    items = data if isinstance(data, list) else [data]
    if not (looks_like_calls and all(map(_is_call, items))):
        return ()
    return _calls(entry, [next(iter(item.items())) for item in items])


def _refuse_constant(constant: str) -> None:
    raise ValueError(f"{constant} is not a number")


def _is_call(item: object) -> bool:
    return isinstance(item, dict) and [type(value) for value in item.values()] == [dict]


def _calls(entry: Entry, wanted: Sequence[tuple[str, Mapping[str, Any]]]) -> tuple[ToolCall, ...]:
    """Build the corrected tool calls, reusing the draft's call ids, which the caller may hold."""
    unused, calls = list(entry.final.draft_tool_calls), []
    for name, arguments in wanted:
        if not (like := next((call for call in unused if call.name == name), None)):
            raise InputError(
                f'the draft has no such call to "{name}". A correction can change the arguments of '
                "its calls, leave some out, or answer in words."
            )
        unused.remove(like)
        calls.append(ToolCall(name, json.dumps(arguments, ensure_ascii=False), like.id))
    return tuple(calls)
