"""Text that can be encoded."""

from collections.abc import Mapping
from typing import Any


def well_formed(text: str) -> str:
    """Replace lone surrogates, which JSON can spell but no encoder accepts, with U+FFFD."""
    if not text.isascii():
        try:
            text.encode()  # six times as quick as a search for them
        except UnicodeEncodeError:
            return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


def well_formed_copy(value: Any) -> Any:
    """Copy JSON-like data, with every string well formed."""
    if isinstance(value, str):
        return well_formed(value)
    if isinstance(value, Mapping):
        return {well_formed_copy(key): well_formed_copy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [well_formed_copy(item) for item in value]
    return value
