"""Run the passes through the model that write a batch of answers, or read a given one.

Each request samples tokens by its own settings and random numbers, and ends at its own stop.
"""

from __future__ import annotations

import inspect
import math
import random
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch.nn.functional import pad
from transformers import DynamicCache, DynamicLayer, LogitsProcessorList, StoppingCriteriaList

from guardrail.base.errors import InputError

from .batching import Call
from .evidence import Head, HeadOutput
from .inputs import Inputs, Prompt
from .prompts import PARTIAL_CHARACTER, Chat, common_length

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
        """Sample one token on the device, by inverse CDF, without using torch's random state."""
        if self.temperature < _GREEDY_BELOW:
            return logits.argmax()
        if 0 < self.top_k < len(logits):
            logits = logits.masked_fill(logits < logits.topk(self.top_k).values[-1], -torch.inf)
        chances = torch.softmax(logits / self.temperature, dim=-1)
        if self.top_p >= 1:
            return self._draw(chances)
        chances, order = chances.sort(descending=True)
        nucleus = chances * (chances.cumsum(-1) - chances <= self.top_p)
        return order.gather(0, self._draw(nucleus)[None])[0]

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


_STEPS_BETWEEN_LOOKS = 8
"""On an accelerator, tokens are inspected only this often, since it forces a synchronisation."""

_PLAIN_DECODING = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "use_cache": True,
    "return_dict_in_generate": False,
    "max_length": None,
    "disable_compile": True,  # a compiled pass would skip the hooks
}
"""Overrides the model's generation config, so that only `Sampling` chooses tokens."""


@dataclass(eq=False)
class Generation:
    """One answer being generated, which is one row of a batch."""

    call: Call
    prompt: Prompt
    sampling: Sampling
    readings: list[HeadOutput] = field(default_factory=list)

    @property
    def is_traced(self) -> bool:
        return self.call.request.purpose == "draft"

    @property
    def is_read(self) -> bool:
        return self.is_traced or self.sampling.alternatives is not None


Look = Callable[[Generation, list[int]], None]


