"""Read numbers, measures, amounts, times and codes, and compare them by what they stand for.

A value is one token in a fixed form, such as a date or a link, or a run such as "$4.2 million".
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple

from dateutil import parser as dates

from guardrail.base.memory import once
from guardrail.text.language import Language, by_word
from guardrail.text.words import is_number, normalise

BARE = ""
CLOCK, YEAR, MONTH, DAY, WEEKDAY = "clock", "year", "month", "day", "weekday"
MONEY, RATIO, ORDINAL = "money", "ratio", "ordinal"
CODE, LINK = "code", "link"

_PLAIN = (BARE, YEAR, DAY, ORDINAL)
_CONVERTED = 0.02  # how far apart "1.5 kg" and "3.3 lb", or "a month" and "30 days", may be
_HALF_DAY = 12 * 60
_MOST_ALIKE = 32  # look-ups stop here, which keeps them linear on any text


class Value(NamedTuple):
    """A number, measure, date part or code, which can be compared with others of its dimension."""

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
    """A set of values with a fast, approximate membership test that uses `Value.equals`."""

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


_MERIDIEM = r" ?(?i:[ap]\.m\b\.?|[ap]m\b)"
_FORMS = {
    "link": r"https?://[^\s<>\"]*[\w/]|www\.[^\s<>\"]*[\w/]|\w[\w.+-]{0,63}@\w[\w.-]*\w",
    "date": r"\d{4}-\d\d-\d\d(?:T|\b)|\d\d?[./]\d\d?[./]\d{4}\b|\d\d?/\d\d?/\d\d\b",
    "clock": rf"\d\d?:\d\d?(?::\d\d)?(?!\d)(?:{_MERIDIEM})?"
    rf"|\d\d?(?:\.\d\d)?{_MERIDIEM}|\d\d?h\d\d\b",
    "phone": r"(?:(?<!\w)\+[1-9](?:[ .()-]{0,2}\d){8,14}|0[1-9](?:[ -]?\d){8,9}"
    r"|(?:1[ .-])?(?:\(\d{3}\) ?|\d{3}[.-])\d{3}[.-]\d{4})(?![\d:/-])",
    "fraction": r"(?<![\w)])(?!24/7\b)-?(?:\d\d? (?=[1-7]/[2-8]\b))?"
    r"\d{1,6}/[1-9]\d{0,5}(?![\d/]|\.\d)",
    # INV-2207, 1Z999AA1, a version, a grade, or more digits than anyone counts with; not 9x13.
    "code": r"\d{1,4}\.\d\d?(?:\.\d+)+|(?!(?<=\d)x\d)"
    r"(?:[A-Z]{1,8}-|[A-Za-z]{1,8}|\d{1,8}[A-Z]{1,8})\d[A-Za-z\d]*+|[A-Z]{1,2}[+-](?![\w+-])|\d{13,}",
}
_FORM = re.compile("|".join(f"(?P<{name}>{form})" for name, form in _FORMS.items()))
_SPELLING = re.compile(r"-(?=\d)|(?<=[\dA-Z])s$")  # INV-22, F-15Es


@lru_cache(maxsize=1024)
def _written_as(form: str | None, token: str) -> tuple[Value, ...]:
    try:
        if form == "date":
            return tuple(_date(token))
        if form == "clock":
            return (_clock(token),)
    except (ValueError, OverflowError):  # such as a score of 31:75
        pass
    if form == "phone":  # its last digits, which are the same with and without a country's prefix
        return (Value(CODE, 0, 0, re.sub(r"\D", "", token)[-9:]),)
    if form == "link":  # a page is mostly a citation, and a mail address is a fact
        is_page = "/" in token or "@" not in token
        return (Value(LINK if is_page else CODE, 0, 0, token.lower().rstrip("/")),)
    return (Value(CODE, 0, 0, _SPELLING.sub("", token).lower()),)


def _date(token: str) -> Iterator[Value]:
    """Parse a date. An ambiguous one, such as 05/03/2026, becomes a code equal only to itself."""
    date = dates.parse(token.removesuffix("T"), dayfirst="." in token)
    if "/" in token and date.month != date.day <= 12:
        yield Value(CODE, 0, 0, f"{date.month}/{date.day}")
        yield Value(YEAR, date.year, date.year)
        return
    for dimension, n in ((DAY, date.day), (MONTH, date.month), (YEAR, date.year)):
        yield Value(dimension, n, n)


def _clock(token: str) -> Value:
    token = token.lower()  # dateutil takes the M of "P.M." for a time zone
    time = dates.parse(re.sub("^24:", "0:", re.sub(r"(?<=\d)[.h](?=\d)", ":", token)))
    hour = int(re.split(r"\D", token)[0])
    may_be_either = 1 <= hour <= 12 and token[0] != "0" and "m" not in token
    minutes = 60 * time.hour + time.minute + time.second / 60
    return Value(CLOCK, hour, minutes, "12h" * may_be_either)


_SYMBOLS = r"(?<=\d) ?[-–] ?(?=[$€£¥₹]?\d)|(?<![\w%])-(?=[$€£¥₹])|[$€£¥₹%]|° ?[CF]\b"
TOKEN = "|".join([*_FORMS.values(), _SYMBOLS])
"""Matches the tokens that hold a value or a piece of one, and that a word's pattern would split."""

