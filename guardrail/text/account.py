"""What a text states, indexed so that what it says on any point is found in constant time."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from heapq import nlargest
from itertools import chain
from typing import NamedTuple, Self, TypeAlias, TypeVar

from guardrail.text.language import Language
from guardrail.text.parts import Part
from guardrail.text.terms import CONTENT, Clause, Kind, Term, clauses, stems_of
from guardrail.text.values import BARE, DAY, MONTH, YEAR, Value, ValueIndex

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

BRIEF = 14  # content words
COMMON = 8
"""A stem that is in more places than this says little about which of them corresponds."""
_ASIDE = 3  # content words
_FUNCTION, _NAME, _WORD = Kind.FUNCTION, Kind.NAME, Kind.WORD  # an enum is slow to look into
_LABEL = re.compile(r"[^:,.]{1,40}: \w")
_NEAR, _AROUND = 4, 10  # terms on either side of a value that say what it is the value of


class Assertion(NamedTuple):
    """A clause that is flatly affirmed or denied."""

    part: Part
    order: tuple[str, ...]
    stems: frozenset[str]
    denied: tuple[str, ...]
    """The stems that its negation applies to."""
    figures: frozenset[str]
    is_aside: bool
    """It is a denial with no subject, like the end of "a loss of water, not body fat"."""
    clauses: Sequence[Clause]
    at: int
    """All those of its part, and its place among them."""

    @property
    def names(self) -> frozenset[str]:
        """Those that it has; or else the last before it, for which an "it" may stand."""
        named = (
            frozenset(term.stem for term in clause.terms if term.kind is _NAME)
            for clause in reversed(self.clauses[max(self.at - _NEAR, 0) : self.at + 1])
        )
        return next(filter(None, named), frozenset())


class Mention(NamedTuple):
    """A value, and what it is said of."""

    part: Part
    value: Value
    near: frozenset[str]
    """The stems of its clause."""
    around: frozenset[str]
    """The stems of its sentence."""
    names: frozenset[str]
    counted: str | None
    """The word after a bare number, as in "5 cameras"."""


class Filler(NamedTuple):
    """A name or word, and the place that it fills: "born in ___"."""

    part: Part
    term: Term
    place: tuple[str, ...]
    opens: bool
    """It opens its clause, so that a capital need not make it a name."""


Relation: TypeAlias = tuple[str, tuple[str, ...], str]
"""Who did what to whom."""

Qualified: TypeAlias = tuple[int, int, str]
"""A pair of qualifiers, which of the two, and the stem after it: "without a receipt"."""


class Account:
    def __init__(self, parts: Sequence[Part], language: Language) -> None:
        self.parts = parts
        self.language = language
        self._clauses = [clauses(part.terms, language) for part in parts]
        self._content = [[t.stem for t in part.terms if t.kind in CONTENT] for part in parts]
        self.stems = frozenset(chain.from_iterable(self._content))
        self.size = sum(map(len, self._content))

    def indexed(self) -> Self:
        """Itself, with every index built now and not on first use."""
        for name, member in vars(Account).items():
            if isinstance(member, cached_property):
                getattr(self, name)
        return self

    def holds(self, term: Term) -> bool:
        """Whether the text has this word, or this value in any spelling."""
        return term.stem in self.stems or bool(term.value and self.values.find(term.value))

    def having(self, stem: str) -> list[Part]:
        """The first few parts that have a stem."""
        return [self.parts[at] for at in self._having.get(stem, ())[: 4 * COMMON]]

    def closest(self, stems: Iterable[str], most: int = 1) -> list[Part]:
        """The parts that share most of these stems, rare ones counting more."""
        votes: dict[int, int] = defaultdict(int)
        for having in filter(None, map(self._having.get, dict.fromkeys(stems))):
            for at in having[:COMMON]:
                votes[at] += 1 + COMMON // len(having)
        return [self.parts[at] for at in nlargest(most, votes, key=votes.__getitem__)]

    @cached_property
    def _having(self) -> dict[str, list[int]]:
        stems = map(dict.fromkeys, self._content)
        return _filed((stem, at) for at, own in enumerate(stems) for stem in own)

    @cached_property
    def clauses(self) -> list[Clause]:
        return [clause for found in self._clauses for clause in found]

    @cached_property
    def assertions(self) -> list[Assertion]:
        hedging = self.language.conditions | stems_of(self.language.conditions, self.language)
        return [
            Assertion(
                part,
                tuple(order),
                frozenset(order),
                _denied(clause),
                frozenset(term.stem for term in clause.terms if term.value),
                at > 0 and _is_aside(clause, self.language),
                found,
                at,
            )
            for part, found in zip(self.parts, self._clauses, strict=True)
            for at, clause in enumerate(found)
            if (order := clause.stems)
            and hedging.isdisjoint([term.stem for term in clause.terms])
            # "Unable, for now, to attend" does not say that anyone attends.
            and not (at and not clause.negated and clause.terms[0].stem in self.language.towards)
        ]

    @cached_property
    def assertions_with(self) -> dict[str, list[Assertion]]:
        return _filed((stem, each) for each in self.assertions for stem in each.stems)

    @cached_property
    def mentions(self) -> list[Mention]:
        return [
            mention
            for part, found in zip(self.parts, self._clauses, strict=True)
            if any(term.value for term in part.terms)
            for mention in _mentions(part, found, is_a_story=self.size > 2 * BRIEF)
        ]

    @cached_property
    def values(self) -> ValueIndex[Mention]:
        return ValueIndex((mention.value, mention) for mention in self.mentions)

    @cached_property
    def mentions_of(self) -> dict[tuple[str, str], list[Mention]]:
        """By dimension and a stem near them. The empty stem lists all of a dimension."""
        return _filed(
            ((m.value.dimension, stem), m) for m in self.mentions for stem in ("", *m.near)
        )

    @cached_property
    def fillers(self) -> list[Filler]:
        """Of a text that is not brief, only names: its other words have too many synonyms."""
        kinds = (_NAME, _WORD) if self.size <= BRIEF else (_NAME,)
        return [
            filler
            for part, found in zip(self.parts, self._clauses, strict=True)
            for clause in found[_has_a_label(part) :]
            for filler in _fillers(part, clause.terms, kinds)
        ]

    @cached_property
    def fillers_at(self) -> dict[tuple[str, ...], list[Filler]]:
        return _filed((filler.place, filler) for filler in self.fillers)

    @cached_property
    def qualified(self) -> dict[Qualified, Part]:
        """In parts with no negation, as "not without" is "with"."""
        return {
            each: part
            for part, found in zip(self.parts, self._clauses, strict=True)
            for each in _qualified(part.terms, self.language)
            if not any(clause.negated for clause in found)
        }

    @cached_property
    def relations(self) -> dict[Relation, Part]:
        return {
            relation: part
            for part, found in zip(self.parts, self._clauses, strict=True)
            for clause in found
            if not clause.negated
            for relation in _relations(clause.terms, self.language)
        }


def _filed(pairs: Iterable[tuple[K, T]]) -> dict[K, list[T]]:
    filed: dict[K, list[T]] = defaultdict(list)
    for key, item in pairs:
        filed[key].append(item)
    return filed


def _has_a_label(part: Part) -> bool:
    """As "Key Dates: ..." has. Its capitals make no names."""
    return part.field is None and bool(_LABEL.match(part.text))


def _is_aside(clause: Clause, language: Language) -> bool:
    is_bare = clause.negated_at == 0 and clause.negation not in language.negating_articles
    return is_bare and len(clause.stems) <= _ASIDE


def _qualified(found: Sequence[Term], language: Language) -> Iterator[Qualified]:
    qualifier_of = language.qualifier_of
    for at, term in enumerate(found):
        if side := qualifier_of.get(term.stem):
            after = (each.stem for each in found[at + 1 : at + 3] if each.kind in CONTENT)
            if stem := next(after, None):
                yield *side, stem


def _denied(clause: Clause) -> tuple[str, ...]:
    """The words after the negation; or the last before it, where it closes the clause."""
    if clause.negated_at is None:
        return ()
    after = tuple(term.stem for term in clause.terms[clause.negated_at :] if term.kind in CONTENT)
    return after or (clause.stems[-1],)


def _mentions(part: Part, found: Sequence[Clause], *, is_a_story: bool) -> Iterator[Mention]:
    placed = [
        (n, at)
        for n, each in enumerate(found)
        for at, t in enumerate(each.terms)
        if t.kind in CONTENT
    ]
    content = [found[n].terms[at] for n, at in placed]
    # The events of one story share a month and a year, which so tell none from another.
    is_dated_alike = is_a_story and not all(term.value for term in content)
    for i, term in enumerate(content):
        if not (value := term.value):
            continue
        is_of_a_date = is_dated_alike and value.dimension in (DAY, MONTH)
        kin = (DAY, MONTH, YEAR) if is_of_a_date else (value.dimension,)
        window = [
            j
            for j in range(max(i - _AROUND, 0), min(i + _AROUND + 1, len(content)))
            if not ((other := content[j].value) and other.dimension in kin)
        ]
        clause, at = placed[i]
        close = [j for j in window if abs(j - i) <= _NEAR and abs(placed[j][0] - clause) <= 1]
        # In "Basic: $20" and "In 1912, it sank", what it is said of is in the next clause.
        near = [content[j] for j in [j for j in close if placed[j][0] == clause] or close]
        if part.block and part.block.kind == "row" and clause:  # a row is about its first cell
            near += [each for each in found[0].terms[-_NEAR:] if each.kind in CONTENT]
        counts = value.dimension == BARE and placed[i + 1 : i + 2] == [(clause, at + 1)]
        yield Mention(
            part,
            value,
            frozenset(each.stem for each in near),
            frozenset(content[j].stem for j in window),
            frozenset(each.stem for each in near if each.kind is _NAME and not each.value),
            content[i + 1].stem if counts else None,
        )


def _fillers(part: Part, found: Sequence[Term], kinds: tuple[Kind, ...]) -> Iterator[Filler]:
    """Each name by the words before it or the name after it, and the word that ends a clause."""
    last, previous = len(found) - 1, None
    for at, term in enumerate(found):
        if term.kind is _FUNCTION:
            continue
        if term.kind in kinds and not term.value and (term.kind is _NAME or at == last):
            if previous is not None:
                yield Filler(part, term, tuple(t.stem for t in found[previous:at][:4]), False)
            if at < last and found[at + 1].kind in CONTENT:
                yield Filler(part, term, ("", found[at + 1].stem), at == 0)
        previous = at


def _relations(found: Sequence[Term], language: Language) -> Iterator[Relation]:
    """A name of several words goes by its last. The passive is turned into the active."""
    things: list[tuple[tuple[str, ...], Term]] = []  # each with the function words before it
    between: tuple[str, ...] = ()
    mutual = stems_of(language.mutual, language)
    for term in found:
        if term.kind is _FUNCTION:
            between += (term.stem,) * (len(between) < 4)
        elif things and not between and term.kind is things[-1][1].kind is _NAME:
            things[-1] = things[-1][0], term
        else:
            things.append((between, term))
            between = ()
    for at, (after, last) in enumerate(things[1:], 1):
        before, verb = things[at - 1]
        if verb.kind is last.kind is not _WORD and not language.towards.isdisjoint(after):
            yield verb.stem, ("to",), last.stem
        if at < 2 or verb.kind is not _WORD or verb.stem in mutual:
            continue
        first = things[at - 2][1]
        if first.value or last.value or not (after or first.kind is last.kind is _NAME):
            continue  # "fresh tasting food" has no object
        action = str(language.side_of.get(verb.stem, verb.stem))
        if before and language.agent_marks.intersection(after):
            yield last.stem, (action, *after[1:]), first.stem
        elif "and" not in before + after and language.or_words.isdisjoint(before + after):
            yield first.stem, (*before, action, *after), last.stem
