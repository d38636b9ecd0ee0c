"""Write a request in the form of OpenAI's chat API, or of its Responses API."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from guardrail.base.errors import InputError
from guardrail.values.request import Message, text_of
from guardrail.values.sources import readable

from ..api_model import Json
from ..params import CAPS
from .replies import is_working

_STORED = ("conversation", "previous_response_id", "background")
_CHAT_ONLY = ("seed", "n", "stream_options")
_LOWEST_CAP = 16  # the API refuses less, and a check may ask for one token
_MARKED = ("content", "tools", "tool_calls")
_MEDIA = ("image_url", "file")


def chat_body(messages: Sequence[Message], params: Mapping[str, Any]) -> Json:
    return {**unmarked(params), "messages": for_chat(messages)}


def for_chat(messages: Sequence[Message]) -> list[Message]:
    """Fit messages to the chat API, where only a user's turn can hold an image or a file."""
    fitted: list[Message] = []
    for is_result, run in groupby(map(_plain, messages), lambda each: each["role"] == "tool"):
        moved: list[Json] = []
        for message in run:
            message.pop("phase", None)
            parts = message["content"] if isinstance(message.get("content"), list) else []
            if is_result and (media := [part for part in parts if part["type"] in _MEDIA]):
                moved += [_text(f"From the tool call {message.get('tool_call_id')}:"), *media]
                message["content"] = text_of(message) or "The result is in the next message."
            fitted.append(message)
        if moved:
            fitted.append({"role": "user", "content": moved})
    return fitted


def responses_body(messages: Sequence[Message], params: Mapping[str, Any]) -> Json:
    """Build the request with `store: false`, so the provider keeps no draft or probe."""
    if stored := next((key for key in _STORED if params.get(key)), None):
        raise InputError(f"{stored} would store drafts and probes. Send the whole conversation.")
    try:
        body = responses_settings(params)
        items = [item for message in messages for item in _items(_plain(message))]
    except (LookupError, TypeError, AttributeError):
        raise InputError(
            "a tool, tool call, file or format is not in the chat API's form"
        ) from None
    return {**body, "input": items, "store": False}


def _plain(message: Message) -> Message:
    """Copy a message without what only Anthropic takes. Its documents become text or files."""
    plain: Message = unmarked(message)
    if isinstance(content := plain.get("content"), list):
        plain["content"] = [part for block in content for part in _plain_parts(block)]
    match message:
        case {"role": "tool", "anthropic": {"is_error": True}} if isinstance(content, list):
            plain["content"].insert(0, _text("The tool failed."))
        case {"role": "tool", "anthropic": {"is_error": True}}:
            plain["content"] = f"The tool failed. {content or ''}"
    return plain


def _plain_parts(block: Json) -> Iterator[Json]:
    """Yield a content block as the chat API's parts."""
    match block:
        case {"type": "image", "source": {"url": url}}:
            yield {"type": "image_url", "image_url": {"url": url}}
        case {"type": "image", "source": {"media_type": kind, "data": data}}:
            yield {"type": "image_url", "image_url": {"url": f"data:{kind};base64,{data}"}}
        case {"type": "document", "source": {"type": "url" | "file"}}:
            raise InputError("a document must hold its data: only Anthropic reads a url or file_id")
        case {"type": "document", "source": source}:
            if about := [str(block[key]) for key in ("title", "context") if block.get(key)]:
                yield _text("\n".join(about))
            match source:
                case {"media_type": "application/pdf" as kind, "data": data}:
                    file = {"filename": "document.pdf", "file_data": f"data:{kind};base64,{data}"}
                    yield {"type": "file", "file": file}
                case {"content": list(blocks)}:
                    yield from (part for inner in blocks for part in _plain_parts(inner))
                case _:
                    yield _text(readable({"content": [{"source": source}]}))
        case {"type": str(kind)} if kind.endswith(("_result", "_tool_use", "tool_reference")):
            yield _text(readable({"content": [block]}))
        case _:
            yield block


def unmarked(value: Any) -> Any:
    """Copy messages, tools or params without the key that holds what only Anthropic has."""
    if isinstance(value, list | tuple):
        return list(map(unmarked, value))
    if not isinstance(value, Mapping):
        return value
    kept = {key: item for key, item in value.items() if key != "anthropic"}
    return kept | {key: unmarked(kept[key]) for key in _MARKED if key in kept}


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def responses_settings(params: Mapping[str, Any]) -> Json:
    """Translate the chat API's settings to those of the Responses API."""
    body = {k: v for k, v in unmarked(params).items() if k not in _CHAT_ONLY and v is not None}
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
    return body


def _flat(nested: Mapping[str, Any]) -> Json:
    """Flatten fields that the chat API nests under their type's name, as this API expects."""
    return {**nested.get(nested["type"], {}), "type": nested["type"]}  # last, so it cannot change


def _items(message: Message) -> Iterator[Json]:
    role, content = message["role"], message.get("content") or ""
    if role == "assistant":
        yield from filter(is_working, message.get("reasoning_items") or ())
        if text := text_of(message) or message.get("refusal"):
            phase = {"phase": message["phase"]} if message.get("phase") else {}
            yield {"role": role, "content": text, **phase}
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
