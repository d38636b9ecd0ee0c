"""Who is asking, and whether a form is really theirs. It all lives in one signed cookie, so any
replica that has the admin key can serve any request."""

import hmac
import secrets
from dataclasses import dataclass, field

from itsdangerous import BadData, URLSafeTimedSerializer
from starlette.requests import Request
from starlette.responses import Response

COOKIE = "guardrail_console"
SESSION_SECONDS = 12 * 3600
UNNAMED = "console"


@dataclass(frozen=True)
class Visitor:
    admitted: bool
    name: str = UNNAMED
    token: str = field(default_factory=secrets.token_urlsafe, repr=False)
    """What this visitor's forms must carry."""
    is_new: bool = True
    """The browser does not have the cookie yet."""

    def sent(self, request: Request, token: str) -> bool:
        """Whether a form comes from a page that this console gave to this visitor."""
        return is_same_origin(request) and _equal(token, self.token)


class Access:
    def __init__(self, admin_key: str | None) -> None:
        if admin_key is not None and not admin_key.strip():
            raise ValueError("admin_key is empty. Give a key, or None for a console open to all.")
        self._key = admin_key
        # A stranger gets nothing signed with the key, or they could guess at it offline.
        self._stranger = _signer("no secret")
        self._admin = _signer(admin_key) if admin_key else self._stranger

    @property
    def needs_key(self) -> bool:
        return self._key is not None

    def visitor(self, request: Request) -> Visitor:
        for signer in (self._admin, self._stranger):
            try:
                content = signer.loads(request.cookies.get(COOKIE, ""), max_age=SESSION_SECONDS)
            except BadData:
                continue
            match content:
                case [str(name), str(token)] if token:
                    return Visitor(signer is self._admin, name, token, is_new=False)
        return Visitor(admitted=not self.needs_key)

    def sign_in(self, name: str, key: str) -> Visitor | None:
        if self._key is not None and not _equal(key.strip(), self._key.strip()):
            return None
        return Visitor(admitted=True, name=name or UNNAMED)

    def remember(self, visitor: Visitor, request: Request, response: Response) -> None:
        signer = self._admin if visitor.admitted else self._stranger
        response.set_cookie(
            COOKIE,
            signer.dumps([visitor.name, visitor.token]),
            max_age=SESSION_SECONDS,
            path=request.scope.get("root_path") or "/",
            # Behind a proxy that ends TLS, only the origin tells what the browser is using.
            secure=request.headers.get("origin", str(request.url)).startswith("https://"),
            httponly=True,
            samesite="lax",
        )


def _signer(secret: str) -> URLSafeTimedSerializer:
    options = {"key_derivation": "hmac", "digest_method": "sha256"}
    return URLSafeTimedSerializer(_bytes(secret), salt=COOKIE, signer_kwargs=options)


def is_same_origin(request: Request) -> bool:
    """Cookies are shared between the ports of a host, so a token alone would not be enough."""
    if site := request.headers.get("sec-fetch-site"):
        return site in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is None or origin.partition("://")[2] == request.headers.get("host")


def _equal(given: str, expected: str) -> bool:
    return hmac.compare_digest(_bytes(given), _bytes(expected))


def _bytes(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
