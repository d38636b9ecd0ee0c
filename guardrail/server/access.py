"""Who may use the gateway: the holder of a key or, with no keys, a program on this machine."""

import hmac
import os
import re
from dataclasses import dataclass, field
from ipaddress import ip_address
from typing import Self

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from guardrail.base.attempts import Attempts
from guardrail.base.errors import InputError
from guardrail.server.errors import Rejected, error_response

API_KEYS = "GUARDRAIL_API_KEYS"
ADMIN_KEY = "GUARDRAIL_ADMIN_KEY"

_SHORTEST_EXPOSED_KEY = 16
_WRONG_KEYS_A_MINUTE = 30
_MOST_PROVEN = 10_000


@dataclass(frozen=True)
class Keys:
    applications: tuple[str, ...] = field(default=(), repr=False)
    admin: str | None = field(default=None, repr=False)

    @classmethod
    def from_environment(cls) -> Self:
        applications = tuple(os.environ.get(API_KEYS, "").replace(",", " ").split())
        admin = os.environ.get(ADMIN_KEY, "").strip() or None
        if API_KEYS in os.environ and not applications:  # such as a secret that failed to expand
            raise InputError(f"{API_KEYS} is set but holds no key. Give it one, or unset it.")
        if not all(key.isascii() for key in applications):
            raise InputError(f"{API_KEYS} holds a key that is not ASCII, which no client can send")
        if admin in applications:
            raise InputError(
                f"{ADMIN_KEY} is also in {API_KEYS}, so an application could read drafts. "
                "Give the console a key of its own."
            )
        return cls(applications, admin)

    @property
    def allow_console(self) -> bool:
        """Without a key of its own, the console would be open to the applications."""
        return bool(self.admin or not self.applications)

    def check_host(self, host: str) -> None:
        """Refuse to listen where other machines could use the gateway freely."""
        if is_loopback(host):
            return
        if not self.applications:
            raise InputError(
                f'"{host}" can be reached from other machines, so the gateway needs keys. '
                f"Set {API_KEYS}, and {ADMIN_KEY} for the console."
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
class Gate:
    """Checks requests' keys. An address that keeps guessing must wait, even with a right guess."""

    keys: Keys
    attempts: Attempts = field(default_factory=lambda: Attempts(_WRONG_KEYS_A_MINUTE))
    # An application keeps working while a neighbour behind the same address is locked out.
    _proven: set[tuple[str, str]] = field(default_factory=set, repr=False)

    def admit(self, request: Request) -> bool:
        """Whether this request may use the API."""
        if not self.keys.applications:
            return True
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        address, shown = _address(request), token.strip()
        if scheme.lower() != "bearer":
            return False
        is_right = self.keys.holds(shown)
        if self.attempts.wait(address):
            return is_right and (address, shown) in self._proven
        if not is_right:
            self.attempts.failed(address)
        elif len(self._proven) < _MOST_PROVEN:
            self._proven.add((address, shown))
        return is_right

    def require(self, request: Request) -> None:
        seconds = self.attempts.wait(_address(request))
        if not self.admit(request):
            if seconds:
                message = f"too many wrong keys came from this address. Try again in {seconds} s."
                headers = {"retry-after": str(seconds), "x-should-retry": "false"}
                raise Rejected(429, "too_many_wrong_keys", message, headers)
            message = "send a key of this gateway as `Authorization: Bearer KEY`"
            raise Rejected(401, "invalid_api_key", message, {"www-authenticate": "Bearer"})
        # A page on another site can post a form or plain text here unasked, but not JSON.
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        is_open = not self.keys.applications
        if request.method == "POST" and is_open and media_type != "application/json":
            raise Rejected(415, "unsupported_media_type", "send `Content-Type: application/json`")


@dataclass
class LocalOnly:
    """Middleware for a gateway without keys.

    The Host header gives away a web page whose own name has been pointed at loopback, and the
    socket's address gives away a server that someone else has bound to a wider one.
    """

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["type"] == "http" and not _is_local(scope):
            message = f"without keys, only localhost is served. Set {API_KEYS} for other names."
            app = error_response(Rejected(403, "host_not_allowed", message))
        await app(scope, receive, send)


def is_loopback(host: str) -> bool:
    """No name is looked up: what it stands for could change after the check."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _address(request: Request) -> str:
    return request.client.host if request.client else ""


def _is_local(scope: Scope) -> bool:
    named = re.sub(r":\d*$", "", Headers(scope=scope).get("host", "")).strip("[]")
    address, port = scope.get("server") or ("", None)  # a Unix socket has no port
    return is_loopback(named) and (port is None or is_loopback(address))
