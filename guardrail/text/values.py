"""Numbers, measures, amounts, times and codes, compared by what they stand for."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from guardrail.base.memory import once

BARE = ""
CLOCK, YEAR, MONTH, DAY, WEEKDAY = "clock", "year", "month", "day", "weekday"
MONEY, RATIO, ORDINAL = "money", "ratio", "ordinal"
CODE, LINK = "code", "link"

_PLAIN = (BARE, YEAR, DAY, ORDINAL)
_CONVERTED = 0.02  # how far apart "1.5 kg" and "3.3 lb", or "a month" and "30 days", may be
_HALF_DAY = 12 * 60
_MOST_ALIKE = 32  # look-ups stop here, which keeps them linear on any text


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
            sizes = [self.size, other.size]
            if not all(size % 1 for size in sizes):  # one of them does not give its seconds
                sizes = [size // 1 for size in sizes]
            period = _HALF_DAY * (1 if "12h" in (self.unit, other.unit) else 2)
            return round(sizes[0] - sizes[1], 6) % period == 0
        if self.unit == other.unit or (self.dimension == MONEY and "" in (self.unit, other.unit)):
            return _near(self.size, other.size, slack)
        if self.dimension in (MONEY, CODE, LINK):
            return False
        if self.dimension == "[temperature]":
            return abs(self.size - other.size) < 1
        return _near(self.size, other.size, max(slack, _CONVERTED))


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


class ValueSet:
    """Tells whether it has an equal value, without comparing that with every one."""

    def __init__(self, members: Iterable[Value]) -> None:
        self._at: dict[float, list[Value]] = defaultdict(list)
        self._named: set[str] = set()
        for value in dict.fromkeys(members):
            if value.dimension in (CODE, LINK):
                self._named.add(value.unit)
                continue
            for key in {value.number, value.size}:
                self._at[key].append(value)
        self._keys = sorted(self._at)

    def __contains__(self, value: Value) -> bool:
        if value.dimension in (CODE, LINK):
            return value.unit in self._named
        places = (bisect_left(self._keys, wanted) for wanted in (value.number, value.size))
        near = {key for at in places for key in self._keys[max(at - 1, 0) : at + 2]}
        return any(value.equals(other) for key in near for other in self._at[key][:_MOST_ALIKE])
