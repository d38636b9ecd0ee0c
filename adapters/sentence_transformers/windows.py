"""Lay out sources and parts as the windows that an encoder reads, for checking and for training."""

import csv
import html
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

from guardrail.base.concurrency import stop_if_abandoned
from guardrail.text.language import language_of
from guardrail.text.parts import Part, Role, fields
from guardrail.text.reading import lines
from guardrail.text.terms import CONTENT, terms
from guardrail.values.scores import Excerpt
from guardrail.values.sources import ASSISTANT, USER, Source

T = TypeVar("T")

_ASKED = 300  # characters of a question or a lead-in that are put before the parts
_BARE = 4  # words, at most, in a bare answer
_CITED = 3  # lines, at most, for one part
_ESCAPED_BREAK = re.compile(r"\\+n")


class Window(NamedTuple):
    """What the model reads in one pass. `spans` are the offsets of the parts in `hypothesis`."""

    premise: str
    hypothesis: str
    spans: tuple[tuple[int, int], ...]


class Line(NamedTuple):
    """A sentence, a table's row or a JSON record, as the model reads it, and where it stands."""

    text: str
    excerpt: Excerpt


class Claims(NamedTuple):
    """Parts that are read together. A long part comes in several pieces, each with a span."""

    hypothesis: str
    spans: tuple[tuple[int, int], ...]
    parts: tuple[Part, ...]

    def marked(self, answer: str, marks: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
        """Translate offsets in the answer to offsets in the hypothesis, which has no markdown."""
        found = []
        for part, (start, end) in zip(self.parts, self.spans, strict=True):
            written, stated = answer[part.start : part.end], self.hypothesis[start:end]
            for first, last in marks:
                if first <= part.start and part.end <= last:
                    found.append((start, end))
                elif first < part.end and part.start < last:
                    for a, b, size in SequenceMatcher(
                        None, written, stated, False
                    ).get_matching_blocks():
                        low, high = max(first - part.start - a, 0), min(last - part.start - a, size)
                        found += [(start + b + low, start + b + high)] * (low < high)
        return found


class Layout:
    """The sources of one check, to be read by a model with this tokenizer and `size` in tokens.

    The model's own earlier turns are no evidence, and nor is what the question takes for granted.
    """

    def __init__(self, sources: Sequence[Source], question: str, tokenizer: Any, size: int) -> None:
        self._tokenizer, self._size = tokenizer, size
        self._question = question.strip()[-min(_ASKED, size // 3) :]
        self.lines = [
            Line(piece, Excerpt(number, start, end))
            for number, source in enumerate(sources)
            if source.speaker != ASSISTANT
            for said, start, end in _lines(source, self._question)
            for piece in self._pieces(said)
        ]
        self._sizes = [self._count(line.text) for line in self.lines]
        self._stems = [_stems(line.text) for line in self.lines]
        having = Counter(stem for stems in self._stems for stem in stems)
        self._worth = {stem: math.log(1 + len(self.lines) / n) for stem, n in having.items()}

    def claims(self, parts: Sequence[Part], skip: int = 0, *, together: bool) -> Iterator[Claims]:
        """Group the parts after the first `skip`, or put each by itself, behind their lead-in."""
        pieces = [(part, piece) for part in parts[skip:] for piece in self._pieces(_stated(part))]
        room = self._size * 3 // 8 if together else 0
        for group in _filled(pieces, lambda each: self._count(each[1]), room):
            text, spans = _lead_in(parts, group[0][0])[-min(_ASKED, self._size // 4) :], []
            if self._question and (together or self._is_bare(group[0][1])):
                text = f"Question: {self._question} Answer: {text}".rstrip()
            for _, piece in group:
                text = f"{text} {piece}".lstrip()
                spans.append((len(text) - len(piece), len(text)))
            yield Claims(text, tuple(spans), tuple(part for part, _ in group))

    def windows(self, claims: Claims) -> Iterator[tuple[Window, list[int]]]:
        """Yield windows that hold every line once, with their lines. The best matches are first."""
        room = self._size - self._count(claims.hypothesis) - 4  # for the special tokens
        matches = [self._matches(_stated(part)) for part in claims.parts]
        best = [0.0, *map(max, zip(*matches, strict=True)), 0.0]
        asked = self._matches(self._question)
        # A line's neighbours often hold its subject, or its exception.
        rank = [
            own + (max(a, b) + q) / 3
            for a, own, b, q in zip(best, best[1:], best[2:], asked, strict=False)
        ]
        ranked = sorted(range(len(rank)), key=rank.__getitem__, reverse=True)
        first = sorted(next(_filled(ranked, self._sizes.__getitem__, room), []))
        rest = _filled(sorted(ranked[len(first) :]), self._sizes.__getitem__, room)
        for chosen in (first, *rest):
            premise = " ".join(self.lines[at].text for at in chosen) or "Nothing was found."
            yield Window(premise, claims.hypothesis, claims.spans), chosen

    def evidence(self, part: Part, among: Sequence[int]) -> list[Line]:
        """Of these lines, the few that hold most of the part's words, or else the question's."""
        wanted = _stems(_stated(part)) & self._worth.keys() or _stems(self._question)
        found: list[Line] = []
        enough = 0.0
        while among and len(found) < _CITED:
            gain, at = max((self._shared(at, wanted), -at) for at in among)
            if gain <= enough:
                break
            found.append(self.lines[-at])
            wanted, enough = wanted - self._stems[-at], enough or gain / 2
        return found

    def _is_bare(self, text: str) -> bool:
        """Whether a part means little without its question. An NLI model does best without it."""
        return len(text.split()) <= _BARE and not _stems(text) & _stems(self._question)

    def _matches(self, text: str) -> list[float]:
        wanted = _stems(text)
        shared = [self._shared(at, wanted) for at in range(len(self.lines))]
        most = max(shared, default=0) or 1
        return [each / most for each in shared]

    def _shared(self, line: int, wanted: set[str]) -> float:
        return math.fsum(self._worth[stem] for stem in self._stems[line] & wanted)

    def _count(self, text: str) -> int:
        stop_if_abandoned()
        return len(self._tokenizer.tokenize(f" {text}", verbose=False))

    def _pieces(self, text: str) -> list[str]:
        """Halve a text, between words if it can be, until each piece fits a quarter of a window."""
        if len(text) < 8 * self._size and self._count(text) <= self._size // 4:
            return [text]
        half = len(text) // 2
        cut = max(text.rfind(" ", half // 2, half), 0) or half
        return [*self._pieces(text[:cut]), *self._pieces(text[cut:])]


def _filled(items: Iterable[T], size_of: Callable[[T], int], room: int) -> Iterator[list[T]]:
    """Cut items, in their order, into lists that fit the room. Each has at least one."""
    group: list[T] = []
    used = 0
    for item in items:
        used += (size := size_of(item))
        if group and used > room:
            yield group
            group, used = [], size
        group.append(item)
    if group:
        yield group


def _lead_in(parts: Sequence[Part], part: Part) -> str:
    """The last heading, table header or opening of a list before a part."""
    frames = [each for each in parts if each.role is Role.FRAME and each.start < part.start]
    return _stated(frames[-1]) if frames else ""


def _lines(source: Source, question: str) -> Iterator[tuple[str, int, int]]:
    text = source.text
    if source.speaker == USER:
        text = text.replace(question, " " * len(question))
    speaker = f"{source.speaker.capitalize()}: "
    for said, start, end in list(_records(text, 0)) or _prose(text):
        said = " ".join(html.unescape(_ESCAPED_BREAK.sub(" ", said)).split())
        following = text[end : end + 9].lstrip()[:1]
        is_wrapped = following.isalnum() and not following.isupper()
        yield speaker + (said if is_wrapped else _closed(said)), start, end
        speaker = ""


def _records(text: str, offset: int) -> Iterator[tuple[str, int, int]]:
    """Write each JSON object as one line, such as `items 2: name: lamp; in stock: false`."""
    for path, group in groupby(fields(text, offset), lambda leaf: leaf.path[:-1]):
        leaves = list(group)
        name = " ".join(str(step + 1) if isinstance(step, int) else step for step in path)
        said = "; ".join(
            f"{_spaced(key)}: {leaf.text}" if isinstance(key, str) else leaf.text
            for leaf in leaves
            for key in leaf.path[-1:]
        )
        yield f"{_spaced(name)}: {said}" if name else said, leaves[0].start, leaves[-1].end


def _prose(text: str) -> Iterator[tuple[str, int, int]]:
    """Yield sentences, lines of JSON, and the rows of tables, each cell with its column's name."""
    at = 0
    for (mark, width), block in groupby(text.splitlines(), _shape):
        rows = list(block)
        names = _cells(rows[0], mark)
        # A sentence has commas too, but a space or a digit after them.
        is_prose = mark == "," and re.search(r",[ \d]", rows[0])
        for number, row in enumerate(rows):
            at = text.index(row, at)
            if number and width > 1 and not is_prose:
                cells = zip(names, _cells(row, mark), strict=True)
                if any(map(str.isalnum, row)):
                    yield "; ".join(f"{n}: {c}" for n, c in cells), at, at + len(row)
            elif records := list(_records(row, at)):
                yield from records
            else:
                start = 0
                for line in lines(row):
                    start = row.index(line, start) + len(line)
                    yield line, at + start - len(line), at + start
            at += len(row)


def _shape(row: str) -> tuple[str, int]:
    """The mark that would separate a line's cells, and their number."""
    mark = next((mark for mark in "|\t," if mark in row), "")
    return mark, 0 if row.startswith(("{", "[")) else len(_cells(row, mark))


def _cells(row: str, mark: str) -> list[str]:
    if not mark or len(row) > csv.field_size_limit():
        return [row]
    return [cell.strip() for cell in next(csv.reader([row.strip(" |")], delimiter=mark))]


def _stated(part: Part) -> str:
    said = f"{_spaced(part.label)}: {part.text}" if part.field else part.text
    return _closed(" ".join(said.split()))


def _spaced(key: str) -> str:
    """Part the words of a key such as `in_stock` or `OutdoorSeating`."""
    return re.sub(r"_|(?<=[a-z]{2})(?=[A-Z][a-z])", " ", key)


def _closed(text: str) -> str:
    """End a text with a mark, since the model sees no line breaks."""
    return f"{text}." if not text or text[-1].isalnum() or text[-1] in ")%" else text


def _stems(text: str) -> set[str]:
    return {term.stem for term in terms(text, language_of(text)) if term.kind in CONTENT}
