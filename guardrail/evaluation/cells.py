"""The types of a row's fields, which read the spellings that people and their tools write."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any

from pydantic import BeforeValidator

from guardrail.base.errors import InputError
from guardrail.evaluation.spans import Span
from guardrail.values.request import Request

_LABELS = {
    **dict.fromkeys(("true", "yes", "y", "t", "1", "1.0", "correct", "right", "wahr", "ja"), True),
    **dict.fromkeys(
        ("false", "no", "n", "f", "0", "0.0", "incorrect", "wrong", "falsch", "nein"), False
    ),
}


def label(value: object) -> bool:
    """Read yes, no, TRUE, 1 and the like."""
    if (known := _LABELS.get(str(value).strip().casefold())) is None:
        raise ValueError(f'"{value}" is not a label. Write true or false, yes or no, or 1 or 0.')
    return known


def _text(value: object) -> object:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return str(value) if isinstance(value, int | float) else value


def embedded(value: object) -> object:
    """Read JSON that sits in a cell, or Python's spelling of it, which pandas writes."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return parse(value.strip())
    return value


def listed(value: object) -> object:
    value = embedded(value)
    return [value] if isinstance(value, str | int | float) else value


def _spans(value: object) -> list[Span]:
    found = embedded(value)
    if not isinstance(found, list | tuple):
        raise ValueError(
            f"write a list of [start, end] offsets, as in [[0, 12]], not {value!r:.60}"
        )
    return [_span(each) for each in found]


def _span(value: object) -> Span:
    pair = [value.get("start"), value.get("end")] if isinstance(value, Mapping) else value
    if isinstance(pair, list | tuple) and len(pair) == 2:
        with suppress(ValueError):
            start, end = (int(str(offset).removesuffix(".0")) for offset in pair)
            if 0 <= start < end:
                return start, end
    raise ValueError(
        f"{value!r:.60} is not a span. Write [start, end] in whole characters from 0, with the end "
        "after the start, as in [[0, 12], [40, 55]]."
    )


def _turns(value: object) -> object:
    turns = embedded(value)
    if not isinstance(turns, list | tuple):
        raise ValueError('write a list of messages, as in [{"role": "user", "content": "..."}]')
    try:
        Request.of([*turns, {"role": "user", "content": "?"}])
    except InputError as error:
        raise ValueError(str(error)) from None
    return turns


Text = Annotated[str, BeforeValidator(_text)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(listed)]
Label = Annotated[bool, BeforeValidator(label)]
Spans = Annotated[tuple[Span, ...], BeforeValidator(_spans)]
Turns = Annotated[tuple[dict[str, Any], ...], BeforeValidator(_turns)]
