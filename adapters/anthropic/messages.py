"""Translate between OpenAI's chat format, which the guard uses, and Anthropic's Messages API.

Whatever the chat format has no field for, such as a cache mark, travels under the key `anthropic`
of its message, part, tool or call. A turn's thinking is in `thinking_blocks`, each with its place.
"""

import json
import re
from base64 import b64decode
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import anthropic

from guardrail.base.errors import InputError
from guardrail.text.words import well_formed
from guardrail.values.answer import Piece
from guardrail.values.request import Message, Request

from ..api_model import MALFORMED, Json
from ..openai.replies import chat_call, finish_reason
from ..params import CAPS, THOUGHTS

_THINKING = ("thinking", "redacted_thinking")
_SYSTEM = ("system", "developer")
_DEFAULT_CAP = 8192
_COUNTS = ("input", "cache_read_input", "cache_creation_input", "output")
_WITHOUT_EFFECT = ("seed", "n", "store", "stream_options", "prompt_cache_key", THOUGHTS)
_CHOICES = {"auto": "auto", "none": "none", "required": "any"}
_EFFORTS = {"none": "low", "minimal": "low"}
_JSON_ONLY = {"type": "text", "text": "Reply with one JSON object, and nothing else."}


def request_body(request: Request, params: Mapping[str, Any]) -> Json:
    """Write the body of a call, or raise `InputError`."""
    if "system" in params:
        raise InputError("system must be a message and not a setting, so that checks can read it")
    try:
        body = settings_of(params)
        blocks = [(m["role"], block) for m in request.messages for block in _blocks(m)]
    except MALFORMED:
        raise InputError("a message, tool or setting is not in the chat API's form") from None
    if params.get("response_format") == {"type": "json_object"}:  # the API has only schemas
        blocks.append(("system", _JSON_ONLY))
    thinking = body.get("thinking") or {"type": "disabled"}
    budget = thinking.get("budget_tokens", 0)
    body.setdefault("max_tokens", _DEFAULT_CAP + budget)
    if request.purpose != "draft":
        body.pop("cache_control", None)
        if thinking.get("type") != "disabled":  # it allows no temperature but 1
            body.pop("temperature", None)
    if request.purpose == "aside":  # citations cannot go with structured output
        blocks = [(role, _without(block, "citations")) for role, block in blocks]
    # Both a signature and a cache entry hold only while all that stands before them is unchanged.
    shared = _shared(request, blocks)
    signed = shared if THOUGHTS in params else 0
    kept = [pair for n, pair in enumerate(blocks) if n < signed or pair[1]["type"] not in _THINKING]
    if budget and (len(kept) < len(blocks) or THOUGHTS not in params):
        del body["thinking"]  # with a budget, a tool loop must have its thinking
        if request.purpose != "draft":  # of the draft's cache, that leaves the system prompt
            shared = min(shared, sum(role in _SYSTEM for role, _ in kept))
    kept[shared:] = [(role, _uncached(block)) for role, block in kept[shared:]]
    if request.lost_tools and "tools" in body:
        body["tools"] = list(map(_uncached, body["tools"]))
    return body | _conversation(kept)


