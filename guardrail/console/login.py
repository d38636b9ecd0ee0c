"""Signing in and out."""

import re
from typing import Annotated

from fastapi import APIRouter, Form, HTTPException
from starlette.responses import Response

from guardrail.console.access import Visitor
from guardrail.console.visit import OWN_FORM, Anyone

router = APIRouter()

_LONGEST_NAME = 80
_OWN_PAGE = re.compile(r"/(\w[\w/]*)?(\?[\w%+=&.~-]*)?", re.ASCII)


@router.get("/login")
def login_form(visit: Anyone) -> Response:
    return visit.page("login.html", name="", refused=False)


@router.post("/login", dependencies=OWN_FORM)
def login(
    visit: Anyone,
    name: Annotated[str, Form(max_length=_LONGEST_NAME)] = "",
    key: Annotated[str, Form()] = "",
    next: str = "/",
) -> Response:
    address = visit.request.client.host if visit.request.client else ""
    if seconds := visit.site.attempts.wait(address):
        raise HTTPException(429, f"Too many wrong keys. Try again in {seconds} seconds.")
    visitor = visit.site.access.sign_in(name.strip(), key)
    if visitor is None:
        visit.site.attempts.failed(address)
        return visit.page("login.html", 403, name=name, refused=True)
    return visit.redirect(visit.root + (next if _OWN_PAGE.fullmatch(next) else "/"), visitor)


@router.post("/logout", dependencies=OWN_FORM)
def logout(visit: Anyone) -> Response:
    return visit.redirect(visit.url("/login"), Visitor(admitted=False))
