"""A decision as a chat completion, whole or as a stream of events.

A reply is built up from what the policy released. It is never the upstream's body with parts taken
out, since that can hold text which nobody checked: reasoning, further choices, debugging fields.
"""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from pydantic_core import to_json
from starlette.responses import Response

from guardrail.guard import Ruling
from guardrail.server.errors import DECISION_HEADER
from guardrail.values.answer import ToolCall
from guardrail.values.decision import Decision
from guardrail.values.request import Request

Json: TypeAlias = dict[str, Any]

_METADATA = ("id", "created", "model", "system_fingerprint", "service_tier", "usage")
_SOURCES = ("citations", "search_results")


def completion(ruling: Ruling, request: Request) -> Json:
    decision, answer = ruling.decision, ruling.answer
    native = answer.native if answer else None
    upstream = native if isinstance(native, dict) and "choices" in native else {}
    usage = answer.usage if answer else decision.usage
    if decision.mode == "shadow":  # nothing is held back, so the application must see no change
        kept, choice = upstream, upstream["choices"][0] if upstream else _choice(ruling, {})
    else:
        kept = _pick(upstream, *_METADATA, *_SOURCES)
        choice = _choice(ruling, upstream["choices"][0] if upstream else {})
    if answer is None and _is_structured(request):
        choice["message"]["refusal"] = decision.text  # so that no client tries to parse the message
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


def as_json(body: object, decision: Decision | None = None) -> Response:
    return Response(_encode(body), headers=_headers(decision), media_type="application/json")


def as_stream(whole: Json, *, include_usage: bool) -> Response:
    """The decision is made before the first byte, so all events are ready at once."""
    events = [*map(_encode, _chunks(whole, include_usage)), b"[DONE]"]
    return Response(
        b"".join(b"data: %b\n\n" % event for event in events),
        headers=_headers(whole["guardrail"]) | {"cache-control": "no-cache"},
        media_type="text/event-stream",
    )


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
    else:
        message |= _pick(said, "annotations")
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


def _chunks(whole: Json, include_usage: bool) -> Iterator[Json]:
    choice = whole["choices"][0]
    head = _pick(whole, *_METADATA) | {"object": "chat.completion.chunk", "usage": None}
    delta = {key: value for key, value in choice["message"].items() if value is not None}
    if calls := delta.pop("tool_calls", None):
        delta["tool_calls"] = [{**call, "index": index} for index, call in enumerate(calls)]

    def chunk(delta: Json, **fields: Any) -> Json:
        blank = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": None}
        return {**head, "choices": [blank | fields]}

    # Clients add chunks up, so each thing is said once: the role, the answer, the decision.
    yield chunk({"role": delta.pop("role", "assistant")})
    yield chunk(delta, logprobs=choice.get("logprobs"))
    last = chunk({}, finish_reason=choice.get("finish_reason") or "stop")
    yield last | _pick(whole, *_SOURCES, "guardrail")
    if include_usage:
        yield {**head, "choices": [], "usage": whole["usage"]}


def _is_structured(request: Request) -> bool:
    return request.wants_json or request.params.get("tool_choice") not in (None, "auto", "none")


def _pick(source: Mapping[str, Any], *keys: str) -> Json:
    return {key: source[key] for key in keys if source.get(key) is not None}


def _headers(decision: Decision | None) -> dict[str, str]:
    if decision is None:
        return {}
    return {"x-guardrail-action": decision.action, DECISION_HEADER: decision.id}


def _encode(body: object) -> bytes:
    return to_json(body, inf_nan_mode="null")  # a log-probability can be minus infinity
