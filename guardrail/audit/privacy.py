"""Filter text before it is stored: hide API keys, apply a redactor, or keep only a digest."""

from __future__ import annotations

import base64
import hmac
import inspect
import math
import os
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from itertools import pairwise
from numbers import Integral, Real
from typing import Any

from guardrail.base import plugins
from guardrail.base.errors import AuditError, InputError, PolicyError
from guardrail.text.words import well_formed
from guardrail.values.sources import readable

_HIDDEN = "[key]"
_KEY_VARIABLES = ("OPENAI_API_KEY", "GUARDRAIL_AUDIT_KEY", "GUARDRAIL_WEBHOOK_SECRET")
_SHORTEST_KEY = 12
"""Shorter values are placeholders, such as "ollama", which also occur in ordinary text."""
_NAMES_A_KEY = re.compile(
    r"(api[-_]?key|secret|password|authorization|cookie|(access|auth|api|bearer|hf)[-_]token"
    r"|subscription[-_]key|^token|headers)$",
    re.IGNORECASE,
)
_LOOKS_LIKE_A_KEY = re.compile(r"(?:sk-(?<!\wsk-)|Bearer )(?=[\w.-]{0,40}\d)[\w.-]{20,}")
"""Finds keys that the code passed itself, which an upstream may quote in its error."""
_STRUCTURE = {
    "role": ("system", "developer", "user", "assistant", "tool", "function"),
    "type": ("text", "image_url", "function"),
}
_MEDIA = re.compile(r"data:[\w.+/-]+;base64,[A-Za-z0-9_+/=\r\n]*+")

# A name read from the database is never imported: whoever can write there could run any function.
_redactors: dict[str, Callable[[str], str]] = {}


def load_redactor(name: str | None) -> None:
    """Import the redactor of a policy that this process was given."""
    if name is None:
        return
    if ":" not in name:
        raise PolicyError(f'audit.redactor must look like "my_app.privacy:redact", not "{name}"')
    redactor = plugins.find("detectors", name)  # the group has no bearing on an import path
    if not callable(redactor) or inspect.iscoroutinefunction(redactor):
        raise PolicyError(f"audit.redactor: {name} is not a plain function from text to text")
    _redactors[name] = redactor


def _key_variables(settings: Any) -> Iterator[str]:
    """Yield the environment variables that a policy, or a part of one, names for its keys."""
    for key, item in settings.items() if isinstance(settings, Mapping) else enumerate(settings):
        if key in ("api_key_env", "secret_env") and isinstance(item, str):
            yield item
        elif isinstance(item, Mapping | list):
            yield from _key_variables(item)


def without_keys(value: Any) -> Any:
    """Copy settings, without the values whose names say that they are keys."""
    if isinstance(value, Mapping):
        return {name: _setting(str(name), item) for name, item in value.items()}
    return [without_keys(item) for item in value] if isinstance(value, list | tuple) else value


def _setting(name: str, value: Any) -> Any:
    if _NAMES_A_KEY.search(name) and (isinstance(value, str) or name.endswith("headers")):
        return _HIDDEN
    if name == "base_url" and isinstance(value, str):
        return re.sub(r"(?<=//)[^/]*@|\?.*", "", value)
    return without_keys(value)


def text_digest(salt: str, text: str) -> str:
    return "digest:" + hmac.digest(salt.encode(), well_formed(text).encode(), "sha256").hex()


