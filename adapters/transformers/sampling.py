"""Choose tokens by one request's own settings and its own random numbers."""

from __future__ import annotations

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from guardrail.base.errors import InputError

_HONOURED = {
    *("temperature", "top_p", "top_k", "seed", "stop", "max_tokens", "max_completion_tokens"),
    *("logprobs", "top_logprobs", "chat_template_kwargs"),
}
_NO_BEARING = {"user", "safety_identifier", "metadata", "store", "n", "stream"}
_MAX_TOKENS = 256
_GREEDY_BELOW = 1e-5


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_p: float
    top_k: int
    """Below 1, there is no limit."""
    max_tokens: int
    stop: tuple[str, ...]
    alternatives: int | None
    """How many likely tokens to report beside each one, if log probabilities are wanted."""
    rng: random.Random

    @classmethod
    def of(cls, params: Mapping[str, Any], defaults: Any, seed: int) -> Sampling:
        """Read OpenAI-style `params`; the model's generation config gives the `defaults`."""
        given = {name: value for name, value in params.items() if value is not None}
        if given.get("tools") and given.get("tool_choice") != "none":
            raise InputError("a local model cannot call tools. Leave them out, or use an API.")
        limit = "max_completion_tokens" if "max_completion_tokens" in given else "max_tokens"
        # A checkpoint's top_p and top_k go with its temperature. Qwen2-VL's leave a single token,
        # which under a probe's temperature would make all probes the same.
        if defaults.do_sample and "temperature" not in given:
            shipped = {name: getattr(defaults, name) for name in ("temperature", "top_p", "top_k")}
            given = {"temperature": 1} | {k: v for k, v in shipped.items() if v} | given
        alternatives = int(_number(given, "top_logprobs", 0, least=0))
        stop = given.get("stop", ())
        stops = stop if isinstance(stop, list | tuple) else [stop]
        if not all(isinstance(text, str) for text in stops):
            raise InputError("stop must be a string or a list of strings.")
        return cls(
            temperature=_number(given, "temperature", 0, least=0),
            top_p=_number(given, "top_p", 1, least=0),
            top_k=int(_number(given, "top_k", 0, least=-1)),
            max_tokens=int(_number(given, limit, defaults.max_new_tokens or _MAX_TOKENS, least=1)),
            stop=tuple(filter(None, stops)),
            alternatives=alternatives if given.get("logprobs") else None,
            rng=random.Random(str(given.get("seed", seed))),
        )

    def choose(self, logits: torch.Tensor) -> torch.Tensor:
        """One token, left on the device. Inverting the distribution needs no torch generator."""
        if self.temperature < _GREEDY_BELOW:
            return logits.argmax()
        if 0 < self.top_k < len(logits):
            logits = logits.masked_fill(logits < logits.topk(self.top_k).values[-1], -torch.inf)
        chances = torch.softmax(logits / self.temperature, dim=-1)
        if self.top_p >= 1:
            return self._draw(chances)
        chances, order = chances.sort(descending=True)
        nucleus = chances * (chances.cumsum(-1) - chances <= self.top_p)
        return order.take(self._draw(nucleus))

    def _draw(self, chances: torch.Tensor) -> torch.Tensor:
        cumulative = chances.cumsum(-1)
        point = cumulative[-1] * (1 - self.rng.random())
        return torch.searchsorted(cumulative, point).clamp(max=len(chances) - 1)


def left_out(params: Mapping[str, Any]) -> list[str]:
    """The settings that would have changed an API's answer, and change nothing here."""
    return sorted(params.keys() - _HONOURED - _NO_BEARING)


def _number(params: Mapping[str, Any], name: str, default: float, least: float) -> float:
    value = params.get(name, default)
    if not isinstance(value, int | float) or not least <= value < math.inf:
        raise InputError(f"{name} must be a number of at least {least}, not {value!r}.")
    return value
