"""The routes that applications call."""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from guardrail.audit import AuditLog, UnknownDecision
from guardrail.base.concurrency import in_thread
from guardrail.guard import Guard, Ruling
from guardrail.server import replies
from guardrail.server.admission import Endpoint
from guardrail.server.bodies import Chat, Check, Feedback, QuestionBody
from guardrail.server.errors import Rejected
from guardrail.server.metrics import GatewayMetrics
from guardrail.server.policies import Policies
from guardrail.values import request as chat
from guardrail.values.answer import Answer


@dataclass
class Api:
    policies: Policies
    metrics: GatewayMetrics
    started: int = field(default_factory=lambda: int(time.time()))

    def routes(self) -> list[tuple[str, str, Endpoint]]:
        return [
            ("POST", "/v1/chat/completions", self.complete),
            ("POST", "/v1/check", self.check),
            ("GET", "/v1/models", self.models),
            ("GET", "/v1/models/{name:path}", self.model),
            ("GET", "/v1/decisions/{id}", self.outcome),
            ("POST", "/v1/decisions/{id}/feedback", self.feedback),
        ]

    async def complete(self, _: Request, raw: bytes) -> Response:
        body = Chat.read(raw)
        guard, request = self.policies.choose(body.model), body.request()
        ruling = await self._run(guard, body, request)
        whole = replies.completion(ruling, request)
        if not body.stream:
            return replies.as_json(whole, ruling.decision)
        options = body.stream_options
        return replies.as_stream(whole, include_usage=bool(options and options.include_usage))

    async def check(self, _: Request, raw: bytes) -> Response:
        body = Check.read(raw)
        guard = self.policies.choose(body.model)
        ruling = await self._run(guard, body, body.request(), Answer(body.answer))
        return replies.as_json(ruling.decision, ruling.decision)

    async def models(self, _: Request, __: bytes) -> Response:
        listed = [self._describe(guard) for guard in self.policies.guards().values()]
        return replies.as_json({"object": "list", "data": listed})

    async def model(self, request: Request, _: bytes) -> Response:
        return replies.as_json(self._describe(self.policies.choose(request.path_params["name"])))

    async def outcome(self, request: Request, _: bytes) -> Response:
        _log, outcome = await in_thread(self._find, request.path_params["id"])
        return replies.as_json(outcome)

    async def feedback(self, request: Request, raw: bytes) -> Response:
        body, id = Feedback.read(raw), request.path_params["id"]
        log, _ = await in_thread(self._find, id)
        await in_thread(lambda: log.feedback(id, correct=body.correct, note=body.note))
        return replies.as_json({"decision_id": id, "correct": body.correct})

    async def _run(
        self, guard: Guard, body: QuestionBody, request: chat.Request, given: Answer | None = None
    ) -> Ruling:
        ruling = await guard.run(request, given=given, user=body.user, tags=body.guardrail.tags)
        self.metrics.count(ruling.decision)
        return ruling

    def _describe(self, guard: Guard) -> dict[str, Any]:
        name = guard.policy.name
        return {"id": name, "object": "model", "created": self.started, "owned_by": "guardrail"}

    def _find(self, id: str) -> tuple[AuditLog, object]:
        for log in self.policies.logs():
            with suppress(UnknownDecision):
                return log, log.outcome(id)
        raise Rejected(404, "decision_not_found", "there is no decision with that id")
