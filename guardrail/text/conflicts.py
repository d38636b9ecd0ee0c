"""Where one text contradicts another. To leave something out is not to contradict it.

Each test needs both texts to be speaking of the same point. Two brief answers to one question are
taken to be; in longer texts the words around must show it.
"""

from collections.abc import Iterator, Sequence
from heapq import nlargest
from itertools import chain
from math import sqrt
from typing import Literal, NamedTuple

from guardrail.base.concurrency import stop_if_abandoned
from guardrail.text import values
from guardrail.text.account import COMMON, Account, Assertion, Filler, Mention, Relation
from guardrail.text.language import Language
from guardrail.text.parts import Part
from guardrail.text.terms import Kind, stems_of
from guardrail.text.values import Value

_BRIEF = 14  # content words
_UNRELATED, _SAME_POINT = 0.25, 0.55  # how well the words around two values fit
_SAME_CLAUSE = 0.6  # the share of their words that two clauses must have in common
_BETTER = 0.15  # by how much a rival must fit better than an equal value does
_STRAY = 0.2
_OTHER_NAME = 0.45  # in a long text, which may have another example in the same place
_SHORT_CLAUSE = 4  # content words
_OTHER_WORD = 0.8  # which may be a synonym


class Conflict(NamedTuple):
    part: Part
    rival: Part
    kind: Literal["value", "polarity", "name", "word", "roles"]
    strength: float
    """From 0 to 1: how sure it is that the two cannot both be true."""
    stray: Value | None = None
    """The rival's value, where nothing but its kind shows that it is about the same thing."""


def conflicts(own: Account, other: Account) -> Iterator[Conflict]:
    """What the other text says against each part of one's own."""
    is_brief = max(own.size, other.size) <= _BRIEF
    return chain(
        filter(None, (_other_value(mention, own, other) for mention in own.mentions)),
        filter(None, (_opposite(said, own, other, is_brief) for said in own.assertions)),
        _other_fillers(own, other, is_brief),
        _reversals(own, other),
    )


def fit(a: Mention, b: Mention) -> float:
    """How much of what two values are said of is the same, from 0 to 1."""
    if not (a.near and b.near):
        return 0
    near = len(a.near & b.near) / sqrt(len(a.near) * len(b.near))
    around = len(a.around & b.around) / sqrt(len(a.around) * len(b.around))
    return 0.7 * near + 0.3 * around


def _other_value(mention: Mention, own: Account, other: Account) -> Conflict | None:
    """Finds "$20" against "$35", unless each text has both, and says them of the same things."""
    stop_if_abandoned()
    dimension = mention.value.dimension
    equal = other.values.find(mention.value)
    confirmed = max((fit(mention, same) for same in equal), default=None)
    if dimension == values.LINK or any(map(_stands_alone, equal)):
        return None
    if equal and (owner := _same_name(mention, equal, own, other)):
        return Conflict(mention.part, owner.part, "value", 1)
    if (confirmed or 0) >= _SAME_POINT:
        return None
    nearby = (other.mentions_of.get((dimension, stem), ())[:COMMON] for stem in ("", *mention.near))
    rivals = [
        (found, rival)
        for rival in {id(each): each for each in chain.from_iterable(nearby)}.values()
        if mention.value.rivals(rival.value)
        and (found := fit(mention, rival)) >= (0 if confirmed is None else confirmed + _BETTER)
        and not any(fit(rival, same) >= found - _BETTER for same in own.values.find(rival.value))
        and not _has_another_subject(mention, rival)
    ]
    if not rivals:
        return None if equal else _only_other(mention, own, other)
    best, rival = max(rivals, key=lambda pair: pair[0])
    strength = min(max((best - _UNRELATED) / (_SAME_POINT - _UNRELATED), 0), 1)
    if dimension == values.BARE and mention.counted != rival.counted and own.size > _BRIEF:
        strength *= _STRAY  # they count different things
    if confirmed is not None or len(rivals) > 1 or _unshared(dimension, own, other) > 2:
        return Conflict(mention.part, rival.part, "value", strength) if strength else None
    opens_both = mention is own.mentions[0] and rival is other.mentions[0]
    if strength == 1 or (opens_both and max(own.size, other.size) <= 2 * _BRIEF):
        return Conflict(mention.part, rival.part, "value", 1)
    return Conflict(mention.part, rival.part, "value", max(strength, _STRAY), rival.value)


def _stands_alone(mention: Mention) -> bool:
    """It is an answer by itself, as in "$115 a year."; or the "one" of "one of two"."""
    is_one = mention.value.dimension == values.BARE and mention.value.number == 1
    return is_one or (len(mention.around) <= 1 and not mention.names)


def _same_name(
    mention: Mention, equal: Sequence[Mention], own: Account, other: Account
) -> Mention | None:
    """The value that the other text gives this subject, where it has this one for another."""
    for stem in sorted(mention.near):
        if any(stem in same.near or (stem in same.around and not same.names) for same in equal):
            continue
        for rival in other.mentions_of.get((mention.value.dimension, stem), ())[:COMMON]:
            fits_better = all(fit(mention, rival) > fit(mention, same) for same in equal)
            is_given_too = any(stem in each.near for each in own.values.find(rival.value))
            if stem in mention.names | rival.names and fits_better and not is_given_too:
                return rival
    return None


