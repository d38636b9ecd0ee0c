"""Admit an API request: check its key, enforce the limits, and cancel it if its client leaves.

A gateway without keys serves only programs on the same machine.
"""

import asyncio
import hmac
import os
import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from ipaddress import ip_address
from typing import Self, TypeAlias, TypeVar

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from guardrail.base.attempts import Attempts
from guardrail.base.concurrency import in_thread
from guardrail.base.errors import InputError
from guardrail.server.errors import Rejected, as_rejected, error_response
from guardrail.server.monitoring import GatewayMetrics
from guardrail.server.streams import EventStream

T = TypeVar("T")
Endpoint: TypeAlias = Callable[[Request, bytes], Awaitable[Response]]

_API_KEYS = "GUARDRAIL_API_KEYS"
ADMIN_KEY = "GUARDRAIL_ADMIN_KEY"

_SHORTEST_EXPOSED_KEY = 16
_WRONG_KEYS_A_MINUTE = 30
_MOST_ACCEPTED = 10_000
_CLIENT_CLOSED = 499  # nginx's status for it. Only the metrics and the log see it.
_BODY_SECONDS = 60


@dataclass(frozen=True)
class Keys:
    applications: tuple[str, ...] = field(default=(), repr=False)
    admin: str | None = field(default=None, repr=False)

    @classmethod
    def from_environment(cls) -> Self:
        applications = tuple(os.environ.get(_API_KEYS, "").replace(",", " ").split())
        admin = os.environ.get(ADMIN_KEY, "").strip() or None
        if _API_KEYS in os.environ and not applications:  # such as a secret that failed to expand
            raise InputError(f"{_API_KEYS} is set but holds no key. Give it one, or unset it.")
        if not all(key.isascii() for key in applications):
            raise InputError(f"{_API_KEYS} holds a key that is not ASCII, which no client can send")
        if admin in applications:
            raise InputError(
                f"{ADMIN_KEY} is also in {_API_KEYS}, so an application could read drafts. "
                "Give the console a key of its own."
            )
        return cls(applications, admin)

    @property
    def allow_console(self) -> bool:
        """Whether to serve the console. With API keys but no admin key, it would expose drafts."""
        return bool(self.admin or not self.applications)

    def check_host(self, host: str) -> None:
        """Refuse to listen where other machines could use the gateway freely."""
        if _is_loopback(host):
            return
        if not self.applications:
            raise InputError(
                f'"{host}" can be reached from other machines, so the gateway needs keys. '
                f"Set {_API_KEYS}, and {ADMIN_KEY} for the console."
            )
        if min(map(len, filter(None, (*self.applications, self.admin)))) < _SHORTEST_EXPOSED_KEY:
            raise InputError(
                f'on "{host}", every key must have at least {_SHORTEST_EXPOSED_KEY} characters. '
                "`openssl rand -hex 24` makes one."
            )

    def holds(self, shown: str) -> bool:
        known = filter(None, (*self.applications, self.admin))
        return any(hmac.compare_digest(shown.encode("latin-1"), key.encode()) for key in known)


