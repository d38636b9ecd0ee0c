"""Parse the values in a row, as people, spreadsheets, OpenAI, LangChain and Ragas write them."""

import ast
import json
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any

from pydantic import BeforeValidator

from guardrail.base.errors import InputError
from guardrail.text.trimming import Span
from guardrail.values.request import Message, Request, text_of

_ROLES = {"human": "user", "ai": "assistant", "system": "system", "tool": "tool"}

# After English, what a spreadsheet writes for TRUE and FALSE in its user's language.
_RIGHT = "TRUE YES Y T 1 1.0 CORRECT RIGHT PASS JA OUI SÍ WAHR VRAI VERDADERO VERDADEIRO VERO WAAR"
_RIGHT += " SANT SAND SANN TOSI PRAWDA PRAVDA IGAZ DOĞRU ИСТИНА"
_WRONG = "FALSE NO N F 0 0.0 INCORRECT WRONG FAIL NEIN NON FALSCH FAUX FALSO ONWAAR"
_WRONG += " FALSKT FALSK USANN EPÄTOSI FAŁSZ NEPRAVDA HAMIS YANLIŞ ЛОЖЬ"
_LABELS = dict.fromkeys(_RIGHT.split(), True) | dict.fromkeys(_WRONG.split(), False)

_STRING = re.compile(r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\"""")
_STRINGS = re.compile(rf"\[(?:\s*+(?:{_STRING.pattern}|\.\.\.)\s*+,?)++\s*+\]")


def is_message(value: object) -> bool:
    return isinstance(message := _as_message(value), Mapping) and "role" in message


def is_conversation(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(map(is_message, value))


def checked(turns: object) -> list[Message]:
    """Convert a list of messages to OpenAI's format, or raise `ValueError`."""
    if not isinstance(turns, list | tuple):
        raise ValueError('write a list of messages, as in [{"role": "user", "content": "..."}]')
    messages: list[Any] = [*map(_as_message, turns)]
    try:
        return [*Request.of(messages).messages] if messages else []
    except InputError as error:
        raise ValueError(str(error)) from None


def said(value: object) -> object:
    """The text of a message, or of a conversation's last. Anything else stays as it is."""
    if is_message(value):
        value = [value]
    return text_of(checked(value)[-1]) if is_conversation(value) else value


def prompt_of(messages: Sequence[Message]) -> str:
    """The last user message; or, as some evaluations have none, the last message."""
    asked = [message for message in messages if message["role"] == "user"] or messages
    return text_of(asked[-1])


class TableRecord(dict[str, Any]):
    """A row of a CSV file or a sheet, in which every value is text, including lists."""


def field_name(written: object) -> str:
    return str(written).strip().lower()


def is_blank(value: object) -> bool:
    is_nan = isinstance(value, float) and math.isnan(value)  # how pandas spells a blank
    return value is None or is_nan or (isinstance(value, str) and not value)


def label(value: object) -> bool:
    """Read yes, no, TRUE, 1 and the like."""
    if (known := _LABELS.get(str(value).strip().upper())) is None:
        raise ValueError(f'"{value}" is not a label. Write true or false, yes or no, or 1 or 0.')
    return known


def embedded(value: object) -> object:
    """Parse a cell that holds JSON, or a Python literal as pandas writes it."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, _literal):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value


def strings_in(text: str) -> list[str] | None:
    """The items of a list of quoted texts, as JSON, Python or NumPy (with no commas) spell it."""
    if not _STRINGS.fullmatch(text := text.strip()):
        return None
    if "..." in _STRING.sub("", text):
        raise ValueError('its list was cut short with "..." when it was saved. Save it as JSON.')
    with suppress(ValueError):
        return list(json.loads(text))
    with suppress(ValueError, SyntaxError):
        return [_literal(item) for item in _STRING.findall(text)]
    return None


def split(cell: str) -> list[str]:
    """The items of a list that someone typed into a cell."""
    separator = next((mark for mark in "|\n;" if mark in cell), "|")
    return [item.strip() for item in cell.split(separator) if item.strip()]


def listed(value: object) -> object:
    return [value] if isinstance(value, str | int | float) else value


def _as_message(value: object) -> object:
    """Convert a LangChain or Ragas message to OpenAI's format. Other values are unchanged."""
    match value:
        case {"role": _}:
            return value
        case {"kwargs": {"content": _} as inner}:
            return _as_message(inner)
        case {"type": kind, "data": {"content": content}}:
            return _as_message({"type": kind, "content": content})
        case {"type": str(kind), "content": content} if kind in _ROLES:
            return {"role": _ROLES[kind], "content": content}
    return value


def _literal(text: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # about unknown escape sequences
        return ast.literal_eval(text)


def _text(value: object) -> object:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return str(value) if isinstance(value, int | float) else said(value)


def _written(value: object) -> object:
    """Convert a value to text: a document to its content, and structured data to JSON."""
    value = _text(getattr(value, "page_content", value))
    if isinstance(value, Mapping) and "page_content" in value:
        return value["page_content"]
    if isinstance(value, Mapping | list | tuple):
        return json.dumps(value, ensure_ascii=False, default=str)
    return value


def _passages(value: object) -> object:
    return [value] if isinstance(value, Mapping) else listed(value)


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
    return checked(embedded(value))


Text = Annotated[str, BeforeValidator(_text)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(listed)]
Written = Annotated[str, BeforeValidator(_written)]
Passages = Annotated[tuple[Written, ...], BeforeValidator(_passages)]
Label = Annotated[bool, BeforeValidator(label)]
Spans = Annotated[tuple[Span, ...], BeforeValidator(_spans)]
Turns = Annotated[tuple[dict[str, Any], ...], BeforeValidator(_turns)]
