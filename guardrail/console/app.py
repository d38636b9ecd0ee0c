"""Assemble the console: its pages, their security headers, and the page that shows an error."""

from collections.abc import Callable, Mapping
from functools import cache
from http import HTTPStatus
from urllib.parse import urlencode

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from guardrail.audit.review.labels import WHAT_IS_WRONG
from guardrail.base.errors import AuditError, GuardrailError
from guardrail.console import decisions, formats, overview, review, session, what_if
from guardrail.console.charts import PERIODS, SAMPLE
from guardrail.console.evidence import asked, assessed, shaded
from guardrail.console.overview import NOT_CHECKED
from guardrail.console.rendering import rendered
from guardrail.console.session import SignInFirst, Site, Visit
from guardrail.guard import Guard
from guardrail.inquiry import JUDGING
from guardrail.text.reading import read

_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


def create_console(
    policies: Callable[[], Mapping[str, Guard]],
    *,
    admin_key: str | None,
    refused_edits: Callable[[], Mapping[str, str]] = dict,
) -> FastAPI:
    """Create the web console as an ASGI application, to be mounted at any path.

    It needs the `server` extra. Its pages load nothing from other hosts, show HTML as text, and
    never fetch an image given by address. From 20,000 decisions, totals are cached briefly.

    ```python
    app.mount("/guard", create_console(lambda: {guard.policy.name: guard}, admin_key=key))
    ```

    Args:
        policies: Returns the guards by their policies' names. It is called for every request.
        admin_key: The key that people sign in with, the same on every replica. Ten wrong keys in
            a minute block an address for that minute. With None there is no login, and whoever
            can reach the console reads every draft.
        refused_edits: Returns, by a policy's name, why the latest edit of its file is not in force.

    Returns:
        The application.

    Raises:
        ValueError: `admin_key` is empty.
    """
    if admin_key is not None and not admin_key.strip():
        raise ValueError("admin_key is empty. Give a key, or None for a console open to all.")
    app = FastAPI(openapi_url=None)
    app.state.site = Site(policies, admin_key, _templates(), refused_edits)
    for module in (session, overview, decisions, review, what_if):
        app.include_router(module.router)
    app.mount("/static", StaticFiles(packages=[("guardrail.console", "static")]))
    app.add_exception_handler(SignInFirst, _to_login)
    for kind in (HTTPException, RequestValidationError, GuardrailError):
        app.add_exception_handler(kind, _explain)
    app.add_middleware(_with_safe_headers)
    return app


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("guardrail.console"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= formats.FILTERS | {"asked": asked, "shaded": shaded}
    templates.globals |= {"assessed": assessed, "read": read, "rendered": rendered}
    templates.globals |= {
        "ACTIONS": formats.ACTIONS,
        "EFFECTS": formats.EFFECTS,
        "JUDGING": JUDGING,
        "NOT_CHECKED": NOT_CHECKED,
        "PERIODS": PERIODS,
        "SAMPLE": SAMPLE,
        "WHAT_IS_WRONG": WHAT_IS_WRONG,
    }
    return templates


def _to_login(request: Request, _: Exception) -> Response:
    visit = Visit(request)
    wanted = f"{visit.path}?{urlencode(visit.query)}".removesuffix("?")
    if visit.typed and not visit.has_own_form:
        return session.ask_for_key(visit, wanted, 403)
    is_worth_keeping = request.method == "GET" and wanted != "/"
    return visit.redirect(visit.url("/login", next=wanted if is_worth_keeping else None))


def _explain(request: Request, error: Exception) -> Response:
    status, message = 400, str(error)
    match error:
        case HTTPException():
            status, message = error.status_code, error.detail
        case RequestValidationError():
            first = error.errors()[0]
            message = f"The value of {first['loc'][-1]} cannot be used. {first['msg']}."
        case AuditError():
            status = 503
    return Visit(request).page("problem.html", status, status=HTTPStatus(status), message=message)


def _with_safe_headers(app: ASGIApp) -> ASGIApp:
    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_safely(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                # Only static files have an etag. No draft may outlive its erasure in a cache.
                headers["cache-control"] = "no-cache" if "etag" in headers else "no-store"
            await send(message)

        await app(scope, receive, send_safely)

    return serve
