"""The leaves of a JSON text, with their offsets."""

import json
import re
from typing import Any, NamedTuple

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