@dataclass
class Admission:
    """Wraps each endpoint in the key check and the limits, and turns errors into responses.

    After too many wrong keys, an address is locked out for a while.
    """

    keys: Keys
    metrics: GatewayMetrics
    max_body_bytes: int
    max_in_flight: int

    def __post_init__(self) -> None:
        self._attempts = Attempts(_WRONG_KEYS_A_MINUTE)
        # Address and key pairs that were accepted before, which keep working during a lockout.
        self._accepted: set[tuple[str, str]] = set()
        self._in_flight = 0
        self.metrics.in_flight.set_function(lambda: self._in_flight)

    def admit(self, request: Request) -> bool:
        """Whether this request may use the API."""
        if not self.keys.applications:
            return True
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        bearer = token.strip() if scheme.lower() == "bearer" else ""
        address, shown = _address(request), bearer or request.headers.get("x-api-key", "").strip()
        if not shown:
            return False
        is_right = self.keys.holds(shown)
        if self._attempts.wait(address):
            return is_right and (address, shown) in self._accepted
        if not is_right:
            self._attempts.failed(address)
        elif len(self._accepted) < _MOST_ACCEPTED:
            self._accepted.add((address, shown))
        return is_right

    def require(self, request: Request) -> None:
        seconds = self._attempts.wait(_address(request))
        if not self.admit(request):
            if seconds:
                message = f"too many wrong keys came from this address. Try again in {seconds} s."
                headers = {"retry-after": str(seconds), "x-should-retry": "false"}
                raise Rejected(429, "too_many_wrong_keys", message, headers)
            message = "send a key of this gateway as `Authorization: Bearer KEY` or `x-api-key`"
            raise Rejected(401, "invalid_api_key", message, {"www-authenticate": "Bearer"})
        # Prevent CSRF: another site's page can post a form or plain text here, but not JSON.
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        is_open = not self.keys.applications
        if request.method == "POST" and is_open and media_type != "application/json":
            raise Rejected(415, "unsupported_media_type", "send `Content-Type: application/json`")

    def wrap(self, endpoint: Endpoint) -> ASGIApp:
        return _Application(partial(self._serve, endpoint))

    async def _serve(self, endpoint: Endpoint, request: Request, send: Send) -> None:
        try:
            self.require(request)
            with self._in_flight_slot():  # before the body is read, to bound memory too
                body = await self._read(request)
                response = await _while_connected(request, endpoint(request, body))
                if isinstance(response, EventStream):
                    return await self._stream(request, response, send)
        except ClientDisconnect:
            response = Response(status_code=_CLIENT_CLOSED)
        except Exception as error:
            response = error_response(error, request.scope)
        self.metrics.responses.labels(response.status_code).inc()
        return await response(request.scope, request.receive, send)

    async def _stream(self, request: Request, stream: EventStream, send: Send) -> None:
        """Send a stream. Its HTTP status goes first, so record its end in the metrics and log."""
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
        if self._in_flight >= self.max_in_flight:
            message = f"the gateway is at its limit of {self.max_in_flight} requests in flight"
            raise Rejected(429, "too_many_requests", message, {"retry-after": "1"})
        self._in_flight += 1
        try:
            yield
        finally:
            self._in_flight -= 1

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
        # A large join releases the GIL, so in a thread it does not hold up the loop.
        return b"".join(chunks) if size < 1 << 20 else await in_thread(b"".join, chunks)

    def _check_size(self, size: int) -> None:
        if size > self.max_body_bytes:
            message = f"the body is over the gateway's limit of {self.max_body_bytes:,} bytes"
            raise Rejected(413, "request_too_large", message)


@dataclass
class LocalOnly:
    """Middleware for a gateway without keys.

    It serves only local requests. It checks the Host header to stop DNS rebinding, and the
    socket's address in case the server was bound to more than loopback.
    """

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["type"] == "http" and not _is_local(scope):
            message = f"without keys, only localhost is served. Set {_API_KEYS} for other names."
            app = error_response(Rejected(403, "host_not_allowed", message), scope)
        await app(scope, receive, send)


@dataclass
class _Application:
    """Wraps a handler in an object, since Starlette treats only objects as raw ASGI apps."""

    serve: Callable[[Request, Send], Awaitable[None]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.serve(Request(scope, receive), send)


async def _while_connected(request: Request, work: Awaitable[T]) -> T:
    """Cancel the work if the client leaves. After the body, no other message can arrive."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        leaving.cancel()
    if not working.done():
        await asyncio.wait([working])  # let it log its cancellation
    if working.cancelled():
        raise ClientDisconnect
    return working.result()


def _is_loopback(host: str) -> bool:
    """Whether the host is loopback. DNS is not used, as its answer could change later."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _address(request: Request) -> str:
    return request.client.host if request.client else ""


def _is_local(scope: Scope) -> bool:
    named = re.sub(r":\d*$", "", Headers(scope=scope).get("host", "")).strip("[]")
    address, port = scope.get("server") or ("", None)  # a Unix socket has no port
    return _is_loopback(named) and (port is None or _is_loopback(address))
