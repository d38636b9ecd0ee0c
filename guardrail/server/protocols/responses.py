"""`POST /v1/responses`: OpenAI's Responses API, translated to chat and back."""

from collections.abc import AsyncIterator, Iterator
from itertools import count
from typing import Any, TypeAlias

from guardrail.base.errors import InputError
from guardrail.guard import GuardResult
from guardrail.server.bodies import json_object
from guardrail.server.errors import Rejected
from guardrail.server.protocols.contract import Conversation, Pieces
from guardrail.server.reasoning import REASONING_FIELDS, reasoning_of
from guardrail.server.replies import Json, Presenter, ReplyHead, encode, frame, pick, without
from guardrail.values.answer import Piece
from guardrail.values.request import Message, text_of

Event: TypeAlias = tuple[str, Json]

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

_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_FAILURES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}  # of the few that the SDK knows
_NO_TEXT: Json = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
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
        return [message for _, message in _turns(self.instructions, self.input)]

    def places(self) -> list[Json]:
        return [{"message": index} for index, _ in _turns(self.instructions, self.input)]

    def chat_params(self) -> Json:
        return _params(self.model_extra or {})

    def whole(self, completion: Json) -> Json:
        return self._finished(ReplyHead.of(completion), completion)

    async def events(
        self, head: ReplyHead, pieces: Pieces, presenter: Presenter
    ) -> AsyncIterator[bytes]:
        numbers = count()

        def framed(*events: Event) -> bytes:
            numbered = (
                {"type": f"response.{kind}", "sequence_number": next(numbers), **fields}
                for kind, fields in events
            )
            return b"".join(frame(event, str(event["type"])) for event in numbered)

        begun = {"response": self._response(head)}
        yield framed(("created", begun), ("in_progress", begun))
        message, sent = _message(head.decision_id, _NO_TEXT), ""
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
            output.insert(0, _said(key, said if said.startswith(sent) else sent, choice))
        if reason := _INCOMPLETE.get(choice.get("finish_reason") or ""):
            output[-1]["status"] = "incomplete"
        return self._response(head) | {
            "status": "incomplete" if reason else "completed",
            "incomplete_details": reason and {"reason": reason},
            "output": output,
            "usage": _usage(completion["usage"] or {}),
            "guardrail": completion["guardrail"],
        }


def _params(fields: Json) -> Json:
    """The settings under their chat names. Those that are not known pass as they are."""
    params = without(fields, *_NOT_SENT)
    for key, advice in _NEEDS_STATE.items():
        if params.pop(key, None):
            raise InputError(f"{key}: {advice}")
    if "max_output_tokens" in params:
        params["max_tokens"] = params.pop("max_output_tokens")
    included = _take(params, "include", list)
    if "message.output_text.logprobs" in included or params.get("top_logprobs"):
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


def _turns(instructions: str | None, items: object) -> list[tuple[int | None, Message]]:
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


def _output(choice: Json, key: str) -> Iterator[Json]:
    message = choice["message"]
    if fields := reasoning_of(message):
        # Clients send this field back as it is, whatever it holds.
        held = {"encrypted_content": encode(fields).decode()}
        text = fields.get("reasoning_content") or fields.get("reasoning")
        summary = [{"type": "summary_text", "text": text}] if isinstance(text, str) else []
        yield {"type": "reasoning", "id": f"rs_{key}", "summary": summary, **held}
    calls = message.get("tool_calls") or ()
    transcript = (message.get("audio") or {}).get("transcript")  # this API cannot output audio
    if message.get("refusal"):
        yield _message(key, {"type": "refusal", "refusal": message["refusal"]})
    elif (text := text_of(message) or str(transcript or "")) or not calls:
        yield _said(key, text, choice)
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


def _message(key: str, part: Json) -> Json:
    fields = {"role": "assistant", "status": "completed", "content": [part]}
    return {"type": "message", "id": f"msg_{key}", **fields}


def _said(key: str, text: str, choice: Json) -> Json:
    """A message with the text, and with what the upstream noted about it."""
    notes = choice["message"].get("annotations") or ()
    cited = [{"type": "url_citation", **n["url_citation"]} for n in notes if "url_citation" in n]
    tokens = (choice.get("logprobs") or {}).get("content") or []
    part = _NO_TEXT | {"text": text, "annotations": cited, "logprobs": tokens}
    return _message(key, part) | pick(choice["message"], "phase")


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
        empty = part | {"refusal": ""} if part["type"] == "refusal" else _NO_TEXT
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