class Passes:
    def __init__(self, model: Any, inputs: Inputs, head: Head, padding: int) -> None:
        self._model, self._inputs, self._head, self._padding = model, inputs, head, padding
        # Padding can follow a shared prefix only where attention has no window and no recurrence.
        layers = DynamicCache(config=model.config).layers
        self._has_plain_cache = all(type(layer) is DynamicLayer for layer in layers)
        # Qwen's vision models keep an offset to the positions from their last pass with an image.
        self._keeps_offset = hasattr(model.base_model, "rope_deltas")
        self._can_skip_logits = "logits_to_keep" in inspect.signature(model.forward).parameters

    def shared(self, prompts: Sequence[Prompt]) -> int:
        """How many leading tokens go through the model once for all `prompts`."""
        pictures = prompts[0].pictures
        if len(prompts) == 1 or not self._has_plain_cache or (self._keeps_offset and not pictures):
            return 0
        if any(prompt.pictures != pictures for prompt in prompts):
            return 0
        length = common_length(*(prompt.ids[:-1] for prompt in prompts))
        image = self._model.config.image_token_id if pictures else None
        return 0 if any(image in prompt.ids[length:] for prompt in prompts) else length

    def write(self, rows: Sequence[Generation], look: Look) -> None:
        """Generate until every call is over. `look` gets each row's tokens and may end it."""
        prompts = [row.prompt for row in rows]
        batch, shared = self._padded(prompts), self.shared(prompts)
        start = batch["input_ids"].shape[1]
        if len(rows) > 1 and self._has_plain_cache and (shared or not self._keeps_offset):
            cache = DynamicCache(config=self._model.config)
            batch |= {"cache": cache, "cache_implementation": None}
        pictures = {} if shared else self._inputs.images(prompts, batch["input_ids"])
        if shared:
            prefix = batch["input_ids"][:1, :shared]
            seen = self._inputs.images(prompts[:1], prefix)
            self._model(input_ids=prefix, cache=cache, use_cache=True, **seen, **self._keep(1))
            cache.batch_repeat_interleave(len(rows))
        while True:
            ids = self._generate(rows, batch | pictures, start, look)
            live = _live(rows)
            if not (live and "cache" in batch and len(live) < len(rows)):
                return
            mask = batch["attention_mask"]
            mask = pad(mask, (0, ids.shape[1] - mask.shape[1]), value=1)
            batch |= {"input_ids": ids[live], "attention_mask": mask[live]}
            cache.batch_select_indices(torch.tensor(live))
            rows, pictures = [rows[index] for index in live], {}

    def read(self, prompt: Prompt, tokens: list[int]) -> HeadOutput:
        """Return the head's output for each of `tokens` and the end, by teacher forcing."""
        ids = torch.tensor([prompt.ids + tokens], device=self._model.device)
        pictures, steps = self._inputs.images([prompt], ids), len(tokens) + 1
        with self._head.watched():
            self._model(input_ids=ids, use_cache=False, **pictures, **self._keep(steps))
            return self._head.read((0, slice(-steps, None)), torch.tensor([*tokens, self._padding]))

    def _generate(
        self, rows: Sequence[Generation], arguments: dict[str, Any], start: int, look: Look
    ) -> torch.Tensor:
        """Extend the rows, whose answers begin at `start`, until the batch is worth shrinking."""
        # On a CPU, stop to drop finished rows once half are done. Elsewhere they cost little.
        can_shrink = "cache" in arguments and arguments["input_ids"].is_cpu
        fewest = len(rows) // 2 if can_shrink else 0

        def look_at_all(ids: torch.Tensor) -> None:
            for row, tokens in zip(rows, ids[:, start:].tolist(), strict=True):
                if not row.call.over:
                    look(row, tokens)

        def finished(ids: torch.Tensor, *_: Any) -> torch.Tensor:
            if ids.is_cpu or (ids.shape[1] - start) % _STEPS_BETWEEN_LOOKS == 0:
                look_at_all(ids)
            return torch.full((len(rows),), len(_live(rows)) <= fewest, device=ids.device)

        end = start + max(row.sampling.max_tokens for row in rows)
        with self._head.watched():
            ids: torch.Tensor = self._model.generate(
                **arguments,
                **_PLAIN_DECODING,
                pad_token_id=self._padding,
                max_new_tokens=end - arguments["input_ids"].shape[1],
                logits_processor=LogitsProcessorList([lambda _, logits: self._step(rows, logits)]),
                stopping_criteria=StoppingCriteriaList([finished]),
            )
        look_at_all(ids)
        return ids

    def _step(self, rows: Sequence[Generation], logits: torch.Tensor) -> torch.Tensor:
        """Sample each row's token, and mask all others so that greedy decoding picks it."""
        forced = torch.full_like(logits, -torch.inf)
        for index, row in enumerate(rows):
            if not row.call.over:
                token = row.sampling.choose(logits[index])[None]
                forced[index].index_fill_(0, token, 0)
                if row.is_read:
                    row.readings.append(self._head.read((slice(index, index + 1), -1), token))
        return forced

    def _padded(self, prompts: Sequence[Prompt]) -> dict[str, Any]:
        """Rows of one length, each laid out as the shared prefix, padding, and its own tokens."""
        shared, width = self.shared(prompts), max(len(prompt.ids) for prompt in prompts)
        ids, mask = [], []
        for own in (prompt.ids for prompt in prompts):
            gap = width - len(own)
            # Pad with a token that the prompt has, which a repetition penalty counts already.
            ids.append(own[:shared] + own[-1:] * gap + own[shared:])
            mask.append([1] * shared + [0] * gap + [1] * (len(own) - shared))
        return {
            "input_ids": torch.tensor(ids, device=self._model.device),
            "attention_mask": torch.tensor(mask, device=self._model.device),
        }

    def _keep(self, positions: int) -> dict[str, int]:
        return {"logits_to_keep": positions} if self._can_skip_logits else {}


def _live(rows: Sequence[Generation]) -> list[int]:
    return [index for index, row in enumerate(rows) if not row.call.over]


@dataclass(frozen=True)
class Ending:
    text: str
    tokens: list[int]
    """The answer's tokens, without the end token or a stop string."""
    is_cut_off: bool = False
    by_end_token: bool = False


def ending(
    tokens: list[int], sampling: Sampling, chat: Chat, ends: Collection[int]
) -> Ending | None:
    """How the answer ends, if it is complete."""
    tokens = tokens[: sampling.max_tokens]
    end = next((index for index, token in enumerate(tokens) if token in ends), None)
    is_complete = end is not None or len(tokens) == sampling.max_tokens
    if not (is_complete or sampling.stop):
        return None
    tokens = tokens[:end]
    text = chat.decode(tokens)
    if stops := [text.index(stop) for stop in sampling.stop if stop in text]:
        starts = accumulate(map(len, chat.pieces(tokens)), initial=0)
        return Ending(text[: min(stops)], tokens[: sum(start < min(stops) for start in starts)])
    if not is_complete:
        return None
    return Ending(text, tokens, is_cut_off=end is None, by_end_token=end is not None)


def settled(text: str, stops: Collection[str]) -> str:
    """Return the prefix of an unfinished text that later tokens or stop strings cannot change."""
    text = text.rstrip(PARTIAL_CHARACTER)
    begun = (n for stop in stops for n in range(1, len(stop)) if text.endswith(stop[:n]))
    return text[: len(text) - max(begun, default=0)].strip()
