"""What is left of a draft's wrong text, and of its right text, once some of it is removed."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from guardrail.text.trimming import Span

_LIST_MARK = re.compile(r"^[ \t]*(?:[-*+•]+|\d{1,3}[.)])(?=\s)", re.MULTILINE)


def overlaps(span: Span, others: Iterable[Span]) -> bool:
    return any(start < span[1] and span[0] < end for start, end in others)


@dataclass(frozen=True)
class Marked:
    """A labelled draft. White space is neither right nor wrong."""

    text: str
    correct: bool
    spans: Sequence[Span] = ()
    """Where it is wrong, if that is known."""

    def is_wrong(self, removed: Sequence[Span]) -> bool:
        """Whether wrong text is left. If nobody said where it is, it is left whatever is cut."""
        if self.correct or not (self.spans and removed):
            return not self.correct
        # A span over several items holds their bullets and numerals, which state nothing.
        marks = self._characters(mark.span() for mark in _LIST_MARK.finditer(self.text))
        gone, spans = self._characters(removed), (self._characters([span]) for span in self.spans)
        return not all((span - marks or span) <= gone for span in spans)

    def right_text(self, removed: Sequence[Span] = ()) -> int:
        """How many of the characters that are left are known to be right."""
        if not (self.correct or self.spans):
            return 0
        lost = self._characters(removed if self.correct else [*self.spans, *removed])
        return len("".join(self.text.split())) - len(lost)

    def _characters(self, spans: Iterable[Span]) -> set[int]:
        return {
            at
            for start, end in spans
            for at, character in enumerate(self.text[start:end], start)
            if not character.isspace()
        }
