"""A ruling as a chat completion. Every protocol's reply is made from that, and from nothing else.

It is built up from what the policy released. It is never the upstream's body with parts taken out,
since that can hold text which nobody checked: reasoning, further choices, debugging fields.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

from pydantic_core import to_json
from starlette.responses import Response

from guardrail.guard import Ruling
from guardrail.policy import Policy
from guardrail.server import reasoning
from guardrail.server.errors import ACTION_HEADER, DECISION_HEADER
from guardrail.values.answer import Piece, ToolCall
from guardrail.values.decision import Decision
from guardrail.values.request import Request

Json: TypeAlias = dict[str, Any]

METADATA = ("id", "created", "model", "system_fingerprint", "service_tier", "usage")
SOURCES = ("citations", "search_results")


@dataclass(frozen=True)
class Head:
    """What a stream must say before its first text."""

    id: str
    created: int
    model: str
    decision_id: str

    @classmethod
    def of(cls, completion: Json) -> Self:
        decision: Decision = completion["guardrail"]
        return cls(completion["id"], completion["created"], completion["model"], decision.id)

    @classmethod
    def early(cls, decision_id: str, model: str, first: Piece) -> Self:
        """Before there is a completion. A monitor keeps the upstream's own names."""
        ours: Json = {"id": f"chatcmpl-{decision_id}", "created": int(time.time()), "model": model}
        theirs = first.native if isinstance(first.native, dict) else {}
        return cls(**ours | pick(theirs, *ours), decision_id=decision_id)


@dataclass(frozen=True)
class Presenter:
    """Says what the caller of one request may see."""

    request: Request
    policy: Policy

    def completion(self, ruling: Ruling) -> Json:
        decision, answer = ruling.decision, ruling.answer
        native = answer.native if answer else None
        upstream = native if isinstance(native, dict) and "choices" in native else {}
        given = upstream["choices"][0] if upstream else {}
        usage = answer.usage if answer else decision.usage
        if decision.mode != "enforce":  # nothing is held back, so the caller must see no change
            kept, choice = upstream, given or _choice(ruling, {})
        else:
            kept, choice = pick(upstream, *METADATA, *SOURCES), _choice(ruling, given)
            if self.policy.reasoning == "pass":
                choice["message"] |= pick(given.get("message", {}), *reasoning.FIELDS)
        if choice.get("logprobs"):
            choice = choice | {"logprobs": self.as_asked(choice["logprobs"])}
        if answer is None and _is_structured(self.request):
            choice["message"]["refusal"] = decision.text  # so that no client tries to parse it
        return {
            "id": f"chatcmpl-{decision.id}",
            "object": "chat.completion",
            "created": int(decision.created_at.timestamp()),
            "model": (decision.escalation or decision).model,
            "usage": {
                "prompt_tokens": usage.input_tokens,
                "completion_tokens": usage.output_tokens,
                "total_tokens": usage.input_tokens + usage.output_tokens,
            },
            **kept,
            "choices": [choice],
            "guardrail": decision,
        }

    def as_asked(self, logprobs: Json | None) -> Json | None:
        """Without the log-probabilities that only a detector asked for."""
        declarations = self.policy.declarations.values()
        if not (logprobs and any("logprobs" in each.draft_params for each in declarations)):
            return logprobs
        if not self.request.params.get("logprobs"):
            return None
        most = self.request.params.get("top_logprobs") or 0
        tokens = logprobs.get("content") or ()
        kept = [t | {"top_logprobs": (t.get("top_logprobs") or [])[:most]} for t in tokens]
        return logprobs | {"content": kept}


def as_json(body: object, decision: Decision | None = None) -> Response:
    return Response(encode(body), headers=headers_of(decision), media_type="application/json")


def pick(source: Mapping[str, Any], *keys: str) -> Json:
    return {key: source[key] for key in keys if source.get(key) is not None}


def encode(body: object) -> bytes:
    return to_json(body, inf_nan_mode="null")  # a log-probability can be minus infinity


def _choice(ruling: Ruling, upstream: Mapping[str, Any]) -> Json:
    decision, answer = ruling.decision, ruling.answer
    said = upstream.get("message", {})
    message: Json = {"role": "assistant", "content": decision.text, "refusal": None}
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": "stop"}
    if answer is None:
        return choice
    choice["finish_reason"] = answer.finish_reason
    if decision.tool_calls:
        # Prefer the upstream's own calls, which can carry signatures that it wants back.
        made = [_tool_call(call, f"{decision.id}_{n}") for n, call in enumerate(answer.tool_calls)]
        message |= {"content": decision.text or None, "tool_calls": said.get("tool_calls") or made}
        if answer.finish_reason == "stop" and not upstream:
            choice["finish_reason"] = "tool_calls"
    elif said.get("refusal"):
        message |= {"content": None, "refusal": decision.text}
    elif (said.get("audio") or {}).get("transcript") == answer.text:
        # A caveat cannot be spoken, so it comes as text.
        message |= {"content": decision.text if decision.message else None, "audio": said["audio"]}
    else:
        message |= pick(said, "annotations")
        choice["logprobs"] = _logprobs(upstream, answer.text)
    return choice


def _logprobs(choice: Mapping[str, Any], text: str) -> Json | None:
    """Some servers list the tokens of the reasoning too. Only the answer's own are passed on."""
    tokens = (choice.get("logprobs") or {}).get("content") or []
    pieces = [bytes(token.get("bytes") or token.get("token", "").encode()) for token in tokens]
    # The last token may be a marker such as <|im_end|>.
    spellings = (b"".join(pieces).strip(), b"".join(pieces[:-1]).strip())
    is_answer = tokens and text.encode().strip() in spellings
    return {"content": tokens, "refusal": None} if is_answer else None


def _tool_call(call: ToolCall, fallback_id: str) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id or f"call_{fallback_id}", "type": "function", "function": function}


def _is_structured(request: Request) -> bool:
    return request.wants_json or request.params.get("tool_choice") not in (None, "auto", "none")


def headers_of(decision: Decision | None) -> dict[str, str]:
    if decision is None:
        return {}
    headers = {ACTION_HEADER: decision.action, DECISION_HEADER: decision.id}
    if decision.removed:
        headers["x-guardrail-removed"] = str(sum(end - start for start, end in decision.removed))
    return headers