class TextFilter:
    """A policy's storage settings, applied to one row. The `others`' keys are hidden too."""

    def __init__(self, policy: Mapping[str, Any], *others: Mapping[str, Any]) -> None:
        settings = policy.get("audit", {})
        self.salt = secrets.token_hex(16)
        self.store: str = settings.get("store", "text")
        self._redactor: str | None = settings.get("redactor")
        self._filtered: dict[str, str] = {}
        variables = {*_KEY_VARIABLES, *_key_variables([policy, *others])}
        values = (os.environ.get(name, "").strip() for name in variables)
        self._keys = [value for value in values if len(value) >= _SHORTEST_KEY]

    def text(self, text: str) -> str:
        if text not in self._filtered:
            is_digest = text and self.store == "digests"
            self._filtered[text] = (
                text_digest(self.salt, text) if is_digest else self.readable(text)
            )
        return self._filtered[text]

    def optional(self, text: str | None) -> str | None:
        return text and self.text(text)

    def readable(self, text: str) -> str:
        """Hide keys and redact. Tags and errors get only this, even where digests are stored."""
        for key in self._keys:
            text = text.replace(key, _HIDDEN)
        if "sk-" in text or "Bearer " in text:  # far quicker than the pattern, on megabytes
            text = _LOOKS_LIKE_A_KEY.sub(_HIDDEN, text)
        return self._redact(text) if self._redactor and text else text

    def pieces(self, *wholes: str) -> Callable[[str], str]:
        """Return a filter for excerpts of these texts.

        Out of context, the redactor might not recognise a secret. So an excerpt is kept
        only if each pair of neighbouring words in it also survives in a filtered full text.
        """
        if self.store == "digests" or all(self.text(whole) == whole for whole in wholes):
            return self.text
        left = {pair for whole in wholes for pair in _neighbours(self.text(whole))}
        return cache(lambda piece: kept if left >= _neighbours(kept := self.text(piece)) else "")

    def parameter(self, value: object) -> Any:
        """Filter a parameter. `store: digests` hashes a mapping whole, as keys may be private."""
        is_whole = self.store == "digests" and isinstance(value, dict | list)
        return self.data(repr(value) if is_whole else value)

    def data(self, value: object) -> Any:
        """Copy anything as JSON data, with every text in it filtered."""
        match value:
            case str():
                is_media = self.store == "text" and _MEDIA.fullmatch(value)
                return value if is_media else self.text(value)
            case Mapping() if self.store == "text" and (file := self._text_file(value)):
                return file
            case Mapping():
                return {
                    str(key): item if _is_structure(key, item) else self.data(item)
                    for key, item in value.items()
                }
            case list() | tuple():
                return [self.data(item) for item in value]
            case None | bool():
                return value
            case int() | Integral():
                return self._number(int(value))
            case Real():
                return self._number(float(value)) if math.isfinite(value) else None
        # Keep only the name of anything else, such as a pydantic class: its repr might show a key.
        return f"<{getattr(value, '__name__', type(value).__name__)}>"

    def _text_file(self, block: Mapping[str, Any]) -> dict[str, Any] | None:
        """Return a filtered copy of a base64 text file's block, or None if nothing changes."""
        match block:
            case {"file": {"file_data": str(old)}}:
                outer, key = "file", "file_data"
            case {"source": {"type": "base64", "data": str(old)}}:
                outer, key = "source", "data"
            case {"mime_type": str(), "base64": str(old)}:
                outer, key = "", "base64"
            case _:
                return None
        text = readable({"content": [block]})
        if not text or (kept := self.text(text)) == text:
            return None
        header = "".join(old.rpartition(",")[:2])
        copied = {str(name): self.data(item) for name, item in block.items()}
        holder = copied[outer] if outer else copied
        holder[key] = header + base64.b64encode(well_formed(kept).encode()).decode()
        return copied

    def _number(self, number: float) -> float | str:
        """Filter a number as text, since it may be sensitive, such as an account number."""
        kept = self.text(str(number))
        return number if kept == str(number) else kept

    def _redact(self, text: str) -> str:
        if self._redactor not in _redactors:
            raise InputError(
                f"this decision's policy passes text through {self._redactor}. "
                "Open the log with that policy (--policy), so that it can be applied."
            )
        try:
            result: object = _redactors[self._redactor](text)
        except Exception as error:  # report only its type, as its message may quote the text
            result = error
        if not isinstance(result, str):
            verb = "raised" if isinstance(result, Exception) else "returned"
            raise AuditError(f"the redactor {self._redactor} {verb} {type(result).__name__}")
        return result


def _neighbours(text: str) -> set[object]:
    words = re.findall(r"\w+", text)
    return {*words, *pairwise(words)}


def _is_structure(key: str, value: object) -> bool:
    return isinstance(value, str) and value in _STRUCTURE.get(key, ())
