"""The routes that applications call."""

import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response

from guardrail.audit import AuditLog, UnknownDecision
from guardrail.base.concurrency import in_thread
from guardrail.base.errors import AuditError, ModelError
from guardrail.guard import Guard, Ruling
from guardrail.server import replies
from guardrail.server.admission import Endpoint
from guardrail.server.bodies import Check, Feedback, QuestionBody
from guardrail.server.errors import Rejected, UpstreamFailed
from guardrail.server.metrics import GatewayMetrics
from guardrail.server.policies import Policies
from guardrail.server.protocols.chat import Chat
from guardrail.server.protocols.contract import Conversation
from guardrail.server.protocols.responses import Responses
from guardrail.server.reasoning import ReasoningMemory
from guardrail.values import request as chat
from guardrail.values.answer import Answer

Asked = TypeVar("Asked", bound=QuestionBody)

_READ_ON_THE_LOOP = 20_000  # bytes


@dataclass
class Api:
    policies: Policies
    metrics: GatewayMetrics
    started: int = field(default_factory=lambda: int(time.time()))
    reasoning: ReasoningMemory = field(default_factory=ReasoningMemory)

    def routes(self) -> list[tuple[str, str, Endpoint]]:
        return [
            ("POST", "/v1/chat/completions", partial(self.answer, Chat)),
            ("POST", "/v1/responses", partial(self.answer, Responses)),
            ("POST", "/v1/check", self.check),
            ("GET", "/v1/models", self.models),
            ("GET", "/v1/models/{name:path}", self.model),
            ("GET", "/v1/decisions/{id}", self.outcome),
            ("POST", "/v1/decisions/{id}/feedback", self.feedback),
        ]

    async def answer(self, protocol: type[Conversation], _: Request, raw: bytes) -> Response:
        body, request = await _read(protocol, raw)
        guard = self.policies.choose(body.model)
        scope = f"{guard.policy.name} {body.user}"
        ruling = await self._run(guard, body, self.reasoning.restore(scope, request))
        self.reasoning.keep(scope, request, ruling)
        presenter = replies.Presenter(request)
        completion = presenter.completion(ruling)
        if not body.stream:
            return replies.as_json(body.whole(completion), ruling.decision)
        pieces = _at_once(completion["choices"][0]["message"], ruling)
        events = body.events(replies.Head.of(completion), pieces, presenter)
        return replies.as_stream(events, ruling.decision)

    async def check(self, _: Request, raw: bytes) -> Response:
        body, request = await _read(Check, raw)
        guard = self.policies.choose(body.model)
        ruling = await self._run(guard, body, request, Answer(body.answer))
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
        try:
            ruling = await guard.run(request, given=given, user=body.user, tags=body.guardrail.tags)
        except ModelError as error:
            if error.decision_id:
                with suppress(AuditError, UnknownDecision):
                    entry = await in_thread(guard.audit.get, error.decision_id)
                    self.metrics.count_calls(entry.decision)
            raise UpstreamFailed(error, was_retried=guard.policy.limits.retries > 0) from None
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


async def _read(kind: type[Asked], raw: bytes) -> tuple[Asked, chat.Request]:
    def read() -> tuple[Asked, chat.Request]:
        body = kind.read(raw)
        return body, body.request()

    return read() if len(raw) < _READ_ON_THE_LOOP else await in_thread(read)


async def _at_once(message: chat.Message, ruling: Ruling) -> AsyncIterator[str | Ruling]:
    """The decision is made before the first byte, so the text is one piece."""
    if isinstance(text := message.get("content"), str) and text and not message.get("refusal"):
        yield text
    yield ruling
