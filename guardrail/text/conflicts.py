"""Where one text contradicts another. To leave something out is not to contradict it.

Each test needs both texts to be speaking of the same point. Two brief answers to one question are
taken to be; in longer texts the words around must show it.
"""

from collections.abc import Iterator, Sequence
from itertools import chain
from math import sqrt
from typing import Literal, NamedTuple, Self

from guardrail.base.concurrency import stop_if_abandoned
from guardrail.text import values
from guardrail.text.account import BRIEF, COMMON, Account, Assertion, Filler, Mention
from guardrail.text.parts import Part
from guardrail.text.polarity import opposites
from guardrail.text.terms import CONTENT, Kind

_UNRELATED, _SAME_POINT = 0.25, 0.55  # how well the words around two values fit
_BETTER = 0.15  # by how much a rival must fit better than an equal value does
_STRAY = 0.2
_OTHER_NAME = 0.45  # in a long text, which may have another example in the same place
_INITIALS = 3  # letters; "US", "U.S." and "USA" are not three names
_ALIKE = 0.9  # the share of a sentence's words that the other must have
_OTHER_WORD = 0.8  # which may be a synonym


class Conflict(NamedTuple):
    part: Part
    rival: Part
    kind: Literal["value", "polarity", "name", "word", "roles"]
    strength: float
    """From 0 to 1: how sure it is that the two cannot both be true."""
    is_stray: bool = False
    """Nothing but its kind shows that the rival's value is about the same thing."""
    mentions: tuple[Mention, Mention] | None = None
    """The part's own value that is contradicted, and the rival's."""
    assertions: tuple[Assertion, Assertion] | None = None
    """Or its own clause, and the one that says the opposite."""

    @classmethod
    def of(cls, own: Mention, rival: Mention, strength: float, *, is_stray: bool = False) -> Self:
        return cls(own.part, rival.part, "value", strength, is_stray, (own, rival))

    @property
    def is_a_guess(self) -> bool:
        """The words around the two values have next to nothing in common."""
        return self.is_stray and self.strength <= _STRAY


