"""`POST /v1/chat/completions`. The core uses this format, so only streams need converting."""

from collections.abc import AsyncIterator, Iterator
from typing import Any

from guardrail.guard import GuardResult
from guardrail.server.bodies import Body, MessagesBody
from guardrail.server.errors import Rejected
from guardrail.server.protocols.contract import Conversation, Pieces
from guardrail.server.replies import METADATA, SOURCES, Json, Presenter, ReplyHead, encode, pick
from guardrail.values.answer import Piece


class _StreamOptions(Body, extra="ignore"):
    include_usage: bool | None = None


class ChatBody(MessagesBody, Conversation):
    stream_options: _StreamOptions | None = None

    def whole(self, completion: Json) -> Json:
        return completion

    async def events(
        self, head: ReplyHead, pieces: Pieces, presenter: Presenter
    ) -> AsyncIterator[bytes]:
        # Clients concatenate chunks, so the role, the answer and the decision are each sent once.
        yield _event(_chunk(head, {"role": "assistant"}))
        sent, is_relayed = 0, False
        async for piece in pieces:
            match piece:
                case Piece(native={"choices": [choice, *_]} as chunk):  # only from a monitor
                    is_relayed = True
                    logprobs = presenter.as_asked(choice.get("logprobs"))
                    yield _event(chunk | _chunk(head, _delta(choice["delta"]), logprobs=logprobs))
                case Piece(text=text) if text:
                    sent += len(text)
                    yield _event(_chunk(head, {"content": text}))
                case Rejected():
                    yield _event({"error": piece.fields})
                case GuardResult():
                    completion = presenter.completion(piece)
                    unsent = () if is_relayed else _unsent(head, completion["choices"][0], sent)
                    closing = (*unsent, *self._closing(head, completion))
                    yield b"".join(map(_event, closing)) + b"data: [DONE]\n\n"

    def _closing(self, head: ReplyHead, completion: Json) -> Iterator[Json]:
        choice, metadata = completion["choices"][0], pick(completion, *METADATA)
        last = metadata | _chunk(head, {}, finish_reason=choice.get("finish_reason") or "stop")
        yield last | pick(completion, *SOURCES, "guardrail")
        if self.stream_options and self.stream_options.include_usage:
            yield last | {"choices": [], "usage": completion["usage"]}


def _unsent(head: ReplyHead, choice: Json, sent: int) -> Iterator[Json]:
    delta = _delta(choice["message"])
    if sent and (rest := delta.pop("content", "")[sent:]):
        delta["content"] = rest
    if calls := delta.pop("tool_calls", None):
        delta["tool_calls"] = [{**call, "index": index} for index, call in enumerate(calls)]
    if delta or choice.get("logprobs"):
        yield _chunk(head, delta, logprobs=choice.get("logprobs"))


def _delta(message: Json) -> Json:
    return {key: value for key, value in message.items() if value is not None and key != "role"}


def _chunk(head: ReplyHead, delta: Json, **fields: Any) -> Json:
    choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": None, **fields}
    named = {"id": head.id, "created": head.created, "model": head.model}
    return {**named, "object": "chat.completion.chunk", "choices": [choice], "usage": None}


def _event(chunk: Json) -> bytes:
    return b"data: %b\n\n" % encode(chunk)
