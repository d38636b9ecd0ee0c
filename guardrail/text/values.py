"""Numbers, measures, amounts, times and codes, compared by what they stand for."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, Generic, NamedTuple, TypeVar

from guardrail.base.memory import once

T = TypeVar("T")

BARE = ""
CLOCK, YEAR, MONTH, DAY, WEEKDAY = "clock", "year", "month", "day", "weekday"
MONEY, RATIO, ORDINAL = "money", "ratio", "ordinal"
CODE, LINK = "code", "link"

_PLAIN = (BARE, YEAR, DAY, ORDINAL)
_CONVERTED = 0.02  # how far apart "1.5 kg" and "3.3 lb", or "a month" and "30 days", may be
_HALF_DAY = 12 * 60
_ROUGH_MINUTES = 10  # how far "about 2:20" reaches
_MOST_REMEMBERED = 1024
_MOST_ALIKE = 8  # look-ups stop here, which keeps them linear on any text


class Value(NamedTuple):
    """Something that is either the same as another of its dimension, or different."""

    dimension: str
    """What it measures: one of the names above, or Pint's, such as "[mass]"."""
    number: float
    """As it was written, with its scale: 4.2e6 for "$4.2 million", 6 for "6 PM"."""
    size: float
    """In the dimension's base unit: 0.12 for "12%", 1080 minutes for "6 PM"."""
    unit: str = ""
    """A unit or currency (none for cents); a code or link; "12h" for a time that may be either."""
    slack: float = 0
    """The share by which rounding may have moved it."""
    span: tuple[float, float] | None = None
    """The sizes at both ends of the range of which it is one end."""

    def equals(self, other: Value) -> bool:
        slack = max(self.slack, other.slack)
        if self.dimension != other.dimension:
            if self.dimension in _PLAIN and other.dimension in _PLAIN:
                return _near(self.number, other.number, slack)
            bare, rich = (self, other) if self.dimension == BARE else (other, self)
            if bare.dimension != BARE or rich.dimension in (CODE, LINK, MONTH, WEEKDAY):
                return False
            is_share = rich.dimension == RATIO and _near(bare.number, rich.size, slack)
            return is_share or _near(bare.number, rich.number, slack)
        if self.dimension == CLOCK:
            apart = abs(self.size - other.size)
            if "12h" in (self.unit, other.unit):
                apart = min(apart, abs(apart - _HALF_DAY))
            return apart <= _ROUGH_MINUTES * bool(slack)
        if self.unit == other.unit or (self.dimension == MONEY and "" in (self.unit, other.unit)):
            return _near(self.size, other.size, slack)
        if self.dimension in (MONEY, CODE, LINK):
            return False
        if self.dimension == "[temperature]":
            return abs(self.size - other.size) < 1
        return _near(self.size, other.size, max(slack, _CONVERTED))

    def rivals(self, other: Value) -> bool:
        """Whether the two measure the same kind of thing, and differ."""
        return self.dimension == other.dimension and not self.equals(other)

    def takes_in(self, other: Value) -> bool:
        """Whether its range holds the other, as "9-12 minutes" does 10, or 10 to 11."""
        low, high = other.span or (other.size, other.size)
        return self.span is not None and self.span[0] <= low and high <= self.span[1]


def _near(a: float, b: float, slack: float) -> bool:
    return abs(a - b) <= (slack + 1e-12) * max(abs(a), abs(b))


def measure(number: float, unit: str, slack: float = 0) -> Value:
    """A number of some unit, which is named as Pint names it."""
    if unit == "percent":
        return Value(RATIO, number, number / 100, unit, slack)
    dimension, zero, step = _scale_of(unit)
    return Value(dimension, number, zero + number * step, unit, slack)


@lru_cache(maxsize=256)
def _scale_of(unit: str) -> tuple[str, float, float]:
    """A unit's dimension, where its zero is, and how large one step is, in base units."""
    zero, one = (_registry().Quantity(float(n), unit).to_base_units() for n in (0, 1))
    dimension = str(one.dimensionality) if one.dimensionality else str(one.units)
    return dimension, zero.magnitude, one.magnitude - zero.magnitude


@once
def _registry() -> Any:
    import pint  # it takes half a second, which an answer without a unit need not wait for

    return pint.UnitRegistry()


class ValueIndex(Generic[T]):
    """Finds what is filed under an equal value, without comparing it with every one."""

    def __init__(self, filed: Iterable[tuple[Value, T]]) -> None:
        self._at: dict[float, list[tuple[Value, T]]] = defaultdict(list)
        self._named: dict[str, list[T]] = defaultdict(list)
        for value, item in filed:
            if value.dimension in (CODE, LINK):
                self._named[value.unit].append(item)
                continue
            for key in {value.number, value.size}:
                self._at[key].append((value, item))
        self._keys = sorted(self._at)
        self._found: dict[Value, list[T]] = {}

    def find(self, value: Value) -> list[T]:
        if (found := self._found.get(value)) is None:
            if len(self._found) > _MOST_REMEMBERED:  # a context's index may serve many requests
                self._found.clear()
            found = self._found[value] = self._find(value)
        return found

    def _find(self, value: Value) -> list[T]:
        if value.dimension in (CODE, LINK):
            return self._named.get(value.unit, [])[:_MOST_ALIKE]
        near: dict[float, None] = {}
        for wanted in (value.number, value.size):
            at = bisect_left(self._keys, wanted)
            near |= dict.fromkeys(self._keys[max(at - 1, 0) : at + 2])
        filed = (pair for key in near for pair in self._at[key][: 4 * _MOST_ALIKE])
        return [item for other, item in filed if value.equals(other)][:_MOST_ALIKE]
