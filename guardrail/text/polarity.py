"""Where one text denies what another affirms, by a negation, an opposite or a prefix."""

from collections import Counter
from collections.abc import Iterator
from functools import cache
from heapq import nlargest
from itertools import chain, permutations
from math import sqrt
from typing import NamedTuple, TypeAlias

from guardrail.base.memory import remembered
from guardrail.text.account import COMMON, Account, Assertion
from guardrail.text.language import Language
from guardrail.text.terms import CONTENT, stems_of

_SAME_CLAUSE = 0.6  # the share of their words that two clauses must have in common
_SAME_SENTENCE = 0.8  # and two sentences, for one to be the other over again
_SHORT_CLAUSE = 4  # content words

_Scored: TypeAlias = list[tuple[float, Assertion]]
"""Clauses, each with the share of its words that are another's."""


class Opposition(NamedTuple):
    said: Assertion
    rival: Assertion
    strength: float


def opposites(own: Account, other: Account, is_brief: bool) -> Iterator[Opposition]:
    """Finds "is covered" against "is not covered", "is excluded" or "is uncovered"."""
    at_issue = contested(other)
    prefixed = {stem for stem, bare in _unprefixed(own) if bare in other.stems}
    for said in own.assertions:
        may_be_opposed = said.denied or said.stems & at_issue or said.stems & prefixed
        if may_be_opposed and (found := _opposite(said, other, is_brief)):
            yield found


@remembered(32)
def contested(account: Account) -> set[str]:
    """The stems that it denies or reverses. Most clauses have none, and need no closer look."""
    language = account.language
    denied = {said.denied[0] for said in account.assertions if said.denied}
    sides = {language.side_of[stem] for stem in account.stems & language.side_of.keys()}
    rows = Counter(row for row, _ in sides)
    denied_rows = {language.side_of[stem][0] for stem in denied & language.side_of.keys()}
    opposed = (
        stem
        for row in rows
        for stem in _contrast(row, language)
        if rows[row] > (language.side_of[stem] in sides) or row in denied_rows
    )
    return denied.union(opposed, (bare for _, bare in _unprefixed(account)))


@cache
def _contrast(row: int, language: Language) -> list[str]:
    return [stem for stem, side in language.side_of.items() if side[0] == row]


@remembered(32)
def _unprefixed(account: Account) -> list[tuple[str, str]]:
    return _without_prefixes(account.stems, account.language)


def _without_prefixes(stems: frozenset[str], language: Language) -> list[tuple[str, str]]:
    """Each stem that starts with a negating prefix, and the word that it would be negating."""
    prefixes, plain = language.negating_prefixes, stems_of(language.not_negated, language)
    return [
        (stem, bare)
        for stem in stems
        if stem.startswith(prefixes) and stem not in plain
        for bare in map(stem.removeprefix, prefixes)
        if 3 < len(bare) < len(stem) and bare not in plain
    ]


def _opposite(said: Assertion, other: Account, is_brief: bool) -> Opposition | None:
    opposed, agreeing = _sides(said, other, is_brief)
    best, rival = max(opposed, key=lambda pair: pair[0], default=(0, said))
    agreed = max((n for n, each in agreeing if each.stems.issuperset(rival.denied[:1])), default=0)
    if best < _SAME_CLAUSE or agreed >= (best if is_brief else _SAME_CLAUSE):
        return None
    return Opposition(said, rival, 1 if is_brief else best)


def _sides(said: Assertion, other: Account, is_brief: bool) -> tuple[_Scored, _Scored]:
    """The closest clauses that say the opposite, and those that say the same."""
    sharing = (other.assertions_with.get(stem, ())[:COMMON] for stem in sorted(said.stems))
    candidates = {id(each): each for each in chain.from_iterable(sharing)}
    opposed: _Scored = []
    agreeing: _Scored = []
    for each in nlargest(3, candidates.values(), key=lambda each: len(each.stems & said.stems)):
        if not is_brief and (said.is_aside or each.is_aside):
            continue
        is_opposed, shared = _polarity(said, each, other.language)
        # A denial is short, and the clause that it denies may say more besides.
        smaller, larger = sorted((len(said.stems), len(each.stems)))
        size = smaller if is_brief or (is_opposed and shared == smaller) else sqrt(smaller * larger)
        if is_opposed and (is_brief or shared >= 2):
            opposed.append((shared / size, each))
        elif is_opposed is False:
            agreeing.append((shared / size, each))
    return opposed, agreeing


