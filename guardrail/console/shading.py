"""Cut a draft into spans, each shaded by how uncertain it is."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from guardrail.audit.entry import Evidence

_BY_PART = "parts"
_DARKEST = 5


@dataclass(frozen=True)
class Span:
    text: str
    score: float | None = None
    label: str = ""
    level: int = 0


@dataclass(frozen=True)
class Shading:
    spans: Sequence[Span]
    """They join up to the draft, unless they are its fields."""
    by: str | None = None
    choices: Sequence[str] = ()
    top: float = 1
    """The score that gets the darkest shade."""
    is_by_field: bool = False


def shaded(evidence: Evidence, wanted: str | None = None) -> Shading:
    """Shade by the ``wanted`` score, else by one that the decision rests on, else by any."""
    draft, tokens, parts = evidence.draft or "", evidence.tokens, evidence.parts
    choices = [_BY_PART] if any(part.text for part in parts) else []
    choices += dict.fromkeys(name for token in tokens if token.text for name in token.scores)
    cited = evidence.decision.reason.split()
    by = next((name for name in (wanted, *cited, *choices) if name in choices), None)
    if by is None:
        return unshaded(evidence)
    pieces: Sequence[tuple[str, float | None, str]]
    if by == _BY_PART:
        pieces = [(part.text, part.score, part.label) for part in parts]
    else:
        pieces = [(token.text, token.scores.get(by), by) for token in tokens]
    top = max([1, *(score for _, score, _ in pieces if score is not None)])
    spans = [
        Span(text, score, label, round(max(score, 0) / top * _DARKEST))
        for text, score, label in pieces
        if score is not None
    ]
    if by == _BY_PART and parts[0].label != "sentence 1":
        return Shading(spans, by, choices, top, is_by_field=True)
    return Shading(list(_laid_over(draft, spans)), by, choices, top)


def unshaded(evidence: Evidence) -> Shading:
    return Shading([Span(evidence.draft or "")])


def _laid_over(draft: str, spans: Iterable[Span]) -> Iterator[Span]:
    """Tokens need not spell the draft to the letter, and it is the draft that a reviewer judges."""
    done = 0
    for span in spans:
        text = span.text.strip()
        start = draft.find(text, done) if text else -1
        if start >= 0:
            yield Span(draft[done:start])
            yield Span(text, span.score, span.label, span.level)
            done = start + len(text)
    yield Span(draft[done:])
