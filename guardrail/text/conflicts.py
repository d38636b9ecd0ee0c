"""Where one text contradicts another. To leave something out is not to contradict it.

Each test needs both texts to be speaking of the same point. Two brief answers to one question are
taken to be; in longer texts the words around must show it.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from math import sqrt
from typing import NamedTuple

from guardrail.text import values
from guardrail.text.account import COMMON, Account, Assertion, Mention, Relation
from guardrail.text.parts import Part
from guardrail.text.terms import Kind
from guardrail.text.values import Value

_BRIEF = 14  # content words
_UNRELATED, _SAME_POINT = 0.25, 0.55  # how well the words around two values fit
_SAME_CLAUSE = 0.6  # the share of their words that two clauses must have in common
_STRAY = 0.2
_OTHER_NAME = 0.5  # in a long text, which may have another example in the same place
OTHER_WORD = 0.8  # which may be a synonym


class Conflict(NamedTuple):
    part: Part
    rival: Part
    strength: float
    """From 0 to 1: how sure it is that the two cannot both be true."""
    stray: Value | None = None
    """The rival's value, where nothing but its kind shows that it is about the same thing."""


def conflicts(own: Account, other: Account) -> Iterator[Conflict]:
    """What the other text says against each part of one's own."""
    is_brief = max(own.size, other.size) <= _BRIEF
    return chain(
        _other_values(own, other),
        _opposites(own, other, is_brief),
        _other_fillers(own, other, is_brief),
        _reversals(own, other),
    )


def _other_values(own: Account, other: Account) -> Iterator[Conflict]:
    """ "$20" against "$35", unless each text has both, and says them of the same things."""
    for mention in own.mentions:
        dimension = mention.value.dimension
        if dimension == values.LINK:
            continue
        confirmed = max(
            (_fit(mention, same) for same in other.values.find(mention.value)), default=-1
        )
        if confirmed >= _SAME_POINT:
            continue
        nearby = (
            other.mentions_of.get((dimension, stem), ())[:COMMON] for stem in ("", *mention.near)
        )
        rivals = [
            (fit, rival)
            for rival in {id(each): each for each in chain.from_iterable(nearby)}.values()
            if mention.value.rivals(rival.value)
            and (fit := _fit(mention, rival)) > confirmed
            and not any(_fit(rival, same) >= fit for same in own.values.find(rival.value))
            and not _has_another_subject(mention, rival)
        ]
        if not rivals:
            continue
        fit, rival = max(rivals, key=lambda pair: pair[0])
        if confirmed >= 0 and fit < confirmed + 0.2:
            continue
        strength = min(max((fit - _UNRELATED) / (_SAME_POINT - _UNRELATED), 0), 1)
        is_lone = confirmed < 0 and len(rivals) == 1 and _unshared(dimension, own, other) <= 2
        is_the_answer = mention.part is own.parts[0] and rival.part is other.parts[0]
        if (
            is_lone
            and is_the_answer
            and mention is own.mentions[0]
            and (rival is other.mentions[0])
            and min(len(own.parts), len(other.parts)) <= 3
        ):
            strength = 1
        if is_lone and strength < 1:
            yield Conflict(mention.part, rival.part, max(strength, _STRAY), rival.value)
        elif strength:
            yield Conflict(mention.part, rival.part, strength)


def _fit(a: Mention, b: Mention) -> float:
    """How much of what two values are said of is the same, from 0 to 1."""
    if not (a.near and b.near):
        return 0
    near = len(a.near & b.near) / sqrt(len(a.near) * len(b.near))
    around = len(a.around & b.around) / sqrt(len(a.around) * len(b.around))
    return 0.7 * near + 0.3 * around


def _has_another_subject(a: Mention, b: Mention) -> bool:
    return bool(
        a.names and b.names and a.names.isdisjoint(b.around) and b.names.isdisjoint(a.around)
    )


def _unshared(dimension: str, own: Account, other: Account) -> int:
    alike = own.mentions_of[dimension, ""][:COMMON]
    return sum(not other.values.find(mention.value) for mention in alike)