def is_of_another_case(said: Assertion, rival: Assertion, own: Account, other: Account) -> bool:
    """An explanation sets cases side by side: TCP and UDP, summer and winter, more and less."""
    first, second = said.names, rival.names
    are_apart = first.isdisjoint(second | rival.stems) and second.isdisjoint(said.stems)
    if are_apart and first & other.stems and second & own.stems:
        return True
    only = said.stems - rival.stems, rival.stems - said.stems
    reversals = [(x, y) for x, y, differ in _counterparts(*only, own.language) if differ]
    if len(reversals) > 1:
        return True  # "the longer, the stronger" is "the shorter, the weaker"
    ours, theirs = ({t.stem for t in a.part.terms if t.kind in CONTENT} for a in (said, rival))
    topic = said.stems & rival.stems
    for alternatives in (_alternatives(x, own.language) for x, _ in reversals):
        if alternatives and len(topic.difference(alternatives)) < 2:
            return len(ours ^ theirs) > 2  # "summer months" and "long summer days"
    if len(ours & theirs) + len(reversals) >= _SAME_SENTENCE * max(len(ours), len(theirs)):
        return False
    if any(said.order[0] == x or rival.order[0] == y for x, y in reversals):
        return True  # "After his release" is about whatever the rest of its sentence is about
    # A text does not contradict itself, so where it seems to, the words do not tell the case.
    if any(_also_says(y, topic, own) or _also_says(x, topic, other) for x, y in reversals):
        return True
    return any(share >= _SAME_CLAUSE for share, _ in _sides(said, own, is_brief=False)[0])


def _alternatives(stem: str, language: Language) -> list[str]:
    """All of its kind, if it has no one opposite, as a colour or a period has not."""
    row = _contrast(language.side_of[stem][0], language) if stem in language.side_of else []
    return row if len({language.side_of[each] for each in row}) > 2 else []


def _also_says(stem: str, topic: frozenset[str], account: Account) -> bool:
    """Whether the text has this word too in a clause on the same things."""
    having = account.assertions_with.get(stem, ())[:COMMON]
    return any(2 * len(each.stems & topic) >= len(topic) for each in having)


def _polarity(a: Assertion, b: Assertion, language: Language) -> tuple[bool | None, int]:
    """Whether two clauses say opposite things, if that can be told, and on how many words."""
    shared = set(a.stems & b.stems)
    count, is_opposite = len(shared), False
    for x, y, differ in _counterparts(a.stems - shared, b.stems - shared, language):
        shared |= {x, y}
        count += 1
        is_opposite |= differ and _is_in_one_place(a, b, x, y) and not _is_turned_round(a, b, x, y)
    if is_opposite and a.figures - shared and b.figures - shared:
        return None, count  # "$12 a month" and "$144 a year" differ, if at all, by their values
    if not all(_is_spoken_of(denied, shared) for denied in (a.denied, b.denied) if denied):
        return None, count
    is_opposed = is_opposite != (bool(a.denied) != bool(b.denied))
    if is_opposed and ((a.stems | b.stems) - shared) & stems_of(language.negative_words, language):
        return None, count
    return is_opposed, count


def _is_spoken_of(denied: tuple[str, ...], shared: set[str]) -> bool:
    """Whether the other clause has what this one denies: how it starts, and most of the rest."""
    return shared.issuperset(denied[:2]) and 3 * len(shared.intersection(denied)) >= 2 * len(denied)


def _is_in_one_place(a: Assertion, b: Assertion, x: str, y: str) -> bool:
    """In long clauses, opposites must share a neighbour: "hot water" and "cold water"."""
    if min(len(a.order), len(b.order)) <= _SHORT_CLAUSE:
        return True
    i, j = a.order.index(x), b.order.index(y)
    return not set(a.order[max(i - 1, 0) : i + 2]).isdisjoint(b.order[max(j - 1, 0) : j + 2])


def _counterparts(
    own: frozenset[str], theirs: frozenset[str], language: Language
) -> Iterator[tuple[str, str, bool]]:
    """Pairs of words from one contrast, and whether they are from different sides of it."""
    side_of = language.side_of
    sides = {side_of[y][0]: y for y in sorted(theirs & side_of.keys())}
    listed = {x for x in own & side_of.keys() if side_of[x][0] in sides}
    for x in listed:
        y = sides[side_of[x][0]]
        yield x, y, side_of[x] != side_of[y]
    for pair in _without_prefixes(own | theirs, language):
        yield from (
            (x, y, True) for x, y in permutations(pair) if x in own - listed and y in theirs
        )


def _is_turned_round(a: Assertion, b: Assertion, x: str, y: str) -> bool:
    """As "Rome is smaller than Paris" is of "Paris is larger than Rome"."""
    i, j = a.order.index(x), b.order.index(y)
    return bool(set(a.order[:i]) & set(b.order[j:]) and set(a.order[i:]) & set(b.order[:j]))
