"""A draft's tokens, each shaded by how uncertain the model was of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from guardrail.audit.entry import Evidence

_BY_PART = "parts"
_DARKEST = 5


@dataclass(frozen=True)
class Shade:
    text: str
    start: int
    score: float
    level: int

    @property
    def span(self) -> tuple[int, int]:
        return self.start, self.start + len(self.text)


@dataclass(frozen=True)
class Shading:
    by: str = _BY_PART
    choices: Sequence[str] = ()
    tokens: Sequence[Shade] = ()
    top: float = 1
    """The score that gets the darkest shade."""


def shaded(evidence: Evidence, wanted: str | None = None) -> Shading:
    """Shade by the ``wanted`` score, else by one that the decision rests on, else by any."""
    tokens = evidence.tokens
    signals = [*dict.fromkeys(name for token in tokens if token.text for name in token.scores)]
    choices = [_BY_PART, *signals] if evidence.parts or not signals else [*signals, _BY_PART]
    of_parts = {name for part in evidence.parts for name in part.signals}
    cited = (name for name in evidence.decision.reason.split() if name not in of_parts)
    by = next(name for name in (wanted, *cited, *choices) if name in choices)
    top = max([1, *(token.scores.get(by, 0) for token in tokens)])
    return Shading(by, choices, tuple(_laid_over(evidence, by, top)), top)


def _laid_over(evidence: Evidence, by: str, top: float) -> Iterator[Shade]:
    """Tokens need not spell the draft to the letter, and it is the draft that a reviewer judges."""
    draft, done = evidence.draft or "", 0
    for token in evidence.tokens:
        text = token.text.strip()
        if text and by in token.scores and (start := draft.find(text, done)) >= 0:
            score, done = token.scores[by], start + len(text)
            yield Shade(text, start, score, round(max(score, 0) / top * _DARKEST))
