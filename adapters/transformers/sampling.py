"""Choose tokens by one request's own settings and its own random numbers."""

from __future__ import annotations

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from guardrail.base.errors import InputError

_HONOURED = {"temperature", "top_p", "seed", "stop", "max_tokens", "max_completion_tokens"}
_NO_BEARING = {"user", "safety_identifier", "metadata", "store", "n", "stream"}
_MAX_TOKENS = 256
_GREEDY_BELOW = 1e-5


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_p: float
    max_tokens: int
    stop: tuple[str, ...]
    rng: random.Random

    @classmethod
    def of(cls, params: Mapping[str, Any], defaults: Any) -> Sampling:
        """Read OpenAI-style `params`; the model's generation config gives the `defaults`."""
        given = {name: value for name, value in params.items() if value is not None}
        if given.get("tools") and given.get("tool_choice") != "none":
            raise InputError("a local model cannot call tools. Leave them out, or use an API.")
        limit = "max_completion_tokens" if "max_completion_tokens" in given else "max_tokens"
        if defaults.do_sample:
            given = {"temperature": defaults.temperature or 1, "top_p": defaults.top_p or 1} | given
        stop = given.get("stop", ())
        stops = stop if isinstance(stop, list | tuple) else [stop]
        if not all(isinstance(text, str) for text in stops):
            raise InputError("stop must be a string or a list of strings.")
        return cls(
            temperature=_number(given, "temperature", 0, least=0),
            top_p=_number(given, "top_p", 1, least=0),
            max_tokens=int(_number(given, limit, defaults.max_new_tokens or _MAX_TOKENS, least=1)),
            stop=tuple(filter(None, stops)),
            rng=random.Random(str(given["seed"]) if "seed" in given else None),
        )

    def choose(self, logits: torch.Tensor) -> torch.Tensor:
        """One token, left on the device. Inverting the distribution needs no torch generator."""
        if self.temperature < _GREEDY_BELOW:
            return logits.argmax()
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
