"""Read an API's reply, whole or streamed, into an `Answer`.

The SDK validates nothing, and servers send malformed replies with status 200. A stream is added up
to the body that the API would have sent whole, so that both are read in the same way.
"""

import codecs
import json
import re
from base64 import b64decode, b64encode
from collections.abc import Callable
from typing import Any

import numpy as np

from guardrail.text.words import well_formed, well_formed_copy
from guardrail.values.answer import Answer, Piece, ToolCall, Usage
from guardrail.values.request import text_of

from ..api_model import MALFORMED, Json
from ..http_errors import failed_reply

_REPEATED_FIELDS = ("role", "id", "type", "name", "format")
"""Fields that some servers repeat in each chunk. Other text fields are concatenated."""
# Providers' words for why an answer ended, by OpenAI's word. Any other is a plain stop.
_FINISH_REASONS = {
    "error": "error|abort|cancel|fail|malformed|insufficient_system_resource",
    "content_filter": "filter|safety|prohibited|blocklist|recitation|spii|refusal|guardrail",
    "length": "length|max_(?:output_)?tokens|context_window|pause_turn",
    "tool_calls": "tool_calls|tool_use",
}
_ITEM_KEYS = ("output_index", "item_id")
_INCOMPLETE = {"max_output_tokens": "length", "content_filter": "content_filter"}


