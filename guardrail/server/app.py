"""Assemble the gateway: the API, the console, health, metrics and background work."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from fastapi import FastAPI
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.routing import Route

from guardrail.audit import AuditLog, Filter
from guardrail.base.concurrency import in_thread
from guardrail.base.errors import GuardrailError
from guardrail.server.admission import ADMIN_KEY, Admission, Keys, LocalOnly
from guardrail.server.api import Api
from guardrail.server.errors import Rejected, error_response, log, loggable
from guardrail.server.monitoring import GatewayMetrics, RequestLog
from guardrail.server.policies import Policies, Servable

_CONSOLE_BODY_BYTES = 1_000_000
_WEBHOOK_SECONDS = 2
_HEALTH_SECONDS = 5
_BOUND_SECONDS = 30


def create_app(
    *policies: Servable,
    max_body_bytes: int = 32_000_000,
    max_in_flight: int = 256,
    trust_clients: bool = False,
) -> FastAPI:
    """Create the gateway, with its console, as an ASGI application.

    It needs the `server` extra. Applications' keys are read from `GUARDRAIL_API_KEYS`, and the
    console's from `GUARDRAIL_ADMIN_KEY`. Without the former, only localhost is served. Each
    request is logged at INFO to the logger `guardrail.server.requests`, with its method, route,
    status, ms, client, decision_id and action.

    Where the gateway translates `/v1/responses`, an id is `resp_` plus the decision's id, and
    `store`, `metadata`, `truncation`, `max_tool_calls`, `stream_options`, `reasoning.summary` and
    `include` (except for log-probabilities) are accepted with no effect.

    Args:
        *policies: Policy files or presets, which are reloaded when edited, or ready guards,
            which are not. Give a preset's guard a `model`, or `/v1/check` has no judge and
            answers 501.
        max_body_bytes: The largest request body. A larger one gets status 413.
        max_in_flight: The most API requests served at once. Further ones get status 429.
        trust_clients: Whether a request may use the upstream's key and network for more than an
            answer: an image's address, a `file_id`, hosted tools, or responses stored there.

    Returns:
        The application, for an ASGI server such as uvicorn.

    Raises:
        PolicyError: There is no policy, one does not load, a file names no model, or two
            policies have the same name.
        InputError: The keys in the environment cannot be used.
    """
    keys = Keys.from_environment()
    return Gateway(Policies(policies), keys, max_body_bytes, max_in_flight, trust_clients).app()


@dataclass
class Gateway:
    policies: Policies
    keys: Keys
    max_body_bytes: int
    max_in_flight: int
    trust_clients: bool = False
    metrics: GatewayMetrics = field(default_factory=GatewayMetrics)
    _ping: asyncio.Task[bool] | None = None
    _bounding: asyncio.Task[None] | None = None
    _bounded_at: float = -math.inf

    def __post_init__(self) -> None:
        self._gate = Admission(self.keys, self.metrics, self.max_body_bytes, self.max_in_flight)

    def app(self) -> FastAPI:
        app = FastAPI(
            openapi_url=None,
            lifespan=self._lifespan,
            exception_handlers={HTTPException: _handle_http_error},
            # FastAPI continues an incoming trace. Its log events would quote exceptions.
            telemetry={"logs": False, "operation_spans": False},
        )
        for method, path, endpoint in Api(self.policies, self.metrics, self.trust_clients).routes():
            app.routes.append(Route(path, self._gate.wrap(endpoint), methods=[method]))
        app.add_route("/healthz", self._health)
        app.add_route("/metrics", self._scrape)
        app.add_route("/", _to_console)
        if self.keys.allow_console:
            from guardrail.console import create_console

            console = create_console(
                self.policies.guards,
                admin_key=self.keys.admin,
                refused_edits=self.policies.refused_edits,
            )
            app.mount("/console", RequestBodyLimitMiddleware(console, _CONSOLE_BODY_BYTES))
        else:
            app.add_route("/console{rest:path}", _no_console, ["GET", "POST"])
        if not self.keys.applications:
            app.add_middleware(LocalOnly)
        app.add_middleware(RequestLog)
        return app

    @asynccontextmanager
    async def _lifespan(self, _: FastAPI) -> AsyncIterator[None]:
        await self.policies.prepare()
        await self._logs_are_up()  # migrates, or says early what is wrong
        tasks = [asyncio.create_task(c) for c in (self.policies.watch(), self._send_webhooks())]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await self.policies.finish_checks()

    async def _health(self, request: Request) -> Response:
        """Report health. A bad policy edit only degrades it; an unwritable audit log gives 503."""
        served = self.policies.served
        status = "degraded" if any(each.error for each in served) else "ok"
        if not await self._logs_are_up():
            status = "unavailable"
        report: dict[str, object] = {"status": status}
        if self._gate.admit(request):
            report["policies"] = {each.guard.policy.name: {"error": each.error} for each in served}
        return JSONResponse(report, 503 if status == "unavailable" else 200)

    async def _logs_are_up(self) -> bool:
        """Ping the audit logs. Callers share one ping, so they cannot overload the database."""
        if self._ping is None or self._ping.done():
            self._ping = asyncio.create_task(_can_write(self.policies.logs()))
        ping = self._ping
        await asyncio.wait([ping], timeout=_HEALTH_SECONDS)
        return ping.done() and ping.result()

    async def _scrape(self, request: Request) -> Response:
        self._gate.require(request)
        if self._bounding is None or self._bounding.done():
            self._bounding = asyncio.create_task(in_thread(self._read_bounds))
        await asyncio.wait([self._bounding], timeout=1)  # an outage must not stop the other metrics
        self.metrics.broken_edits.set(sum(bool(each.error) for each in self.policies.served))
        self.metrics.pending.set(self.policies.pending)
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(self.metrics.registry), headers={"content-type": media_type})

    def _read_bounds(self) -> None:
        """Renew the error bounds, unless they are recent. That reads every spot check."""
        if time.monotonic() - self._bounded_at < _BOUND_SECONDS:
            return
        self._bounded_at = time.monotonic()
        try:
            self.metrics.bounds = [
                bound
                for name, guard in self.policies.guards().items()
                for bound in guard.audit.bounds(Filter(policy=name), revision=guard.revision)
            ]
        except GuardrailError as error:
            log.error("the error bounds could not be renewed: %s", error)

    async def _send_webhooks(self) -> None:
        while True:
            await asyncio.sleep(_WEBHOOK_SECONDS)
            guards = self.policies.guards().values()
            for audit in {guard.audit for guard in guards if guard.policy.review.webhook}:
                try:
                    errors = (await in_thread(audit.deliver)).errors
                except Exception as error:  # log it, and go on to the next round
                    errors = (loggable(error),)
                for cause in errors:
                    log.error("a webhook was not delivered, and will be tried again: %s", cause)


async def _can_write(logs: Iterable[AuditLog]) -> bool:
    try:
        for audit in logs:
            await in_thread(audit.ping)
            await audit.ready(fresh=True)
    except GuardrailError as error:
        log.error("%s", error)
        return False
    return True


async def _handle_http_error(request: Request, error: Exception) -> Response:
    return error_response(error, request.scope)


async def _to_console(_: Request) -> Response:
    return RedirectResponse("console/")


async def _no_console(_: Request) -> Response:
    raise Rejected(404, "console_off", f"the console is off until {ADMIN_KEY} is set")
