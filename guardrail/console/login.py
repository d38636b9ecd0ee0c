"""Signing in and out."""

import re
from typing import Annotated

from fastapi import APIRouter, Form, HTTPException
from starlette.responses import Response

from guardrail.console.access import Visitor
from guardrail.console.visit import OWN_FORM, Anyone, Visit

router = APIRouter()

_LONGEST_NAME = 80
_OWN_PAGE = re.compile(r"/(\w[\w/]*)?(\?[\w%+=&.~-]*)?", re.ASCII)


@router.get("/login")
def login_form(visit: Anyone, next: str | None = None) -> Response:
    return ask_for_key(visit, next)


@router.post("/login", dependencies=OWN_FORM)
def login(
    visit: Anyone,
    name: Annotated[str, Form(max_length=_LONGEST_NAME)] = "",
    key: Annotated[str, Form()] = "",
    resend: Annotated[bool, Form()] = False,
    next: str = "/",
) -> Response:
    if not visit.has_own_form:
        return ask_for_key(visit, next, 403, "This form had expired. Sign in again.")
    address = visit.request.client.host if visit.request.client else ""
    if seconds := visit.site.attempts.wait(address):
        return ask_for_key(
            visit, next, 429, f"Too many wrong keys. Try again in {seconds} seconds."
        )
    visitor = visit.site.access.sign_in(name.strip(), key)
    if visitor is None:
        visit.site.attempts.failed(address)
        return ask_for_key(visit, next, 403, "That is not the admin key.")
    if not _OWN_PAGE.fullmatch(next):
        return visit.redirect(visit.url("/"), visitor)
    # A 307 takes the fields along. Their token is void, so the page shows them and saves nothing.
    return visit.redirect(visit.root + next, visitor, 307 if resend else 303)


@router.post("/logout", dependencies=OWN_FORM)
def logout(visit: Anyone) -> Response:
    if visit.visitor.admitted and not visit.has_own_form:
        raise HTTPException(403, "This page was from an earlier session. Sign out again.")
    return visit.redirect(visit.url("/login"), Visitor(admitted=False))


def ask_for_key(
    visit: Visit, next: str | None, status: int = 200, problem: str | None = None
) -> Response:
    return visit.page("login.html", status, next=next, problem=problem)
