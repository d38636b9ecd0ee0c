"""Passes through the model, which write a batch of answers or read a given one."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.functional import pad
from transformers import DynamicCache, DynamicLayer, LogitsProcessorList, StoppingCriteriaList

from .batching import Call
from .evidence import Head, HeadOutput
from .inputs import Inputs, Prompt
from .prompts import common_length
from .sampling import Sampling

_STEPS_BETWEEN_LOOKS = 8
"""Looking at the tokens makes the host wait for an accelerator, so there it is done seldom."""

_PLAIN_DECODING = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "use_cache": True,
    "return_dict_in_generate": False,
    "max_length": None,
    "disable_compile": True,  # a compiled pass would skip the hooks
}
"""Whatever the model's own generation config says, `Sampling` does the choosing."""


@dataclass(eq=False)
class Generation:
    """One answer in the making, which is a row of a batch."""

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
        """Generate until every call is over. `look` sees a row's tokens, and may settle it."""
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
        """The head's view of each of `tokens`, had the model written them, and of the end."""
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
        """Choose each row's token, and leave the greedy search no other."""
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
