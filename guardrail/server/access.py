"""Who may use the gateway: the holder of a key or, with no keys, a program on this machine."""

import hmac
import os
import re
from dataclasses import dataclass, field
from ipaddress import ip_address
from typing import Self

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from guardrail.base.errors import InputError
from guardrail.server.errors import Rejected, error_response

API_KEYS = "GUARDRAIL_API_KEYS"
ADMIN_KEY = "GUARDRAIL_ADMIN_KEY"

_SHORTEST_EXPOSED_KEY = 16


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

    def admit(self, headers: Headers) -> bool:
        """Whether a request with these headers may use the API."""
        if not self.applications:
            return True
        scheme, _, token = headers.get("authorization", "").partition(" ")
        shown = token.strip().encode("latin-1")
        known = filter(None, (*self.applications, self.admin))
        return scheme.lower() == "bearer" and any(
            hmac.compare_digest(shown, key.encode()) for key in known
        )

    def require(self, method: str, headers: Headers) -> None:
        if not self.admit(headers):
            message = "send a key of this gateway as `Authorization: Bearer KEY`"
            raise Rejected(401, "invalid_api_key", message, {"www-authenticate": "Bearer"})
        # A page on another site can post a form or plain text here unasked, but not JSON.
        media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        if method == "POST" and not self.applications and media_type != "application/json":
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


def _is_local(scope: Scope) -> bool:
    named = re.sub(r":\d*$", "", Headers(scope=scope).get("host", "")).strip("[]")
    address, port = scope.get("server") or ("", None)  # a Unix socket has no port
    return is_loopback(named) and (port is None or is_loopback(address))
