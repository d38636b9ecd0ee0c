"""A reply as server-sent events, which may start before there is a decision."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import aclosing
from typing import TypeAlias

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from guardrail.guard import GuardResult
from guardrail.server.errors import as_rejected
from guardrail.server.protocols.contract import Pieces
from guardrail.values.answer import Piece

Items: TypeAlias = AsyncGenerator[Piece | GuardResult, None]

_STALL_SECONDS = 60
_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # nginx would hold the pieces back
}


class EventStream(Response):
    """Streams `first`, which was read to choose the status, then `rest`, which it always closes."""

    def __init__(
        self,
        first: Piece | GuardResult,
        rest: Items,
        encode: Callable[[Pieces], AsyncIterator[bytes]],
        headers: Mapping[str, str],
    ) -> None:
        self.status_code = 200
        self.action: str | None = None
        self.init_headers({**headers, **_HEADERS})
        self._first, self._rest, self._encode = first, rest, encode

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._rest):
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            async for events in self._encode(self._pieces()):
                # A client that stops reading must give up its place.
                async with asyncio.timeout(_STALL_SECONDS):
                    await send({"type": "http.response.body", "body": events, "more_body": True})
        await send({"type": "http.response.body"})

    async def _pieces(self) -> Pieces:
        item = self._first
        try:
            while isinstance(item, Piece):
                yield item
                item = await anext(self._rest)
            await self._rest.aclose()  # first, as a client may leave on the last event
        except Exception as error:
            failure = as_rejected(error)
            self.status_code = failure.status_code
            yield failure
        else:
            self.action = item.decision.action
            yield item
