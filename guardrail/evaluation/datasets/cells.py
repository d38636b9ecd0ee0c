"""Parse the values in a row, as people, spreadsheets and other evaluation tools write them."""

import ast
import json
import math
import re
import unicodedata
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any

from pydantic import BeforeValidator

from guardrail.base.errors import InputError
from guardrail.text.trimming import Span
from guardrail.values.answer import ToolCall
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
_DEEPEVAL_MARK = re.compile(r"(?:^|\|)deepeval_source=.{0,2000}?,deepeval_context=")


class TableRecord(dict[str, Any]):
    """A row of a CSV file or a sheet, in which every value is text, including lists."""


def field_name(written: object) -> str:
    return str(written).strip().lower()


def is_blank(value: object) -> bool:
    is_nan = isinstance(value, float) and math.isnan(value)  # how pandas spells a blank
    return value is None or is_nan or (isinstance(value, str) and not value)


def label(value: object) -> bool:
    """Read yes, no, TRUE, 1 and the like."""
    word = unicodedata.normalize("NFKC", str(value)).strip().removesuffix(".").upper()
    if (known := _LABELS.get(word)) is None:
        raise ValueError(f'"{value}" is not a label. Write right or wrong, yes or no, or 1 or 0.')
    return known


def embedded(value: object) -> Any:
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


def is_passage(value: object) -> bool:
    """Whether this is a text or a LangChain document, and not structured data."""
    return isinstance(value, str) or (isinstance(value, Mapping) and "page_content" in value)


def listed(value: object) -> object:
    return [value] if isinstance(value, str | int | float | Mapping) else value


def calls_in(value: object) -> tuple[ToolCall, ...]:
    """Read tool calls in OpenAI's, LangChain's or Ragas's form. Plain text holds none."""
    match found := embedded(value):
        case None | str() | int() | float():
            return ()
        case [*calls]:
            return tuple(call for each in calls for call in calls_in(each))
        case {"function": {**function}, **rest}:
            return calls_in(rest | function)
        case {"name": str(name), "arguments": given} | {"name": str(name), "args": given}:
            text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
            return (ToolCall(name, text, str(found.get("id") or "")),)
    raise ValueError('a tool call looks like {"name": "refund", "arguments": {"amount": 5}}')


def conversation(value: object) -> list[Message] | None:
    """Return one message or a list of them in OpenAI's format, or None for any other value."""
    turns = _turns_of(value)
    is_chat = turns and all(isinstance(turn, Mapping) and "role" in turn for turn in turns)
    return messages_of(turns) if is_chat else None


def messages_of(value: object) -> list[Message]:
    """Convert a list of messages to OpenAI's format, or raise `ValueError`."""
    if not isinstance(value := embedded(value), list | tuple):
        raise ValueError('write a list of messages, as in [{"role": "user", "content": "..."}]')
    try:
        messages = list(Request.of(_turns_of(value)).messages) if value else []
    except InputError as error:
        raise ValueError(str(error)) from None
    unanswered: list[str] = []  # Ragas has no ids, so its results answer the calls in their order
    for turn, message in enumerate(messages):
        for number, call in enumerate(message.get("tool_calls") or ()):
            if isinstance(call, dict) and not call.get("id"):
                call["id"] = f"call_{turn}_{number}"
                unanswered.append(call["id"])
        if message["role"] == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered.pop(0))
    return messages


def prompt_of(messages: Sequence[Message]) -> str:
    """The last user message; or, as some evaluations have none, the last message."""
    asked = [message for message in messages if message["role"] == "user"] or messages
    return text_of(asked[-1])


def _turns_of(value: object) -> list[Any]:
    match value:
        case [[*turns]] | [*turns]:  # LangChain logs a conversation as a batch of one
            return [*map(_as_message, turns)]
    return [_as_message(value)]


def _as_message(value: object) -> object:
    """Convert a message of LangChain or Ragas, or a logged reply. Other values are unchanged."""
    match value:
        case {"role": _}:
            return value
        case {"message": {**message}}:
            return _as_message(message)
        case {"text": str(text), "generation_info": _}:
            return {"role": "assistant", "content": text}
        case {"id": [*_, str(name)], "kwargs": {**fields}}:
            return _as_message(fields | {"type": name.partition("Message")[0].lower()})
        case {"type": kind, "data": {**fields}}:
            return _as_message(fields | {"type": kind})
        case {"type": str(kind), "content": content, **fields} if kind in _ROLES:
            turn: dict[str, Any] = {"role": _ROLES[kind], "content": content}
            for call in calls_in(fields.get("tool_calls")):
                function = {"name": call.name, "arguments": call.arguments}
                converted = {"id": call.id, "type": "function", "function": function}
                turn.setdefault("tool_calls", []).append(converted)
            if call_id := fields.get("tool_call_id"):
                turn["tool_call_id"] = call_id
            return turn
    return value


def _literal(text: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # about unknown escape sequences
        return ast.literal_eval(text)


def _text(value: object) -> object:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, str | int | float):
        return str(value)
    return text_of(turns[-1]) if (turns := conversation(value)) else value


def _written(value: object) -> object:
    """Convert a value to text: a document to its content, and structured data to JSON."""
    value = _text(getattr(value, "page_content", value))
    if isinstance(value, Mapping) and "page_content" in value:
        return value["page_content"]
    if isinstance(value, Mapping | list | tuple):
        return json.dumps(value, ensure_ascii=False, default=str)
    return value


def _passages(value: object) -> object:
    """List the passages, without the marks with which DeepEval names and joins them."""
    if not isinstance(value := listed(value), list | tuple):
        return value
    passages: list[object] = []
    for each in value:
        is_marked = isinstance(each, str) and _DEEPEVAL_MARK.search(each)
        passages += filter(None, _DEEPEVAL_MARK.split(each)) if is_marked else [each]
    return passages


def _spans(value: object) -> list[Span]:
    if not isinstance(found := embedded(value), list | tuple):
        raise ValueError(f"write a list of [start, end] offsets, not {value!r:.60}")
    return [_span(each) for each in found]


def _span(value: object) -> Span:
    match value:
        case [start, end] | {"start": start, "end": end}:
            with suppress(ValueError):
                start, end = (int(str(offset).removesuffix(".0")) for offset in (start, end))
                if 0 <= start < end:
                    return start, end
    raise ValueError(
        f"{value!r:.60} is not a span. Write [start, end] in whole characters from 0, with the end "
        "after the start, as in [[0, 12], [40, 55]]."
    )


Text = Annotated[str, BeforeValidator(_text)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(listed)]
Written = Annotated[str, BeforeValidator(_written)]
Passages = Annotated[tuple[Written, ...], BeforeValidator(_passages)]
Label = Annotated[bool, BeforeValidator(label)]
Spans = Annotated[tuple[Span, ...], BeforeValidator(_spans)]
Turns = Annotated[tuple[dict[str, Any], ...], BeforeValidator(messages_of)]
