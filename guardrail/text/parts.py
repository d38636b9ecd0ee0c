"""The parts that a text is checked in: sentences, list items, table rows, code and JSON fields."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import cached_property
from typing import Any, NamedTuple

from guardrail.text.language import Language
from guardrail.text.markdown import Block
from guardrail.text.terms import Term, terms

_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[{}\[\],:]|[^\s{}\[\],:"]+', re.DOTALL)
# Models put line breaks and LaTeX in their strings. A backslash before letters is LaTeX's.
_ESCAPE = re.compile(r'\\(?:(["\\/n]|u[0-9a-fA-F]{4}|[bfrt](?![a-z]{2}))|)')
_DEEPEST = 50


class Role(StrEnum):
    """What a part does, as far as its form shows. A checker reads every part, whatever its role."""

    STATEMENT = auto()
    WORKING = auto()
    """A step towards the final answer of a worked one."""
    FRAME = auto()
    """A heading, a lead-in to a list, or a table's header."""
    NO_CLAIM = auto()
    """A listed greeting or a plain refusal; or any part in which a judge found no claim."""


@dataclass(frozen=True, eq=False)
class Part:
    """A piece of an answer that is checked, and can be trimmed, by itself.

    Attributes:
        start: The offset of its first character in the answer.
        end: The offset after its last character.
        label: A name such as `sentence 2`, `row 1` or `code 1`, or a JSON field's path.
        text: What it says, without emphasis or citation marks. A table row has its column names,
            and a JSON field is only its value.
        language: The language that its words are read in.
        block: The markdown block that holds it, or `None` in JSON that stands by itself.
        field: The JSON leaf that it stands for, if any.
        role: What its form suggests: a statement, working, a heading or lead-in, or no claim.
        first_term: In a calculation that is reduced to its result, where that is among the terms.
    """

    start: int
    end: int
    label: str
    text: str
    language: Language
    block: Block | None = None
    field: Field | None = None
    role: Role = Role.STATEMENT
    first_term: int = 0

    @cached_property
    def terms(self) -> tuple[Term, ...]:
        """Its stemmed words and values. Only local checkers need them, and they take time."""
        return tuple(terms(self.text, self.language)[self.first_term :])

    def written_in(self, text: str) -> str:
        """Return the part as it was written.

        Args:
            text: The answer that it is a part of.

        Returns:
            Its characters in that answer, or the value of a JSON field.
        """
        return self.text if self.field else text[self.start : self.end]

    @property
    def is_code(self) -> bool:
        """Whether it is a fenced block of code."""
        return self.field is None and self.block is not None and self.block.kind == "code"


class Field(NamedTuple):
    """A leaf of a JSON text, with its offsets."""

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
