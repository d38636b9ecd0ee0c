"""Turn a guard's result into a chat completion, from which every protocol's reply is made.

A completion is built from what the policy released. It is never the upstream's body with parts
taken out, since that can hold unchecked text: reasoning, further choices, debugging fields.
"""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

from pydantic_core import to_json
from starlette.responses import Response

from guardrail.guard import GuardResult
from guardrail.policy import Policy
from guardrail.server.errors import ACTION_HEADER, DECISION_HEADER
from guardrail.server.reasoning import REASONING_FIELDS
from guardrail.values.answer import Piece, ToolCall
from guardrail.values.decision import Decision
from guardrail.values.request import Request

Json: TypeAlias = dict[str, Any]

METADATA = ("id", "created", "model", "system_fingerprint", "service_tier", "usage")
SOURCES = ("citations", "search_results")


@dataclass(frozen=True)
class ReplyHead:
    """The fields that a stream must send before its first text."""

    id: str
    created: int
    model: str
    decision_id: str

    @classmethod
    def of(cls, completion: Json) -> Self:
        decision_id = completion["guardrail"]["id"]
        return cls(completion["id"], completion["created"], completion["model"], decision_id)

    @classmethod
    def early(cls, decision_id: str, model: str, first: Piece) -> Self:
        """Make a head before there is a completion. Monitor mode keeps the upstream's fields."""
        ours: Json = {"id": f"chatcmpl-{decision_id}", "created": int(time.time()), "model": model}
        theirs = first.native if isinstance(first.native, dict) else {}
        return cls(**ours | pick(theirs, *ours), decision_id=decision_id)


@dataclass(frozen=True)
class Presenter:
    """Builds the completion that the caller of one request may see."""

    request: Request
    policy: Policy
    places: Callable[[], list[Json] | None] = lambda: None
    """Gives the place of each of the request's messages in the client's own body."""

    def completion(self, result: GuardResult) -> Json:
        decision, answer = result.decision, result.answer
        native = answer.native if answer else None
        upstream = native if isinstance(native, dict) and "choices" in native else {}
        given = upstream["choices"][0] if upstream else {}
        usage = answer.usage if answer else decision.usage
        if decision.mode != "enforce":  # nothing is held back, so the caller must see no change
            kept, choice = upstream, given or _choice(result, {})
        else:
            kept, choice = self._released(upstream, decision), _choice(result, given)
            if self.policy.reasoning == "pass":
                choice["message"] |= pick(given.get("message", {}), *REASONING_FIELDS)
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
                "prompt_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": usage.cache_write_tokens,
                },
            },
            **kept,
            "choices": [choice],
            "guardrail": self._placed(decision.model_dump()),
        }

    def _released(self, upstream: Json, decision: Decision) -> Json:
        """The fields of the upstream's reply that may go out beside its released message."""
        has_sources = (decision.escalation or decision).checked or not decision.tool_calls
        kept = pick(upstream, *METADATA, *(SOURCES if has_sources else ()))
        if reply := upstream.get("anthropic"):
            said = "".join(block["text"] for block in reply["content"] if block["type"] == "text")
            kinds = (
                *["text"] * decision.text.strip().startswith(said.strip()),
                *["tool_use"] * bool(decision.tool_calls),
                *["thinking", "redacted_thinking"] * (self.policy.reasoning == "pass"),
            )
            hosted = ("_tool_use", "_tool_result") if has_sources else ()  # they have already run
            blocks = [
                b for b in reply["content"] if b["type"] in kinds or b["type"].endswith(hosted)
            ]
            ending = pick(reply, "id", "stop_reason", "stop_sequence", "usage", "container")
            kept["anthropic"] = ending | {"content": blocks}
        return kept

    def _placed(self, decision: Json) -> Json:
        """Make the citations count messages as the client's own protocol does."""
        cited = [each for each in decision["citations"] if each["message"] is not None]
        if cited and (places := self.places()):
            for each in cited:
                each |= dict(enumerate(places)).get(each["message"], {"message": None})
        if decision["escalation"]:
            self._placed(decision["escalation"])
        return decision

    def as_asked(self, logprobs: Json | None) -> Json | None:
        """Leave out the log-probabilities that only a detector asked for."""
        declarations = self.policy.declarations.values()
        if not (logprobs and any("logprobs" in each.draft_params for each in declarations)):
            return logprobs
        if not self.request.params.get("logprobs"):
            return None
        most = self.request.params.get("top_logprobs") or 0
        tokens = logprobs.get("content") or ()
        kept = [t | {"top_logprobs": (t.get("top_logprobs") or [])[:most]} for t in tokens]
        return logprobs | {"content": kept}


def as_json(body: object, decision: Decision | None = None, status: int = 200) -> Response:
    return Response(encode(body), status, headers_of(decision), "application/json")


def headers_of(decision: Decision | None) -> dict[str, str]:
    if decision is None:
        return {}
    headers = {ACTION_HEADER: decision.action, DECISION_HEADER: decision.id}
    for name, spans in (("removed", decision.removed), ("replaced", decision.replaced)):
        if spans:
            headers[f"x-guardrail-{name}"] = str(sum(end - start for start, end in spans))
    return headers | ({"x-guardrail-retried": "true"} if decision.retried else {})


def pick(source: Mapping[str, Any], *keys: str) -> Json:
    return {key: source[key] for key in keys if source.get(key) is not None}


def without(source: Mapping[str, Any], *keys: str) -> Json:
    return {key: value for key, value in source.items() if key not in keys and value is not None}


def frame(data: object, event: str | None = None) -> bytes:
    """Write one server-sent event."""
    return (b"event: %b\n" % event.encode() if event else b"") + b"data: %b\n\n" % encode(data)


def encode(body: object) -> bytes:
    return to_json(body, inf_nan_mode="null")  # a log-probability can be minus infinity


def _choice(result: GuardResult, upstream: Mapping[str, Any]) -> Json:
    decision, answer = result.decision, result.answer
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
        message |= pick(said, "annotations", "phase")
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
