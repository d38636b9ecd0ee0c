"""`POST /v1/responses`: a completion as a response, whole or as a stream of events."""

from collections.abc import AsyncIterator, Iterator
from itertools import count
from typing import Any, TypeAlias

from guardrail.guard import GuardResult
from guardrail.server.errors import Rejected
from guardrail.server.protocols.contract import Conversation, Pieces
from guardrail.server.protocols.responses_input import params_of, turns_of
from guardrail.server.replies import Json, Presenter, ReplyHead, encode, frame, pick, reasoning_of
from guardrail.values.answer import Piece
from guardrail.values.request import Message, text_of

Event: TypeAlias = tuple[str, Json]

_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_FAILURES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}  # of the few that the SDK knows
_BLANK: dict[str, Json] = {
    "message": {"content": []},
    "function_call": {"arguments": ""},
    "reasoning": {"summary": []},
}
_ECHOED: Json = {
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "metadata": {},
    **dict.fromkeys(("temperature", "top_p", "max_output_tokens", "reasoning")),
}


class ResponsesBody(Conversation):
    route = "responses"
    input: Any
    instructions: str | None = None

    def chat_messages(self) -> list[Message]:
        return [message for _, message in turns_of(self.instructions, self.input)]

    def places(self) -> list[Json]:
        return [{"message": index} for index, _ in turns_of(self.instructions, self.input)]

    def chat_params(self) -> Json:
        return params_of(self.model_extra or {})

    def whole(self, completion: Json) -> Json:
        return self._finished(ReplyHead.of(completion), completion)

    async def events(
        self, head: ReplyHead, pieces: Pieces, presenter: Presenter
    ) -> AsyncIterator[bytes]:
        numbers = count()

        def framed(*events: Event) -> bytes:
            return b"".join(_frame(kind, fields, next(numbers)) for kind, fields in events)

        begun = {"response": self._response(head)}
        yield framed(("created", begun), ("in_progress", begun))
        message, sent = _message(head.decision_id, _text("")), ""
        async for piece in pieces:
            match piece:
                case Piece(text=text) if text:
                    yield framed(*([] if sent else _opening(message, 0)), _delta(message, 0, text))
                    sent += text
                case Rejected(fields=error):
                    # The SDK raises at the nested form alone, and other clients read the flat one.
                    event = {**error, "type": "error", "error": error}
                    code = _FAILURES.get(piece.status_code, "server_error")
                    cause = {"code": code, "message": error["message"]}
                    failed = self._response(head) | {"status": "failed", "error": cause}
                    yield framed(("error", event), ("failed", {"response": failed}))
                case GuardResult():
                    response = self._finished(head, presenter.completion(piece), sent)
                    ending = (response["status"], {"response": response})
                    yield framed(*_closing(response["output"], sent), ending)

    def _response(self, head: ReplyHead) -> Json:
        return {
            "id": f"resp_{head.decision_id}",
            "object": "response",
            "created_at": head.created,
            "model": head.model,
            "status": "in_progress",
            "output": [],
            "instructions": self.instructions,
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
            **_ECHOED,
            **pick(self.model_extra or {}, *_ECHOED),
        }

    def _finished(self, head: ReplyHead, completion: Json, sent: str = "") -> Json:
        choice, key = completion["choices"][0], head.decision_id
        output = list(_output(choice, key))
        if sent:  # the streamed message must stay the first item
            output = [item for item in output if item["type"] != "message"]
            said = text_of(choice["message"])
            output.insert(0, _message(key, _text(said if said.startswith(sent) else sent, choice)))
        if reason := _INCOMPLETE.get(choice.get("finish_reason") or ""):
            output[-1]["status"] = "incomplete"
        return self._response(head) | {
            "status": "incomplete" if reason else "completed",
            "incomplete_details": reason and {"reason": reason},
            "output": output,
            "usage": _usage(completion["usage"] or {}),
            "guardrail": completion["guardrail"],
        }


