"""Read an API's reply, whole or streamed, into an `Answer`.

The SDK validates nothing, and servers send malformed replies with status 200. A stream is added up
to the body that the API would have sent whole, so that both are read in the same way.
"""

import codecs
import json
import re
from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from typing import Any, Protocol, TypeAlias

import httpx2

from guardrail.base.errors import ModelError
from guardrail.text.words import well_formed, well_formed_copy
from guardrail.values.answer import Answer, Piece, ToolCall, Usage
from guardrail.values.request import text_of

Json: TypeAlias = dict[str, Any]

_REPEATED_FIELDS = ("role", "id", "type", "name", "format")
"""Fields that some servers repeat in each chunk. Other text fields are concatenated."""
# Providers' words for why an answer ended, by OpenAI's word. Any other is a plain stop.
_FINISH_REASONS = {
    "error": "error|abort|cancel|fail|malformed|insufficient_system_resource",
    "content_filter": "filter|safety|prohibited|blocklist|recitation|spii|refusal|guardrail",
    "length": "length|max_(?:output_)?tokens|context_window",
    "tool_calls": "tool_calls|tool_use",
}


def read_completion(name: str, reply: bytes, translate: Callable[[Any], Any] = dict) -> Answer:
    """Parse a reply into an `Answer`. `translate` converts it to a chat completion first."""
    try:
        body = translate(well_formed_copy(json.loads(reply)))
        choice = body["choices"][0]
        ending = "error" if choice.get("error") else finish_reason(choice.get("finish_reason"))
        if ending == "error":
            raise _failed(f"{name} failed partway through its answer", reply)
        if ending == "content_filter" and not choice.get("message"):
            choice["message"] = {"role": "assistant", "content": None}
        message = choice["message"]
        spoken = (message.get("audio") or {}).get("transcript")
        answer = Answer(
            text_of(message) or spoken or message.get("refusal") or "",
            finish_reason=ending,
            usage=_usage(body.get("usage") or {}),
            tool_calls=tuple(map(_tool_call, message.get("tool_calls") or ())),
            refused=bool(message.get("refusal")) or ending == "content_filter",
            top_logprobs=read_logprobs(choice.get("logprobs") or {}),
            token_logprobs=read_tokens(choice.get("logprobs") or {}),
            native=body,
        )
        # A reasoning model can spend its whole allowance before any text; a retry would not help.
        is_blank = message.get("content") is None and not message.get("audio")
        if answer.is_empty and is_blank and ending != "length":
            raise ValueError
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise _failed(f"{name} sent a reply that holds no answer", reply) from None
    return answer


def finish_reason(given: object) -> str:
    said = str(given).lower()
    return next((ours for ours, words in _FINISH_REASONS.items() if re.search(words, said)), "stop")


def read_logprobs(logprobs: dict[str, Any]) -> tuple[dict[str, float], ...]:
    return tuple(
        {top["token"]: float(top["logprob"]) for top in token.get("top_logprobs") or [token]}
        for token in logprobs.get("content") or ()
    )


def read_tokens(logprobs: dict[str, Any]) -> tuple[tuple[str, float], ...]:
    """The tokens that were written. A character that spans several goes to the last of them."""
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    return tuple(
        (decode(bytes(token.get("bytes") or token["token"].encode())), float(token["logprob"]))
        for token in logprobs.get("content") or ()
    )


def _usage(usage: dict[str, Any]) -> Usage:
    details = usage.get("prompt_tokens_details") or {}
    cached = details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens")  # DeepSeek's
    counts = usage.get("prompt_tokens"), usage.get("completion_tokens"), cached
    return Usage(*(int(count or 0) for count in counts))


def _tool_call(call: dict[str, Any]) -> ToolCall:
    tool = call.get("function") or call["custom"]
    arguments = tool.get("arguments", tool.get("input", ""))
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return ToolCall(str(tool["name"]), text, str(call.get("id") or ""))


def _failed(message: str, reply: bytes) -> ModelError:
    detail = reply[:2000].decode(errors="replace")
    return ModelError(message, status=502, retryable=True, detail=detail)


class Assembly(Protocol):
    """Accumulates the events of one API's stream into a whole reply."""

    def add(self, event: Json) -> Piece | None: ...

    def whole(self, is_done: bool) -> Json | None:
        """Return the equivalent non-streamed body, or `None` if the stream broke off."""


