"""Prepare a logged decision for its page: its scored parts, shaded tokens and request."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from heapq import nlargest

from guardrail.audit import Entry
from guardrail.audit.entry import Evidence, is_doubtful
from guardrail.text.parts import Part
from guardrail.text.reading import Reading, read
from guardrail.text.trimming import Span
from guardrail.values.request import Message
from guardrail.values.scores import PartScore, Quote

_STANCES = ("contradicted", "confirmed", "not mentioned")
_BY_PART = "parts"
_DARKEST = 5


@dataclass
class _AssessedPart:
    number: int
    part: Part
    scores: list[PartScore] = field(default_factory=list)
    fate: str = ""
    """Whether the guard `cut` or `replaced` it."""
    replacement: str | None = None
    """What a judge proposed in its place."""
    is_weakest: bool = False
    """Whether it scored highest in a draft that was not allowed but has no flagged part."""
    is_wrong: bool = False
    """Whether a person has marked it as wrong."""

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
        return self.is_weakest or any(map(is_doubtful, self.scores))

    @property
    def state(self) -> str:
        return self.fate or ("doubtful" if self.is_doubtful else "")


@dataclass(frozen=True)
class _AssessedDraft:
    reading: Reading
    parts: Sequence[_AssessedPart]

    @property
    def spans(self) -> list[Span]:
        return [(each.part.start, each.part.end) for each in self.parts]

    def touched_by(self, spans: Iterable[Span]) -> list[_AssessedPart]:
        found = []
        for start, end in spans:
            index = bisect_right(self.parts, start, key=lambda each: each.part.end)
            while index < len(self.parts) and self.parts[index].part.start < end:
                found.append(self.parts[index])
                index += 1
        return found


def assessed(evidence: Evidence, entry: Entry, *, is_blind: bool = False) -> _AssessedDraft:
    """Match a draft's parts with their scores. For a blind review, show only what was cut."""
    reading = read(evidence.answer.content if evidence.answer else "", entry.question)
    draft = _AssessedDraft(
        reading, [_AssessedPart(n, part) for n, part in enumerate(reading.parts, 1)]
    )
    is_final = evidence is entry.final
    decision = evidence.decision
    named = {part.label: part for part in reading.parts}
    for score in evidence.parts:
        if score.start is None or score.end is None or evidence.filtered:
            place = _locate(score, reading.text, named.get(score.label))
        else:
            place = [(score.start, score.end)]
        for each in draft.touched_by(place):
            each.fate = each.fate or (evidence.fate(score) if is_final else "")
            each.replacement = each.replacement or score.replacement
            each.scores += [] if is_blind else [score]
    # A heading or lead-in that was cut along with its parts has no score, so mark it here.
    for each in draft.touched_by(decision.removed if is_final and not evidence.filtered else ()):
        each.fate = each.fate or "cut"
    for each in draft.touched_by((entry.spans or ()) if is_final and not is_blind else ()):
        each.is_wrong = True
    if decision.action != "allow" and not any(each.state for each in draft.parts):
        for each in nlargest(1, draft.parts, key=lambda each: each.score or 0):
            each.is_weakest = bool(each.score)
    return draft


@dataclass(frozen=True)
class _ShadedToken:
    text: str
    span: Span
    score: float
    level: int


@dataclass(frozen=True)
class _Shading:
    by: str
    choices: Sequence[str]
    tokens: Sequence[_ShadedToken]
    top: float
    """The score that gets the darkest shade."""


def shaded(evidence: Evidence, wanted: str | None = None) -> _Shading:
    """Shade by the `wanted` score, else by one that the decision rests on, else by any."""
    tokens = evidence.tokens
    signals = [*dict.fromkeys(name for token in tokens if token.text for name in token.scores)]
    choices = [_BY_PART, *signals] if evidence.parts or not signals else [*signals, _BY_PART]
    of_parts = {name for part in evidence.parts for name in part.signals}
    cited = (name for name in evidence.decision.reason.split() if name not in of_parts)
    by = next(name for name in (wanted, *cited, *choices) if name in choices)
    top = max([1, *(token.scores.get(by, 0) for token in tokens)])
    return _Shading(by, choices, tuple(_shade_tokens(evidence, by, top)), top)


@dataclass(frozen=True)
class _RequestView:
    question: str
    message: str
    """The last user message without its passages, if that is more than the question."""
    passages: Sequence[Sequence[str]] | None
    """In the order in which quotes number them, each split so that its odd pieces are quoted.

    It is None if no passage was named or quoted.
    """
    instructions: str
    earlier: Sequence[Message]
    later: Sequence[Message]
    """Tool calls, and their results."""


def asked(entry: Entry) -> _RequestView:
    """Take a stored request apart, so that the page can show its question first."""
    request, messages = entry.request, entry.messages
    message = request.prompt
    for passage in entry.context or ():
        if passage.strip() not in request.question:
            message = message.replace(passage.strip(), "", 1)
    question = request.question.strip() or message.strip()
    quotes = [quote for part in (*entry.parts, *entry.final.parts) for quote in part.quotes]
    has_passages = entry.context is not None or any(q.origin.startswith("passage") for q in quotes)
    turn = max(
        (n for n, each in enumerate(messages) if each["role"] == "user"), default=len(messages)
    )
    return _RequestView(
        question,
        "" if message.strip() == question else message.strip(),
        [_split(text, quotes) for text in request.passages] if has_passages else None,
        request.system_prompt,
        [each for each in messages[:turn] if each["role"] not in ("system", "developer")],
        messages[turn + 1 :],
    )


def _split(passage: str, quotes: Sequence[Quote]) -> list[str]:
    """Split a passage at the sentences that are quoted, however its lines are broken."""
    sentences = {line for quote in quotes for line in quote.text.split(" … ") if line.strip()}
    flat = " ".join(passage.split())
    found = sorted((s for s in sentences if " ".join(s.split()) in flat), key=len, reverse=True)
    patterns = (r"\s+".join(map(re.escape, sentence.split())) for sentence in found)
    return re.split(f"({'|'.join(patterns)})", passage) if found else [passage]


def _locate(score: PartScore, text: str, same_label: Part | None) -> list[Span]:
    """Find a part whose offsets were not stored, or were moved by a redactor."""
    if same_label and (same_label.field or score.text in same_label.written_in(text)):
        return [(same_label.start, same_label.end)]
    if score.text and (start := text.find(score.text)) >= 0:
        return [(start, start + len(score.text))]
    return [(same_label.start, same_label.end)] if same_label else []


def _shade_tokens(evidence: Evidence, by: str, top: float) -> Iterator[_ShadedToken]:
    """Locate and shade each token in the draft, skipping any that the draft does not contain."""
    draft, done = evidence.draft or "", 0
    for token in evidence.tokens:
        text = token.text.strip()
        if text and by in token.scores and (start := draft.find(text, done)) >= 0:
            score, done = token.scores[by], start + len(text)
            yield _ShadedToken(text, (start, done), score, round(max(score, 0) / top * _DARKEST))