def settings_of(params: Mapping[str, Any]) -> Json:
    """Translate the chat API's settings. Any other passes unchanged."""
    body = {key: v for key, v in params.items() if key not in _WITHOUT_EFFECT and v is not None}
    if caps := [body.pop(cap) for cap in CAPS if cap in body]:
        body["max_tokens"] = caps[-1]
    if stop := body.pop("stop", None):
        body["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    users = body.pop("metadata", {}).get("user_id"), body.pop("user", None)
    if user := next(filter(None, (*users, body.pop("safety_identifier", None))), None):
        body["metadata"] = {"user_id": user}
    output = dict(body.pop("output_config", {}))
    if effort := body.pop("reasoning_effort", None):
        output["effort"] = _EFFORTS.get(effort, effort)
    wanted = body.pop("response_format", {})
    if wanted.get("type") == "json_schema" and "format" not in output:
        schema = wanted["json_schema"]["schema"]
        with suppress(ValueError):  # the API then says what it cannot take
            schema = anthropic.transform_schema(schema)
        output["format"] = {"type": "json_schema", "schema": schema}
    choice, is_parallel = body.pop("tool_choice", "auto"), body.pop("parallel_tool_calls", True)
    if tools := body.pop("tools", None):
        body |= {"tools": list(map(_tool, tools)), "tool_choice": _choice(choice, is_parallel)}
    return body | ({"output_config": output} if output else {})


def _tool(tool: Json) -> Json:
    if tool.get("type") != "function":
        return tool
    function = {key: value for key, value in tool["function"].items() if value is not None}
    schema = {"type": "object", **function.pop("parameters", {})}
    # With a type, a function would turn into a hosted tool that no check took for one.
    return _without({**function, "input_schema": schema, **tool.get("anthropic", {})}, "type")


def _choice(choice: str | Json, is_parallel: bool) -> Json:
    own: Json = {"type": _CHOICES[choice]} if isinstance(choice, str) else choice
    if own["type"] == "function":
        own = {"type": "tool", "name": own["function"]["name"]}
    is_serial = not is_parallel and own["type"] != "none"
    return own | ({"disable_parallel_tool_use": True} if is_serial else {})


def _blocks(message: Message) -> list[Json]:
    own = message.get("anthropic", {})
    blocks = list(_parts(message.get("content") or message.get("refusal")))
    if message["role"] == "tool":
        result = {"type": "tool_result", "tool_use_id": _id(message["tool_call_id"])}
        return [result | ({"content": blocks} if blocks else {}) | own]
    if "content" in own:  # the reply itself, from `Answer.as_message`
        return list(own["content"])
    for call in message.get("tool_calls") or ():
        name, arguments = call["function"]["name"], call["function"]["arguments"] or "{}"
        use: Json = {"type": "tool_use", "id": _id(call["id"]), "name": name}
        use["input"] = json.loads(arguments)
        blocks.append(use | call.get("anthropic", {}))
    for place, thought in enumerate(message.get(THOUGHTS) or ()):
        blocks.insert(thought.get("index", place), _without(thought, "index"))
    return blocks


def _parts(content: Any) -> Iterator[Json]:
    parts: Any = [{"type": "text", "text": content}] if isinstance(content, str) else content
    for part in parts or ():
        block = _without(part, "anthropic")
        match part:
            case {"type": "text", "text": text} if not text.strip():  # the API refuses these
                continue
            case {"type": "image_url", "image_url": {"url": url}}:
                block = {"type": "image", "source": _source(url)}
            case {"type": "file", "file": {"file_data": url}}:
                block = {"type": "document", "source": _source(url)}
            case {"type": "file" | "input_audio" as kind}:
                raise InputError(f"messages: Anthropic takes no {kind} in this form")
        yield block | part.get("anthropic", {})


def _source(url: str) -> Json:
    if not url.startswith("data:"):
        return {"type": "url", "url": url}
    kind, _, data = url.removeprefix("data:").partition(";base64,")
    if kind.startswith(("image/", "application/pdf")):
        return {"type": "base64", "media_type": kind, "data": data}
    return {"type": "text", "media_type": "text/plain", "data": b64decode(data).decode("utf-8-sig")}


def _id(given: str) -> str:
    """Other providers' ids, such as `functions.refund:0`, have characters that this API refuses."""
    return re.sub(r"[^\w-]", "_", given, flags=re.ASCII)


def _shared(request: Request, blocks: list[tuple[str, Json]]) -> int:
    """Count the first blocks that this call has in common with the application's own."""
    if request.purpose != "probe" or request.lost_tools:
        return len(blocks) if request.purpose == "draft" else 0
    asking = (
        place
        for place, (role, block) in enumerate(blocks)
        if role == "user" and block["type"] == "text" and request.question in block["text"]
    )
    return max(asking, default=0)


def _uncached(block: Json) -> Json:
    inner = block.get("content")
    nested = {"content": list(map(_uncached, inner))} if isinstance(inner, list) else {}
    return _without(block, "cache_control") | nested


def _conversation(blocks: list[tuple[str, Json]]) -> Json:
    """Gather blocks into the system prompt and alternating turns."""
    turns: list[Json] = []
    for role, block in blocks:
        if role not in _SYSTEM:
            role = "assistant" if role == "assistant" else "user"
            if not turns or turns[-1]["role"] != role:
                turns.append({"role": role, "content": []})
            turns[-1]["content"].append(block)
    system = [block for role, block in blocks if role in _SYSTEM]
    return {"messages": turns} | ({"system": system} if system else {})


def _without(fields: Json, key: str) -> Json:
    return {name: value for name, value in fields.items() if name != key}


def as_completion(reply: Json) -> Json:
    """Convert a reply to a chat completion, which has the original under `anthropic`."""
    blocks, usage = reply["content"], reply.get("usage") or {}
    further = {
        "tool_calls": [_call(block) for block in blocks if block["type"] == "tool_use"],
        THOUGHTS: [b | {"index": n} for n, b in enumerate(blocks) if b["type"] in _THINKING],
    }
    text = "".join(block["text"] for block in blocks if block["type"] == "text")
    message = {"role": "assistant", "content": text} | {k: v for k, v in further.items() if v}
    ending = finish_reason(reply["stop_reason"])
    # A compaction is billed, but left out of the reply's own counts.
    billed = [usage, *(u for u in usage.get("iterations") or () if u["type"] == "compaction")]
    fresh, read, written, output = (sum(u.get(f"{n}_tokens") or 0 for u in billed) for n in _COUNTS)
    prompt = fresh + read + written
    return {
        "id": reply.get("id"),
        "model": reply.get("model"),
        "choices": [{"index": 0, "message": message, "logprobs": None, "finish_reason": ending}],
        "usage": {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": read, "cache_write_tokens": written},
        },
        "anthropic": reply,
    }


def _call(use: Json) -> Json:
    arguments = use.pop("cut_off", None) or json.dumps(use["input"], ensure_ascii=False)
    return chat_call(use["id"], use["name"], arguments)


class MessageEvents:
    """Events of the Messages API. The SDK's own helper would repair a cut-off call by guessing."""

    def __init__(self) -> None:
        self._reply: Json = {}
        self._blocks: dict[int, Json] = {}

    def add(self, event: Json) -> Piece | None:
        match event:
            case {"type": "message_start", "message": reply}:
                self._reply = dict(reply)
            case {"type": "content_block_start", "index": index, "content_block": block}:
                self._blocks[index] = dict(block)
                return Piece(well_formed(block["text"])) if block.get("text") else None
            case {"type": "content_block_delta", "index": index, "delta": {"citation": citation}}:
                block = self._blocks[index]
                block["citations"] = [*(block.get("citations") or ()), citation]
            case {"type": "content_block_delta", "index": index, "delta": delta}:
                block = self._blocks[index]
                for key, text in _without(delta, "type").items():
                    block[key] = (block.get(key) or "") + text if isinstance(text, str) else text
                return Piece(well_formed(delta.get("text", "")))
            case {"type": "message_delta", "delta": delta}:
                counts = {k: v for k, v in (event.get("usage") or {}).items() if v is not None}
                self._reply |= delta | {"usage": (self._reply.get("usage") or {}) | counts}
        return None

    def whole(self, is_done: bool) -> Json | None:
        if not self._reply.get("stop_reason"):
            return None
        for block in self._blocks.values():
            if arguments := block.pop("partial_json", None):
                try:
                    block["input"] = json.loads(arguments)
                except ValueError:
                    block["cut_off"] = arguments
        return self._reply | {"content": list(self._blocks.values())}
