"""Read a chat completion. The SDK checks nothing, and servers send all sorts with status 200."""

import codecs
import json
import re
from collections.abc import Callable
from typing import Any

from guardrail.base.errors import ModelError
from guardrail.text.unicode import well_formed_copy
from guardrail.values.answer import Answer, ToolCall, Usage
from guardrail.values.request import text_of

# Providers' words for why an answer ended, by OpenAI's word. Any other is a plain stop.
_FINISH_REASONS = {
    "error": "error|abort|cancel|fail|malformed|insufficient_system_resource",
    "content_filter": "filter|safety|prohibited|blocklist|recitation|spii|refusal|guardrail",
    "length": "length|max_(?:output_)?tokens|context_window",
    "tool_calls": "tool_calls|tool_use",
}


def read_completion(name: str, reply: bytes, translate: Callable[[Any], Any] = dict) -> Answer:
    """``translate`` makes a chat completion of another API's reply."""
    try:
        body = translate(well_formed_copy(json.loads(reply)))
        choice = body["choices"][0]
        ending = "error" if choice.get("error") else finish_reason(choice.get("finish_reason"))
        if ending == "error":
            raise failed(f"{name} failed partway through its answer", reply)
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
        raise failed(f"{name} sent a reply that holds no answer", reply) from None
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


def failed(message: str, reply: bytes) -> ModelError:
    detail = reply[:2000].decode(errors="replace")
    return ModelError(message, status=502, retryable=True, detail=detail)
