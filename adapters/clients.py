"""Connect to an API with as many of its SDK's clients as the load needs.

A client walks through all of its connections twice for each call, and keeps only 100 of them open.
With 600 calls in flight on one client, each costs nearly twice the CPU that it does alone.
Large requests are sent in slices so that the event loop stays free, and replies have a size limit.
"""

import asyncio
import ssl
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any
from weakref import WeakValueDictionary

import httpx2
from pydantic_core import to_json

MAX_REPLY_BYTES = 32_000_000

_CALLS_EACH = 16
_SLICE = 1 << 18
_CONTAINERS = (dict, list, tuple)


class ReplyTooLarge(Exception):
    """The reply was dropped at `MAX_REPLY_BYTES`."""


class Clients:
    """Clients of one API, for one event loop. `connect` makes one from the settings it is given."""

    def __init__(self, connect: Callable[..., Any]) -> None:
        self._client = connect
        self._in_flight = {self._connect(): 0}
        self.closer = self._close_with_the_loop()
        """Start this on the loop. An async generator is the only hook for a loop's shutdown."""

    @contextmanager
    def borrow(self) -> Iterator[Any]:
        """Lend the first client with spare capacity, as its connections are likeliest open."""
        in_flight = self._in_flight
        client = next((c for c, n in in_flight.items() if n < _CALLS_EACH), None) or self._connect()
        in_flight[client] = in_flight.get(client, 0) + 1
        try:
            yield client
        finally:
            in_flight[client] -= 1

    async def _close_with_the_loop(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            for client in list(self._in_flight):
                await client.close()

    def _connect(self) -> Any:
        return self._client(
            default_headers={"Accept-Encoding": "identity"},  # a reply's bytes count as they arrive
            max_retries=0,  # the guard does the retries and keeps the deadline
            timeout=None,
            http={"verify": _certificates(), "event_hooks": {"response": [_limit_reply]}},
        )


async def sending(body: dict[str, Any], headers: Mapping[str, str]) -> dict[str, Any]:
    """The arguments with which the SDK posts this body.

    The draft and all probes share a large image, so it is encoded once and sent in slices.
    """
    if not _has_long_text(body.values()):
        return {"body": body, "options": {"headers": headers}}
    content = _Sliced(list(_as_json(body)))
    length = sum([len(piece) async for piece in content])
    headers = {**headers, "Content-Length": str(length), "Content-Type": "application/json"}
    return {"content": content, "options": {"headers": headers}}


@cache
def _certificates() -> ssl.SSLContext:
    return httpx2.create_ssl_context()


async def _limit_reply(response: httpx2.Response) -> None:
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


class _LongText:
    """A long string as JSON-encoded slices, each encoded on first use."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._encoded: dict[int, bytes] = {}

    def __iter__(self) -> Iterator[bytes]:
        for start in range(0, len(self._text), _SLICE):
            if start not in self._encoded:
                self._encoded[start] = to_json(self._text[start : start + _SLICE])[1:-1]
            yield self._encoded[start]


_in_flight: WeakValueDictionary[int, _LongText] = WeakValueDictionary()
"""The long texts being sent, by `id`. Each entry keeps its text alive, so the id stays unique."""


@dataclass
class _Sliced:
    """A request body that can be iterated more than once, as a redirect requires."""

    pieces: list[bytes | _LongText]

    async def __aiter__(self) -> AsyncIterator[bytes]:
        short: list[bytes] = []
        for piece in self.pieces:
            if isinstance(piece, bytes):
                short.append(piece)
                continue
            for each in chain([b"".join(short)], piece):
                yield each
                await asyncio.sleep(0)
            short.clear()
        yield b"".join(short)


def _as_json(value: object) -> Iterator[bytes | _LongText]:
    if not _has_long_text([value]):
        yield to_json(value)
    elif isinstance(value, str):
        yield from (b'"', _in_flight.setdefault(id(value), _LongText(value)), b'"')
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
