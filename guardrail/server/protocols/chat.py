"""`POST /v1/chat/completions`. The core uses this format, so only streams need converting."""

from collections.abc import AsyncIterator, Iterator
from typing import Any

from guardrail.guard import GuardResult
from guardrail.server.bodies import Body, MessagesBody
from guardrail.server.errors import Rejected
from guardrail.server.protocols.contract import Conversation, Pieces
from guardrail.server.replies import (
    METADATA,
    SOURCES,
    Json,
    Presenter,
    ReplyHead,
    frame,
    pick,
    without,
)
from guardrail.values.answer import Piece


class _StreamOptions(Body, extra="allow"):
    include_usage: bool | None = None


class ChatBody(MessagesBody, Conversation):
    route = "chat/completions"
    stream_options: _StreamOptions | None = None

    def whole(self, completion: Json) -> Json:
        return {key: value for key, value in completion.items() if key != "anthropic"}

    async def events(
        self, head: ReplyHead, pieces: Pieces, presenter: Presenter
    ) -> AsyncIterator[bytes]:
        # Clients concatenate chunks, so the role, the answer and the decision are each sent once.
        yield frame(_chunk(head, {"role": "assistant"}))
        sent, is_relayed = 0, False
        async for piece in pieces:
            match piece:
                case Piece(native={"choices": [choice, *_]} as chunk):  # only from a monitor
                    is_relayed = True
                    logprobs = presenter.as_asked(choice.get("logprobs"))
                    delta = without(choice["delta"], "role")
                    yield frame(chunk | _chunk(head, delta, logprobs=logprobs))
                case Piece(text=text) if text:
                    sent += len(text)
                    yield frame(_chunk(head, {"content": text}))
                case Rejected():
                    yield frame({"error": piece.fields})
                case GuardResult():
                    completion = presenter.completion(piece)
                    unsent = () if is_relayed else _unsent(head, completion["choices"][0], sent)
                    closing = (*unsent, *self._closing(head, completion))
                    yield b"".join(map(frame, closing)) + b"data: [DONE]\n\n"

    def _closing(self, head: ReplyHead, completion: Json) -> Iterator[Json]:
        choice, metadata = completion["choices"][0], pick(completion, *METADATA)
        last = metadata | _chunk(head, {}, finish_reason=choice.get("finish_reason") or "stop")
        yield last | pick(completion, *SOURCES, "guardrail")
        if self.stream_options and self.stream_options.include_usage:
            yield last | {"choices": [], "usage": completion["usage"]}


def _unsent(head: ReplyHead, choice: Json, sent: int) -> Iterator[Json]:
    delta = without(choice["message"], "role")
    if sent and (rest := delta.pop("content", "")[sent:]):
        delta["content"] = rest
    if calls := delta.pop("tool_calls", None):
        delta["tool_calls"] = [{**call, "index": index} for index, call in enumerate(calls)]
    if delta or choice.get("logprobs"):
        yield _chunk(head, delta, logprobs=choice.get("logprobs"))


def _chunk(head: ReplyHead, delta: Json, **fields: Any) -> Json:
    choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": None, **fields}
    named = {"id": head.id, "created": head.created, "model": head.model}
    return {**named, "object": "chat.completion.chunk", "choices": [choice], "usage": None}
