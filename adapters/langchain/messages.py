"""Convert between LangChain's messages and the guard's requests and answers."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import filterfalse
from typing import Any
from uuid import uuid4

from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    HumanMessage,
    convert_to_messages,
    convert_to_openai_messages,
)
from langchain_core.messages.ai import UsageMetadata
from langchain_core.messages.tool import tool_call_chunk
from langchain_core.output_parsers.openai_tools import make_invalid_tool_call

from guardrail.base.errors import InputError
from guardrail.values.answer import Answer, Piece, ToolCall, Usage
from guardrail.values.decision import Decision
from guardrail.values.request import Message, Request

from ..openai.replies import finish_reason, read_logprobs, read_tokens
from ..params import hosted_turns
from .params import answer_tools

METADATA_KEY = "guardrail"

_FINISH_KEYS = ("finish_reason", "stop_reason", "stopReason", "done_reason")
_OF_A_HOSTED_CALL = ("name", "tool_name", "args", "status", "output")
"""The fields kept of a hosted tool call. MCP calls have their real name in `tool_name`."""


def to_openai(messages: Sequence[BaseMessage]) -> list[Message]:
    """The messages in a form that any model can read, such as the one escalated to."""
    try:
        return [converted for message in messages for converted in _to_openai(message)]
    except ValueError as error:
        raise InputError(f"a message cannot be read: {error}") from None


def request_for(
    messages: Sequence[BaseMessage],
    params: Mapping[str, Any],
    carrying: frozenset[str] | None = None,
) -> Request:
    """Build a request. `carrying` overrides which tools hold structured output."""
    if carrying is None:
        carrying = answer_tools(params.get("tools", ()), params.get("tool_choice"))
    return replace(Request.of(to_openai(messages), params=params), answer_tools=carrying)


def reworded(messages: Sequence[BaseMessage], draft: Request, probe: Request) -> list[BaseMessage]:
    """Put the probe's question into the caller's messages, keeping provider-specific fields."""
    changes = {
        old: new
        for before, after in zip(draft.messages, probe.messages, strict=True)
        for old, new in zip(_texts(before), _texts(after), strict=True)
        if old != new
    }
    turn = max(i for i, m in enumerate(messages) if any(o["role"] == "user" for o in _to_openai(m)))
    message = messages[turn]

    def change(block: Any) -> Any:
        if isinstance(block, str):
            return changes.get(block, block)
        return block | {"text": change(block["text"])} if block.get("type") == "text" else block

    content = message.content
    update = {
        "content": change(content) if isinstance(content, str) else list(map(change, content)),
        # No provider is sent this, but it is part of the key of any cache on the way.
        "response_metadata": {**message.response_metadata, "probe": uuid4().hex},
    }
    return [*messages[:turn], message.model_copy(update=update), *messages[turn + 1 :]]


def sent_back(reply: AIMessage, retry: Request) -> list[BaseMessage]:
    """The turns that return doubted calls. Providers want their own message, with its reasoning."""
    turn, *results = retry.messages[-retry.withheld_turns :]
    has_ids = all(call["id"] for call in [*reply.tool_calls, *reply.invalid_tool_calls])
    return convert_to_messages([reply if has_ids else turn, *results])


def read(message: BaseMessage) -> Answer:
    """Convert a chat model's reply to an `Answer`, with the original message as `native`."""
    if not isinstance(message, AIMessage):
        return Answer(str(message.text), native=message)
    metadata = message.response_metadata
    reason = _finish_reason(message)
    if _dict(metadata, "prompt_feedback").get("block_reason"):  # Gemini's, with no reply at all
        reason = "content_filter"
    transcript = _dict(message.additional_kwargs, "audio").get("transcript")
    said = "\n\n".join(dict.fromkeys(filter(None, [str(_final(message).text), transcript])))
    blocks: Sequence[Any] = message.content_blocks
    refusals = [block["refusal"] for block in blocks if block["type"] == "refusal"]
    refusal = "".join(refusals) or message.additional_kwargs.get("refusal") or ""
    calls = [
        ToolCall(call["name"], json.dumps(call["args"], default=str), call["id"] or "")
        for call in message.tool_calls
    ] + [
        ToolCall(call["name"] or "", call["args"] or "", call["id"] or "")
        for call in message.invalid_tool_calls
    ]
    return Answer(
        said or refusal,
        finish_reason="tool_calls" if calls and reason == "stop" else reason,
        usage=_usage(message),
        tool_calls=tuple(calls),
        refused=bool(refusals or refusal) or reason == "content_filter",
        native=message,
        **_logprobs(message),
    )


