"""A body's bytes as a JSON object, within limits that keep the work and the memory small."""

import json
import math
import re
from itertools import chain, islice
from typing import Any

from pydantic_core import from_json

from guardrail.base.errors import InputError
from guardrail.server.errors import Rejected

MAX_VALUES = 50_000
MAX_WIDE_CHARACTERS = 5_000_000

_MAX_DEPTH = 100
_STRING_OR_MARK = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|([,\[{])', re.DOTALL)


def json_object(raw: bytes) -> dict[str, Any]:
    try:
        if (encoding := json.detect_encoding(raw)) != "utf-8":
            raw = raw.decode(encoding, "surrogatepass").encode("utf-8", "surrogatepass")
        _check_count(raw)
        data = _parsed(raw)
        wide = _wide_characters(data)
    except ValueError as error:
        raise InputError(f"the body is not valid JSON: {error}") from None
    except RecursionError:
        raise InputError(f"the body is nested more than {_MAX_DEPTH} levels deep") from None
    if not isinstance(data, dict):
        raise InputError("the body must be a JSON object")
    if wide > MAX_WIDE_CHARACTERS:
        limit = f"{MAX_WIDE_CHARACTERS:,} characters in texts that are not ASCII"
        raise Rejected(413, "request_too_large", f"the body is over the gateway's limit of {limit}")
    return data


def _parsed(raw: bytes) -> Any:
    """`json` first makes one text of the body, which a single emoji widens to four times the size.

    So it is left with what pydantic refuses: half of an emoji, as JavaScript cuts them.
    """
    try:
        return from_json(raw, cache_strings=False)
    except ValueError:
        return json.loads(raw.decode("utf-8", "surrogatepass"))


def _check_count(raw: bytes) -> None:
    """A small value takes fifty times its bytes once parsed, so they are counted beforehand.

    Each follows a comma or an opening bracket that is outside any string.
    """
    if len(raw) <= MAX_VALUES or _marks(raw) <= MAX_VALUES:
        return
    # Valid JSON has at most two strings to a mark.
    tokens = islice(_STRING_OR_MARK.finditer(raw), 3 * MAX_VALUES + 3)
    if next(islice(filter(lambda token: token[1], tokens), MAX_VALUES, None), None):
        message = f"the body is over the gateway's limit of {MAX_VALUES:,} JSON values"
        raise Rejected(413, "request_too_large", message)


def _marks(raw: bytes) -> int:
    """At least as many as there are values. In slices, so that other threads get their turn."""
    count, step = 0, 1 << 18
    for start in range(0, len(raw), step):
        piece = raw[start : start + step]
        count += sum(piece.count(mark) for mark in b",[{" if mark in piece)  # `in` is far quicker
        if count > MAX_VALUES:
            break
    return count


def _wide_characters(value: object, depth: int = 0) -> int:
    """The length of all texts that are not ASCII, which take up to four bytes a character.

    What could not be copied or stored raises: deep nesting, and a number that is not finite.
    """
    if depth > _MAX_DEPTH:
        raise RecursionError
    if isinstance(value, str):
        return 0 if value.isascii() else len(value)
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{json.dumps(value)} is not a finite number")
    if not isinstance(value, dict | list):
        return 0
    items = chain(value, value.values()) if isinstance(value, dict) else value
    return sum(_wide_characters(item, depth + 1) for item in items)
