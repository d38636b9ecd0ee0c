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


Look = Callable[[Generation, list[int]], None]


class Passes:
    def __init__(self, model: Any, inputs: Inputs, head: Head, padding: int) -> None:
        self._model, self._inputs, self._head, self._padding = model, inputs, head, padding
        # Padding can follow a shared prefix only where attention has no window and no recurrence.
        layers = DynamicCache(config=model.config).layers
        self._has_plain_cache = all(type(layer) is DynamicLayer for layer in layers)
        self._can_skip_logits = "logits_to_keep" in inspect.signature(model.forward).parameters

    def shared(self, prompts: Sequence[Prompt]) -> int:
        """How many leading tokens go through the model once for all `prompts`."""
        if len(prompts) == 1 or not self._has_plain_cache:
            return 0
        length = common_length(*(prompt.ids[:-1] for prompt in prompts))
        cuts_image = any(
            picture.ids[-1] in prompt.ids[length:]
            for prompt in prompts
            for picture in prompt.images
        )
        return 0 if cuts_image else length

    def write(self, rows: Sequence[Generation], look: Look) -> None:
        """Generate until every call is over. `look` sees a row's tokens, and may settle it."""
        prompts = [row.prompt for row in rows]
        batch, shared = self._padded(prompts), self.shared(prompts)
        start = batch["input_ids"].shape[1]
        pictures = self._inputs.encoded(prompts[0], 1 if shared else len(rows))
        if not _live(rows):
            return
        if len(rows) > 1 and self._has_plain_cache:
            cache = DynamicCache(config=self._model.config)
            batch |= {"cache": cache, "cache_implementation": None}
        if shared:
            prefix = batch["input_ids"][:1, :shared]
            self._model(input_ids=prefix, cache=cache, use_cache=True, **pictures, **self._keep(1))
            cache.batch_repeat_interleave(len(rows))
            pictures = {}
        while True:
            ids = self._generate(rows, batch | pictures, start, look)
            live = _live(rows)
            if not (live and "cache" in batch and len(live) < len(rows)):
                return
            mask = batch["attention_mask"]
            mask = pad(mask, (0, ids.shape[1] - mask.shape[1]), value=1)
            batch |= {"input_ids": ids[live], "attention_mask": mask[live]}
            cache.batch_select_indices(torch.tensor(live, device=ids.device))
            rows, pictures = [rows[index] for index in live], {}

    def read(self, prompt: Prompt, tokens: list[int]) -> HeadOutput:
        """The head's view of each of `tokens`, had the model written them."""
        ids = torch.tensor([prompt.ids + tokens], device=self._model.device)
        pictures = {
            name: pad(value, (0, len(tokens))) if name.endswith("token_type_ids") else value
            for name, value in self._inputs.encoded(prompt, 1).items()
        }
        with self._head.watched():
            self._model(input_ids=ids, use_cache=False, **pictures, **self._keep(len(tokens) + 1))
            return self._head.read((0, slice(-len(tokens) - 1, -1)), ids[0, len(prompt.ids) :])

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
                if row.is_traced:
                    row.readings.append(self._head.read((slice(index, index + 1), -1), token))
        return forced

    def _padded(self, prompts: Sequence[Prompt]) -> dict[str, Any]:
        """Rows of one length, each laid out as the shared prefix, padding, and its own tokens."""
        shared, width = self.shared(prompts), max(len(prompt.ids) for prompt in prompts)
        ids, mask = [], []
        for own in (prompt.ids for prompt in prompts):
            gap = width - len(own)
            ids.append(own[:shared] + [self._padding] * gap + own[shared:])
            mask.append([1] * shared + [0] * gap + [1] * (len(own) - shared))
        return {
            "input_ids": torch.tensor(ids, device=self._model.device),
            "attention_mask": torch.tensor(mask, device=self._model.device),
        }

    def _keep(self, positions: int) -> dict[str, int]:
        return {"logits_to_keep": positions} if self._can_skip_logits else {}


def _live(rows: Sequence[Generation]) -> list[int]:
    return [index for index, row in enumerate(rows) if not row.call.over]
