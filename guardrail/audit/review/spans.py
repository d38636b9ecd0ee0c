"""Spans: the `[start, end)` character offsets at which a label says that a draft is wrong."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from guardrail.audit.entry import Entry
from guardrail.base.errors import InputError
from guardrail.text.parts import Part
from guardrail.text.reading import Reading, read
from guardrail.text.reasoning import without_reasoning
from guardrail.text.trimming import Span

Spans: TypeAlias = Iterable[Sequence[int]]

_MOST = 1000


def in_draft(entry: Entry, given: Spans) -> tuple[Span, ...]:
    """Validate a reviewer's spans, which are offsets into the stored draft."""
    return _checked(given, _draft(entry), "the draft")


def from_served(entry: Entry, served: str, given: Spans) -> tuple[Span, ...]:
    """Convert a user's spans from offsets in the served text to offsets in the draft."""
    draft = _draft(entry)
    if entry.final.filtered:
        raise InputError("the answer is stored redacted, so spans would not fit. Leave them out.")
    spans = _checked(given, served, "the text that was served")
    moved = [
        (max(start, at) + shift, min(end, at + length) + shift)
        for at, length, shift in _copies(entry, draft, served)
        for start, end in spans
        if start < at + length and at < end
    ]
    if not moved:
        raise InputError("the spans point at none of the model's words")
    return _merged(moved)


def are_all_cut(entry: Entry, spans: Sequence[Span]) -> bool:
    """Whether `trim` removed every part that the spans touch."""
    removed = entry.final.decision.removed
    if not removed or entry.final.filtered:
        return False
    touched = (part for part in reading(entry).parts if _touches(part, spans))
    return all(_touches(part, removed) for part in touched)


def reading(entry: Entry) -> Reading:
    return read(_draft(entry), entry.question)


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
