"""Labels, which say whether an answer is right, and their spans, which say where a draft is wrong.

The *answer* is the draft after any `trim` or `revise`. A span is a pair of `[start, end)` offsets.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from guardrail.audit.entry import Entry
from guardrail.audit.privacy import TextFilter
from guardrail.audit.storage.chain import Appender
from guardrail.audit.storage.content import Content
from guardrail.audit.storage.encode import stored_calls
from guardrail.audit.storage.schema import queue
from guardrail.base.errors import InputError
from guardrail.text.parts import Part
from guardrail.text.reading import Reading, read
from guardrail.text.reasoning import without_reasoning
from guardrail.text.trimming import Span
from guardrail.values.answer import ToolCall

Spans: TypeAlias = Iterable[Sequence[int]]

WHAT_IS_WRONG = (
    "An answer is wrong if anything in it is false, or is not supported by the request's sources "
    "where it has some. Style and relevance do not count."
)
_MOST = 1000


@dataclass(frozen=True)
class NewLabel:
    """A label that is yet to be stored. The fields are the arguments of `AuditLog.label`."""

    decision_id: str
    correct: bool
    spans: Spans | None = None
    reviewer: str | None = None
    note: str | None = None
    only_spans: bool = False
    """Whether only the `spans` are called wrong, so that the answer is right if all were cut."""


def add(appender: Appender, entry: Entry, kind: str, label: NewLabel) -> None:
    """Validate a reviewer's `label` or a user's `feedback`, and append it to the chain."""
    if not isinstance(label.correct, bool):
        raise InputError(f"a label is True or False, not {type(label.correct).__name__}")
    if not (kind == "feedback" and entry.unfinished):  # a user can rate a stream before its check
        require_draft(entry)
    wrong: tuple[Span, ...] = ()
    if kind == "feedback" and label.spans:
        if label.correct:
            raise InputError("spans mark what is wrong, so they do not go with a label of right")
        wrong = _from_served(entry, label.spans)
    elif label.spans:
        wrong = in_draft(entry, label.spans, is_right=label.correct)
    elif kind == "label" and label.spans is None and (earlier := entry.label):
        still_hold = earlier.source != "feedback" and (entry.answer_correct or not label.correct)
        wrong = (earlier.spans or ()) if still_hold else ()
    details = {"reviewer": label.reviewer, **({"spans": wrong} if wrong else {})}
    note = content(entry, note=label.note)  # spans hold no text, so they outlast an erasure
    rest = is_rest_right(entry, wrong) if label.only_spans and label.spans else None
    appender.event(kind, entry.seq, details, correct=label.correct, rest_correct=rest, content=note)
    if kind == "label" and entry.waiting == "spot_check":
        appender.connection.execute(queue.delete().where(queue.c.seq == entry.seq))


def require_draft(entry: Entry) -> None:
    """Raise `InputError` if the decision never had a draft."""
    if entry.stored != "erased" and entry.final.draft is None:
        raise InputError(f"decision {entry.decision.id} has no draft to be right or wrong")


def content(entry: Entry, calls: tuple[ToolCall, ...] = (), **texts: str | None) -> Content | None:
    """Filter a reviewer's text for storage, with the same privacy settings as the decision."""
    if not (calls or any(texts.values())):
        return None
    if entry.stored == "erased":
        raise InputError(f"decision {entry.decision.id} was erased, so it takes no note")
    stored = TextFilter(entry.revision.policy)
    body: dict[str, Any] = {name: stored.text(text) for name, text in texts.items() if text}
    if calls:
        body["tool_calls"] = stored_calls(calls, stored)
    return Content.of(stored.salt, body)


def in_draft(entry: Entry, given: Spans, *, is_right: bool = False) -> tuple[Span, ...]:
    """Validate a reviewer's spans in the stored draft. If the answer `is_right`, none is in it."""
    spans = _checked(given, _draft(entry), "the draft")
    if is_right and not _are_gone(entry, spans):
        raise InputError(
            "text that is marked as wrong is still in the answer. "
            "Unmark it, or say that the answer is wrong."
        )
    return spans


def is_rest_right(entry: Entry, wrong: Sequence[Span]) -> bool | None:
    """True if all that is `wrong` was cut. A replacement is never right until someone says so."""
    return (_are_gone(entry, wrong) and not entry.decision.replaced) or None


def _are_gone(entry: Entry, spans: Sequence[Span]) -> bool:
    """Whether every part that the spans touch was cut or replaced."""
    removed = entry.final.decision.removed
    if not removed or entry.final.filtered:
        return False
    touched = (part for part in reading(entry).parts if _touches(part, spans))
    return all(_touches(part, removed) for part in touched)


def reading(entry: Entry) -> Reading:
    """Split the stored draft into its parts."""
    return read(_draft(entry), entry.question)


def _from_served(entry: Entry, given: Spans) -> tuple[Span, ...]:
    """Convert a user's spans from offsets in the served text to offsets in the draft."""
    draft, served = _draft(entry), entry.outcome.text
    if entry.final.filtered:
        raise InputError("the answer is stored redacted, so spans would not fit. Leave them out.")
    spans = _checked(given, served, "the text that was served")
    moved = [
        (max(start, at) + shift, min(end, at + length) + shift)
        for at, length, shift in _copies(entry, draft, served)
        for start, end in spans
        if start < at + length and at < end
    ]
    if not (moved or entry.decision.replaced):  # a replacement has no place in the draft
        raise InputError("the spans point at none of the model's words")
    return _merged(moved)


def _draft(entry: Entry) -> str:
    if entry.stored != "text" or not (answer := entry.final.answer):
        why = "is not there yet" if entry.unfinished else "is not stored"
        raise InputError(f"the draft {why}, so spans have nothing to point into. Leave them out.")
    return answer.content


def _checked(given: Spans, text: str, name: str) -> tuple[Span, ...]:
    try:
        spans = [(start, end) for start, end in given]
    except (TypeError, ValueError):
        spans = []
    if not spans or any(type(at) is not int for span in spans for at in span):
        raise InputError("spans are pairs of whole numbers, [start, end), such as [[0, 12]]")
    if len(spans) > _MOST:
        raise InputError(f"a label takes at most {_MOST:,} spans")
    for start, end in spans:
        if not 0 <= start < end <= len(text):
            raise InputError(
                f"the span [{start}, {end}) is no stretch of {name}, "
                f"which has {len(text):,} characters"
            )
    return _merged(spans)


def _merged(spans: Iterable[Span]) -> tuple[Span, ...]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return tuple(merged)


def _copies(entry: Entry, draft: str, served: str) -> Iterator[tuple[int, int, int]]:
    """Yield the start, length and shift of each piece of the served text found in the draft."""
    said = without_reasoning(draft)
    for whole in (draft, said):
        if served.startswith(whole) and whole in draft:
            yield 0, len(whole), draft.rindex(whole)
            return
    cursor, removed = 0, entry.final.decision.removed
    for part in reading(entry).parts:
        at = -1 if _touches(part, removed) else served.find(draft[part.start : part.end], cursor)
        if at >= 0:
            cursor = at + part.end - part.start
            yield at, cursor - at, part.start - at


def _touches(part: Part, spans: Sequence[Span]) -> bool:
    return any(start < part.end and part.start < end for start, end in spans)
