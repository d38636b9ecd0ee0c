"""Monitor mode: forward a request as it came, and return the upstream's own reply.

The guard still logs the request and checks the answer. It asks a `Relay` for the draft, which posts
the client's body in place of one that an adapter would write.
"""

import json
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, MutableMapping
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import httpx2
from starlette.responses import Response

from guardrail.base.concurrency import in_thread_if_long
from guardrail.base.errors import InputError, ModelError
from guardrail.guard import Guard, GuardResult
from guardrail.policy import Policy
from guardrail.server.bodies import EmbeddingsBody
from guardrail.server.errors import DECISION_HEADER, Rejected, UpstreamFailed
from guardrail.server.protocols.contract import Conversation, Pieces
from guardrail.server.replies import Json, as_json, frame, headers_of, pick
from guardrail.server.streams import EventStream, Items
from guardrail.values.answer import Answer, Piece
from guardrail.values.model import Relaying
from guardrail.values.request import Request
from guardrail.values.sources import readable

_Reply: TypeAlias = bytes | list[Json]
"""A whole body, or the events of a stream."""

_HEADERS = (
    *("content-type", "retry-after", "x-should-retry"),
    *("x-request-id", "request-id", "x-ratelimit-", "anthropic-ratelimit-"),
)
"""The starts of the names of the upstream's headers that clients act on."""


def relaying(guard: Guard, body: Conversation) -> Relaying | None:
    """Return the upstream, if the guard only monitors and it speaks the client's protocol."""
    model = guard.model if guard.policy.mode == "monitor" else None
    return model if isinstance(model, Relaying) and body.route in model.routes else None


def monitored_request(policy: Policy, body: Conversation) -> tuple[Request, bool]:
    """Make the request to log and check, and say whether the body can be relayed unchanged.

    It cannot if passages must be put into it, or a detector needs settings of its own.
    """
    context = body.guardrail.context
    try:
        request = body.request()
        request.check(sys.maxsize, policy.limits.image_bytes, may_be_blank=True)
    except InputError as error:
        try:
            plain = Request.of(body.chat_messages())
        except InputError:
            plain = Request.of(readable({"content": pick(dict(body), "messages", "input")}))
        if Request.of(plain.messages, context=context).messages != plain.messages:
            raise
        return replace(plain, uncheckable=f"enforce mode would refuse this request: {error}"), True
    has_needs = any(each.draft_params for each in policy.declarations.values())
    has_additions = context and list(request.messages) != body.chat_messages()
    return request, not (has_needs or has_additions)


