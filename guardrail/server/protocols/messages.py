"""`POST /v1/messages`: Anthropic's Messages API, translated to chat and back.

What the chat format has no field for, such as a cache mark, goes under the key `anthropic` of its
part, tool, call or message. The provider `anthropic` puts it back, and others leave it out.
Documents and search results stay the blocks that they are.
"""

import json
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any
from uuid import uuid4

from pydantic import Field

from guardrail.base.errors import InputError
from guardrail.guard import GuardResult
from guardrail.server.bodies import Body, json_object
from guardrail.server.errors import Rejected
from guardrail.server.protocols.contract import Conversation, Pieces
from guardrail.server.reasoning import REASONING_FIELDS, reasoning_of
from guardrail.server.replies import Json, Presenter, ReplyHead, encode, frame, pick, without
from guardrail.values.answer import Piece
from guardrail.values.request import Message, Request, text_of

_HINTS = ("thinking", "output_config", "cache_control", "metadata", "service_tier", "speed")
"""Anthropic's own settings, which another upstream can answer without."""
_NEEDS = ("container", "mcp_servers", "context_management", "inference_geo")
"""Those that it cannot."""
_BLOCKS = ("text", "image", "document", "search_result", "tool_use", "tool_result")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_STOP_REASONS = {"length": "max_tokens", "content_filter": "refusal"}
_TOKENS_AN_IMAGE = 1600


class _Output(Body, extra="allow"):
    effort: str | None = None
    format: Json | None = None


class _Thinking(Body, extra="allow"):
    budget_tokens: int | None = None

    @property
    def effort(self) -> str | None:
        """The `reasoning_effort` that is nearest to the budget."""
        if (budget := self.budget_tokens) is None:
            return None
        return "low" if budget < 4096 else "medium" if budget < 16384 else "high"