def _only_other(mention: Mention, own: Account, other: Account) -> Conflict | None:
    """Where each text has one price, say, and nothing shows that they are the same thing's."""
    kind = (mention.value.dimension, "")
    theirs = other.mentions_of.get(kind, ())
    if kind[0] == values.BARE or len(theirs) != 1 or len(own.mentions_of[kind]) != 1:
        return None
    return Conflict(mention.part, theirs[0].part, "value", _STRAY / 2, theirs[0].value)


def _has_another_subject(a: Mention, b: Mention) -> bool:
    return (
        bool(a.names and b.names) and a.names.isdisjoint(b.around) and b.names.isdisjoint(a.around)
    )


def _unshared(dimension: str, own: Account, other: Account) -> int:
    alike = own.mentions_of[dimension, ""][:COMMON]
    return sum(not other.values.find(mention.value) for mention in alike)


def _opposite(said: Assertion, own: Account, other: Account, is_brief: bool) -> Conflict | None:
    """Finds "is covered" against "is not covered", "is excluded" or "is uncovered"."""
    sharing = (other.assertions_with.get(stem, ())[:COMMON] for stem in sorted(said.stems))
    candidates = {id(each): each for each in chain.from_iterable(sharing)}.values()
    opposed: list[tuple[float, Assertion]] = []
    agreeing: list[tuple[float, Assertion]] = []
    for each in nlargest(3, candidates, key=lambda each: len(each.stems & said.stems)):
        if not is_brief and (said.is_aside or each.is_aside):
            continue
        is_opposed, shared = _polarity(said, each, own.language)
        # A denial is short, and the clause that it denies may say more besides.
        smaller, larger = sorted((len(said.stems), len(each.stems)))
        size = smaller if is_brief or (is_opposed and shared == smaller) else sqrt(smaller * larger)
        if is_opposed and (is_brief or shared >= 2):
            opposed.append((shared / size, each))
        elif is_opposed is False:
            agreeing.append((shared / size, each))
    best, rival = max(opposed, key=lambda pair: pair[0], default=(0, said))
    agreed = max((n for n, each in agreeing if each.stems.issuperset(rival.denied[:1])), default=0)
    if best < _SAME_CLAUSE or agreed >= (best if is_brief else _SAME_CLAUSE):
        return None
    return Conflict(said.part, rival.part, "polarity", 1 if is_brief else best)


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
    sides = {side[0]: (y, side[1]) for y in sorted(theirs) if (side := language.side_of.get(y))}
    plain = stems_of(language.not_negated, language)
    for x in sorted(own):
        if (side := language.side_of.get(x)) and side[0] in sides:
            y, other_side = sides[side[0]]
            yield x, y, side[1] != other_side
        elif len(x) > 4:
            for prefix in language.negating_prefixes:
                y = x.removeprefix(prefix) if x.startswith(prefix) else prefix + x
                if y in theirs and len(y) > 3 and not plain.intersection((x, y)):
                    yield x, y, True


def _is_turned_round(a: Assertion, b: Assertion, x: str, y: str) -> bool:
    """As "Rome is smaller than Paris" is of "Paris is larger than Rome"."""
    i, j = a.order.index(x), b.order.index(y)
    return bool(set(a.order[:i]) & set(b.order[j:]) and set(a.order[i:]) & set(b.order[:j]))


def _other_fillers(own: Account, other: Account, is_brief: bool) -> Iterator[Conflict]:
    """Finds "born in Warsaw" against "born in Kraków", where neither has the other's word."""

    def is_new(filler: Filler, to: Account) -> bool:
        is_name = filler.term.kind is Kind.NAME and not filler.opens
        return (is_brief or is_name) and filler.term.stem not in to.stems

    for filler in own.fillers:
        rivals = other.fillers_at.get(filler.place, ())[:COMMON] if is_new(filler, other) else ()
        rival = next(
            (r for r in rivals if r.term.kind is filler.term.kind and is_new(r, own)), None
        )
        if rival and filler.term.kind is Kind.NAME:
            yield Conflict(filler.part, rival.part, "name", 1 if is_brief else _OTHER_NAME)
        # Where a figure is confirmed, another word beside it is taken for phrasing.
        elif rival and not any(term.value and other.holds(term) for term in filler.part.terms):
            yield Conflict(filler.part, rival.part, "word", _OTHER_WORD)


def _reversals(own: Account, other: Account) -> Iterator[Conflict]:
    """Finds "France beat Croatia" against "Croatia beat France"."""
    for relation, part in own.relations.items():
        reverse = Relation(relation.object, relation.link, relation.subject)
        if (
            reverse in other.relations
            and relation not in other.relations
            and reverse not in own.relations
        ):
            yield Conflict(part, other.relations[reverse], "roles", 1)
