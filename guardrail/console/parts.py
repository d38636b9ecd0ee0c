"""A stored draft's parts, each with all that the detectors and the reviewers found about it."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from heapq import nlargest

from guardrail.audit import Entry
from guardrail.audit.entry import Evidence
from guardrail.audit.parts import doubts, is_cut
from guardrail.text.parts import Part
from guardrail.text.reading import Reading, read
from guardrail.text.trimming import Span
from guardrail.values.scores import PartScore, Quote

_STANCES = ("contradicted", "confirmed", "not mentioned")


@dataclass
class Assessed:
    number: int
    part: Part
    scores: list[PartScore] = field(default_factory=list)
    is_cut: bool = False
    is_weakest: bool = False
    """The rules found fault with the draft, no part stands out, and this one scored highest."""
    is_wrong: bool = False
    """A person has marked it."""

    @property
    def score(self) -> float | None:
        """Where several detectors scored it, the highest score counts."""
        return max((each.score for each in self.scores), default=None)

    @property
    def signals(self) -> dict[str, float]:
        return {name: value for each in self.scores for name, value in each.signals.items()}

    @property
    def quotes(self) -> list[Quote]:
        quotes = dict.fromkeys(quote for each in self.scores for quote in each.quotes)
        return sorted(quotes, key=lambda quote: _STANCES.index(quote.stance))

    @property
    def reasons(self) -> list[str]:
        return [each.reason for each in self.scores if each.reason]

    @property
    def is_doubtful(self) -> bool:
        return self.is_weakest or bool(doubts(self.scores, ()))

    @property
    def state(self) -> str:
        return "cut" if self.is_cut else "doubtful" if self.is_doubtful else ""


@dataclass(frozen=True)
class Draft:
    reading: Reading
    parts: Sequence[Assessed]

    @property
    def spans(self) -> list[Span]:
        return [(each.part.start, each.part.end) for each in self.parts]

    def touched_by(self, spans: Iterable[Span]) -> list[Assessed]:
        found = []
        for start, end in spans:
            index = bisect_right(self.parts, start, key=lambda each: each.part.end)
            while index < len(self.parts) and self.parts[index].part.start < end:
                found.append(self.parts[index])
                index += 1
        return found


def assessed(evidence: Evidence, entry: Entry, *, is_blind: bool = False) -> Draft:
    """One of an entry's drafts. A blind one has its cuts, and none of the scores."""
    reading = read(evidence.answer.content if evidence.answer else "", entry.question)
    draft = Draft(reading, [Assessed(n, part) for n, part in enumerate(reading.parts, 1)])
    is_final = evidence is entry.final
    removed = evidence.decision.removed if is_final else ()
    named = {part.label: part for part in reading.parts}
    for score in evidence.parts:
        if score.start is None or score.end is None or evidence.filtered:
            place = _looked_up(score, reading.text, named.get(score.label))
        else:
            place = [(score.start, score.end)]
        for each in draft.touched_by(place):
            each.is_cut |= is_cut(score, removed)
            each.scores += [] if is_blind else [score]
    # A heading or a lead-in that went with its parts has no score.
    for each in draft.touched_by(() if evidence.filtered else removed):
        each.is_cut = True
    for each in draft.touched_by((entry.spans or ()) if is_final and not is_blind else ()):
        each.is_wrong = True
    if evidence.decision.action != "allow" and not any(each.state for each in draft.parts):
        for each in nlargest(1, draft.parts, key=lambda each: each.score or 0):
            each.is_weakest = bool(each.score)
    return draft


def _looked_up(score: PartScore, text: str, namesake: Part | None) -> list[Span]:
    """The first release stored no offsets, and a redactor moves them."""
    if namesake and (namesake.field or score.text in namesake.written_in(text)):
        return [(namesake.start, namesake.end)]
    if score.text and (start := text.find(score.text)) >= 0:
        return [(start, start + len(score.text))]
    return [(namesake.start, namesake.end)] if namesake else []