async def read_stream(
    name: str, response: httpx2.Response, assembly: Assembly
) -> AsyncGenerator[Piece | bytes, None]:
    """Yield the streamed pieces, and then the body of the whole reply."""
    if "text/event-stream" not in response.headers.get("content-type", ""):
        yield await response.aread()  # the server does not stream
        return
    is_done = False
    async for event in httpx2.EventSource(response, max_event_size=None):
        is_done |= event.data.startswith("[DONE]")
        if is_done or not event.data:
            continue  # a connection can serve again only if it is read to its end
        try:
            fields = json.loads(event.data)
            if fields.get("error") or fields.get("type") == "error":
                raise _failed(f"{name} failed partway through its answer", event.data.encode())
            piece = assembly.add(fields)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise _failed(f"{name} sent a chunk that is malformed", event.data.encode()) from None
        if piece:
            yield piece
    if (whole := assembly.whole(is_done)) is None:
        raise _failed(f"{name} broke its stream off before the end", b"")
    yield json.dumps(whole).encode()


class ChatChunks:
    """Chunks of the chat API. Each piece's `native` is its chunk."""

    def __init__(self) -> None:
        self._body: Json = {}
        self._choice: Json = {}
        self._message: Json = {"role": "assistant", "content": None}
        self._calls: defaultdict[int, Json] = defaultdict(dict)
        self._blocks: list[Json] = []
        self._tokens: list[Json] = []
        self._half = ""

    def add(self, event: Json) -> Piece | None:
        self._body |= {key: value for key, value in event.items() if value}
        if not event.get("choices"):
            return None
        choice = event["choices"][0]
        delta = choice["delta"] = dict(choice.get("delta") or {})
        self._choice |= {key: value for key, value in choice.items() if value}
        text = self._text(delta.get("content") or "")
        if delta.get("content") is not None:
            self._message["content"] = (self._message["content"] or "") + text
        if isinstance(delta.get("content"), str):
            delta["content"] = text
        for call in delta.get("tool_calls") or ():
            call["index"] = self._place(call)
            _extend(self._calls[call["index"]], {**call, "index": None})
        _extend(self._message, {**delta, "content": None, "tool_calls": None})
        logprobs = choice.get("logprobs") or {}
        self._tokens += logprobs.get("content") or ()
        if not (logprobs or any(value for key, value in delta.items() if key != "role")):
            return None
        return _piece(text, logprobs, well_formed_copy(event))

    def whole(self, is_done: bool) -> Json | None:
        if not (is_done or "finish_reason" in self._choice):
            return None
        message = self._message | ({"tool_calls": [*self._calls.values()]} if self._calls else {})
        if self._blocks:
            message["content"] = [*self._blocks, {"type": "text", "text": message["content"] or ""}]
        logprobs = {"content": self._tokens} if self._tokens else None
        choice = self._choice | {"index": 0, "message": message, "logprobs": logprobs}
        choice.pop("delta", None)
        return self._body | {"object": "chat.completion", "choices": [choice]}

    def _text(self, content: str | list[Json]) -> str:
        if isinstance(content, list):
            self._blocks += [part for part in content if part["type"] != "text"]
            content = "".join(part["text"] for part in content if part["type"] == "text")
        text, self._half = self._half + content, ""
        if "\ud800" <= text[-1:] <= "\udbff":  # the cut fell inside a surrogate pair
            text, self._half = text[:-1], text[-1]
        return well_formed(text)

    def _place(self, call: Json) -> int:
        """Return a tool call's index. A new id starts a new call, as Gemini's are not numbered."""
        ids = {known.get("id"): place for place, known in self._calls.items()}
        if call.get("id"):
            return ids.get(call["id"], len(self._calls))
        place = call.get("index")
        return place if isinstance(place, int) else max(len(self._calls) - 1, 0)


class ResponseEvents:
    """Events of the Responses API, the last of which holds the whole response."""

    def __init__(self) -> None:
        self._response: Json | None = None

    def add(self, event: Json) -> Piece | None:
        match event["type"].removeprefix("response."):
            case "output_text.delta":
                return _piece(well_formed(event["delta"]), {"content": event.get("logprobs")})
            case "completed" | "incomplete" | "failed":
                self._response = event["response"]
        return None

    def whole(self, is_done: bool) -> Json | None:
        return self._response


def _piece(text: str, logprobs: Json, native: Json | None = None) -> Piece:
    tops, tokens = read_logprobs(logprobs), read_tokens(logprobs)
    return Piece(text, native, top_logprobs=tops, token_logprobs=tokens)


def _extend(whole: Json, delta: Json) -> None:
    for key, value in delta.items():
        before = whole.get(key)
        if isinstance(value, dict):
            _extend(whole.setdefault(key, {}), value)
        elif key == "data" and value and before:  # audio: base64 cannot have padding in its middle
            whole[key] = before[:-4] + b64encode(b64decode(before[-4:]) + b64decode(value)).decode()
        elif before and isinstance(value, str | list):
            whole[key] = before if key in _REPEATED_FIELDS else before + value
        elif value is not None:
            whole[key] = value
