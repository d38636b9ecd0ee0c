"""Values that are one token in a fixed form: dates, times, links, phone numbers and codes."""

import re
from collections.abc import Iterator
from functools import lru_cache

from dateutil import parser as dates

from guardrail.text import values
from guardrail.text.values import Value

_MERIDIEM = r" ?(?i:[ap]\.m\b\.?|[ap]m\b)"
FORMS = {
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
FORM = re.compile("|".join(f"(?P<{name}>{form})" for name, form in FORMS.items()))
_SPELLING = re.compile(r"-(?=\d)|(?<=[\dA-Z])s$")  # INV-22, F-15Es


@lru_cache(maxsize=1024)
def written_as(form: str | None, token: str) -> tuple[Value, ...]:
    try:
        if form == "date":
            return tuple(_date(token))
        if form == "clock":
            return (_clock(token),)
    except (ValueError, OverflowError):  # such as a score of 31:75
        pass
    if form == "phone":  # its last digits, which are the same with and without a country's prefix
        return (Value(values.CODE, 0, 0, re.sub(r"\D", "", token)[-9:]),)
    if form == "link":  # a page is mostly a citation, and a mail address is a fact
        is_page = "/" in token or "@" not in token
        return (Value(values.LINK if is_page else values.CODE, 0, 0, token.lower().rstrip("/")),)
    return (Value(values.CODE, 0, 0, _SPELLING.sub("", token).lower()),)


def _date(token: str) -> Iterator[Value]:
    """05/03/2026 is in March or in May, by where it was written. So it equals only itself."""
    date = dates.parse(token.removesuffix("T"), dayfirst="." in token)
    if "/" in token and date.month != date.day <= 12:
        yield Value(values.CODE, 0, 0, f"{date.month}/{date.day}")
        yield Value(values.YEAR, date.year, date.year)
        return
    for dimension, n in (
        (values.DAY, date.day),
        (values.MONTH, date.month),
        (values.YEAR, date.year),
    ):
        yield Value(dimension, n, n)


def _clock(token: str) -> Value:
    time = dates.parse(re.sub("^24:", "0:", re.sub(r"(?<=\d)[.h](?=\d)", ":", token)))
    hour = int(re.split(r"\D", token)[0])
    may_be_either = 1 <= hour <= 12 and token[0] != "0" and "m" not in token.lower()
    minutes = 60 * time.hour + time.minute + time.second / 60
    return Value(values.CLOCK, hour, minutes, "12h" * may_be_either)
