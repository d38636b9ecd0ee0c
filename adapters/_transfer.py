"""Large bodies to and from an API, without holding up the event loop or filling the memory."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import httpx2
from pydantic_core import to_json

MAX_REPLY_BYTES = 32_000_000

_SLICE = 1 << 18
_CONTAINERS = (dict, list, tuple)


class ReplyTooLarge(Exception):
    """The reply was dropped at ``MAX_REPLY_BYTES``."""


async def limit_reply(response: httpx2.Response) -> None:
    """A response hook. It runs before the body is read, whatever the status."""
    if int(response.headers.get("content-length", 0)) > MAX_REPLY_BYTES:
        raise ReplyTooLarge
    assert isinstance(response.stream, httpx2.AsyncByteStream)
    response.stream = _Limited(response.stream)


@dataclass
class _Limited(httpx2.AsyncByteStream):
    stream: httpx2.AsyncByteStream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self.stream:
            if (size := size + len(chunk)) > MAX_REPLY_BYTES:
                raise ReplyTooLarge
            yield chunk

    async def aclose(self) -> None:
        await self.stream.aclose()


async def sending(body: dict[str, Any]) -> dict[str, Any]:
    """The arguments with which the SDK posts this body.

    The draft and all probes share a large image. Sent in slices, it is never copied whole.
    """
    if not _has_long_text(body.values()):
        return {"body": body}
    content = _Sliced(body)
    length = sum([len(piece) async for piece in content])
    headers = {"Content-Length": str(length), "Content-Type": "application/json"}
    return {"content": content, "options": {"headers": headers}}


@dataclass
class _Sliced:
    """It can be read again, as a redirect needs."""

    body: dict[str, Any]

    async def __aiter__(self) -> AsyncIterator[bytes]:
        ready = bytearray()
        for piece in _as_json(self.body):
            ready += piece
            if len(ready) >= _SLICE:
                yield bytes(ready)
                ready.clear()
                await asyncio.sleep(0)
        yield bytes(ready)


def _as_json(value: object) -> Iterator[bytes]:
    if not _has_long_text([value]):
        yield to_json(value)
    elif isinstance(value, str):
        yield b'"'
        for start in range(0, len(value), _SLICE):
            yield to_json(value[start : start + _SLICE])[1:-1]
        yield b'"'
    elif isinstance(value, dict):
        for number, (key, item) in enumerate(value.items()):
            yield (b"," if number else b"{") + to_json(str(key)) + b":"
            yield from _as_json(item)
        yield b"}"
    elif isinstance(value, list | tuple):
        for number, item in enumerate(value):
            yield b"," if number else b"["
            yield from _as_json(item)
        yield b"]"


def _has_long_text(values: Iterable[object]) -> bool:
    for value in values:
        if isinstance(value, str):
            if len(value) > _SLICE:
                return True
        elif isinstance(value, _CONTAINERS) and _has_long_text(
            value.values() if isinstance(value, dict) else value
        ):
            return True
    return False
