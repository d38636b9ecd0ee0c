"""OpenAI's Responses API as an upstream: a chat request goes out, and a completion comes back."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from guardrail.base.errors import InputError
from guardrail.values.request import Message, text_of

from ..params import CAPS
from .replies import Json

_STORED = ("conversation", "previous_response_id", "background")
_CHAT_ONLY = ("seed", "n", "stream_options")
_LOWEST_CAP = 16  # the API refuses less, and a check may ask for one token
_INCOMPLETE = {"max_output_tokens": "length", "content_filter": "content_filter"}


def request_body(messages: Sequence[Message], params: Mapping[str, Any]) -> Json:
    """Build the request with `store: false`, so the provider keeps no draft or probe."""
    if stored := next((key for key in _STORED if params.get(key)), None):
        raise InputError(f"{stored} would store drafts and probes. Send the whole conversation.")
    body = {key: v for key, v in params.items() if key not in _CHAT_ONLY and v is not None}
    try:
        _rename_settings(body)
        items = [item for message in messages for item in _items(message)]
    except (LookupError, TypeError, AttributeError):
        raise InputError(
            "a tool, tool call, file or format is not in the chat API's form"
        ) from None
    return {**body, "input": items, "store": False}


def as_completion(response: Json) -> Json:
    output, usage = response["output"], response.get("usage") or {}
    parts = [part for item in output if item["type"] == "message" for part in item["content"]]
    texts = [part for part in parts if part["type"] == "output_text"]
    message = {
        "role": "assistant",
        "content": "".join(part["text"] for part in texts) if texts else None,
        "refusal": "".join(part["refusal"] for part in parts if part["type"] == "refusal") or None,
        "tool_calls": [_chat_call(item) for item in output if item["type"] == "function_call"],
        # With nothing stored, a bare id would be of no use on the next turn.
        "reasoning_items": [
            item
            for item in output
            if item["type"] == "reasoning"
            and (item.get("encrypted_content") or item.get("content"))
        ],
    }
    finish_reason = "tool_calls" if message["tool_calls"] else "stop"
    if response.get("status") not in (None, "completed"):
        reason = (response.get("incomplete_details") or {}).get("reason", "")
        finish_reason = _INCOMPLETE.get(reason, "error")
    tokens = [token for part in texts for token in part.get("logprobs") or ()]
    choice = {
        "index": 0,
        "message": {key: value for key, value in message.items() if value != []},
        "logprobs": {"content": tokens} if tokens else None,
        "finish_reason": finish_reason,
    }
    read, written = usage.get("input_tokens") or 0, usage.get("output_tokens") or 0
    return {
        **{key: response[key] for key in ("id", "model") if key in response},
        "choices": [choice],
        "usage": {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": usage.get("input_tokens_details"),
            "completion_tokens_details": usage.get("output_tokens_details"),
        },
    }


def _rename_settings(body: Json) -> None:
    for cap in CAPS:
        if cap in body:
            body["max_output_tokens"] = max(body.pop(cap), _LOWEST_CAP)
    if body.pop("logprobs", None):
        body["include"] = [*body.get("include", ()), "message.output_text.logprobs"]
    if effort := body.pop("reasoning_effort", None):
        body["reasoning"] = {**body.get("reasoning", {}), "effort": effort}
    if verbosity := body.pop("verbosity", None):
        body["text"] = {**body.get("text", {}), "verbosity": verbosity}
    if wanted := body.pop("response_format", None):
        body["text"] = {**body.get("text", {}), "format": _flat(wanted)}
    if tools := body.get("tools"):
        if any(tool["type"] != "function" for tool in tools):
            raise InputError(
                "only function tools can be sent: a probe would run a hosted one again"
            )
        # Unlike the chat API, this one is strict unless it is told otherwise.
        body["tools"] = [{"strict": False, **_flat(tool)} for tool in tools]
    if isinstance(choice := body.get("tool_choice"), Mapping):
        body["tool_choice"] = flat = _flat(choice)
        if "tools" in flat:
            flat["tools"] = list(map(_flat, flat["tools"]))


def _flat(nested: Mapping[str, Any]) -> Json:
    """Flatten fields that the chat API nests under their type's name, as this API expects."""
    return {"type": nested["type"], **nested.get(nested["type"], {})}


def _items(message: Message) -> Iterator[Json]:
    role, content = message["role"], message.get("content") or ""
    if role == "assistant":
        yield from (i for i in message.get("reasoning_items") or () if i["type"] == "reasoning")
        if text := text_of(message) or message.get("refusal"):
            yield {"role": role, "content": text}
        for call in message.get("tool_calls") or ():
            yield {**_flat(call), "type": "function_call", "call_id": call["id"]}
        return
    parts = content if isinstance(content, str) else list(map(_part, content))
    if role == "tool":
        yield {"type": "function_call_output", "call_id": message["tool_call_id"], "output": parts}
    else:
        yield {"role": role, "content": parts}


def _part(part: Json) -> Json:
    match part:
        case {"type": "text"}:
            return {"type": "input_text", "text": part["text"]}
        case {"type": "image_url", "image_url": image}:
            detail = image.get("detail", "auto")
            return {"type": "input_image", "image_url": image["url"], "detail": detail}
        case {"type": "file"}:
            return {**part["file"], "type": "input_file"}
    return part


def _chat_call(item: Json) -> Json:
    function = {"name": item["name"], "arguments": item["arguments"]}
    return {"id": item["call_id"], "type": "function", "function": function}
