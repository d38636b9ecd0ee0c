"""What a calibration is valid for: a model, its settings, detectors, rules and system prompts.

Certifying, loading and deciding all use this one definition.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from numbers import Number
from typing import Any, Self, TypeAlias

from pydantic import BaseModel, ConfigDict, JsonValue
from pydantic_core import to_jsonable_python

from guardrail.base.errors import InputError
from guardrail.detectors.contract import SIGNAL_VERSION
from guardrail.policy import Policy
from guardrail.policy.instructions import Template, follows
from guardrail.values.decision import RELEASING
from guardrail.values.model import FunctionModel, Model, takes_asides
from guardrail.values.request import Request

Settings: TypeAlias = dict[str, JsonValue]

_ALIASES = dict.fromkeys(
    ("max_completion_tokens", "max_output_tokens", "max_new_tokens"), "max_tokens"
)
_NEUTRAL = {"top_p": 1, "frequency_penalty": 0, "presence_penalty": 0, "n": 1}
_IRRELEVANT = frozenset(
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


_NO_MODEL = "given"
"""A file may have this for its model, if its answers were only checked and not drafted."""
_SCORED_ALIKE_SINCE = {
    **dict.fromkeys(("conflict", "ignorance", "habit", "surprise", "token_entropy"), 1),
    **dict.fromkeys(("released_ignorance", "unseen", "things_named"), 2),
    **dict.fromkeys(("answer_length", "context_length"), 2),
}
"""The signal version of each signal's last change. Any other counts as changed in the newest."""


class Stored(BaseModel):
    """A part of a calibration file."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class ValidFor(Stored):
    """The conditions under which a calibration was made, and so under which it holds."""

    model: str | None = None
    recorded: bool = False
    """The model's name comes from recorded rows, so a function or chain may stand for it."""
    signal_version: int
    detectors: dict[str, dict[str, JsonValue]]
    decisions: dict[str, JsonValue] | None = None
    """The rules and all else that decides what is released. Only a certificate depends on them."""
    settings: Settings | None = None
    """The model settings of the drafts that were certified, if they are known."""
    instructions: tuple[Template, ...] = ()
    """Templates of digests, since the file may be shared more widely than the system prompts."""
    system_prompts: tuple[str, ...] = ()
    """Digests of whole prompts, in a file that has no templates."""

    @classmethod
    def of(cls, policy: Policy, **fields: Any) -> Self:
        return cls(
            signal_version=SIGNAL_VERSION, detectors=policy.document()["detectors"], **fields
        )

    def rescored(self, signals: Iterable[str]) -> list[str]:
        """Those of the signals whose scoring has changed since the calibration was made."""
        changed_in = {name: _SCORED_ALIKE_SINCE.get(name, SIGNAL_VERSION) for name in signals}
        return [name for name, version in changed_in.items() if version > self.signal_version]

    def policy_mismatch(self, policy: Policy) -> str | None:
        if self.signal_version > SIGNAL_VERSION:
            return f"signal version {self.signal_version}, and this release has {SIGNAL_VERSION}"
        then: dict[str, Any] = {"detectors": self.detectors}
        now: dict[str, Any] = {"detectors": dict(self._comparable_detectors(policy))}
        if self.decisions is not None:
            then |= {"measure": "all", **self.decisions}
            now |= deciding_settings(policy)
            # A file that is silent on these was written before they were kept.
            silent = {"dtype", "options"} - self._block.keys()
            block = {key: value for key, value in now["model"].items() if key not in silent}
            then["model"], now["model"] = _as_block(self._block), _as_block(block)
        for path, was, has in _differences(then, now):
            return f"{path}: {_shown(was)}, and the policy has {_shown(has)}"
        return None

    def model_mismatch(self, model: Model) -> str | None:
        is_code = isinstance(model, FunctionModel) or not takes_asides(model)
        if self.model in (None, _NO_MODEL, model.name) or (self.recorded and is_code):
            return None
        return f'the model "{self.model}", not "{model.name}"'

    def draft_mismatch(self, request: Request, settings: Settings | None) -> str | None:
        """Describe how a draft's settings differ from the certified ones, if there are any."""
        if self.decisions is None or settings is None:
            return None
        if self.settings is not None:
            return settings_mismatch(self.settings, settings)
        stated = settings_of(self._block, {})
        known = stated.keys() | settings_of({}, request.params).keys()
        return settings_mismatch(stated, {key: settings.get(key) for key in known})

    def has_instructions_of(self, request: Request) -> bool:
        if digest(request.system_prompt) in self.system_prompts:
            return True
        return follows(request, self.instructions)

    @property
    def _block(self) -> Mapping[str, Any]:
        block = (self.decisions or {}).get("model")
        return block if isinstance(block, dict) else {}

    def _comparable_detectors(self, policy: Policy) -> Iterator[tuple[str, dict[str, Any]]]:
        """An option that is newer than the file does not count while it is at its default."""
        for name, configured in policy.detectors.items():
            options, defaults = configured.options, configured.defaults
            newer = defaults.keys() - self.detectors.get(name, {})
            idle = {key for key in newer if options.get(key) == defaults[key]}
            yield name, {key: value for key, value in options.items() if key not in idle}


