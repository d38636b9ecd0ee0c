"""Record a `Trace` from the passes that write or read an answer.

Each pass is reduced on the model's device to a few numbers a token. Nothing is copied to the host,
so nothing waits for the device, until the answer is complete.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from guardrail.base.errors import PolicyError
from guardrail.values.trace import Floats, Trace

from .hooks import watching
from .prompts import Chat

_CANDIDATES = 16
"""Enough of the likeliest tokens to hold the spellings of the first word, and a second word."""


class HeadOutput(NamedTuple):
    """The output head at some positions, which are the first axis of each field."""

    features: torch.Tensor
    candidates: torch.Tensor
    candidate_chances: torch.Tensor
    token_chance: torch.Tensor
    entropy: torch.Tensor
    released_weights: torch.Tensor


class Head:
    """A model's output head, and what last went through it."""

    def __init__(self, model: Any, chat: Chat) -> None:
        self._model, self._chat = model, chat
        self._layer = model.get_output_embeddings()
        weight = getattr(self._layer, "weight", None)
        if weight is None or weight.is_meta or not weight.is_floating_point():
            raise PolicyError(
                f"{type(model).__name__} has no output head that can be read. Load it with a "
                "language-modelling head that is neither quantised nor offloaded."
            )
        self._bias = getattr(self._layer, "bias", None)
        self._row_means = weight.detach().mean(1).float()
        self._latest: dict[str, torch.Tensor] = {}

    @contextmanager
    def watched(self) -> Iterator[None]:
        def see_head(inputs: Any, output: torch.Tensor) -> None:
            self._latest.update(features=inputs[0], products=output)

        # Some models cap or scale the head's output; the distribution is the one after that.
        def see_model(_: Any, output: Any) -> None:
            self._latest.update(logits=output.logits)

        try:
            with watching(self._layer, see_head), watching(self._model, see_model):
                yield
        finally:
            self._latest.clear()

    def read(self, where: tuple[int | slice, int | slice], tokens: torch.Tensor) -> HeadOutput:
        """Reduce the last pass at `where` (rows, positions), at which `tokens` were written."""
        features = self._latest["features"][where].to(torch.float32, copy=True)
        products = self._latest["products"][where].float()
        if self._bias is not None:
            products = products - self._bias
        centred = products - features.sum(-1, keepdim=True) * self._row_means.to(features.device)
        size, mean = centred.abs().mean(-1), centred.mean(-1)
        logs = self._latest["logits"][where].float().log_softmax(-1)
        chances = logs.exp()
        top = chances.topk(min(_CANDIDATES, chances.shape[-1]))
        return HeadOutput(
            features=features,
            candidates=top.indices,
            candidate_chances=top.values,
            token_chance=chances.gather(-1, tokens.to(chances.device)[:, None])[:, 0],
            entropy=-(chances * logs).nansum(-1),
            released_weights=torch.stack([size + mean, size - mean], -1).clamp(min=0) / 2,
        )

    def trace(self, reading: HeadOutput, tokens: Sequence[int], seen: list[torch.Tensor]) -> Trace:
        """The trace of `tokens`, which were written at the first positions of `reading`."""
        reading = HeadOutput(*(field[: len(tokens)].cpu() for field in reading))
        frames, probability = [], reading.token_chance.numpy().copy()
        for position, token in enumerate(tokens):
            candidates = reading.candidates[position].tolist()
            words, own = [self._chat.word(each) for each in candidates], self._chat.word(token)
            rival = next((rank for rank, word in enumerate(words) if word != words[0]), 1)
            frames.append([candidates[0], candidates[rival]])
            spellings = [
                r for r, word in enumerate(words) if word == own and candidates[r] != token
            ]
            probability[position] += float(reading.candidate_chances[position, spellings].sum())
        weight = self._layer.weight
        rows = torch.tensor(frames, dtype=torch.long, device=weight.device).reshape(-1, 2)
        return Trace(
            tokens=tuple(self._chat.pieces(tokens)),
            features=_to_host(reading.features),
            frame_weight=_to_host(weight[rows]),
            frame_bias=_to_host(torch.zeros_like(rows) if self._bias is None else self._bias[rows]),
            entropy=_to_host(reading.entropy),
            probability=np.minimum(probability, 1),
            released_weights=_to_host(reading.released_weights),
            input_features=_to_host(torch.stack(seen) if seen else torch.zeros(0, 0)),
        )


def _to_host(tensor: torch.Tensor) -> Floats:
    return tensor.detach().to("cpu", torch.float32).numpy().copy()
