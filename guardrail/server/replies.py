"""Turn a guard's result into a chat completion, from which every protocol's reply is made.

A completion is built from what the policy released. It is never the upstream's body with parts
taken out, since that can hold unchecked text: reasoning, further choices, debugging fields.
"""

import hashlib
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

from pydantic_core import from_json, to_json
from starlette.responses import Response

from guardrail.guard import GuardResult
from guardrail.policy import Policy
from guardrail.server.errors import ACTION_HEADER, DECISION_HEADER
from guardrail.values.answer import Piece, ToolCall
from guardrail.values.decision import Decision
from guardrail.values.request import Message, Request, text_of

Json: TypeAlias = dict[str, Any]

METADATA = ("id", "created", "model", "system_fingerprint", "service_tier", "usage")
SOURCES = ("citations", "search_results")
REASONING_FIELDS = (
    "reasoning_content",
    "reasoning",
    "reasoning_details",
    "reasoning_items",
    "thinking_blocks",
)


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
                *["text"] * decision.text.startswith(said.strip()),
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


class ReasoningMemory:
    """Keeps the reasoning and signatures behind the latest tool calls, up to `most_bytes`.

    Some upstreams want them back on the next turn. Nobody has checked the reasoning, so the
    gateway withholds it from the caller and puts it back into the request itself.
    """

    def __init__(self, most_bytes: int = 64_000_000) -> None:
        self._room = most_bytes
        self._turns: OrderedDict[bytes, bytes] = OrderedDict()

    def keep(self, scope: str, request: Request, result: GuardResult) -> None:
        match result.answer and result.answer.native:
            case {"choices": [{"message": {"tool_calls": [_, *_] as calls} as message}, *_]}:
                signatures = [call.get("extra_content") for call in calls]
                if (fields := reasoning_of(message)) or any(signatures):
                    key = _keys(scope, [*request.messages, {**message, "role": "assistant"}])
                    self._store(key[len(request.messages)], to_json([fields, signatures]))

    def restore(self, scope: str, request: Request) -> Request:
        if not (self._turns and any("tool_calls" in message for message in request.messages)):
            return request
        messages = list(request.messages)
        for turn, key in _keys(scope, messages).items():
            if key in self._turns:
                self._turns.move_to_end(key)
                messages[turn] = _restored(messages[turn], *from_json(self._turns[key]))
        return replace(request, messages=tuple(messages))

    def _store(self, key: bytes, held: bytes) -> None:
        self._room += len(self._turns.pop(key, b"")) - len(held)
        self._turns[key] = held
        while self._room < 0:
            self._room += len(self._turns.popitem(last=False)[1])


def as_json(body: object, decision: Decision | None = None, status: int = 200) -> Response:
    return Response(encode(body), status, headers_of(decision), "application/json")


def reasoning_of(message: Mapping[str, Any]) -> dict[str, Any]:
    """A message's reasoning, under whichever names its provider uses."""
    fields = {key: message[key] for key in REASONING_FIELDS if message.get(key) is not None}
    if isinstance(content := message.get("content"), list):
        blocks = [part for part in content if "thinking" in str(part.get("type"))]
        return fields | ({"thinking_parts": blocks} if blocks else {})
    return fields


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


def _restored(message: Message, fields: dict[str, Any], signatures: list[Any]) -> Message:
    calls = [
        {"extra_content": signature, **call} if signature else call
        for call, signature in zip(message["tool_calls"], signatures, strict=True)
    ]
    restored = {**message, "tool_calls": calls}
    if blocks := fields.pop("thinking_parts", None):
        text = text_of(message)
        restored["content"] = [*blocks, *([{"type": "text", "text": text}] if text else [])]
    return restored | {key: value for key, value in fields.items() if not message.get(key)}


def _keys(scope: str, messages: Sequence[Message]) -> dict[int, bytes]:
    """A key for each turn with tool calls, which covers the conversation that led to it.

    Some servers number their calls from 0, so an id alone could leak another caller's reasoning.
    """
    digest, keys = hashlib.sha256(to_json(scope)), {}
    for turn, message in enumerate(messages):
        calls = message.get("tool_calls")
        if message["role"] != "assistant":
            digest.update(to_json(text_of(message)))
        elif isinstance(calls, list) and all(isinstance(call, dict) for call in calls):
            digest.update(to_json([call.get("id") for call in calls]))
            keys[turn] = digest.digest()
    return keys
