"""``POST /v1/chat/completions``. The core speaks this protocol, so only its stream takes work."""

from collections.abc import AsyncIterator, Iterator
from typing import Any

from guardrail.server.bodies import Body, MessagesBody
from guardrail.server.protocols.contract import Conversation, Pieces
from guardrail.server.replies import METADATA, SOURCES, Head, Json, Presenter, encode, pick


class StreamOptions(Body, extra="ignore"):
    include_usage: bool | None = None


class Chat(MessagesBody, Conversation):
    stream_options: StreamOptions | None = None

    def whole(self, completion: Json) -> Json:
        return completion

    async def events(
        self, head: Head, pieces: Pieces, presenter: Presenter
    ) -> AsyncIterator[bytes]:
        # Clients add chunks up, so each thing is said once: the role, the answer, the decision.
        yield _event(_chunk(head, {"role": "assistant"}))
        sent = 0
        async for piece in pieces:
            if isinstance(piece, str):
                sent += len(piece)
                yield _event(_chunk(head, {"content": piece}))
            else:
                closing = self._closing(head, presenter.completion(piece), sent)
                yield b"".join(map(_event, closing)) + b"data: [DONE]\n\n"

    def _closing(self, head: Head, completion: Json, sent: int) -> Iterator[Json]:
        choice, metadata = completion["choices"][0], pick(completion, *METADATA)
        delta = {key: value for key, value in choice["message"].items() if value is not None}
        delta.pop("role", None)
        if sent and (rest := delta.pop("content", "")[sent:]):
            delta["content"] = rest
        if calls := delta.pop("tool_calls", None):
            delta["tool_calls"] = [{**call, "index": index} for index, call in enumerate(calls)]
        if delta or choice.get("logprobs"):
            yield _chunk(head, delta, logprobs=choice.get("logprobs"))
        last = metadata | _chunk(head, {}, finish_reason=choice.get("finish_reason") or "stop")
        yield last | pick(completion, *SOURCES, "guardrail")
        if self.stream_options and self.stream_options.include_usage:
            yield last | {"choices": [], "usage": completion["usage"]}


def _chunk(head: Head, delta: Json, **fields: Any) -> Json:
    choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": None, **fields}
    named = {"id": head.id, "created": head.created, "model": head.model}
    return {**named, "object": "chat.completion.chunk", "choices": [choice], "usage": None}


def _event(chunk: Json) -> bytes:
    return b"data: %b\n\n" % encode(chunk)
