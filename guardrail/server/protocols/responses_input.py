"""Translate a request to the Responses API into the chat API's messages and parameters."""

from typing import Any

from guardrail.base.errors import InputError
from guardrail.server.bodies import json_object
from guardrail.server.replies import REASONING_FIELDS, Json, pick
from guardrail.values.request import Message

_WHOLE = "so send the whole conversation as input"
_NEEDS_STATE = {
    "previous_response_id": (
        f"the gateway stores no responses, {_WHOLE}. In the Agents SDK, use a session in place of "
        "previous_response_id and auto_previous_response_id; in pydantic-ai, unset "
        "openai_previous_response_id; in ChatOpenAI, set use_previous_response_id=False."
    ),
    "conversation": (
        f"the gateway stores no conversations, {_WHOLE}. In the Agents SDK, use a local session "
        "in place of conversation_id; in pydantic-ai, unset openai_conversation_id."
    ),
    "prompt": "the gateway has no stored prompts. Send the text as instructions.",
    "background": "the gateway stores no responses to fetch later. Set background=False.",
    "context_management": "the gateway does not compact conversations. Leave it unset.",
}
# These concern stored responses, hosted tools or the form of the reply. No chat API takes them.
_NOT_SENT = ("store", "metadata", "stream_options", "truncation", "max_tool_calls")


def params_of(fields: Json) -> Json:
    """The settings under their chat names. Those that are not known pass as they are."""
    params = {key: value for key, value in fields.items() if value is not None}
    for key, advice in _NEEDS_STATE.items():
        if params.pop(key, None):
            raise InputError(f"{key}: {advice}")
    for key in _NOT_SENT:
        params.pop(key, None)
    if "max_output_tokens" in params:
        params["max_tokens"] = params.pop("max_output_tokens")
    if "message.output_text.logprobs" in _take(params, "include", list) or params.get(
        "top_logprobs"
    ):
        params["logprobs"] = True
    else:
        params.pop("top_logprobs", None)
    if effort := _take(params, "reasoning", dict).get("effort"):
        params["reasoning_effort"] = effort
    text = _take(params, "text", dict)
    params |= pick(text, "verbosity") | _format(text.get("format"))
    if tools := _take(params, "tools", list):
        params["tools"] = list(map(_tool, tools))
        if isinstance(params.get("tool_choice"), dict):
            params["tool_choice"] = _tool_choice(params["tool_choice"])
    else:  # without tools, the chat API refuses these
        params.pop("tool_choice", None)
        params.pop("parallel_tool_calls", None)
    return params


def turns_of(instructions: str | None, items: object) -> list[tuple[int | None, Message]]:
    """The chat messages, each with the index of the item that it starts at."""
    if not isinstance(items, str | list):
        raise InputError("input must be text or a list of items")
    messages: list[Message] = [{"role": "system", "content": instructions}] if instructions else []
    starts: list[int | None] = [None] * len(messages)
    listed = [{"role": "user", "content": items}] if isinstance(items, str) else items
    for index, item in enumerate(listed):
        _add(messages, item)
        starts += [index] * (len(messages) - len(starts))
    turns = zip(starts, messages, strict=True)
    # Reasoning that led to no message is of no use to any model.
    return [(at, m) for at, m in turns if m["content"] is not None or "tool_calls" in m]