def conflicts(own: Account, other: Account) -> Iterator[Conflict]:
    """What the other text says against each part of one's own."""
    is_brief = max(own.size, other.size) <= BRIEF
    return chain(
        filter(None, (_other_value(mention, own, other) for mention in own.mentions)),
        (
            Conflict(a.part, b.part, "polarity", strength, assertions=(a, b))
            for a, b, strength in opposites(own, other, is_brief)
        ),
        _other_fillers(own, other, is_brief),
        _reversals(own, other),
        _other_qualifiers(own, other),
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
    if (dimension, "") not in other.mentions_of:
        return None
    equal = other.values.find(mention.value)
    confirmed = max((fit(mention, same) for same in equal), default=None)
    if dimension == values.LINK or any(map(_stands_alone, equal)):
        return None
    for find in (_same_name, _swapped) if equal else ():
        if owner := find(mention, equal, own, other):
            return Conflict.of(mention, owner, 1)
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
    if dimension == values.BARE and mention.counted != rival.counted and own.size > BRIEF:
        strength *= _STRAY  # they count different things
    if confirmed is not None or len(rivals) > 1 or _unshared(dimension, own, other) > 2:
        return Conflict.of(mention, rival, strength) if strength else None
    opens_both = mention is own.mentions[0] and rival is other.mentions[0]
    if strength == 1 or (opens_both and max(own.size, other.size) <= 2 * BRIEF):
        return Conflict.of(mention, rival, 1)
    return Conflict.of(mention, rival, max(strength, _STRAY), is_stray=True)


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
            fits_better = fit(mention, rival) > max(_UNRELATED, *(fit(mention, e) for e in equal))
            is_given_too = any(stem in each.near for each in own.values.find(rival.value))
            if stem in mention.names | rival.names and fits_better and not is_given_too:
                return rival
    return None


def _swapped(
    mention: Mention, equal: Sequence[Mention], own: Account, other: Account
) -> Mention | None:
    """Finds "adult tickets cost $9" against "adult tickets cost $14 and student tickets $9"."""
    if len(mention.near) < 2 or not all(_is_parallel(mention, same) for same in equal):
        return None
    for stem in sorted(mention.near.difference(*(same.near for same in equal))):
        for rival in other.mentions_of.get((mention.value.dimension, stem), ())[:COMMON]:
            is_given_too = any(stem in each.near for each in own.values.find(rival.value))
            if rival.near == mention.near and not is_given_too:
                return rival
    return None


def _is_parallel(a: Mention, b: Mention) -> bool:
    """They are said of things that have a word in common, and each a word of its own."""
    return bool(a.near & b.near and a.near - b.near and b.near - a.near)


def _only_other(mention: Mention, own: Account, other: Account) -> Conflict | None:
    """Where each text has one price, say, and nothing shows that they are the same thing's."""
    kind = (mention.value.dimension, "")
    theirs = other.mentions_of.get(kind, ())
    if kind[0] == values.BARE or len(theirs) != 1 or len(own.mentions_of[kind]) != 1:
        return None
    return Conflict.of(mention, theirs[0], _STRAY / 2, is_stray=True)


def _has_another_subject(a: Mention, b: Mention) -> bool:
    return (
        bool(a.names and b.names) and a.names.isdisjoint(b.around) and b.names.isdisjoint(a.around)
    )


def _unshared(dimension: str, own: Account, other: Account) -> int:
    alike = own.mentions_of[dimension, ""][:COMMON]
    return sum(not other.values.find(mention.value) for mention in alike)


def _other_fillers(own: Account, other: Account, is_brief: bool) -> Iterator[Conflict]:
    """Finds "born in Warsaw" against "born in Kraków", where neither has the other's word."""

    def is_new(filler: Filler, to: Account) -> bool:
        if (stem := filler.term.stem) in to.stems:
            return False
        is_name = filler.term.kind is Kind.NAME and not filler.opens and len(stem) > _INITIALS
        forms = (f"{stem}n", stem.removesuffix("n")) if len(stem) > 4 else ()  # Korean
        return (is_brief or is_name) and to.stems.isdisjoint(forms)

    theirs = other.fillers_at
    for filler in own.fillers:
        if filler.place not in theirs or not is_new(filler, other):
            continue
        rivals = theirs[filler.place][:COMMON]
        rival = next((r for r in rivals if _excludes(r, filler, own) and is_new(r, own)), None)
        if rival and filler.term.kind is Kind.NAME:
            yield Conflict(filler.part, rival.part, "name", 1 if is_brief else _OTHER_NAME)
        # Where a figure is confirmed, another word beside it is taken for phrasing.
        elif rival and not any(term.value and other.holds(term) for term in filler.part.terms):
            yield Conflict(filler.part, rival.part, "word", _OTHER_WORD)


def _excludes(a: Filler, b: Filler, own: Account) -> bool:
    """They are of one kind, and not a whole and its part."""
    first, second = (own.language.whole_of.get(each.term.stem) for each in (a, b))
    is_nested = first and second and first[0] == second[0] and 0 in (first[1], second[1])
    return a.term.kind is b.term.kind and not is_nested


def _reversals(own: Account, other: Account) -> Iterator[Conflict]:
    """Finds "France beat Croatia" against "Croatia beat France"."""
    ours, theirs = own.relations, other.relations
    for relation, part in ours.items():
        if (reverse := relation[::-1]) in theirs and relation not in theirs and reverse not in ours:
            yield Conflict(part, theirs[reverse], "roles", 1)


def _other_qualifiers(own: Account, other: Account) -> Iterator[Conflict]:
    """Finds "free over $75" against "free under $75", where the rest is the same."""
    ours, theirs = own.qualified, other.qualified
    for (row, side, stem), part in ours.items():
        opposite = row, 1 - side, stem
        if opposite in theirs and opposite not in ours and (row, side, stem) not in theirs:
            rival, qualifiers = theirs[opposite], own.language.qualifier_of
            said = {term.stem for term in part.terms if term.kind in CONTENT} - qualifiers.keys()
            if len(said & {term.stem for term in rival.terms}) >= _ALIKE * len(said):
                yield Conflict(part, rival, "polarity", 1)