class ChunkReader:
    """Reads the chunks of one stream. Only a block's first chunk says that it is commentary."""

    def __init__(self) -> None:
        self._commentary: set[object] = set()

    def read(self, chunk: BaseMessage) -> Piece:
        blocks = [block for block in chunk.content if isinstance(block, dict)]
        self._commentary |= {block.get("index") for block in blocks if _is_commentary(block)}
        is_answer = self._commentary.isdisjoint(block.get("index") for block in blocks)
        return Piece(str(chunk.text) if is_answer else "", native=chunk, **_logprobs(chunk))


def hosted_results(message: BaseMessage) -> str:
    """Return the calls and results of provider-hosted tools in this reply, as JSON."""
    found = [
        {key: fields[key] for key in _OF_A_HOSTED_CALL if key in fields}
        for block in _standard_blocks(message)
        if block["type"] in ("server_tool_call", "server_tool_result")
        for fields in [block.get("extras", {}) | block]
    ]
    return json.dumps(found, ensure_ascii=False, default=str) if found else ""


def has_failed(message: BaseMessage) -> bool:
    """Whether the provider gave up part of the way, so that the text is only a fragment."""
    return _finish_reason(message) == "error" or message.response_metadata.get("status") == "failed"


def write(answer: Answer, model: str) -> AIMessage:
    """The message for an answer, which is built anew unless a chat model gave it."""
    if isinstance(answer.native, AIMessage):
        return answer.native
    tokens = answer.usage
    message = AIMessage(
        answer.text,
        response_metadata={"model_name": model, "finish_reason": answer.finish_reason},
        additional_kwargs={"refusal": answer.text or "refused"} if answer.refused else {},
        usage_metadata=UsageMetadata(
            input_tokens=tokens.input_tokens,
            output_tokens=tokens.output_tokens,
            total_tokens=tokens.input_tokens + tokens.output_tokens,
        ),
    )
    for call in answer.tool_calls:
        call_id = call.id or f"call_{uuid4().hex}"
        if isinstance(arguments := parse_json(call.arguments or "{}"), dict):
            message.tool_calls.append(
                {"type": "tool_call", "name": call.name, "args": arguments, "id": call_id}
            )
        else:
            raw = {"id": call_id, "function": {"name": call.name, "arguments": call.arguments}}
            message.invalid_tool_calls.append(make_invalid_tool_call(raw, "not a JSON object"))
    return message


def shown(decision: Decision, answer: Answer | None) -> AIMessage:
    """Build the application's message: the released answer, or the rule's message instead."""
    if answer is None:
        message = AIMessage(decision.text)
    else:
        message = write(answer, (decision.escalation or decision).model)
        message = _final(message) if decision.mode == "enforce" else message
        if decision.text != answer.text:
            content = _with_text(message.content, answer.text, decision.text)
            message = message.model_copy(update={"content": content})
        if not decision.text.startswith(answer.text):  # these would spell out what was dropped
            message.additional_kwargs = _without(message.additional_kwargs, "audio")
            message.response_metadata = _without(message.response_metadata, "logprobs")
    metadata = {**message.response_metadata, METADATA_KEY: decision.model_dump(mode="json")}
    return message.model_copy(update={"response_metadata": metadata})


def is_rewritten(answer: Answer | None) -> bool:
    """Whether a released answer was cut, mended or retried, which drops its native message."""
    return answer is not None and answer.native is None


def as_chunk(message: Any) -> Any:
    """Convert a message to a stream's last chunk, the only one that carries the decision."""
    if not isinstance(message, AIMessage) or isinstance(message, AIMessageChunk):
        return message
    answer = read(message)
    calls = [
        tool_call_chunk(name=call.name, args=call.arguments, id=call.id or None, index=index)
        for index, call in enumerate(answer.tool_calls)
    ]
    fields = {key: value for key, value in message if key != "type"}
    chunk = AIMessageChunk(**fields, tool_call_chunks=calls, chunk_position="last")
    # A chunk repairs broken arguments by guessing, which would release an unchecked call.
    chunk.tool_calls, chunk.invalid_tool_calls = message.tool_calls, message.invalid_tool_calls
    return chunk


