"""The erasable part of a row: a JSON body, whose images and long texts are shared by digest."""

from __future__ import annotations

import base64
import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from guardrail.text.words import well_formed
from guardrail.values.request import text_of

_SHARED_FROM = 512
"""Texts of this many characters or more are stored once as blobs. Shorter ones stay inline."""
EXCERPT = 500
_COLUMNS = ("salt", "question", "draft", "tags", "body")
_DATA_URL = re.compile(r"data:[\w.+/-]{1,80};base64,")
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), allow_nan=False).encode


@dataclass(frozen=True, repr=False)
class Content:
    columns: Mapping[str, str]
    links: frozenset[str]
    blobs: Mapping[str, bytes]
    digest: str

    @classmethod
    def of(
        cls,
        salt: str,
        body: dict[str, Any],
        *,
        question: str = "",
        draft: str = "",
        tags: Mapping[str, str] | None = None,
        links: Iterable[str] = (),
    ) -> Content:
        """Build a row's content. This modifies `body`, which must be unshared JSON data."""
        blobs, places, seen = {}, [], {}
        for path, text in list(_take_long_texts(body, ())):
            if text not in seen:  # many parts may quote one long sentence
                prefix, data = _to_bytes(text)
                blobs[digest := sha256(data)] = data
                seen[text] = digest, prefix
            places.append([path, *seen[text]])
        columns = {
            "salt": salt,
            "question": storable(question[:EXCERPT]),
            "draft": storable(draft[:EXCERPT]),
            "tags": to_json(tags or {}),
            "body": to_json(body | {"blobs": places} if places else body),
        }
        linked = frozenset((*links, *blobs))
        return cls(columns, linked, blobs, content_digest(columns, linked))


def content_digest(columns: Mapping[str, Any], links: Iterable[str]) -> str:
    """Return the salted digest for the chain. Once the salt is erased, no guess can be tested."""
    values = [*(str(columns[name]) for name in _COLUMNS), *sorted(links)]
    return sha256("\0".join(values).encode())


def blob_digests(body: Mapping[str, Any]) -> list[str]:
    return [digest for _, digest, _ in body.get("blobs", ())]


def keep_blobs(body: dict[str, Any], *keys: str) -> list[str]:
    """Keep only the text blobs of the last user message and of `keys`; return their digests."""
    message = ["messages", _last_user_turn(body)]
    body["blobs"] = [
        [path, digest, prefix]
        for path, digest, prefix in body.get("blobs", ())
        if not prefix and (path[0] in keys or path[:2] == message)
    ]
    return blob_digests(body)


def message_of(body: Mapping[str, Any]) -> str:
    """All the text of a body's last user message."""
    turn = _last_user_turn(body)
    return "" if turn is None else text_of(body["messages"][turn])


def restore_blobs(body: dict[str, Any], blobs: Mapping[str, bytes]) -> None:
    """Return the shared texts and images to their places in a body."""
    for (*path, last), digest, prefix in body.pop("blobs", ()):
        holder = body
        for step in path:
            holder = holder[step]
        data = blobs.get(digest, b"")
        text = base64.b64encode(data).decode() if prefix else data.decode(errors="replace")
        holder[last] = prefix + text


def user_link(user: str) -> str:
    return _link("user", user)


def tag_link(key: str, value: str) -> str:
    return _link("tag", key, value)


def is_blob(link: str) -> bool:
    """Whether a link is to a blob: those digests have 64 characters, a user's or tag's 32."""
    return len(link) == 64


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def to_json(value: object) -> str:
    return well_formed(_encode(value))


def storable(text: str) -> str:
    """Make text safe for a text column, where PostgreSQL rejects NUL (JSON can escape it)."""
    return well_formed(text).replace("\0", "\ufffd")


def _last_user_turn(body: Mapping[str, Any]) -> int | None:
    turns = enumerate(body.get("messages", ()))
    return max((turn for turn, message in turns if message["role"] == "user"), default=None)


def _link(*words: object) -> str:
    return sha256(to_json([str(word) for word in words]).encode())[:32]


def _take_long_texts(holder: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], str]]:
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if isinstance(value, str):
            if len(value) >= _SHARED_FROM:
                holder[key] = None
                yield (*path, key), value
        elif isinstance(value, dict | list):
            yield from _take_long_texts(value, (*path, key))


def _to_bytes(text: str) -> tuple[str, bytes]:
    """Return a prefix and bytes to store. A data URL is decoded if that is reversible."""
    if header := _DATA_URL.match(text):
        payload = text[header.end() :]
        try:
            if base64.b64encode(data := base64.b64decode(payload)).decode() == payload:
                return header[0], data
        except ValueError:
            pass
    return "", well_formed(text).encode()
