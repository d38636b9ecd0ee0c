"""Find the alternatives that a question offers: lettered options, or "X or Y"."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import dropwhile, takewhile

from guardrail.text.language import Language
from guardrail.text.terms import CONTENT, FACTS, Kind, Term, terms
from guardrail.text.words import normalise, unify

_LETTERED = re.compile(
    r"(?:^[ \t]*\(?([^\W\d_])[.):]|(?<=\s)\(?([A-Ja-j])\)|(?<=\s)([A-J])[.:]) ", re.M
)
_LONGEST = 6  # terms in one side of "X or Y"
_MOST = 26  # options; a text with more is not a question about them


@dataclass(frozen=True)
class Option:
    """One alternative, by the stems that no other alternative has."""

    label: str
    stems: frozenset[str]
    letter: str | None = None


def offered(question: str, found: Sequence[Term], language: Language) -> list[Option]:
    """The alternatives in a question whose terms are `found`; empty if it is open."""
    if lettered := _lettered(unify(question)):
        distinct = _distinct([_stems(line, language) for line in lettered.values()])
        return [Option(f"({k})", stems, k) for k, stems in zip(lettered, distinct, strict=True)]
    return [Option(min(stems), stems) for stems in _distinct(_either_or(found, language)) if stems]


def option_lines(prompt: str) -> list[str]:
    """The lines of a prompt that hold lettered options."""
    lines = [line for line in unify(prompt).splitlines() if _LETTERED.search(line)]
    return lines if _lettered("\n".join(lines)) else []


def _lettered(question: str) -> dict[str, str]:
    options: dict[str, str] = {}
    marks = list(_LETTERED.finditer(question))
    ends = [mark.start() for mark in marks[1:]] + [len(question)]
    for mark, end in zip(marks, ends, strict=False):
        letter = normalise(mark[mark.lastindex or 0])
        expected = chr(ord(next(reversed(options))) + 1) if options else "aа"
        if letter in expected and len(letter) == 1 and len(options) < _MOST:
            options[letter] = question[mark.end() : end].partition("\n")[0]
    return options if len(options) > 1 else {}


def _stems(line: str, language: Language) -> set[str]:
    return {term.stem for term in terms(line, language) if term.kind in CONTENT}


def _either_or(found: Sequence[Term], language: Language) -> list[set[str]]:
    pairs = any(word in term.stem for term in found for word in language.choosing)
    joins = language.or_words | language.and_words if pairs else language.or_words
    is_yes_or_no = set(map(language.stem, language.yes))
    for i, term in enumerate(found):
        if term.stem not in joins:
            continue
        left = _phrase(reversed(found[max(0, i - _LONGEST) : i]))
        right = _phrase(found[i + 1 : i + 1 + _LONGEST])
        if left and right and not is_yes_or_no & {left[0].stem, right[0].stem}:
            size = min(len(left), len(right))
            sides = [left[:size], right[:size], *_listed_before(found, i - len(left), left[0].kind)]
            return [{term.stem for term in side} for side in sides]
    return []


def _phrase(outwards: Iterable[Term]) -> list[Term]:
    """The nearest run of terms of one kind, past articles and commas."""
    rest = list(dropwhile(lambda term: term.kind in (Kind.FUNCTION, Kind.PAUSE), outwards))
    return list(takewhile(lambda term: term.kind is rest[0].kind and term.kind in CONTENT, rest))


def _listed_before(found: Sequence[Term], end: int, kind: Kind) -> list[list[Term]]:
    """The earlier items of "X, Y or Z": names or numbers that stand alone between commas."""
    items: list[list[Term]] = []
    while kind in FACTS and end > 1 and found[end - 1].kind is Kind.PAUSE and len(items) < _MOST:
        item = _phrase(reversed(found[max(0, end - 1 - _LONGEST) : end - 1]))
        end -= len(item) + 1
        if (
            not item
            or item[0].kind is not kind
            or found[end - 1].kind not in (Kind.PAUSE, Kind.STOP)
        ):
            break
        items.append(item)
    return items


def _distinct(options: list[set[str]]) -> list[frozenset[str]]:
    common = set.intersection(*options) if options else set()
    return [frozenset(stems - common) for stems in options]