class AnthropicBody(Conversation):
    route = "messages"
    max_tokens: int | None = Field(ge=0)
    messages: list[Json]
    system: Any = None
    tools: list[Json] | None = None
    tool_choice: Json | None = None
    stop_sequences: list[str] | None = None
    thinking: _Thinking | None = None
    output_config: _Output | None = None
    metadata: Json | None = None

    @property
    def user(self) -> str | None:
        return self.guardrail.user or (self.metadata or {}).get("user_id")

    def chat_messages(self) -> list[Message]:
        return [message for _, message in self._turns()]

    def places(self) -> list[Json]:
        return [place for place, _ in self._turns()]

    def chat_params(self) -> Json:
        params = without(self.model_extra or {}, *_HINTS, "output_format", "anthropic")
        params |= without({"max_tokens": self.max_tokens, "stop": self.stop_sequences or None})
        match params.get("context_management"):
            case {"edits": list(edits)} if any(map(_compacts, edits)):
                raise InputError("context_management: the gateway does not compact conversations")
        if self.tools:
            params |= {"tools": list(map(_tool, self.tools)), **_tool_choice(self.tool_choice)}
        match self._format:
            case {"type": "json_schema", "schema": dict(schema)}:
                named = {"name": "answer", "schema": schema}
                params["response_format"] = {"type": "json_schema", "json_schema": named}
            case wanted if wanted:
                raise InputError("output_config.format must be json_schema with its schema")
        return params

    def fitted(
        self, request: Request, routes: Sequence[str], headers: Mapping[str, str]
    ) -> Request:
        if self.route in routes:
            own = self.model_dump(include=set(_HINTS), exclude_none=True)
            if betas := headers.get("anthropic-beta"):
                own["betas"] = betas
            return replace(request, params={**request.params, "anthropic": own})
        needs = [key for key in _NEEDS if request.params.get(key)]
        tools = request.params.get("tools", ())
        needs += [f"tools: {tool['type']}" for tool in tools if tool["type"] != "function"]
        if request.messages[-1]["role"] == "assistant":
            needs.append("messages: an answer's start, in a last turn of the assistant,")
        if needs:
            raise InputError(f"{needs[0][:100]} needs `provider: anthropic` as the upstream")
        effort = (self.output_config or _Output()).effort or (self.thinking or _Thinking()).effort
        return replace(request, params={**request.params, **without({"reasoning_effort": effort})})

    def whole(self, completion: Json) -> Json:
        choice, own = completion["choices"][0], completion.get("anthropic", {})
        message, head = choice["message"], ReplyHead.of(completion)
        blocks = _own_blocks(own["content"], message) if own else list(_blocks(choice))
        has_calls = any(block["type"] == "tool_use" for block in blocks)
        ending = _STOP_REASONS.get(choice.get("finish_reason") or "")
        reply = _begun(head) | {
            "content": blocks,
            "stop_reason": ending or ("tool_use" if has_calls else "end_turn"),
            "usage": _usage(completion["usage"] or {}),
            **without(own, "content", "model"),
            "guardrail": completion["guardrail"],
        }
        if refusal := message.get("refusal"):
            details = {"type": "refusal", "category": None, "explanation": refusal}
            # The SDK parses every text block of a structured answer, and raises on prose.
            said = [] if self._format else [_text(refusal)]
            reply |= {"content": said, "stop_reason": "refusal", "stop_details": details}
        return reply

    async def events(
        self, head: ReplyHead, pieces: Pieces, presenter: Presenter
    ) -> AsyncIterator[bytes]:
        sent = ""
        async for piece in pieces:
            events: list[Json] = []
            match piece:
                case Piece(text=text) if text:
                    events += [] if sent else [_started(_begun(head)), _opening(0, _text(""))]
                    events.append(_delta(0, "text_delta", text=text))
                    sent += text
                case Rejected():
                    events.append(piece.for_anthropic)
                case GuardResult():
                    try:
                        events += _closing(self.whole(presenter.completion(piece)), sent)
                    except Rejected as failure:
                        events.append(failure.for_anthropic)
            yield b"".join(frame(event, event["type"]) for event in events)

    @property
    def _format(self) -> object:
        """The format of a structured answer, under today's name or its older one."""
        older = (self.model_extra or {}).get("output_format")
        return (self.output_config and self.output_config.format) or older

    def _turns(self) -> Iterator[tuple[Json, Message]]:
        """Yield the chat messages, each with its place. A tool's result is a message of its own."""
        if self.system:
            yield {"message": None}, {"role": "system", "content": _content(self.system, "system")}
        for index, turn in enumerate(self.messages):
            field, role = f"messages.{index}.content", turn.get("role")
            if role not in ("user", "assistant", "system"):
                raise InputError(f"messages.{index}.role must be user or assistant")
            blocks, rest = _listed(turn.get("content"), field), []
            if role == "assistant":
                yield {"message": index}, _assistant_turn(blocks, field)
                continue
            for number, block in enumerate(blocks):
                if block["type"] == "tool_result":
                    yield {"message": index, "block": number}, _result(block, f"{field}.{number}")
                else:
                    rest.append(block)
            if rest or not blocks:
                yield {"message": index}, {"role": role, "content": _content(rest, field)}


class CountBody(AnthropicBody):
    max_tokens: int | None = None


