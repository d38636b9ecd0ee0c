"""Connect to an API with as many of its SDK's clients as the load needs.

A client walks through all of its connections twice for each call, and keeps only 100 of them open.
With 600 calls in flight on one client, each costs nearly twice the CPU that it does alone.
Large requests are sent in slices so that the event loop stays free, and replies have a size limit.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any
from uuid import uuid4
from weakref import WeakValueDictionary

import httpx2
from pydantic_core import to_json

MAX_REPLY_BYTES = 32_000_000

_CALLS_EACH = 16
_SLICE = 1 << 18
_PLACEHOLDER = uuid4().hex
"""Stands for a long text while the rest of a body is encoded. It is never sent."""
_certificates = cache(httpx2.create_ssl_context)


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
    texts: list[_LongText] = []
    rest = _without_long_texts(body, texts)
    if not texts:
        return {"body": body, "options": {"headers": headers}}
    content = _SlicedBody(to_json(rest).split(_PLACEHOLDER.encode()), texts)
    length = sum([len(piece) async for piece in content])
    headers = {**headers, "Content-Length": str(length), "Content-Type": "application/json"}
    return {"content": content, "options": {"headers": headers}}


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
class _SlicedBody:
    """A request body that can be iterated more than once, as a redirect requires."""

    around: list[bytes]
    """The JSON before, between and after the texts."""
    texts: list[_LongText]

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for before, text in zip(self.around, self.texts, strict=False):
            yield before
            for encoded in text:
                yield encoded
                await asyncio.sleep(0)
        yield self.around[-1]


def _without_long_texts(value: object, texts: list[_LongText]) -> object:
    """Copy a JSON value with a placeholder for each long text, which is added to `texts`."""
    if isinstance(value, dict):
        return {key: _without_long_texts(item, texts) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_long_texts(item, texts) for item in value]
    if isinstance(value, str) and len(value) > _SLICE:
        texts.append(_in_flight.setdefault(id(value), _LongText(value)))
        return _PLACEHOLDER
    return value
