"""The passes through the model: one that writes a batch of answers, and one that reads an answer."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Any

import torch
from transformers import DynamicCache, DynamicLayer, LogitsProcessorList, StoppingCriteriaList

from .batching import Call
from .evidence import Head, Reading
from .inputs import Inputs, Prompt
from .sampling import Sampling

_STEPS_BETWEEN_LOOKS = 8
"""Looking at the tokens makes the host wait for an accelerator, so there it is done seldom."""


@dataclass(eq=False)
class Row:
    """One answer in the making."""

    call: Call
    prompt: Prompt
    sampling: Sampling
    readings: list[Reading] = field(default_factory=list)

    @property
    def is_traced(self) -> bool:
        return self.call.request.purpose == "draft"


class Passes:
    def __init__(self, model: Any, inputs: Inputs, head: Head, padding: int) -> None:
        self._model, self._inputs, self._head, self._padding = model, inputs, head, padding
        # Padding can follow a shared prefix only where attention has no window and no recurrence.
        layers = DynamicCache(config=model.config).layers
        self._can_share = all(type(layer) is DynamicLayer for layer in layers)
        self._can_skip_logits = "logits_to_keep" in inspect.signature(model.forward).parameters

    def shared(self, prompts: Sequence[Prompt]) -> int:
        """How many leading tokens go through the model once for all `prompts`."""
        if len(prompts) == 1 or not self._can_share:
            return 0
        length = len(commonprefix([prompt.ids[:-1] for prompt in prompts]))
        cuts_image = any(
            picture.ids[-1] in prompt.ids[length:]
            for prompt in prompts
            for picture in prompt.images
        )
        return 0 if cuts_image else length

    def write(self, rows: Sequence[Row], look: Callable[[Row, list[int]], None]) -> None:
        """Generate until every call is over. `look` sees a row's tokens, and may settle it."""
        prompts = [row.prompt for row in rows]
        arguments, shared = self._padded(prompts), self.shared(prompts)
        pictures = self._inputs.encoded(prompts[0], 1 if shared else len(rows))
        if all(row.call.over for row in rows):
            return
        if shared:
            cache = DynamicCache(config=self._model.config)
            prefix = arguments["input_ids"][:1, :shared]
            self._model(input_ids=prefix, cache=cache, use_cache=True, **pictures, **self._keep(1))
            cache.batch_repeat_interleave(len(rows))
            arguments |= {"cache": cache, "cache_implementation": None}
        else:
            arguments |= pictures
        start = arguments["input_ids"].shape[1]

        def look_at_all(ids: torch.Tensor) -> None:
            for row, tokens in zip(rows, ids[:, start:].tolist(), strict=True):
                if not row.call.over:
                    look(row, tokens)

        def finished(ids: torch.Tensor, *_: Any) -> torch.Tensor:
            if ids.is_cpu or (ids.shape[1] - start) % _STEPS_BETWEEN_LOOKS == 0:
                look_at_all(ids)
            all_over = all(row.call.over for row in rows)
            return torch.full((len(rows),), all_over, device=ids.device)

        with self._head.watched():
            ids = self._model.generate(
                **arguments,
                **_PLAIN_DECODING,
                pad_token_id=self._padding,
                max_new_tokens=max(row.sampling.max_tokens for row in rows),
                logits_processor=LogitsProcessorList([lambda _, logits: self._step(rows, logits)]),
                stopping_criteria=StoppingCriteriaList([finished]),
            )
        look_at_all(ids)

    def read(self, prompt: Prompt, tokens: list[int]) -> Reading:
        """The head's view of each of `tokens`, had the model written them."""
        ids = torch.tensor([prompt.ids + tokens], device=self._model.device)
        pictures = {
            name: torch.nn.functional.pad(value, (0, len(tokens)))
            if name.endswith("token_type_ids")
            else value
            for name, value in self._inputs.encoded(prompt, 1).items()
        }
        with self._head.watched():
            self._model(input_ids=ids, use_cache=False, **pictures, **self._keep(len(tokens) + 1))
            return self._head.read((0, slice(-len(tokens) - 1, -1)), ids[0, len(prompt.ids) :])

    def _step(self, rows: Sequence[Row], logits: torch.Tensor) -> torch.Tensor:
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
