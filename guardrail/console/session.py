"""Console sessions: sign-in, the selected policy, and helpers for links and responses.

A session lives in one signed cookie, so any replica that has the admin key can serve any request.
"""

import hmac
import re
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from threading import Lock
from typing import Annotated, Any, TypeVar
from urllib.parse import urlencode

from fastapi import APIRouter, Depends, Form, HTTPException, Request
from itsdangerous import BadData, URLSafeTimedSerializer
from jinja2 import Environment
from starlette.datastructures import FormData
from starlette.responses import HTMLResponse, RedirectResponse, Response

from guardrail.base.attempts import Attempts
from guardrail.base.errors import AuditError, InputError, unknown
from guardrail.guard import Guard

T = TypeVar("T")

COOKIE = "guardrail_console"
SESSION_SECONDS = 12 * 3600
_UNNAMED = "console"
_LOGIN_FIELDS = ("token", "name", "key", "resend")
_LONGEST_NAME = 80
_OWN_PAGE = re.compile(r"/(\w[\w/-]*)?(\?[\w%+=&.~-]*)?", re.ASCII)
_REUSE = 20
"""A result is cached for this many times its read time, which caps the load at a twentieth."""

router = APIRouter()


@dataclass(frozen=True)
class _Visitor:
    admitted: bool
    name: str = _UNNAMED
    token: str = field(default_factory=secrets.token_urlsafe, repr=False)
    """The CSRF token that this visitor's forms must carry."""
    is_new: bool = True
    """The browser does not have the cookie yet."""


@dataclass
class _Slot:
    lock: Lock = field(default_factory=Lock)
    value: Any = None
    good_until: float = float("-inf")


class Recent:
    """Reuses what was slow to read, so that watching a large log does not slow the gateway."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._slots: dict[Hashable, _Slot] = defaultdict(_Slot)

    def get(self, key: Hashable, read: Callable[[], T], keep: Callable[[T], bool]) -> T:
        """Return a cached or fresh result. `keep` says whether one is worth caching."""
        slot = self._slots[key]
        with slot.lock:  # concurrent callers wait for a single read
            if (started := self._clock()) >= slot.good_until:
                slot.value = read()
                if keep(slot.value):
                    slot.good_until = started + (self._clock() - started) * _REUSE
            value: T = slot.value
        return value


@dataclass(frozen=True)
class Site:
    """What all requests to one console share."""

    policies: Callable[[], Mapping[str, Guard]]
    admin_key: str | None = field(repr=False)
    templates: Environment
    refused_edits: Callable[[], Mapping[str, str]]
    recent: Recent = field(default_factory=Recent)
    attempts: Attempts = field(default_factory=Attempts)

    @property
    def needs_key(self) -> bool:
        return self.admin_key is not None

    def signer(self, admitted: bool) -> URLSafeTimedSerializer:
        # Never sign an anonymous visitor's cookie with the key: it would allow offline guessing.
        secret = self.admin_key if admitted and self.admin_key else "no secret"
        options = {"key_derivation": "hmac", "digest_method": "sha256"}
        return URLSafeTimedSerializer(_bytes(secret), salt=COOKIE, signer_kwargs=options)

    def visitor(self, cookie: str) -> _Visitor:
        for admitted in (True, False):
            with suppress(BadData):
                match self.signer(admitted).loads(cookie, max_age=SESSION_SECONDS):
                    case [str(name), str(token)] if token:
                        return _Visitor(admitted, name, token, is_new=False)
        return _Visitor(admitted=not self.needs_key)


class SignInFirst(Exception):
    """The visitor must sign in to see this page."""


class Visit:
    """One request to the console, with the links and responses that its page needs."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.site: Site = request.app.state.site
        self.visitor = self.site.visitor(request.cookies.get(COOKIE, ""))
        self.root: str = request.scope.get("root_path", "")
        self.path = request.url.path.removeprefix(self.root)
        self.query = {key: value for key, value in request.query_params.items() if value}
        self.form: FormData = getattr(request.state, "form", FormData())

    @cached_property
    def guards(self) -> Mapping[str, Guard]:
        """The guards, read once so that a reload cannot change the policy partway down a page."""
        return dict(self.site.policies())

    @property
    def policy(self) -> str:
        return self.query.get("policy") or next(iter(self.guards), "")

    @property
    def guard(self) -> Guard:
        if not self.guards:
            raise HTTPException(404, "No policy is being served.")
        if self.policy not in self.guards:
            raise HTTPException(404, unknown("policy", self.policy, self.guards))
        return self.guards[self.policy]

    def turn_to(self, policy: str) -> None:
        if policy != self.policy:
            self.query["policy"] = policy

    @cached_property
    def waiting(self) -> int | None:
        """The length of the review queue, or `None` if it cannot be read."""
        with suppress(AuditError, HTTPException):
            return sum(self.guard.audit.queue_size(policy=self.policy).values())
        return None

    @property
    def typed(self) -> list[tuple[str, str]]:
        """The submitted form fields, kept so that they survive an error or a new login."""
        fields = self.form.multi_items()
        return [(name, str(value)) for name, value in fields if name not in _LOGIN_FIELDS]

    @property
    def has_own_form(self) -> bool:
        """Whether the form comes from a page that this console gave to this session."""
        token = str(self.form.get("token", ""))
        return _is_same_origin(self.request) and _equal(token, self.visitor.token)

    def check_form(self) -> None:
        if not self.has_own_form:
            raise InputError(
                "this form was from an earlier session, so nothing is saved yet. "
                "Check it, and send it again"
            )

    def url(self, path: str, **query: object) -> str:
        """A link to a page of the console, about the same policy."""
        kept = self.query.get("policy")
        given = {"policy": kept if kept in self.guards else None} | query
        pairs = {key: value for key, value in given.items() if value not in (None, "")}
        return f"{self.root}{path}?{urlencode(pairs)}".removesuffix("?")

    def here(self, **changes: object) -> str:
        """A link to this page, with some of its query changed."""
        return self.url(self.path, **(self.query | changes))

    def page(self, template: str, status: int = 200, /, **context: Any) -> Response:
        html = self.site.templates.get_template(template).render(visit=self, **context)
        return self._with_cookie(HTMLResponse(html.encode(errors="replace"), status))

    def redirect(self, url: str, status: int = 303) -> Response:
        return self._with_cookie(RedirectResponse(url, status))

    def _with_cookie(self, response: Response) -> Response:
        visitor, request = self.visitor, self.request
        if visitor.is_new:
            response.set_cookie(
                COOKIE,
                self.site.signer(visitor.admitted).dumps([visitor.name, visitor.token]),
                max_age=SESSION_SECONDS,
                path=self.root or "/",
                # Behind a proxy that ends TLS, only the origin tells what the browser is using.
                secure=request.headers.get("origin", str(request.url)).startswith("https://"),
                httponly=True,
                samesite="lax",
            )
        return response