def settings_in_force(
    policy: Policy, model: Model | None = None, request: Request | None = None
) -> Settings:
    """Return the settings that shape a draft, in a form that can be compared.

    A model's own `params` replace those of the policy's model block, and a request's add to them.
    """
    block = policy.model.model_dump() if policy.model else {}
    block["params"] = getattr(model, "params", block.get("params"))
    return settings_of(block, request.params if request else {})


def settings_of(block: Mapping[str, Any], params: Mapping[str, Any]) -> Settings:
    """Return the settings of a model block from a policy's document, plus a request's `params`."""
    loading = {key: block.get(key) for key in ("dtype", "revision")}
    loading["options"] = _relevant(block.get("options") or {})
    sampling = _relevant(block.get("params") or {}) | _relevant(params)
    found = {key: value for key, value in sampling.items() if _NEUTRAL.get(key) != value}
    found |= {key: value for key, value in loading.items() if value}
    return found


def deciding_settings(policy: Policy) -> dict[str, Any]:
    """What a certificate depends on. Names and messages may change freely."""
    document = policy.document()
    rules = {
        str(number): {"when": rule["when"], "action": rule["action"]}
        for number, rule in enumerate(document["rules"], 1)
    }
    return {
        "rules": rules,
        **{key: document[key] for key in ("default", "on_error", "early_stopping", "measure")},
        "budget.request": document["budget"].get("request"),
        "model": _as_block(document.get("model", {})),
        "paraphraser": policy.paraphraser.name if policy.paraphraser else None,
    }


def uncertifiable(policy: Policy) -> str | None:
    """Say why no data could certify this policy and what to change, or return `None`."""
    if policy.stream == "sentences":
        return (
            "a certificate is about whole answers, and under `stream: sentences` text leaves "
            "before the whole is judged. Use `stream: whole`, or a fixed threshold and no "
            "--max-error"
        )
    budget = policy.budget
    if policy.on_error in RELEASING and (budget.minute or budget.hour or budget.day):
        return (
            f"once the budget for a period is spent, `on_error: {policy.on_error}` releases every "
            "draft unchecked, which no certificate covers. Use `on_error: abstain`"
        )
    return None


def check_target(max_error: float | None, confidence: float) -> None:
    """Raise `InputError` unless these can be an error rate and the confidence in it."""
    for name, value in (("max-error", max_error), ("confidence", confidence)):
        if value is not None and not 0 < value < 1:
            hint = f" Did you mean {value / 100:g}?" if 1 < value < 100 else ""
            raise InputError(f"{name} must be above 0 and below 1, not {value:g}.{hint}")
    if confidence < 0.5:
        raise InputError(f"a confidence of {confidence:g} is worse than a coin. Try 0.9.")


def settings_mismatch(wanted: Settings, found: Settings) -> str | None:
    """Describe the first difference. Only numbers are quoted: a caller's text may be personal."""
    for path, *values in _differences(wanted, found):
        if all(isinstance(value, int | float | None) for value in values):
            return f"{path}: {', not '.join(map(_shown, values))}"
        return f"another {path}"
    return None


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def _as_block(block: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings in a model block that affect a draft, under the block's own keys."""
    settings = settings_of(block, {})
    loading = {key: settings.pop(key, None) for key in ("revision", "dtype", "options")}
    return {"params": settings, **loading}


def _differences(then: object, now: object, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    if isinstance(then, Mapping) and isinstance(now, Mapping):
        for key in {**then, **now}:
            yield from _differences(then.get(key), now.get(key), f"{path}.{key}".lstrip("."))
    elif then != now:
        yield path, then, now


def _shown(value: object) -> str:
    return "unset" if value is None else json.dumps(value)


def _relevant(params: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parameters that affect the text as JSON data, with unusual numbers as text."""
    relevant = {_ALIASES.get(key, key): v for key, v in params.items() if key not in _IRRELEVANT}
    return {
        key: [value] if key == "stop" and isinstance(value, str) else value
        for key, value in to_jsonable_python(relevant, fallback=_named, bytes_mode="hex").items()
        if value not in (None, [], {})
    }


def _named(value: object) -> str:
    return str(value) if isinstance(value, Number) else type(value).__name__
