"""Cut a draft into spans, each shaded by how uncertain it is, and struck out if it was cut."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from guardrail.audit.entry import Evidence
from guardrail.audit.parts import Doubt, doubts, is_cut
from guardrail.values.scores import PartScore

_BY_PART = "parts"
_DARKEST = 5
_NOT_A_FIELD = re.compile(r"(sentence|heading|header|row|code) \d+")


@dataclass(frozen=True)
class Span:
    text: str
    score: float | None = None
    label: str = ""
    level: int = 0
    is_cut: bool = False
    start: int | None = None
    """Its offset in the stored draft. Without one, it is looked for."""


@dataclass(frozen=True)
class Shading:
    spans: tuple[Span, ...]
    """They join up to the draft."""
    fields: tuple[Span, ...] = ()
    """The values in JSON and in tool calls, which are listed under the draft."""
    by: str | None = None
    choices: Sequence[str] = ()
    top: float = 1
    """The score that gets the darkest shade."""


def shaded(evidence: Evidence, wanted: str | None = None) -> Shading:
    """Shade by the ``wanted`` score, else by one that the decision rests on, else by any."""
    draft, tokens = evidence.draft or "", evidence.tokens
    choices = [_BY_PART] if any(part.text for part in evidence.parts) else []
    choices += dict.fromkeys(name for token in tokens if token.text for name in token.scores)
    cited = evidence.decision.reason.split()
    by = next((name for name in (wanted, *cited, *choices) if name in choices), None)
    if by is None:
        return unshaded(evidence)
    if by == _BY_PART:
        spans, fields = _by_part(evidence)
    else:
        spans, fields = [Span(t.text, t.scores[by], by) for t in tokens if by in t.scores], []
    top = max([1, *(span.score or 0 for span in (*spans, *fields))])

    def darkened(span: Span) -> Span:
        return replace(span, level=round(max(span.score or 0, 0) / top * _DARKEST))

    laid = tuple(_laid_over(draft, map(darkened, spans)))
    return Shading(laid, tuple(map(darkened, fields)), by, choices, top)


def unshaded(evidence: Evidence) -> Shading:
    cuts = (replace(span, score=None) for span in _by_part(evidence)[0] if span.is_cut)
    return Shading(tuple(_laid_over(evidence.draft or "", cuts)))


def doubtful(evidence: Evidence) -> list[Doubt]:
    return doubts(evidence.parts, evidence.decision.removed)


def _by_part(evidence: Evidence) -> tuple[list[Span], list[Span]]:
    """The spans in the draft's text in order, and its fields."""
    draft, removed = evidence.draft or "", evidence.decision.removed
    spans: list[Span] = []
    fields: list[Span] = []
    for part in _highest(evidence.parts):
        span = Span(part.text, part.score, part.label, is_cut=is_cut(part, removed))
        if part.start is not None and draft[part.start : part.end] == part.text:
            spans.append(replace(span, start=None if evidence.filtered else part.start))
        else:
            (spans if _NOT_A_FIELD.fullmatch(part.label) else fields).append(span)
    if not evidence.filtered:  # a heading or a lead-in that went with its parts has no score
        scored = {span.start for span in spans}
        cuts = (Span(draft[start:end], is_cut=True, start=start) for start, end in removed)
        spans += [span for span in cuts if span.start not in scored]
    return sorted(spans, key=lambda span: span.start or 0), fields


def _highest(parts: Iterable[PartScore]) -> list[PartScore]:
    """Where several detectors scored a part, the highest score counts."""
    found: dict[object, PartScore] = {}
    for part in parts:
        key = part.label, part.start
        found[key] = max(found.get(key, part), part, key=lambda each: each.score)
    return list(found.values())


def _laid_over(draft: str, spans: Iterable[Span]) -> Iterator[Span]:
    """Tokens need not spell the draft to the letter, and it is the draft that a reviewer judges."""
    done = 0
    for span in spans:
        text, start = span.text, span.start
        if start is None:
            text = text.strip()
            start = draft.find(text, done) if text else -1
        if start >= done:
            yield Span(draft[done:start])
            yield replace(span, text=text)
            done = start + len(text)
    yield Span(draft[done:])


FILTERS = {each.__name__: each for each in (shaded, unshaded, doubtful)}
