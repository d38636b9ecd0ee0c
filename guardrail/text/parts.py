"""A part of a text: a sentence, list item, table row, code block or JSON field.

The leaves of a JSON text, with their offsets.
"""

import json
import re
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any, NamedTuple

from guardrail.text.markdown import Block
from guardrail.text.terms import Term

_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[{}\[\],:]|[^\s{}\[\],:"]+', re.DOTALL)
# Models put line breaks and LaTeX in their strings. A backslash before letters is LaTeX's.
_ESCAPE = re.compile(r'\\(?:(["\\/n]|u[0-9a-fA-F]{4}|[bfrt](?![a-z]{2}))|)')
_DEEPEST = 50


class Field(NamedTuple):
    start: int
    end: int
    """From its key to the end of its value."""
    path: tuple[str | int, ...]
    value: Any
    """A string, number, boolean or None; or a list or object that is empty."""

    @property
    def label(self) -> str:
        """Such as `items[0].price`."""
        steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in self.path)
        return "".join(steps).removeprefix(".")

    @property
    def text(self) -> str:
        value = self.value
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        return value if isinstance(value, str) and value.strip() else json.dumps(value)


def fields(text: str, offset: int = 0) -> list[Field]:
    """The leaves of a JSON object or array. Any other text has none."""
    try:
        if not (text.lstrip()[:1] in ("{", "[") and _load(text)):
            return []
    except (ValueError, RecursionError):
        return []
    tokens = list(_TOKEN.finditer(text))
    found: list[Field] = []
    path: list[str | int] = []
    start = 0
    for before, token, after in zip(tokens[-1:] + tokens, tokens, tokens[1:], strict=False):
        if before[0] != ":":
            start = token.start()
        if after[0] == ":":
            path[-1] = _load(token[0])
        elif token[0] == ":":
            start = before.start()
        elif token[0] == ",":
            path[-1] = path[-1] + 1 if isinstance(path[-1], int) else ""
        elif token[0] in "}]":
            path.pop()
        elif token[0] not in "{[":
            found.append(Field(offset + start, offset + token.end(), tuple(path), _load(token[0])))
        elif len(path) == _DEEPEST:
            return []
        else:
            if after[0] in "}]":
                empty = _load(token[0] + after[0])
                found.append(Field(offset + start, offset + after.end(), tuple(path), empty))
            path.append(0 if token[0] == "[" else "")
    return found


def _load(text: str) -> Any:
    return json.loads(_ESCAPE.sub(lambda m: m[0] if m[1] else r"\\", text), strict=False)


class Role(StrEnum):
    """What a part does, as far as its form shows. A checker reads every part, whatever its role."""

    STATEMENT = auto()
    WORKING = auto()
    """A step towards the final answer of a worked one."""
    FRAME = auto()
    """A heading, a lead-in to a list, or a table's header."""
    NO_CLAIM = auto()
    """A listed greeting or a plain refusal; or any part in which a judge found no claim."""


@dataclass(frozen=True, slots=True, eq=False)
class Part:
    start: int
    end: int
    """Its [start, end) offsets, in characters."""
    label: str
    """Such as "sentence 2", "row 1", "code 1", or a field's path."""
    text: str
    """What it says: no emphasis or citation marks, a row with its column names, a field's value."""
    terms: tuple[Term, ...]
    block: Block | None = None
    """The block that it is in, or none in JSON that stands by itself."""
    field: Field | None = None
    role: Role = Role.STATEMENT

    def written_in(self, text: str) -> str:
        """Its words as they stand in the text that it is a part of; for a field, its value."""
        return self.text if self.field else text[self.start : self.end]

    @property
    def is_code(self) -> bool:
        return self.field is None and self.block is not None and self.block.kind == "code"