def read_completion(name: str, reply: bytes, translate: Callable[[Any], Any] = dict) -> Answer:
    """Parse a reply into an `Answer`. `translate` converts it to a chat completion first."""
    try:
        body = well_formed_copy(json.loads(reply))
        if body.get("error") and not body.get("choices"):
            raise failed_reply(f"{name} failed partway through its answer", reply, body)
        body = translate(body)
        choice = body["choices"][0]
        ending = "error" if choice.get("error") else finish_reason(choice.get("finish_reason"))
        if ending == "error":
            raise failed_reply(f"{name} failed partway through its answer", reply, choice)
        if ending == "content_filter" and not choice.get("message"):
            choice["message"] = {"role": "assistant", "content": None}
        message = choice["message"]
        spoken = (message.get("audio") or {}).get("transcript")
        answer = Answer(
            text_of(message) or spoken or message.get("refusal") or "",
            finish_reason=ending,
            usage=read_usage(body.get("usage") or {}),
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
    except MALFORMED:
        raise failed_reply(f"{name} sent a reply that holds no answer", reply) from None
    return answer


def finish_reason(given: object) -> str:
    said = str(given).lower()
    return next((ours for ours, words in _FINISH_REASONS.items() if re.search(words, said)), "stop")


def read_logprobs(logprobs: dict[str, Any]) -> tuple[dict[str, float], ...]:
    return tuple(
        _by_text(token.get("top_logprobs") or [token]) for token in logprobs.get("content") or ()
    )


def _by_text(candidates: list[Json]) -> dict[str, float]:
    """Several tokens may decode to one text, whose probability is then their sum."""
    found: dict[str, float] = {}
    for each in candidates:
        text = each["token"]
        found[text] = float(np.logaddexp(found.get(text, -np.inf), float(each["logprob"])))
    return found


def read_tokens(logprobs: dict[str, Any]) -> tuple[tuple[str, float], ...]:
    """The tokens that were written. A character that spans several goes to the last of them."""
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    return tuple(
        (decode(bytes(token.get("bytes") or token["token"].encode())), float(token["logprob"]))
        for token in logprobs.get("content") or ()
    )


def read_usage(usage: Json) -> Usage:
    """Count all billed tokens, also those that a provider leaves out of the usual fields."""
    details = usage | (usage.get("prompt_tokens_details") or {})

    def count(*names: str) -> int:
        return next((int(details[name]) for name in names if details.get(name)), 0)

    read = count("cached_tokens", "prompt_cache_hit_tokens", "cache_read_input_tokens")
    written = count("cache_write_tokens", "cache_creation_input_tokens")
    prompt, output = count("prompt_tokens"), count("completion_tokens")
    # Proxies for Claude count the cache apart, as Anthropic does.
    if read + written > prompt or count("total_tokens") == prompt + read + written + output:
        prompt += read + written
    # xAI and Gemini count reasoning in the total, but not in the completion.
    reasoning = int((usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0)
    output += reasoning if reasoning > output else 0
    return Usage(prompt, max(output, count("total_tokens") - prompt), read, written)


def _tool_call(call: dict[str, Any]) -> ToolCall:
    tool = call.get("function") or call["custom"]
    arguments = tool.get("arguments", tool.get("input", ""))
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return ToolCall(str(tool["name"]), text, str(call.get("id") or ""))


def response_as_completion(response: Json) -> Json:
    """Convert a reply of the Responses API. Only its final answer is the answer."""
    output, usage = response["output"], response.get("usage") or {}
    said = [item for item in output if item["type"] == "message" and not is_working(item)]
    parts = [part for item in said for part in item["content"]]
    texts = [part for part in parts if part["type"] == "output_text"]
    calls = [item for item in output if item["type"] == "function_call"]
    further = {
        "phase": said and said[-1].get("phase"),
        "tool_calls": [chat_call(c["call_id"], c["name"], c["arguments"]) for c in calls],
        # With nothing stored, a bare id would be of no use on the next turn.
        "reasoning_items": [
            item
            for item in filter(is_working, output)
            if item.get("encrypted_content") or item.get("content")
        ],
    }
    message = {
        "role": "assistant",
        "content": "".join(part["text"] for part in texts) if texts else None,
        "refusal": "".join(part["refusal"] for part in parts if part["type"] == "refusal") or None,
        **{key: value for key, value in further.items() if value},
    }
    ending = "tool_calls" if calls else "stop"
    if response.get("status") not in (None, "completed"):
        reason = (response.get("incomplete_details") or {}).get("reason", "")
        ending = _INCOMPLETE.get(reason, "error")
    tokens = [token for part in texts for token in part.get("logprobs") or ()]
    logprobs = {"content": tokens} if tokens else None
    read, written = usage.get("input_tokens") or 0, usage.get("output_tokens") or 0
    return {
        **{key: response[key] for key in ("id", "model") if key in response},
        "choices": [
            {"index": 0, "message": message, "logprobs": logprobs, "finish_reason": ending}
        ],
        "usage": {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": usage.get("total_tokens") or read + written,
            "prompt_tokens_details": usage.get("input_tokens_details"),
            "completion_tokens_details": usage.get("output_tokens_details"),
        },
    }


def is_working(item: Json) -> bool:
    """Whether an item of the Responses API is reasoning or commentary, on the way to the answer."""
    return item.get("type") == "reasoning" or item.get("phase") == "commentary"


def chat_call(id: str, name: str, arguments: str) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


class ChatChunks:
    """Chunks of the chat API. Each piece's `native` is its chunk."""

    def __init__(self) -> None:
        self._body: Json = {}
        self._choice: Json = {}
        self._message: Json = {"role": "assistant", "content": None}
        self._calls: list[Json] = []
        self._places: dict[object, int] = {}  # by the provider's index, which may start anywhere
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
        message = self._message | ({"tool_calls": self._calls} if self._calls else {})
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
        """Number a tool call from 0. A new id starts a new call, as Gemini's are not numbered."""
        ids, index = [known.get("id") for known in self._calls], call.get("index")
        if call.get("id"):
            place = ids.index(call["id"]) if call["id"] in ids else len(ids)
        elif index is None or not (call.get("function") or {}).get("name"):
            place = self._places.get(index, max(len(ids) - 1, 0))
        else:
            place = self._places.get(index, len(ids))
        if place == len(ids):
            self._calls.append({})
        if index is not None:
            self._places[index] = place
        return place


class ResponseEvents:
    """Events of the Responses API, the last of which holds the whole response."""

    def __init__(self) -> None:
        self._response: Json | None = None
        self._commentary: set[object] = set()  # the places and ids of those items

    def add(self, event: Json) -> Piece | None:
        match event["type"].removeprefix("response."):
            case "output_item.added" if is_working(event["item"]):
                self._commentary |= {event.get("output_index"), event["item"].get("id")} - {None}
            case "output_text.delta" if self._commentary.isdisjoint(map(event.get, _ITEM_KEYS)):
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
        elif key in ("reasoning_details", "thinking_blocks") and value:
            for fragment in value:
                _extend(_entry_for(fragment, whole.setdefault(key, [])), fragment)
        elif key == "data" and value and before and "type" not in whole:
            # This is audio, and base64 cannot have padding in its middle.
            whole[key] = before[:-4] + b64encode(b64decode(before[-4:]) + b64decode(value)).decode()
        elif before and isinstance(value, str | list):
            whole[key] = before if key in _REPEATED_FIELDS else before + value
        elif value is not None:
            whole[key] = value


def _entry_for(fragment: Json, entries: list[Json]) -> Json:
    """Find the entry of streamed reasoning that a fragment continues, or start one."""
    for entry in reversed(entries if "index" in fragment else entries[-1:]):
        is_alike = all(entry.get(key) == fragment.get(key) for key in ("index", "type"))
        is_other = len({entry.get("id"), fragment.get("id")} - {None}) > 1
        is_closed = "index" not in fragment and (entry.get("signature") or entry.get("data"))
        if is_alike and not (is_other or is_closed):
            return entry
    entries.append({})
    return entries[-1]