_ORDINAL = ("1st", "2nd", "3rd", "th")
_DASHES = ("-", "–")
_ROUGH = 0.05
_STEEPEST = 50  # times; a range does not fall by more
_COMPOUND = ("[time]", "[length]")
_YEAR = re.compile(r"(?:1\d|2[01])\d\d")
_ONE_GROUP = re.compile(r"-?[1-9]\d{0,2}([.,])\d{3}")


def values_in(tokens: Sequence[str], language: Language) -> dict[int, tuple[Value, ...]]:
    """The values that each position holds. One that is only a unit or a sign holds none."""
    return _Reader(tokens, language).read()


@by_word
def _opens_a_value(language: Language, token: str) -> bool:
    word = normalise(token)
    is_named = word in language.month_of or word in language.weekday_of or word in language.articles
    return is_named or is_number(token) or bool(_FORM.fullmatch(token))


class _Reader:
    def __init__(self, tokens: Sequence[str], language: Language) -> None:
        self._tokens = tokens
        self._language = language
        self._found: dict[int, tuple[Value, ...]] = {}

    def read(self) -> dict[int, tuple[Value, ...]]:
        # From the end, since the start of a range takes the unit of its end.
        opening = map(_opens_a_value(self._language), self._tokens)
        for at, token in reversed([*compress(enumerate(self._tokens), opening)]):
            if at in self._found:
                continue
            if (form := _FORM.fullmatch(token)) and form.lastgroup != "fraction":
                self._found[at] = _written_as(form.lastgroup, token)
            elif value := self._number(at) if form or is_number(token) else self._word(at):
                self._found[at] = (value,)
        return self._found

    def _token(self, at: int) -> str:
        return self._tokens[at] if 0 <= at < len(self._tokens) else ""

    def _spelling(self, at: int) -> str:
        return _normalised(self._token(at))

    def _take(self, *places: int) -> None:
        self._found |= dict.fromkeys(places, ())

    def _word(self, at: int) -> Value | None:
        language, word = self._language, self._spelling(at)
        if self._is_weekday(at):
            return Value(WEEKDAY, language.weekday_of[word], language.weekday_of[word])
        if self._is_month(at):
            return Value(MONTH, language.month_of[word], language.month_of[word])
        unit = self._unit(at + 1) if word in language.articles else None
        if unit is None or self._is_a_rate(at):
            return None
        is_measured_out = self._spelling(at + 2) in language.date_links
        if self._spelling(at + 1) in language.also_things and not is_measured_out:
            return None
        self._take(at + 1)
        return measure(1, unit)

    def _is_a_rate(self, article: int) -> bool:
        """As in "twice a day" and "25 days of paid leave a year", but not "$5 for a week"."""
        reach = 3 if self._spelling(article - 1) in self._language.grammar else 6
        return any(
            self._spelling(at) in self._language.rates or is_number(self._token(at) or " ")
            for at in range(article - reach, article)
        )

    def _is_weekday(self, at: int) -> bool:
        """ "Sun" and "Sat" are days only with a capital, and near a figure or another day."""
        token, days = self._token(at), self._language.weekday_of
        if (word := self._spelling(at)) not in days:
            return False
        if len(word) > 3 or not word.isascii():
            return True
        figures = (self._token(at + 1 + (self._token(at + 1) in ",:.")), self._token(at - 1))
        is_listed = any(self._spelling(at + step) in days for step in (-2, -1, 1, 2))
        return token != word and (is_listed or any(each[:1].isdecimal() for each in figures))

    def _is_month(self, at: int) -> bool:
        """ "May", "Jan" and "march" are months only beside a number, or with a capital."""
        token, word = self._token(at), self._spelling(at)
        if word not in self._language.month_of or (
            token == word and word in self._language.grammar
        ):
            return False
        is_dated = any(self._token(self._beside(at, step))[:1].isdecimal() for step in (1, -1))
        opens = self._spelling(at - 1) in ("", ".", "\n") and self._token(at + 1).isalpha()
        is_verb = opens and len(word) == 3
        is_capitalised = token != word and not is_verb
        return is_dated or len(word) > 5 or (is_capitalised and word != "jan")

    def _beside(self, at: int, step: int) -> int:
        """The next place in a date, past the "of" of "5th of March" or the stop of "Dec. 29"."""
        between = self._spelling(at + step)
        is_link = between in self._language.date_links or (
            between == "." and len(self._token(min(at, at + 2 * step))) <= 3
        )
        return at + step * (1 + is_link)

    def _unit(self, at: int) -> str | None:
        units = self._language.units
        return units.get(self._token(at)) or units.get(self._spelling(at).replace(" ", ""))

    def _number(self, at: int) -> Value | None:
        language, token = self._language, self._token(at)
        first, after = at, at + 1
        currency = language.currencies.get(self._spelling(at - 1))
        # A sign between two numbers, as in "25 $ 30 $", is left to the one that it follows.
        if currency and not (language.decimal_comma and is_number(self._token(at - 2) or " ")):
            first -= 1
        else:
            currency = None
        scale = self._scale(after, is_money=currency is not None)
        after += scale is not None
        if not (currency or after in self._found) and (
            currency := language.currencies.get(self._spelling(after))
        ):
            after += 1
        is_negative = self._spelling(first - 1) in language.minus or (
            self._token(first - 1) == "-" and not is_number(self._token(first - 2) or " ")
        )
        first -= is_negative and not is_number(self._token(first - 2) or " ")
        digits = _plain(token, language, is_money=currency is not None)
        scale = scale or self._scale_of_range(after, digits)
        number = digits * (scale or 1) * (-1 if is_negative and first < at else 1)
        slack = _slack(digits, is_scaled=scale is not None)
        if self._spelling(first - 1) in language.roughly:
            slack = max(slack, _ROUGH)
        self._take(*range(first, at), *range(at + 1, after))
        if currency:
            return Value(MONEY, number, number, currency, slack)
        if self._spelling(after) in language.cents:
            self._take(after)
            return Value(MONEY, number, number / 100, slack=slack)
        if value := self._measured(after, number, slack):
            return value
        if "/" in token:
            written = number if " " in token else float(token.partition("/")[0])
            return Value(RATIO, written, number, "fraction")
        if scale is None and (value := self._in_a_date(at, number)):
            return value
        return Value(BARE, number, number, slack=slack)

    def _scale(self, at: int, *, is_money: bool) -> float | None:
        scales, token = self._language.scales, self._token(at)
        spellings = (token, self._spelling(at), token.upper() if is_money else "")
        return next((scales[spelling] for spelling in spellings if spelling in scales), None)

    def _scale_of_range(self, at: int, start: float) -> float | None:
        """The start of "$1.6 to $1.7 billion" has the scale of its end."""
        word, language = self._spelling(at), self._language
        if not (word.strip() in _DASHES or word in language.ranges):
            return None
        is_money = self._spelling(at + 1) in language.currencies
        end = at + 1 + is_money
        scale = self._scale(end + 1, is_money=is_money)
        is_above = scale and any(v.number >= start * scale for v in self._found.get(end, ()))
        return scale if is_above else None

    def _measured(self, at: int, number: float, slack: float) -> Value | None:
        """The number with the unit at this place, after one more word, or at the end of a range."""
        language, word = self._language, self._spelling(at)
        if word in language.clock_words and 0 <= number <= 24:
            self._take(at)
            return Value(CLOCK, number, number * 60, "12h" * (number <= 12))
        if word.strip() in _DASHES or word in language.ranges:
            for end in self._found.get(at + 1, ()):
                if number > _STEEPEST * abs(end.number):  # "rose in 2019 to 5%"
                    return None
                if end.dimension == MONEY:
                    return Value(MONEY, number, number, end.unit, slack)
                if end.dimension == DAY and 1 <= number <= 31:
                    return Value(DAY, number, number)
                if end.unit in language.units.values():
                    return measure(number, end.unit, slack)
            return None
        is_count = number < 1000 and not self._token(at - 1).endswith(
            _ORDINAL
        )  # no "first rainy day"
        is_adjective = word.isalpha() and word not in language.grammar and is_count
        for place in (at, at + 1) if is_adjective else (at,):  # "5 business days"
            if place not in self._found and (unit := self._unit(place)):
                self._take(place)
                return self._with_remainder(place + 1, measure(number, unit, slack))
        return None

    def _with_remainder(self, at: int, value: Value) -> Value:
        """ "1 hour and 30 minutes" is 90 minutes, and "5 ft 10 in" is one length."""
        at += self._spelling(at) in self._language.and_words
        for rest in self._found.get(at, ()):
            if (value.unit, rest.unit, self._token(at + 1)) == ("hour", "meter", "m"):  # "9h 45m"
                rest = measure(rest.number, "minute")
            is_alike = rest.dimension == value.dimension and value.dimension in _COMPOUND
            if is_alike and rest.size and rest.size < measure(1, value.unit).size:
                self._take(at)
                return measure(rest.number * (1 + value.size / rest.size), rest.unit)
        return value

    def _in_a_date(self, at: int, number: float) -> Value | None:
        token = self._token(at)
        if _YEAR.fullmatch(token):
            return Value(YEAR, number, number)
        if self._token(at - 1).strip() in _DASHES and _YEAR.fullmatch(since := self._token(at - 2)):
            until = int(since[:2]) * 100 + number  # "2007-11"
            if len(token) == 2 and until > int(since):
                return Value(YEAR, until, until)
        if number.is_integer() and 1 <= number <= 31:
            for step in (1, -1):
                if self._is_month(month := self._beside(at, step)):
                    self._take(*range(at + step, month, step))
                    return Value(DAY, number, number)
        return Value(ORDINAL, number, number) if token[-1].isalpha() else None


_normalised = lru_cache(maxsize=16384)(lambda token: normalise(token) if token else "")


def _plain(token: str, language: Language, *, is_money: bool) -> float:
    if "/" in token:
        size = sum(map(Fraction, token.removeprefix("-").split()))  # "1 1/2" has two pieces
        return float(-size if token[0] == "-" else size)
    if grouped := _ONE_GROUP.fullmatch(token):  # "1.250" and "1,250" are each read both ways
        if is_money or language.decimal_comma == (grouped[1] == "."):
            return float(token.replace(grouped[1], ""))
        if language.decimal_comma:
            return float(token.replace(",", "."))
    return min(float(normalise(token)), 1e300)


def _slack(number: float, *, is_scaled: bool) -> float:
    """Return the relative rounding error. "4.2 million" and "3.14" may be rounded; "5 mg" isn't."""
    whole, _, decimals = f"{abs(number):.10f}".rstrip("0").partition(".")
    digits = len((whole + decimals).lstrip("0"))
    is_rounded = digits >= 2 if is_scaled else digits >= 3 and bool(decimals)
    return 0.5 * 10 ** -len(decimals) / abs(number) if is_rounded else 0
