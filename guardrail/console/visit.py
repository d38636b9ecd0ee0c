"""One request to the console: whose it is, which policy it is about, and how it is answered."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import Depends, Form, HTTPException, Request
from jinja2 import Environment
from starlette.responses import HTMLResponse, RedirectResponse, Response

from guardrail.base.attempts import Attempts
from guardrail.base.errors import AuditError, unknown
from guardrail.console.access import Access, Visitor
from guardrail.console.recent import Recent
from guardrail.guard import Guard


@dataclass(frozen=True)
class Site:
    policies: Callable[[], Mapping[str, Guard]]
    access: Access
    templates: Environment
    recent: Recent = field(default_factory=Recent)
    attempts: Attempts = field(default_factory=Attempts)


class SignInFirst(Exception):
    """The page is not for strangers."""


class Visit:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.site: Site = request.app.state.site
        self.visitor = self.site.access.visitor(request)
        self.root: str = request.scope.get("root_path", "")
        self.path = request.url.path.removeprefix(self.root)
        self.query = {key: value for key, value in request.query_params.items() if value}

    @cached_property
    def guards(self) -> Mapping[str, Guard]:
        """Read once, so that a reload cannot change the policy halfway down a page."""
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

    @cached_property
    def waiting(self) -> int | None:
        """The length of the review queue. A page that has all else is worth showing without it."""
        with suppress(AuditError, HTTPException):
            return sum(self.guard.audit.queue_size().values())
        return None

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
        response = HTMLResponse(html.encode(errors="replace"), status)
        if self.visitor.is_new:
            self.site.access.remember(self.visitor, self.request, response)
        return response

    def redirect(self, url: str, as_visitor: Visitor | None = None) -> Response:
        response = RedirectResponse(url, 303)
        if as_visitor:
            self.site.access.remember(as_visitor, self.request, response)
        return response


async def _anyone(request: Request) -> Visit:
    return Visit(request)


Anyone = Annotated[Visit, Depends(_anyone)]


async def _admitted(visit: Anyone) -> Visit:
    if not visit.visitor.admitted:
        raise SignInFirst
    return visit


Admitted = Annotated[Visit, Depends(_admitted)]


async def _own_form(visit: Anyone, token: Annotated[str, Form()] = "") -> None:
    if not visit.visitor.sent(visit.request, token):
        raise HTTPException(
            403,
            "This form has expired, or it did not come from the console. Nothing was changed. "
            "Go back, reload the page and send it again.",
        )


OWN_FORM = [Depends(_own_form)]
"""The dependencies of every route that takes a form."""
