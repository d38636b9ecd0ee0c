"""The routes that applications call."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar
from uuid import uuid4

from cachetools import LRUCache
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from guardrail.audit import AuditLog, UnknownDecision
from guardrail.base.concurrency import in_thread, in_thread_if_long
from guardrail.base.errors import InputError, ModelError, PolicyError
from guardrail.guard import Guard, RunKeywords
from guardrail.pipeline.drafting import PATIENCE
from guardrail.server import replies
from guardrail.server.admission import Endpoint
from guardrail.server.bodies import Body, CheckBody, EmbeddingsBody, FeedbackBody, QuestionBody
from guardrail.server.errors import DECISION_HEADER, Rejected, UpstreamFailed, log
from guardrail.server.monitoring import GatewayMetrics
from guardrail.server.policies import Policies
from guardrail.server.protocols.chat import ChatBody
from guardrail.server.protocols.contract import Conversation
from guardrail.server.protocols.messages import AnthropicBody, CountBody, estimate_tokens
from guardrail.server.protocols.responses import ResponsesBody
from guardrail.server.reasoning import LastDraft, ReasoningMemory
from guardrail.server.relay import Relay, embed, monitored_request, relaying
from guardrail.server.streams import EventStream, Items
from guardrail.values.answer import Answer, Piece
from guardrail.values.model import Relaying
from guardrail.values.request import Request

_Body = TypeVar("_Body", bound=Body)

_MOST_IDS = 200_000


@dataclass
class Api:
    policies: Policies
    metrics: GatewayMetrics
    trust_clients: bool = False
    started: int = field(default_factory=lambda: int(time.time()))
    reasoning: ReasoningMemory = field(default_factory=ReasoningMemory)
    issued: LRUCache[str, None] = field(default_factory=lambda: LRUCache(_MOST_IDS))
    """The ids of the latest responses and items that a monitor relayed, and clients may name."""

    def routes(self) -> list[tuple[str, str, Endpoint]]:
        protocols: list[type[Conversation]] = [ChatBody, ResponsesBody, AnthropicBody]
        return [
            *(("POST", f"/v1/{each.route}", partial(self.answer, each)) for each in protocols),
            ("POST", "/v1/messages/count_tokens", self.count_tokens),
            ("POST", "/v1/embeddings", self.embeddings),
            ("POST", "/v1/check", self.check),
            ("GET", "/v1/models", self.models),
            ("GET", "/v1/models/{name:path}", self.model),
            ("GET", "/v1/decisions/{id}", self.outcome),
            ("POST", "/v1/decisions/{id}/feedback", self.feedback),
        ]

    async def answer(self, protocol: type[Conversation], http: HttpRequest, raw: bytes) -> Response:
        body = await _read(protocol, raw)
        guard, decision_id, relay = self.policies.choose(body.model), uuid4().hex, None
        if model := relaying(guard, body):
            request, is_unchanged = await in_thread(monitored_request, guard.policy, body)
            await self._check_trust(body.borrowed(request, self.issued), len(raw))
            if is_unchanged:
                relay = Relay(model, body, http.headers, self.issued)
                guard = guard.using(relay)
        else:
            request = await self._request(body, guard.policy.longest_prompt, len(raw))
        request = body.fitted(request, getattr(guard.model, "routes", ()), http.headers)
        items = self._items(guard, body, request, decision_id)
        try:
            first = await anext(items)  # so that a draft which fails at once gets its status
        except UpstreamFailed as failure:
            if relay and (response := relay.failure(failure)):
                return response
            raise
        if not isinstance(first, Piece):
            await items.aclose()
        if relay and relay.response:
            return relay.reply(first, items, decision_id)
        presenter = replies.Presenter(request, guard.policy, body.places)
        if isinstance(first, Piece):
            head = replies.ReplyHead.early(decision_id, getattr(guard.model, "name", ""), first)
            headers = {DECISION_HEADER: decision_id}
        else:
            completion = presenter.completion(first)
            if not body.stream:
                return replies.as_json(body.whole(completion), first.decision)
            head, headers = replies.ReplyHead.of(completion), replies.headers_of(first.decision)
        return EventStream(first, items, partial(body.events, head, presenter=presenter), headers)

    async def count_tokens(self, http: HttpRequest, raw: bytes) -> Response:
        """Count a request's input tokens. Nothing is drafted, checked or logged."""
        body = await _read(CountBody, raw)
        guard = self.policies.choose(body.model)
        request = await self._request(body, guard.policy.longest_prompt, len(raw))
        request = body.fitted(request, getattr(guard.model, "routes", ()), http.headers)
        request = self.reasoning.restore(_scope(guard, body), request)
        if count := getattr(guard.model, "count_tokens", None):
            async with _calling(guard.policy.deadline_seconds):
                return replies.as_json({"input_tokens": await count(request)})
        tokens = await in_thread_if_long(len(raw), partial(estimate_tokens, request))
        return replies.as_json({"input_tokens": tokens, "guardrail": {"estimated": True}})

    async def embeddings(self, _: HttpRequest, raw: bytes) -> Response:
        body = await _read(EmbeddingsBody, raw)
        await self._check_trust(body.borrowed(), len(raw))
        async with _calling(PATIENCE):
            return await embed(self.policies.embedder(body.model), body)

    async def check(self, _: HttpRequest, raw: bytes) -> Response:
        body = await _read(CheckBody, raw)
        guard = self.policies.choose(body.model)
        request = await self._request(body, guard.policy.limits.prompt_chars, len(raw))
        with _as_http_errors(guard):
            result = await guard.run(request, given=Answer(body.answer), **self._keywords(body))
        return replies.as_json(result.decision, result.decision)

    async def models(self, _: HttpRequest, __: bytes) -> Response:
        listed = list(map(self._describe, self.policies.guards()))
        return replies.as_json({"object": "list", "data": listed, "has_more": False})

    async def model(self, request: HttpRequest, _: bytes) -> Response:
        if (name := request.path_params["name"]) not in self.policies.guards():
            self.policies.choose(name)
        return replies.as_json(self._describe(name))

    async def outcome(self, request: HttpRequest, _: bytes) -> Response:
        _audit, outcome = await in_thread(self._find, request.path_params["id"])
        return replies.as_json(outcome)

    async def feedback(self, request: HttpRequest, raw: bytes) -> Response:
        body, id = FeedbackBody.read(raw), request.path_params["id"]
        audit, _ = await in_thread(self._find, id)
        await in_thread(partial(audit.feedback, id, body.correct, spans=body.spans, note=body.note))
        return replies.as_json({"decision_id": id, "correct": body.correct})

    async def _request(self, body: QuestionBody, max_chars: int, size: int) -> Request:
        request = await in_thread_if_long(size // 2, partial(body.request, max_chars))
        await self._check_trust(body.borrowed(request, self.issued), size)
        return request

    async def _check_trust(self, found: Iterator[str], size: int) -> None:
        found = iter(()) if self.trust_clients else found
        if borrowed := await in_thread_if_long(size // 2, partial(next, found, None)):
            raise InputError(
                f"{borrowed} would lend out the upstream's key or network. The gateway takes no "
                "address, stored data or hosted tool, unless it runs with --trust-clients."
            )

    async def _items(
        self, guard: Guard, body: Conversation, request: Request, decision_id: str
    ) -> Items:
        """Yield the pieces that may be streamed early, if any, and then the result."""
        scope, drafts = _scope(guard, body), LastDraft(guard.model)
        if request.params.get("tools") and isinstance(guard.model, Relaying):
            guard = guard.using(drafts)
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
        self.reasoning.keep(scope, request, drafts.behind(result.answer))
        yield result

    def _keywords(self, body: QuestionBody, decision_id: str | None = None) -> RunKeywords:
        user, tags, count = body.user, body.guardrail.tags, self.metrics.count
        return RunKeywords(user=user, tags=tags, decision_id=decision_id, on_decided=count)

    def _describe(self, name: str) -> dict[str, Any]:
        """Describe a model, with the fields of OpenAI's API and then those of Anthropic's."""
        started = datetime.fromtimestamp(self.started, UTC)
        fields = {"id": name, "object": "model", "created": self.started, "owned_by": "guardrail"}
        return fields | {"type": "model", "display_name": name, "created_at": started}

    def _find(self, id: str) -> tuple[AuditLog, object]:
        for audit in self.policies.logs():
            with suppress(UnknownDecision):
                return audit, audit.outcome(id)
        raise Rejected(404, "decision_not_found", "there is no decision with that id")


def _scope(guard: Guard, body: Conversation) -> str:
    """Say whose conversation this is, so that nobody gets another's reasoning."""
    return f"{guard.policy.name} {guard.model and guard.model.name} {body.user}"


async def _read(kind: type[_Body], raw: bytes) -> _Body:
    return await in_thread_if_long(len(raw) // 2, partial(kind.read, raw))


@asynccontextmanager
async def _calling(seconds: float) -> AsyncIterator[None]:
    """Limit the time of a call that no guard makes, and leave any retry to the client."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise Rejected(504, "upstream_error", f"no reply came within {seconds:g} s") from None
    except ModelError as error:
        raise UpstreamFailed(error, was_retried=False) from None


@contextmanager
def _as_http_errors(guard: Guard) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise UpstreamFailed(error, was_retried=guard.policy.limits.retries > 0) from None
    except PolicyError as error:  # such as no model to judge. Its message says what to change.
        log.error("%s", error)
        raise Rejected(501, "policy_unusable", str(error), {"x-should-retry": "false"}) from None
