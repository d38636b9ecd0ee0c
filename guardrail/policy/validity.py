"""What a calibration was made for, and whether a policy, model or request still matches it."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from pydantic import BaseModel, JsonValue
from pydantic_core import to_jsonable_python

from guardrail.detectors.contract import SIGNAL_VERSION
from guardrail.policy import Policy
from guardrail.policy.risk import Stored
from guardrail.values.model import FunctionModel, Model, takes_asides

_OF_THE_TRACE = ("conflict", "ignorance", "habit", "surprise", "token_entropy")
_SCORED_ALIKE_SINCE = dict.fromkeys((*_OF_THE_TRACE, "released_conflict", "released_ignorance"), 1)
"""The signal version of each signal's last change. Any other counts as changed in the newest."""


class ValidFor(Stored):
    model: str | None = None
    recorded: bool = False
    """The model's name comes from recorded rows, so a function or chain may stand for it."""
    signal_version: int
    detectors: dict[str, dict[str, JsonValue]]
    decisions: dict[str, JsonValue] | None = None
    """The rules and all else that decides what is released. Only a certificate depends on them."""
    system_prompts: tuple[str, ...] = ()
    """Digests, since the file may be shared more widely than the prompts."""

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
        then = {"detectors": self.detectors, **(self.decisions or {})}
        now = {"detectors": dict(self._comparable_detectors(policy))}
        if self.decisions is not None:
            now |= deciding_settings(policy)
        return next(_differences(then, now, ""), None)

    def _comparable_detectors(self, policy: Policy) -> Iterator[tuple[str, dict[str, Any]]]:
        """An option that is newer than the file does not count while it is at its default."""
        for name, configured in policy.detectors.items():
            detector, options, known = configured.detector, configured.options, self.detectors
            fields = type(detector).model_fields if isinstance(detector, BaseModel) else {}
            newer = fields.keys() - known.get(name, {})
            idle = {
                key for key in newer if options.get(key) == to_jsonable_python(fields[key].default)
            }
            yield name, {key: value for key, value in options.items() if key not in idle}

    def model_mismatch(self, model: Model) -> str | None:
        is_code = isinstance(model, FunctionModel) or not takes_asides(model)
        if self.model in (None, model.name) or (self.recorded and is_code):
            return None
        return f'the model "{self.model}", not "{model.name}"'


def deciding_settings(policy: Policy) -> dict[str, Any]:
    """What a certificate depends on. Names and messages may change freely."""
    document = policy.document()
    rules = {
        str(number): {"when": rule["when"], "action": rule["action"]}
        for number, rule in enumerate(document["rules"], 1)
    }
    model = document.get("model", {})
    return {
        "rules": rules,
        **{key: document[key] for key in ("default", "on_error", "early_stopping")},
        "model": {key: model[key] for key in ("params", "revision") if model.get(key)},
        "paraphraser": policy.paraphraser.name if policy.paraphraser else None,
    }


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def _differences(then: object, now: object, path: str) -> Iterator[str]:
    if isinstance(then, Mapping) and isinstance(now, Mapping):
        for key in {**then, **now}:
            yield from _differences(then.get(key), now.get(key), f"{path}.{key}".lstrip("."))
    elif then != now:
        was, has = ("unset" if value is None else json.dumps(value) for value in (then, now))
        yield f"{path}: {was}, and the policy has {has}"