def _output(choice: Json, key: str) -> Iterator[Json]:
    message = choice["message"]
    if fields := reasoning_of(message):
        # Clients send this field back as it is, whatever it holds.
        held = {"encrypted_content": encode(fields).decode()}
        text = fields.get("reasoning_content") or fields.get("reasoning")
        summary = [{"type": "summary_text", "text": text}] if isinstance(text, str) else []
        yield {"type": "reasoning", "id": f"rs_{key}", "summary": summary, **held}
    calls = message.get("tool_calls") or ()
    if message.get("refusal"):
        yield _message(key, {"type": "refusal", "refusal": message["refusal"]})
    elif (text := text_of(message) or _transcript(message)) or not calls:
        yield _message(key, _text(text, choice))
    for number, call in enumerate(calls):
        arguments = call["function"].get("arguments", "")
        yield {
            "type": "function_call",
            "id": f"fc_{key}_{number}",
            "call_id": call.get("id") or f"call_{key}_{number}",
            "name": call["function"]["name"],
            "arguments": arguments if isinstance(arguments, str) else encode(arguments).decode(),
            "status": "completed",
        }


def _transcript(message: Message) -> str:
    """Return an audio reply's transcript, since this API cannot output audio."""
    return str((message.get("audio") or {}).get("transcript") or "")


def _message(key: str, part: Json) -> Json:
    fields = {"role": "assistant", "status": "completed", "content": [part]}
    return {"type": "message", "id": f"msg_{key}", **fields}


def _text(text: str, choice: Json | None = None) -> Json:
    notes = (choice and choice["message"].get("annotations")) or ()
    cited = [{"type": "url_citation", **n["url_citation"]} for n in notes if "url_citation" in n]
    tokens = ((choice and choice.get("logprobs")) or {}).get("content") or []
    return {"type": "output_text", "text": text, "annotations": cited, "logprobs": tokens}


def _usage(usage: Json) -> Json:
    def detail(of: str, name: str) -> int:
        return (usage.get(f"{of}_tokens_details") or {}).get(name) or 0

    read, written = usage.get("prompt_tokens") or 0, usage.get("completion_tokens") or 0
    cache = {name: detail("prompt", name) for name in ("cached_tokens", "cache_write_tokens")}
    return {
        "input_tokens": read,
        "input_tokens_details": cache,
        "output_tokens": written,
        "output_tokens_details": {"reasoning_tokens": detail("completion", "reasoning_tokens")},
        "total_tokens": read + written,
    }


def _opening(item: Json, index: int) -> Iterator[Event]:
    begun = item | _BLANK[item["type"]] | {"status": "in_progress"}
    yield "output_item.added", {"output_index": index, "item": begun}
    for part in item.get("content", ()):
        empty = part | {"refusal": ""} if part["type"] == "refusal" else _text("")
        yield "content_part.added", _place(item, index, content_index=0, part=empty)


def _delta(item: Json, index: int, text: str) -> Event:
    return "output_text.delta", _place(item, index, content_index=0, delta=text, logprobs=[])


def _closing(output: list[Json], sent: str) -> Iterator[Event]:
    for index, item in enumerate(output):
        if index or not sent:
            yield from _opening(item, index)
        if item["type"] == "function_call":
            call = pick(item, "name", "arguments")
            yield "function_call_arguments.delta", _place(item, index, delta=call["arguments"])
            yield "function_call_arguments.done", _place(item, index, **call)
        for part in item.get("content", ()):
            place = _place(item, index, content_index=0)
            if part["type"] == "refusal":
                yield "refusal.delta", place | {"delta": part["refusal"]}
                yield "refusal.done", place | pick(part, "refusal")
            else:
                if rest := part["text"][len(sent) :]:
                    yield _delta(item, index, rest)
                for number, note in enumerate(part["annotations"]):
                    added = {"annotation_index": number, "annotation": note}
                    yield "output_text.annotation.added", place | added
                yield "output_text.done", place | pick(part, "text", "logprobs")
            yield "content_part.done", place | {"part": part}
        yield "output_item.done", {"output_index": index, "item": item}


def _place(item: Json, index: int, **fields: Any) -> Json:
    return {"item_id": item["id"], "output_index": index, **fields}


def _frame(kind: str, fields: Json, number: int) -> bytes:
    event: Json = {"type": f"response.{kind}", "sequence_number": number, **fields}
    return frame(event, event["type"])