def _opposites(own: Account, other: Account, is_brief: bool) -> Iterator[Conflict]:
    """ "is covered" against "is not covered", "is excluded" or "is uncovered"."""
    for said in own.assertions:
        shared: Counter[int] = Counter()
        candidates: dict[int, Assertion] = {}
        for stem in said.stems:
            for each in other.assertions_with.get(stem, ())[:COMMON]:
                shared[id(each)] += 1
                candidates[id(each)] = each
        best = {True: (0.0, said), False: (0.0, said)}
        for key, count in shared.most_common(3):
            each = candidates[key]
            is_opposed, contrasted = _is_opposed(said, each, own)
            count += contrasted
            smaller, larger = sorted((len(said.stems), len(each.stems)))
            if is_opposed is not None and (is_brief or count >= 2):
                fit = count / (smaller if is_brief else sqrt(smaller * larger))
                best[is_opposed] = max(best[is_opposed], (fit, each), key=lambda pair: pair[0])
        if (
            best[True][0] >= _SAME_CLAUSE
            and best[True][0] > best[False][0]
            and (is_brief or best[False][0] < _SAME_CLAUSE)
        ):
            yield Conflict(
                said.part, best[True][1].part, 1 if is_brief else min(1, 0.2 + best[True][0])
            )


def _is_opposed(a: Assertion, b: Assertion, own: Account) -> tuple[bool | None, bool]:
    """Whether two clauses say opposite things, if that can be told; and if by a pair of words."""
    language = own.language
    only_a, only_b = a.stems - b.stems, b.stems - a.stems
    sides = {side[0]: (side[1], y) for y in only_b if (side := language.side_of.get(y))}
    pair, is_opposite = None, False
    for x in only_a:
        if (side := language.side_of.get(x)) and side[0] in sides:
            pair, is_opposite = (x, sides[side[0]][1]), side[1] != sides[side[0]][0]
        elif len(x) > 4:
            for prefix in language.negating_prefixes:
                if (
                    y := x.removeprefix(prefix) if x.startswith(prefix) else prefix + x
                ) in only_b and len(y) > 3:
                    pair, is_opposite = (x, y), True
        if is_opposite:
            break
    if pair and is_opposite and _is_turned_round(a, b, *pair):
        is_opposite = False
    # A negation counts only where it applies to something that both clauses have.
    if (a.denied in only_a and not (pair and a.denied == pair[0])) or (
        b.denied in only_b and not (pair and b.denied == pair[1])
    ):
        return None, False
    return is_opposite != ((a.denied is None) != (b.denied is None)), pair is not None


def _is_turned_round(a: Assertion, b: Assertion, x: str, y: str) -> bool:
    """As "Rome is smaller than Paris" is of "Paris is larger than Rome"."""
    i, j = a.order.index(x), b.order.index(y)
    return not (
        set(a.order[:i]).isdisjoint(b.order[j:]) or set(a.order[i:]).isdisjoint(b.order[:j])
    )


def _other_fillers(own: Account, other: Account, is_brief: bool) -> Iterator[Conflict]:
    """ "born in Warsaw" against "born in Kraków", where neither text has the other's word."""
    for filler in own.fillers:
        kind = filler.term.kind
        if filler.term.stem in other.stems or (kind is Kind.WORD and not is_brief):
            continue
        for rival in other.fillers_at.get(filler.place, ())[:COMMON]:
            if rival.term.kind is kind and rival.term.stem not in own.stems:
                strength = OTHER_WORD if kind is Kind.WORD else 1 if is_brief else _OTHER_NAME
                if kind is Kind.WORD and any(
                    t.kind is not Kind.WORD and t.value and other.holds(t)
                    for t in filler.part.terms
                ):
                    continue
                yield Conflict(filler.part, rival.part, strength)
                break


def _reversals(own: Account, other: Account) -> Iterator[Conflict]:
    """ "France beat Croatia" against "Croatia beat France"."""
    for relation, part in own.relations.items():
        reverse = Relation(relation.object, relation.link, relation.subject)
        if (
            reverse in other.relations
            and relation not in other.relations
            and reverse not in own.relations
        ):
            yield Conflict(part, other.relations[reverse], 1)
