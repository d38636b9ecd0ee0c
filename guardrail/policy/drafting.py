"""The settings that shape a draft, in a form in which two sets of them can be compared."""

from collections.abc import Mapping
from numbers import Number
from typing import Any, Protocol, TypeAlias, runtime_checkable

from pydantic import JsonValue
from pydantic_core import to_jsonable_python

from guardrail.policy import Policy
from guardrail.values.model import Model
from guardrail.values.request import Request

Settings: TypeAlias = dict[str, JsonValue]

_ALIASES = dict.fromkeys(
    ("max_completion_tokens", "max_output_tokens", "max_new_tokens"), "max_tokens"
)
_NEUTRAL = {"top_p": 1, "frequency_penalty": 0, "presence_penalty": 0, "n": 1}
_NO_BEARING = frozenset(
    (
        # Transport, bookkeeping, and what is reported beside the text.
        *("stream", "stream_options", "timeout", "request_timeout", "max_retries", "headers"),
        *("extra_headers", "default_headers", "service_tier", "store", "metadata", "user"),
        *("safety_identifier", "prompt_cache_key", "prompt_cache_retention", "seed"),
        *("logprobs", "top_logprobs", "include", "token_provider", "extra_query"),
        # These are part of what is asked, as the messages are.
        *("tools", "tool_choice", "parallel_tool_calls", "response_format", "prediction"),
        *("previous_response_id", "conversation"),
    )
)


@runtime_checkable
class _Tuned(Protocol):
    @property
    def params(self) -> Mapping[str, Any]: ...


def settings_in_force(
    policy: Policy, model: Model | None = None, request: Request | None = None
) -> Settings:
    """The model block's. A model's own ``params`` replace the block's, and a request's add."""
    block = policy.model.model_dump() if policy.model else {}
    if isinstance(model, _Tuned):
        block["params"] = model.params
    return settings_of(block, request.params if request else {})


def settings_of(block: Mapping[str, Any], params: Mapping[str, Any]) -> Settings:
    """Those of a model block, as a policy's document has it, under a request's ``params``."""
    loading = {key: block.get(key) for key in ("dtype", "revision")}
    loading["options"] = _bearing(block.get("options") or {})
    sampling = _bearing(block.get("params") or {}) | _bearing(params)
    found = {key: value for key, value in sampling.items() if _NEUTRAL.get(key) != value}
    found |= {key: value for key, value in loading.items() if value}
    return found


def says_settings(policy: Policy, model: Model | None) -> bool:
    """Whether they are known. A function, with no model block, keeps its settings to itself."""
    return policy.model is not None or isinstance(model, _Tuned)


def _bearing(params: Mapping[str, Any]) -> dict[str, Any]:
    """As JSON data. A number of another library's becomes its text."""
    bearing = {_ALIASES.get(key, key): v for key, v in params.items() if key not in _NO_BEARING}
    return {
        key: [value] if key == "stop" and isinstance(value, str) else value
        for key, value in to_jsonable_python(bearing, fallback=_named, bytes_mode="hex").items()
        if value not in (None, [], {})
    }


def _named(value: object) -> str:
    return str(value) if isinstance(value, Number) else type(value).__name__