async def _anyone(request: Request) -> Visit:
    """Refuse a form from another origin, on every route.

    The route checks the form's token, so that it can hand back what was typed in an ended session.
    """
    if request.method == "POST":
        request.state.form = await request.form()
    if request.method == "POST" and not _is_same_origin(request):
        raise HTTPException(403, "This form did not come from the console. Nothing was changed.")
    return Visit(request)


_Anyone = Annotated[Visit, Depends(_anyone)]


async def _admitted(visit: _Anyone) -> Visit:
    if not visit.visitor.admitted:
        raise SignInFirst
    return visit


Admitted = Annotated[Visit, Depends(_admitted)]


@router.get("/login")
def login_form(visit: _Anyone, next: str | None = None) -> Response:
    return ask_for_key(visit, next)


@router.post("/login")
def login(
    visit: _Anyone,
    name: Annotated[str, Form(max_length=_LONGEST_NAME)] = "",
    key: Annotated[str, Form()] = "",
    resend: Annotated[bool, Form()] = False,
    next: str = "/",
) -> Response:
    if not visit.has_own_form:
        return ask_for_key(visit, next, 403, "This form had expired. Sign in again.")
    address = visit.request.client.host if visit.request.client else ""
    if seconds := visit.site.attempts.wait(address):
        problem = f"Too many wrong keys. Try again in {seconds} seconds."
        return ask_for_key(visit, next, 429, problem)
    if visit.site.admin_key is not None and not _equal(key.strip(), visit.site.admin_key.strip()):
        visit.site.attempts.failed(address)
        return ask_for_key(visit, next, 403, "That is not the admin key.")
    visit.visitor = _Visitor(admitted=True, name=name.strip() or _UNNAMED)
    if not _OWN_PAGE.fullmatch(next):
        return visit.redirect(visit.url("/"))
    # A 307 resends the form. Its CSRF token is stale, so the page shows it and saves nothing.
    return visit.redirect(visit.root + next, 307 if resend else 303)


@router.post("/logout")
def logout(visit: _Anyone) -> Response:
    if visit.visitor.admitted and not visit.has_own_form:
        raise HTTPException(403, "This page was from an earlier session. Sign out again.")
    visit.visitor = _Visitor(admitted=False)
    return visit.redirect(visit.url("/login"))


def ask_for_key(
    visit: Visit, next: str | None, status: int = 200, problem: str | None = None
) -> Response:
    return visit.page("login.html", status, next=next, problem=problem)


def _is_same_origin(request: Request) -> bool:
    """Check the request's origin. Ports of a host share cookies, so a token is not enough."""
    if site := request.headers.get("sec-fetch-site"):
        return site in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is None or origin.partition("://")[2] == request.headers.get("host")


def _equal(given: str, expected: str) -> bool:
    return hmac.compare_digest(_bytes(given), _bytes(expected))


def _bytes(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