def estimate_tokens(request: Request) -> int:
    """Estimate the input tokens for an upstream that cannot count them, at four bytes each."""
    sources = request.sources
    text = sum(len(source.text.encode()) // 4 + 4 for source in sources)
    return text + _TOKENS_AN_IMAGE * sum(len(source.media) for source in sources)


def _compacts(edit: object) -> bool:
    """Whether it asks for a summary, which the guard would neither check nor release."""
    return isinstance(edit, dict) and str(edit.get("type")).startswith("compact")


def _listed(content: object, field: str) -> list[Json]:
    blocks = [_text(content)] if isinstance(content, str) else content
    if isinstance(blocks, list) and all(
        isinstance(block, dict) and isinstance(block.get("type"), str) for block in blocks
    ):
        return blocks
    raise InputError(f"{field} must be text, or a list of blocks that each have a type")


def _content(content: object, field: str) -> str | list[Json]:
    match parts := [_part(block, field) for block in _listed(content, field)]:
        case []:
            return ""
        case [{"type": "text", "text": str(text), **marks}] if not marks:
            return text  # plain text suits every chat template
    return parts


def _part(block: Json, field: str) -> Json:
    match block:
        case {"type": "text", "text": str(text)}:
            return _text(text) | _marks(block, "text")
        case {"type": "image", "source": {"type": "base64", "media_type": kind, "data": str(data)}}:
            url = f"data:{kind};base64,{data}"
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            pass
        case {"type": "image" | "document", "source": {"type": str()}}:
            return block
        case {"type": "search_result", "content": list()}:
            return block
        case {"type": kind} if kind in _BLOCKS:
            raise InputError(f"{field}: a {kind} block is incomplete, or in the wrong turn")
        case _:
            return block
    return {"type": "image_url", "image_url": {"url": url}} | _marks(block, "source")


def _marks(block: Json, *translated: str) -> Json:
    """The fields of a block that the chat format has no place for."""
    own = without(block, "type", *translated)
    return {"anthropic": own} if own else {}


def _result(block: Json, field: str) -> Message:
    if not isinstance(id := block.get("tool_use_id"), str):
        raise InputError(f"{field}.tool_use_id must be the id of a tool_use block")
    content = _content(block.get("content") or "", f"{field}.content")
    marks = _marks(block, "tool_use_id", "content")
    return {"role": "tool", "tool_call_id": id, "content": content, **marks}


def _assistant_turn(blocks: list[Json], field: str) -> Message:
    message: Message = {"role": "assistant"}
    said = []
    for index, block in enumerate(blocks):
        match block:
            case {"type": "tool_use", "id": str(id), "name": str(name), "input": dict(given)}:
                function = {"name": name, "arguments": json.dumps(given, ensure_ascii=False)}
                call = {"id": id, "type": "function", "function": function}
                marks = _marks(block, "id", "name", "input")
                message.setdefault("tool_calls", []).append(call | marks)
            case {"type": "thinking", "signature": str(held)} if held.startswith("{"):
                message |= pick(json_object(held.encode()), *REASONING_FIELDS)
            case {"type": "thinking" | "redacted_thinking"}:
                message["thinking_blocks"] = [*_thoughts(message), block | {"index": index}]
            case _:
                said.append(block)
    return message | {"content": _content(said, field) or (None if "tool_calls" in message else "")}


def _thoughts(message: Message) -> list[Json]:
    thoughts = message.get("thinking_blocks")
    return thoughts if isinstance(thoughts, list) else []


def _tool(tool: Json) -> Json:
    match tool:
        case {"type": str(kind)} if kind != "custom":
            return tool
        case {"name": str(), "input_schema": dict(schema)}:
            function = pick(tool, "name", "description", "strict") | {"parameters": schema}
            marks = _marks(tool, "input_schema", *function)
            return {"type": "function", "function": function, **marks}
    raise InputError("tools: a tool must have a name and an input_schema")


def _tool_choice(choice: Json | None) -> Json:
    named: object
    match choice:
        case None:
            return {}
        case {"type": "tool", "name": str(name)}:
            named = {"type": "function", "function": {"name": name}}
        case {"type": str(kind)} if kind in _CHOICES:
            named = _CHOICES[kind]
        case _:
            raise InputError("tool_choice must have the type auto, any or none, or tool and a name")
    serial = {"parallel_tool_calls": False} if choice.get("disable_parallel_tool_use") else {}
    return {"tool_choice": named, **serial}


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _begun(head: ReplyHead) -> Json:
    return {
        "id": f"msg_{head.decision_id}",
        "type": "message",
        "role": "assistant",
        "model": head.model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _usage({}),
    }


def _own_blocks(blocks: list[Json], message: Message) -> list[Json]:
    """Anthropic's own blocks, which have its citations, and after them any caveat."""
    said, text = "".join(b["text"] for b in blocks if b["type"] == "text"), text_of(message)
    caveat = text.strip().removeprefix(said.strip())
    return [*blocks, _text(caveat)] if caveat else blocks


def _blocks(choice: Json) -> Iterator[Json]:
    """Write a chat message as blocks."""
    message = choice["message"]
    if fields := reasoning_of(message):
        text = fields.get("reasoning_content") or fields.get("reasoning")
        # Clients send the signature back as it is, whatever it holds.
        held = {"signature": encode(fields).decode()}
        yield {"type": "thinking", "thinking": text if isinstance(text, str) else "", **held}
    if text := text_of(message):
        yield _text(text)
    for call in message.get("tool_calls") or ():
        name, given = call["function"]["name"], call["function"].get("arguments") or "{}"
        try:
            arguments = json_object(given.encode()) if isinstance(given, str) else given
        except InputError:
            if choice.get("finish_reason") == "length":
                return  # half a call cannot be written as an object
            cause = "the model's tool call has arguments that are not a JSON object"
            raise Rejected(502, "upstream_error", cause) from None
        id = call.get("id") or f"toolu_{uuid4().hex}"
        yield {"type": "tool_use", "id": id, "name": name, "input": arguments}


def _usage(usage: Json) -> Json:
    """Convert the token counts. Anthropic's `input_tokens` leaves out those of the cache."""
    details = usage.get("prompt_tokens_details") or {}
    read, written = (details.get(name) or 0 for name in ("cached_tokens", "cache_write_tokens"))
    return {
        "input_tokens": max((usage.get("prompt_tokens") or 0) - read - written, 0),
        "cache_read_input_tokens": read,
        "cache_creation_input_tokens": written,
        "output_tokens": usage.get("completion_tokens") or 0,
    }


def _closing(reply: Json, sent: str) -> Iterator[Json]:
    """Yield the events of a reply, but for the text that was `sent` in an open first block."""
    blocks = reply["content"]
    ending = {key: reply.get(key) for key in ("stop_reason", "stop_sequence", "stop_details")}
    if sent:
        texts = [block for block in blocks if block["type"] == "text"]
        said = "".join(block["text"] for block in texts)
        rest = _text(said[len(sent) :] if said.startswith(sent) else "")
        rest["citations"] = [each for block in texts for each in block.get("citations") or ()]
        blocks = [rest, *(block for block in blocks if block["type"] != "text")]
    else:  # the SDK's helper keeps the decision only if it comes here
        begun = {"content": [], "usage": reply["usage"] | {"output_tokens": 0}}
        yield _started(reply | dict.fromkeys(ending) | begun)
    for index, block in enumerate(blocks):
        blank, deltas = _in_deltas(index, block)
        if index or not sent:
            yield _opening(index, block | blank)
        yield from deltas
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": ending, **pick(reply, "usage", "guardrail")}
    yield {"type": "message_stop"}


def _in_deltas(index: int, block: Json) -> tuple[Json, list[Json]]:
    """Return the fields that a block starts without, and the events that fill them in."""
    match block:
        case {"type": "text", "text": text}:
            cited = [
                _delta(index, "citations_delta", citation=c) for c in block.get("citations") or ()
            ]
            blank = {"text": "", "citations": []} if cited else {"text": ""}
            return blank, [*cited, _delta(index, "text_delta", text=text)]
        case {"type": "thinking"}:
            blank = {"thinking": "", "signature": ""}
            return blank, [_delta(index, f"{k}_delta", **{k: block.get(k, "")}) for k in blank]
        case {"input": arguments}:
            written = encode(arguments).decode()
            return {"input": {}}, [_delta(index, "input_json_delta", partial_json=written)]
    return {}, []


def _started(message: Json) -> Json:
    return {"type": "message_start", "message": message}


def _opening(index: int, block: Json) -> Json:
    return {"type": "content_block_start", "index": index, "content_block": block}


def _delta(index: int, kind: str, **fields: Any) -> Json:
    return {"type": "content_block_delta", "index": index, "delta": {"type": kind, **fields}}
