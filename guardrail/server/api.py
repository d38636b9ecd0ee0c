"""The routes that applications call."""

import time
from collections.abc import Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar
from uuid import uuid4

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from guardrail.audit import AuditLog, UnknownDecision
from guardrail.base.concurrency import in_thread
from guardrail.base.errors import ModelError, PolicyError
from guardrail.guard import Guard, RunKeywords
from guardrail.server import replies
from guardrail.server.admission import Endpoint
from guardrail.server.bodies import CheckBody, FeedbackBody, QuestionBody
from guardrail.server.errors import DECISION_HEADER, Rejected, UpstreamFailed, log
from guardrail.server.monitoring import GatewayMetrics
from guardrail.server.policies import Policies
from guardrail.server.protocols.chat import ChatBody
from guardrail.server.protocols.contract import Conversation
from guardrail.server.protocols.responses import ResponsesBody
from guardrail.server.streams import EventStream, Items
from guardrail.values.answer import Answer, Piece
from guardrail.values.request import Request

_Body = TypeVar("_Body", bound=QuestionBody)

_READ_ON_THE_LOOP = 50_000  # bytes


@dataclass
class Api:
    policies: Policies
    metrics: GatewayMetrics
    started: int = field(default_factory=lambda: int(time.time()))
    reasoning: replies.ReasoningMemory = field(default_factory=replies.ReasoningMemory)

    def routes(self) -> list[tuple[str, str, Endpoint]]:
        return [
            ("POST", "/v1/chat/completions", partial(self.answer, ChatBody)),
            ("POST", "/v1/responses", partial(self.answer, ResponsesBody)),
            ("POST", "/v1/check", self.check),
            ("GET", "/v1/models", self.models),
            ("GET", "/v1/models/{name:path}", self.model),
            ("GET", "/v1/decisions/{id}", self.outcome),
            ("POST", "/v1/decisions/{id}/feedback", self.feedback),
        ]

    async def answer(self, protocol: type[Conversation], _: HttpRequest, raw: bytes) -> Response:
        body, request = await _read(protocol, raw)
        guard = self.policies.choose(body.model)
        decision_id, presenter = uuid4().hex, replies.Presenter(request, guard.policy)
        items = self._items(guard, body, request, decision_id)
        first = await anext(items)  # so that a draft which fails at once gets its status
        if isinstance(first, Piece):
            model = guard.policy.model.name if guard.policy.model else guard.policy.name
            head = replies.ReplyHead.early(decision_id, model, first)
            headers = {DECISION_HEADER: decision_id}
        else:
            await items.aclose()
            completion = presenter.completion(first)
            if not body.stream:
                return replies.as_json(body.whole(completion), first.decision)
            head, headers = replies.ReplyHead.of(completion), replies.headers_of(first.decision)
        return EventStream(first, items, partial(body.events, head, presenter=presenter), headers)

    async def check(self, _: HttpRequest, raw: bytes) -> Response:
        body, request = await _read(CheckBody, raw)
        guard = self.policies.choose(body.model)
        with _as_http_errors(guard):
            result = await guard.run(request, given=Answer(body.answer), **self._keywords(body))
        return replies.as_json(result.decision, result.decision)

    async def models(self, _: HttpRequest, __: bytes) -> Response:
        listed = [self._describe(guard) for guard in self.policies.guards().values()]
        return replies.as_json({"object": "list", "data": listed})

    async def model(self, request: HttpRequest, _: bytes) -> Response:
        return replies.as_json(self._describe(self.policies.choose(request.path_params["name"])))

    async def outcome(self, request: HttpRequest, _: bytes) -> Response:
        _audit, outcome = await in_thread(self._find, request.path_params["id"])
        return replies.as_json(outcome)

    async def feedback(self, request: HttpRequest, raw: bytes) -> Response:
        body, id = FeedbackBody.read(raw), request.path_params["id"]
        audit, _ = await in_thread(self._find, id)
        await in_thread(partial(audit.feedback, id, body.correct, spans=body.spans, note=body.note))
        return replies.as_json({"decision_id": id, "correct": body.correct})

    async def _items(
        self, guard: Guard, body: Conversation, request: Request, decision_id: str
    ) -> Items:
        """Yield the pieces that may be streamed early, if any, and then the result."""
        scope = f"{guard.policy.name} {body.user}"
        restored = self.reasoning.restore(scope, request)
        keywords = self._keywords(body, decision_id)
        with _as_http_errors(guard):
            if body.stream and guard.streams:
                async with aclosing(guard.run_stream(restored, **keywords)) as items:
                    async for item in items:
                        if isinstance(item, Piece):
                            yield item
                        else:
                            result = item
            else:
                result = await guard.run(restored, **keywords)
        self.reasoning.keep(scope, request, result)
        yield result

    def _keywords(self, body: QuestionBody, decision_id: str | None = None) -> RunKeywords:
        user, tags, count = body.user, body.guardrail.tags, self.metrics.count
        return RunKeywords(user=user, tags=tags, decision_id=decision_id, on_decided=count)

    def _describe(self, guard: Guard) -> dict[str, Any]:
        name = guard.policy.name
        return {"id": name, "object": "model", "created": self.started, "owned_by": "guardrail"}

    def _find(self, id: str) -> tuple[AuditLog, object]:
        for audit in self.policies.logs():
            with suppress(UnknownDecision):
                return audit, audit.outcome(id)
        raise Rejected(404, "decision_not_found", "there is no decision with that id")


async def _read(kind: type[_Body], raw: bytes) -> tuple[_Body, Request]:
    def read() -> tuple[_Body, Request]:
        body = kind.read(raw)
        return body, body.request()

    return read() if len(raw) < _READ_ON_THE_LOOP else await in_thread(read)


@contextmanager
def _as_http_errors(guard: Guard) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise UpstreamFailed(error, was_retried=guard.policy.limits.retries > 0) from None
    except PolicyError as error:  # such as no model to judge. Its message says what to change.
        log.error("%s", error)
        raise Rejected(501, "policy_unusable", str(error), {"x-should-retry": "false"}) from None
