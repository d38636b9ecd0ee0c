"""What an operator sees of the gateway: Prometheus metrics, and a line of JSON for each request.

Neither holds a question, an answer or a path that a client wrote. A gateway has its own registry.
"""

import json
import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.datastructures import Headers
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from guardrail.audit import ErrorBound
from guardrail.pipeline.backlog import outcomes
from guardrail.server.errors import ACTION_HEADER, DECISION_HEADER
from guardrail.values.decision import Decision

_SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
_FAILED_DRAFT = ("There is no draft", "The draft broke off")

request_log = logging.getLogger("guardrail.server.requests")


class GatewayMetrics(Collector):
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.bounds: Sequence[ErrorBound] = ()
        ProcessCollector(registry=registry)
        registry.register(self)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"guardrail_{name}", meaning, labels, registry=registry)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"guardrail_{name}", meaning, registry=registry)

        self.responses = counter("responses", "Responses of the API.", "status")
        self._decisions = counter("decisions", "Decisions.", "policy", "action")
        self._failed = counter("failed_checks", "Checks that could not be made.", "policy")
        self._unchecked = counter(
            "unchecked", "Requests for which no check was tried.", "policy", "cause"
        )
        self._removed = counter("removed_characters", "Characters cut or replaced.", "policy")
        self._replaced = counter("replaced_characters", "Those that revise replaced.", "policy")
        self._retried = counter(
            "retried_tool_calls", "Turns whose doubted call was sent back.", "policy", "action"
        )
        self._calls = counter("upstream_calls", "Drafts, probes, judging and retries.", "policy")
        self._tokens = counter("tokens", "Tokens of all upstream calls.", "policy", "kind")
        self._cost = counter("cost", "In the currency of the policy's prices.", "policy", "part")
        self._seconds = Histogram(
            "guardrail_decision_seconds",
            "The time to draft and check.",
            ["policy"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.in_flight = gauge("requests_in_flight", "API requests in progress.")
        self.pending = gauge("pending_checks", "Checks that monitors have yet to make.")
        self.broken_edits = gauge(
            "broken_policy_edits",
            "Policies whose file does not load, so that an older revision is in force.",
        )

    def collect(self) -> Iterator[Metric]:
        """Give Prometheus the figures that the audit log and the backlog keep."""
        yield GaugeMetricFamily(
            "guardrail_waiting_outcomes", "Outcomes kept until the database is back.", outcomes.kept
        )
        yield CounterMetricFamily(
            "guardrail_lost_outcomes", "Outcomes that were never written.", outcomes.lost
        )
        names = ["policy", "model"]
        meaning = "With 90% confidence, the largest share of served answers that is wrong."
        at_most = GaugeMetricFamily("guardrail_error_bound", meaning, labels=names)
        checks = GaugeMetricFamily(
            "guardrail_spot_checks", "What that bound rests on.", labels=[*names, "state"]
        )
        for bound in self.bounds:
            at_most.add_metric([bound.policy, bound.model], bound.at_most)
            for state in ("labelled", "wrong", "skipped", "waiting"):
                checks.add_metric([bound.policy, bound.model, state], getattr(bound, state))
        yield from (at_most, checks)

    def count(self, decision: Decision) -> None:
        """Update the metrics for a logged decision. This is thread-safe."""
        policy = decision.policy
        self._count_spending(decision)
        if decision.unchecked:
            self._unchecked.labels(policy, decision.unchecked).inc()
        if decision.reason.startswith(_FAILED_DRAFT) or decision.unchecked not in (None, "skipped"):
            return  # no rule chose its action
        self._decisions.labels(policy, decision.action).inc()
        self._failed.labels(policy).inc(decision.error is not None)
        self._removed.labels(policy).inc(sum(end - start for start, end in decision.removed))
        self._replaced.labels(policy).inc(sum(end - start for start, end in decision.replaced))
        if decision.retried:
            self._retried.labels(policy, decision.action).inc()
        self._seconds.labels(policy).observe(decision.timings.total_ms / 1000)

    def _count_spending(self, decision: Decision) -> None:
        policy, usage = decision.policy, decision.usage
        self._calls.labels(policy).inc(decision.calls)
        self._tokens.labels(policy, "input").inc(max(usage.input_tokens, 0))
        self._tokens.labels(policy, "cached").inc(max(usage.cached_tokens, 0))
        self._tokens.labels(policy, "cache_write").inc(max(usage.cache_write_tokens, 0))
        self._tokens.labels(policy, "output").inc(max(usage.output_tokens, 0))
        if cost := decision.cost:
            self._cost.labels(policy, "draft").inc(max(cost.draft, 0))
            self._cost.labels(policy, "checks").inc(max(cost.checks, 0))


@dataclass
class RequestLog:
    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not request_log.isEnabledFor(logging.INFO):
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
            line = {
                "method": scope["method"],
                "route": route,
                "status": start["status"],
                "ms": round(1000 * (time.perf_counter() - began), 1),
                "client": (scope.get("client") or [None])[0],
                "decision_id": headers.get(DECISION_HEADER),
                "action": headers.get(ACTION_HEADER),
                "event": "request",
                "timestamp": datetime.now(UTC).isoformat().replace("+00:00", "Z"),
            }
            line |= scope.get("state", {}).get("ending", {})  # a stream's own status and action
            request_log.info(json.dumps(line))


def _route(scope: Scope) -> str | None:
    routes = scope["app"].routes
    return next((route.path for route in routes if route.matches(scope)[0] != Match.NONE), None)
