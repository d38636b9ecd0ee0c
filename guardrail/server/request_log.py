"""One line of JSON for each request. It holds no text: not even the path, which a client wrote."""

import logging
import time
from dataclasses import dataclass

import structlog
from starlette.datastructures import Headers
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from guardrail.server.errors import ACTION_HEADER, DECISION_HEADER

lines = logging.getLogger("guardrail.server.requests")

_logger = structlog.wrap_logger(
    lines,
    processors=[structlog.processors.TimeStamper("iso"), structlog.processors.JSONRenderer()],
    wrapper_class=structlog.stdlib.BoundLogger,
).bind()


@dataclass
class RequestLog:
    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not lines.isEnabledFor(logging.INFO):
            return await self.app(scope, receive, send)
        began, route = time.perf_counter(), _route(scope)
        start: Message = {"status": 500, "headers": []}

        async def noting(message: Message) -> None:
            if message["type"] == "http.response.start":
                start.update(message)
            await send(message)

        try:
            return await self.app(scope, receive, noting)
        finally:
            headers = Headers(scope=start)
            ending = {"status": start["status"], "action": headers.get(ACTION_HEADER)}
            ending |= scope.get("state", {}).get("ending", {})  # a stream knows these only now
            _logger.info(
                "request",
                method=scope["method"],
                route=route,
                status=ending["status"],
                ms=round(1000 * (time.perf_counter() - began), 1),
                client=(scope.get("client") or [None])[0],
                decision_id=headers.get(DECISION_HEADER),
                action=ending["action"],
            )


def _route(scope: Scope) -> str | None:
    routes = scope["app"].routes
    return next((route.path for route in routes if route.matches(scope)[0] != Match.NONE), None)