def _add(messages: list[Message], item: Any) -> None:
    match item:
        case {"role": "assistant", "content": content}:
            turn = _assistant_turn(messages, is_text=True)
            turn |= {"content": _content(content), **pick(item, "phase")}
        case {"role": role, "content": str() | list() as content}:
            # Many chat servers lack the developer role, and OpenAI accepts system in its place.
            role = "system" if role == "developer" else role
            messages.append({"role": role, "content": _content(content)})
        case {"type": "function_call", "call_id": str(id), "name": str(), "arguments": str()}:
            call = {"id": id, "type": "function", "function": pick(item, "name", "arguments")}
            _assistant_turn(messages).setdefault("tool_calls", []).append(call)
        case {"type": "function_call_output", "call_id": str(id), "output": output}:
            messages.append({"role": "tool", "tool_call_id": id, "content": _content(output)})
        case {"type": "reasoning", "encrypted_content": str(held)} if held.startswith("{"):
            _assistant_turn(messages).update(pick(json_object(held.encode()), *REASONING_FIELDS))
        case {"type": "reasoning"}:
            pass  # another provider's, which this upstream could not read
        case {"type": "item_reference"} | {"id": str()} if item.keys() <= {"type", "id"}:
            raise InputError(
                f"input: the gateway stores no items to refer to, {_WHOLE}. In the Vercel AI SDK, "
                "set providerOptions: { openai: { store: false } }."
            )
        case _:
            kind = str(item.get("type", "message") if isinstance(item, dict) else item)[:50]
            raise InputError(
                f'input: cannot use the item "{kind}". Send a message (role, content), a '
                "function_call (call_id, name, arguments) or its output (call_id, output)."
            )


def _assistant_turn(messages: list[Message], *, is_text: bool = False) -> Message:
    """Return the assistant message that collects one turn's reasoning, text and tool calls."""
    last = messages[-1] if messages else {}
    if last.get("role") != "assistant" or (is_text and last["content"] is not None):
        messages.append({"role": "assistant", "content": None})
    return messages[-1]


def _content(content: object) -> str | list[Json]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InputError("input: content and output must be text or a list of parts")
    parts = list(map(_part, content))
    # Plain text suits every chat template.
    return parts[0]["text"] if [part["type"] for part in parts] == ["text"] else parts


def _part(part: Any) -> Json:
    match part:
        case {"type": "input_text" | "output_text" | "text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "refusal", "refusal": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "input_image", "image_url": str(url)}:
            return {"type": "image_url", "image_url": {"url": url, **pick(part, "detail")}}
        case {"type": "input_file", "file_data": str()} | {"type": "input_file", "file_id": str()}:
            return {"type": "file", "file": pick(part, "file_data", "file_id", "filename")}
        case {"type": "input_audio"}:
            return dict(part)
    raise InputError(
        "input: a part must be input_text with text, input_image with image_url, or input_file "
        "with file_data. In place of a file_url or an image's file_id, send the data itself."
    )


def _format(wanted: Any) -> Json:
    match wanted:
        case None | {"type": "text"}:
            return {}
        case {"type": "json_object"}:
            return {"response_format": {"type": "json_object"}}
        case {"type": "json_schema", "schema": dict()}:
            schema = pick(wanted, "name", "description", "schema", "strict")
            return {"response_format": {"type": "json_schema", "json_schema": schema}}
    raise InputError("text.format must be text, json_object, or json_schema with its schema")


def _tool(tool: Any) -> Json:
    match tool:
        case {"type": "function", "name": str()}:
            function = pick(tool, "name", "description", "parameters", "strict")
            return {"type": "function", "function": function}
        case {"type": str(kind)} if kind != "function":
            raise InputError(
                f'tools: "{kind[:50]}" is not a function tool. A provider would run a hosted tool '
                "again for each probe. Take it out of tools (builtin_tools in pydantic-ai), and "
                "run it in your application as a function tool or a local MCP server."
            )
    raise InputError('tools: a tool must look like {"type": "function", "name": "..."}')


def _tool_choice(choice: object) -> Json:
    match choice:
        case {"type": "function", "name": str(name)}:
            return {"type": "function", "function": {"name": name}}
        case {"type": "allowed_tools", "mode": str(mode), "tools": list(tools)}:
            allowed = {"mode": mode, "tools": list(map(_tool, tools))}
            return {"type": "allowed_tools", "allowed_tools": allowed}
    raise InputError("tool_choice must be auto, none, required, a function, or allowed_tools")


def _take(params: Json, key: str, kind: type) -> Any:
    if not isinstance(value := params.pop(key, kind()), kind):
        raise InputError(f"{key} must be {'a list' if kind is list else 'an object'}")
    return value
