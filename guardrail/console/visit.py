"""One request to the console: whose it is, which policy it is about, and how it is answered."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import Depends, HTTPException, Request
from jinja2 import Environment
from starlette.datastructures import FormData
from starlette.responses import HTMLResponse, RedirectResponse, Response

from guardrail.base.attempts import Attempts
from guardrail.base.errors import AuditError, InputError, unknown
from guardrail.console.access import Access, Visitor, is_same_origin
from guardrail.console.recent import Recent
from guardrail.guard import Guard

_OF_THE_LOGIN = ("token", "name", "key", "resend")


@dataclass(frozen=True)
class Site:
    policies: Callable[[], Mapping[str, Guard]]
    access: Access
    templates: Environment
    refused_edits: Callable[[], Mapping[str, str]]
    recent: Recent = field(default_factory=Recent)
    attempts: Attempts = field(default_factory=Attempts)


class SignInFirst(Exception):
    """The page is not for strangers."""


class Visit:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.site: Site = request.app.state.site
        self.visitor: Visitor = self.site.access.visitor(request)
        self.root: str = request.scope.get("root_path", "")
        self.path = request.url.path.removeprefix(self.root)
        self.query = {key: value for key, value in request.query_params.items() if value}
        self.form: FormData = getattr(request.state, "form", FormData())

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

    def turn_to(self, policy: str) -> None:
        if policy != self.policy:
            self.query["policy"] = policy

    @cached_property
    def waiting(self) -> int | None:
        """The length of the review queue. A page that has all else is worth showing without it."""
        with suppress(AuditError, HTTPException):
            return sum(self.guard.audit.queue_size(policy=self.policy).values())
        return None

    @property
    def typed(self) -> list[tuple[str, str]]:
        """The fields of the form that was sent, which must outlast a failure or a new login."""
        fields = self.form.multi_items()
        return [(name, str(value)) for name, value in fields if name not in _OF_THE_LOGIN]

    @property
    def has_own_form(self) -> bool:
        """Whether the form comes from a page that this console gave to this session."""
        return self.visitor.sent(self.request, str(self.form.get("token", "")))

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
        response = HTMLResponse(html.encode(errors="replace"), status)
        if self.visitor.is_new:
            self.site.access.remember(self.visitor, self.request, response)
        return response

    def redirect(self, url: str, as_visitor: Visitor | None = None, status: int = 303) -> Response:
        response = RedirectResponse(url, status)
        if as_visitor or self.visitor.is_new:
            self.site.access.remember(as_visitor or self.visitor, self.request, response)
        return response


async def _anyone(request: Request) -> Visit:
    if request.method == "POST":
        request.state.form = await request.form()
    return Visit(request)


Anyone = Annotated[Visit, Depends(_anyone)]


async def _admitted(visit: Anyone) -> Visit:
    if not visit.visitor.admitted:
        raise SignInFirst
    return visit


Admitted = Annotated[Visit, Depends(_admitted)]


async def _from_here(visit: Anyone) -> None:
    if not is_same_origin(visit.request):
        raise HTTPException(403, "This form did not come from the console. Nothing was changed.")


OWN_FORM = [Depends(_from_here)]
"""The dependencies of every route that takes a form. The route itself calls `Visit.check_form`,
so that it can hand back what was typed in a session that has ended."""
