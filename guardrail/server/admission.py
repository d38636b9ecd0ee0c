"""What every API request goes through: its key, the limits, and its client's staying connected."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from guardrail.base.concurrency import in_thread
from guardrail.server.access import Gate
from guardrail.server.errors import Rejected, as_rejected, error_response
from guardrail.server.metrics import GatewayMetrics
from guardrail.server.streams import EventStream

T = TypeVar("T")
Endpoint: TypeAlias = Callable[[Request, bytes], Awaitable[Response]]

_CLIENT_CLOSED = 499  # nginx's status for it. Only the metrics and the log see it.
_BODY_SECONDS = 60


@dataclass
class Admission:
    gate: Gate
    metrics: GatewayMetrics
    max_body_bytes: int
    max_in_flight: int
    in_flight: int = 0

    def __post_init__(self) -> None:
        self.metrics.in_flight.set_function(lambda: self.in_flight)

    def wrap(self, endpoint: Endpoint) -> ASGIApp:
        return _Application(partial(self._serve, endpoint))

    async def _serve(self, endpoint: Endpoint, request: Request, send: Send) -> None:
        try:
            self.gate.require(request)
            with self._in_flight_slot():  # before the body is read, to bound memory too
                body = await self._read(request)
                response = await _while_connected(request, endpoint(request, body))
                if isinstance(response, EventStream):
                    return await self._stream(request, response, send)
        except ClientDisconnect:
            response = Response(status_code=_CLIENT_CLOSED)
        except Exception as error:
            response = error_response(error)
        self.metrics.responses.labels(response.status_code).inc()
        return await response(request.scope, request.receive, send)

    async def _stream(self, request: Request, stream: EventStream, send: Send) -> None:
        """Its status is sent already, so only the metrics and the log can say how it ended."""
        try:
            await _while_connected(request, stream(request.scope, request.receive, send))
        except (ClientDisconnect, TimeoutError):
            stream.status_code = _CLIENT_CLOSED
        except Exception as error:
            stream.status_code = as_rejected(error).status_code
        self.metrics.responses.labels(stream.status_code).inc()
        request.state.ending = {"status": stream.status_code, "action": stream.action}

    @contextmanager
    def _in_flight_slot(self) -> Iterator[None]:
        if self.in_flight >= self.max_in_flight:
            message = f"the gateway is at its limit of {self.max_in_flight} requests in flight"
            raise Rejected(429, "too_many_requests", message, {"retry-after": "1"})
        self.in_flight += 1
        try:
            yield
        finally:
            self.in_flight -= 1

    async def _read(self, request: Request) -> bytes:
        self._check_size(int(request.headers.get("content-length", 0)))
        chunks, size = [], 0
        try:
            async with asyncio.timeout(_BODY_SECONDS):  # a stalled upload must give up its place
                async for chunk in request.stream():
                    chunks.append(chunk)
                    self._check_size(size := size + len(chunk))
        except TimeoutError:
            message = f"the body did not arrive within {_BODY_SECONDS} s"
            raise Rejected(408, "request_timeout", message) from None
        # Joining megabytes lets go of the interpreter, so a thread does it for nothing.
        return b"".join(chunks) if size < 1 << 20 else await in_thread(b"".join, chunks)

    def _check_size(self, size: int) -> None:
        if size > self.max_body_bytes:
            message = f"the body is over the gateway's limit of {self.max_body_bytes:,} bytes"
            raise Rejected(413, "request_too_large", message)


@dataclass
class _Application:
    """Starlette takes a function for one that returns a response, and only an object for ASGI."""

    serve: Callable[[Request, Send], Awaitable[None]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.serve(Request(scope, receive), send)


async def _while_connected(request: Request, work: Awaitable[T]) -> T:
    """Cancel the work if the client leaves. After the body, that is the only news to come."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        leaving.cancel()
    if not working.done():
        await asyncio.wait([working])  # it records that it was cancelled
    if working.cancelled():
        raise ClientDisconnect
    return working.result()