class Relay:
    """Stands in for the model in one request. Probes and the judge's calls go to the model."""

    def __init__(
        self,
        model: Relaying,
        body: Conversation,
        headers: Mapping[str, str],
        issued: MutableMapping[str, None],
    ) -> None:
        self.response: httpx2.Response | None = None
        """The upstream's response, once there is one to relay."""
        self.service: object = self  # a pause that checks were asked for must not hold up a draft
        self._model, self._route, self._issued = model, body.route, issued
        self._headers = pick(headers, "anthropic-beta")
        self._body = body.model_dump(exclude_unset=True, exclude={"guardrail"})
        self._body["model"] = model.name
        # A chat stream reports its tokens only if it is asked to, and the log needs them.
        options = self._body.get("stream_options") or {}
        is_chat_stream = bool(body.stream) and body.route == "chat/completions"
        self._adds_usage = is_chat_stream and not options.get("include_usage")
        self._reply: _Reply | None = None  # once all of it is there

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    async def generate(self, request: Request) -> Answer:
        if request.purpose != "draft":
            return await self._model.generate(request)
        [answer] = [item async for item in self.stream(request) if isinstance(item, Answer)]
        return answer

    async def stream(self, request: Request) -> AsyncGenerator[Piece | Answer, None]:
        """Yield each event of the upstream's stream as a piece, and last the answer in them."""
        reply: _Reply
        self.response, body = None, self._body
        if self._adds_usage:
            options = body.get("stream_options") or {}
            body = body | {"stream_options": options | {"include_usage": True}}
        async with self._model.post(self._route, body, self._headers) as response:
            is_stream = "text/event-stream" in response.headers.get("content-type", "")
            if is_stream and response.is_success and self._body.get("stream"):
                self.response, reply = response, []
                async for event in httpx2.EventSource(response, max_event_size=None):
                    fields = self._parse(event.data)
                    is_answer = fields and not _is_further_choice(fields)
                    reply += [fields] if is_answer else []
                    yield Piece(_text(fields) if is_answer else "", (event, fields))
            else:
                reply = await response.aread()
        self.service = self._model.service
        lacks_route = response.status_code in (404, 405) and self._route != self._model.routes[0]
        if self._adds_usage and response.is_client_error and "stream_options" in response.text:
            self._adds_usage, instead = False, self.stream
        elif lacks_route and not request.uncheckable:  # the adapter translates for such a server
            instead = self._model.stream
        else:
            self.response, self._reply = response, reply
            yield await in_thread_if_long(
                len(reply), partial(self._answer, request, response, reply)
            )
            return
        async with aclosing(instead(request)) as items:
            async for item in items:
                yield item

    def reply(self, first: Piece | GuardResult, rest: Items, decision_id: str) -> Response:
        """Return the upstream's reply, with the decision added."""
        assert self.response
        if isinstance(first, Piece):
            headers = _headers(self.response) | {DECISION_HEADER: decision_id}
            return EventStream(first, rest, self._events, headers)
        content = self.response.content
        if fields := self._parse(content):
            content = json.dumps(fields | _decision(first)).encode()
        return Response(content, headers=_headers(self.response) | headers_of(first.decision))

    def failure(self, error: UpstreamFailed) -> Response | None:
        """Return the upstream's own error, or a reply in which no answer could be read."""
        if not (self.response and isinstance(self._reply, bytes)):
            return None
        response = _as_given(self.response)
        response.headers.update(pick(error.headers or {}, DECISION_HEADER))
        return response

    def _answer(self, request: Request, response: httpx2.Response, reply: _Reply) -> Answer:
        """Read the answer. A failure is not retried, since the client does that as it sees fit."""
        if not response.is_success:
            message = f"{self.name} answered with status {response.status_code}"
            detail = str(_as_given(response).body[:2000], errors="replace")
            raise ModelError(message, status=response.status_code, detail=detail)
        try:
            return self._model.read_reply(self._route, reply)
        except ModelError as error:
            if request.uncheckable:  # it may have asked for a kind of output that is not read
                return Answer("")
            error.retryable = False
            raise

    def _parse(self, data: str | bytes) -> Json:
        """Parse a reply or an event, and note the ids under which the upstream has stored it."""
        with suppress(ValueError, TypeError, AttributeError, RecursionError):
            fields: Json = json.loads(data)
            match fields.get("response") or fields:
                case {"id": id, "output": list(items)}:
                    self._issued.update(dict.fromkeys((id, *(i.get("id") for i in items))))
            return fields
        return {}

    async def _events(self, pieces: Pieces) -> AsyncIterator[bytes]:
        """Pass the events on. Those that end the stream wait, so that one can take the decision."""
        held: list[httpx2.ServerSentEvent] = []
        async for piece in pieces:
            match piece:
                case Piece(native=(_, {"choices": [], "usage": dict()})) if self._adds_usage:
                    pass
                case Piece(native=(event, fields)):
                    if held or _ending(fields) or event.data == "[DONE]":
                        held.append(event)
                    else:
                        yield _framed(event)
                case GuardResult() if held:
                    if ending := _ending(fields := self._parse(held[0].data)):
                        ending |= _decision(piece)
                        held[0] = replace(held[0], data=json.dumps(fields))
                    yield b"".join(map(_framed, held))
                case UpstreamFailed() if self._reply is not None:  # it ends as the upstream's did
                    yield b"".join(map(_framed, held))
                case Rejected():
                    yield frame(piece.for_anthropic, "error")  # OpenAI's clients read it too


async def embed(model: Relaying, body: EmbeddingsBody) -> Response:
    """Forward a request for embeddings, which hold no text to check."""
    async with model.post("embeddings", dict(body), {}) as response:
        await response.aread()
    return _as_given(response)


def _as_given(response: httpx2.Response) -> Response:
    """Copy a whole response, unless it is about the gateway's own key, which it may quote."""
    if (status := response.status_code) in (401, 403):
        refused = Rejected(status, "upstream_error", "the upstream refused the gateway's own key")
        return as_json(refused.for_anthropic, status=status)
    return Response(response.content, status, _headers(response))


def _headers(response: httpx2.Response) -> dict[str, str]:
    return {name: value for name, value in response.headers.items() if name.startswith(_HEADERS)}


def _decision(result: GuardResult) -> Json:
    return {"guardrail": result.decision.model_dump(mode="json")}


def _framed(event: httpx2.ServerSentEvent) -> bytes:
    name = "" if event.event == "message" else f"event: {event.event}\n"
    return "".join([name, *(f"data: {line}\n" for line in event.data.split("\n")), "\n"]).encode()


def _text(event: Json) -> str:
    """The text that an event of any protocol adds to the answer."""
    match event:
        case (
            {"choices": [{"delta": {"content": str(text)}}, *_]}
            | {"type": "response.output_text.delta", "delta": str(text)}
            | {"delta": {"type": "text_delta", "text": str(text)}}
        ):
            return text
    return ""


def _is_further_choice(event: Json) -> bool:
    match event:
        case {"choices": [{"index": int(index)}, *_]}:
            return index > 0
    return False


def _ending(event: Json) -> Json | None:
    """The object that takes the decision, if this event of any protocol ends the answer."""
    match event:
        case {"choices": [{"finish_reason": str(reason)}, *_]} if reason:
            return event
        case {"type": "message_delta"}:
            return event
        case {"type": "response.completed" | "response.incomplete", "response": dict(response)}:
            return response
    return None