def remainder(message: AIMessage, sent: Sequence[AIMessageChunk]) -> AIMessage:
    """Return the part of a message that the chunks in `sent` have not yet delivered."""
    if not sent:
        return message
    decision = message.response_metadata.get(METADATA_KEY, {})
    if decision.get("mode") == "monitor":  # everything else was already streamed
        return AIMessage("", id=sent[0].id, response_metadata={METADATA_KEY: decision})
    text = message.text.removeprefix("".join(chunk.text for chunk in sent))
    content = _with_text(message.content, message.text, "") or ""
    if content and text:
        content = [*content, {"type": "text", "text": text}]
    return message.model_copy(update={"content": content or text, "id": sent[0].id})


def parse_json(text: str) -> Any:
    """`None` if the text is not JSON."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


def _is_commentary(block: object) -> bool:
    """Whether the Responses API marks a block as said on the way to the answer."""
    return isinstance(block, dict) and block.get("extras", block).get("phase") == "commentary"


def _final(message: AIMessage) -> AIMessage:
    if isinstance(message.content, str) or not any(map(_is_commentary, message.content)):
        return message
    return message.model_copy(update={"content": [*filterfalse(_is_commentary, message.content)]})


def _usage(message: AIMessage) -> Usage:
    usage = _dict(vars(message), "usage_metadata")
    cache = _dict(usage, "input_token_details")
    read, written = cache.get("cache_read") or 0, cache.get("cache_creation") or 0
    prompt = usage.get("input_tokens", 0)
    # xAI and Gemini count reasoning in the total alone.
    output = max(usage.get("output_tokens", 0), usage.get("total_tokens", 0) - prompt)
    return Usage(prompt, output, read, written)


def _logprobs(message: BaseMessage) -> dict[str, Any]:
    logprobs = _dict(message.response_metadata, "logprobs")
    return {"top_logprobs": read_logprobs(logprobs), "token_logprobs": read_tokens(logprobs)}


def _finish_reason(message: BaseMessage) -> str:
    metadata = message.response_metadata
    reasons = (
        *map(metadata.get, _FINISH_KEYS),
        _dict(metadata, "incomplete_details").get("reason"),
    )
    reason = finish_reason(next(filter(None, reasons), "stop"))
    return "stop" if reason == "tool_calls" else reason  # `read` infers it from the calls


def _to_openai(message: BaseMessage) -> list[Message]:
    if isinstance(message, AIMessage):  # its reasoning means nothing to another provider
        plain = message.model_copy(update={"content": str(message.text)})
        return [*hosted_turns(hosted_results(message)), *convert_to_openai_messages([plain])]
    if isinstance(message.content, str):
        return convert_to_openai_messages([message])
    message = message.model_copy(update={"content": list(map(_convertible, message.content))})
    return convert_to_openai_messages([message], text_format="block")


def _standard_blocks(message: BaseMessage) -> list[Any]:
    """Return standard content blocks, guessing the provider if a stored message lacks it."""
    blocks: list[Any] = list(message.content_blocks)
    if "model_provider" not in message.response_metadata:
        unknown = [block["value"] for block in blocks if block["type"] == "non_standard"]
        for provider in ("anthropic", "openai") if unknown else ():
            named = AIMessage(unknown, response_metadata={"model_provider": provider})
            with suppress(LookupError, TypeError, AttributeError):  # not this provider's form
                blocks += named.content_blocks
    return blocks


def _convertible(block: Any) -> Any:
    if isinstance(block, str):
        return block
    if block.get("source_type") == "text":  # LangChain's older form of a text file
        block = {"type": "text-plain", "text": block.get("text") or block.get("url", "")}
    if isinstance(block.get("image_url"), str):
        return {"type": "image_url", "image_url": {"url": block["image_url"]}}
    try:
        convert_to_openai_messages(HumanMessage([block]), text_format="block")
    except ValueError:  # such as video, which OpenAI's format has no part for
        return {"type": "non_standard", "value": block}
    return {"type": "non_standard"} | block  # Bedrock's blocks name no type


def _texts(message: Message) -> list[str]:
    content = message.get("content") or []
    if isinstance(content, str):
        return [content]
    return [part["text"] for part in content if part["type"] == "text"]


def _with_text(content: str | list[Any], old: str, new: str) -> str | list[Any]:
    """Add a caveat or drop unchecked text. Other blocks stay: providers want them sent back."""
    if isinstance(content, str):
        return new
    if new.startswith(old):
        return [*content, {"type": "text", "text": new.removeprefix(old)}]
    others = [block for block in content if isinstance(block, dict) and block.get("type") != "text"]
    return [*others, {"type": "text", "text": new}] if new else others


def _dict(values: dict[str, Any], key: str) -> dict[str, Any]:
    value = values.get(key)
    return value if isinstance(value, dict) else {}


def _without(values: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name != key}
