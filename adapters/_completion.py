"""Read a chat completion. The SDK checks nothing, and servers send all sorts with status 200."""

import json
from typing import Any

from guardrail.base.errors import ModelError
from guardrail.text.unicode import well_formed_copy
from guardrail.values.answer import Answer, ToolCall, Usage
from guardrail.values.request import text_of


def read_completion(name: str, reply: bytes, *, calls: int, notes: tuple[str, ...]) -> Answer:
    try:
        body = well_formed_copy(json.loads(reply))
        choice = body["choices"][0]
        message, usage = choice["message"], body.get("usage") or {}
        finish_reason = str(choice.get("finish_reason") or "stop")
        answer = Answer(
            text_of(message) or message.get("refusal") or "",
            finish_reason=finish_reason,
            usage=Usage(
                int(usage.get("prompt_tokens") or 0), int(usage.get("completion_tokens") or 0)
            ),
            tool_calls=tuple(map(_tool_call, message.get("tool_calls") or ())),
            refused=bool(message.get("refusal")) or finish_reason == "content_filter",
            top_logprobs=read_logprobs(choice.get("logprobs") or {}),
            notes=notes,
            calls=calls,
            native=body,
        )
        # A reasoning model can spend its whole allowance before any text; a retry would not help.
        if answer.is_empty and message.get("content") is None and finish_reason != "length":
            raise ValueError
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise ModelError(
            f"{name} sent a reply that holds no answer",
            status=502,
            retryable=True,
            detail=reply[:2000].decode(errors="replace"),
        ) from None
    return answer


def read_logprobs(logprobs: dict[str, Any]) -> tuple[dict[str, float], ...]:
    return tuple(
        {top["token"]: float(top["logprob"]) for top in token.get("top_logprobs") or [token]}
        for token in logprobs.get("content") or ()
    )


def _tool_call(call: dict[str, Any]) -> ToolCall:
    tool = call.get("function") or call["custom"]
    arguments = tool.get("arguments", tool.get("input", ""))
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return ToolCall(str(tool["name"]), text, str(call.get("id") or ""))
