"""Record a `Trace` from the passes that write or read an answer.

Hooks watch the model, which may be the caller's and is handed back as it was. Each pass is reduced
on the model's device to a few numbers a token. Nothing is copied to the host, so nothing waits for
the device, until the answer is complete.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from accelerate.utils import align_module_device

from guardrail.base.errors import PolicyError
from guardrail.values.answer import Floats, Trace

from .prompts import Chat

_LOCKS: WeakKeyDictionary[torch.nn.Module, threading.Lock] = WeakKeyDictionary()


@contextmanager
def borrowed(model: torch.nn.Module) -> Iterator[None]:
    """Lock `model` for inference and restore it after. Some models keep state between passes."""
    # A pass that was compiled before the hooks were there would skip them. torch has no public
    # test for a compiled model or `forward`.
    is_compiled = model._compiled_call_impl or hasattr(model.forward, "_torchdynamo_orig_callable")
    with (
        _LOCKS.setdefault(model, threading.Lock()),
        torch.inference_mode(),
        torch.compiler.set_stance("force_eager") if is_compiled else nullcontext(),
    ):
        training = [module for module in model.modules() if module.training]
        for module in training:
            module.training = False
        try:
            yield
        finally:
            for module in training:
                module.training = True


@contextmanager
def watching(module: torch.nn.Module, see: Callable[[Any, Any], None]) -> Iterator[None]:
    """Call `see(inputs, output)` after each pass that this thread makes through `module`."""
    owner = threading.get_ident()

    def hook(_: torch.nn.Module, inputs: Any, output: Any) -> None:
        if threading.get_ident() == owner:
            see(inputs, output)

    with module.register_forward_hook(hook):
        yield


@contextmanager
def recording(
    module: torch.nn.Module, reduce: Callable[[torch.Tensor], torch.Tensor], passes: int
) -> Iterator[list[torch.Tensor]]:
    """Collect what `reduce` makes of the module's output in its first `passes`."""
    kept: list[torch.Tensor] = []

    def see(_: Any, output: Any) -> None:
        if len(kept) < passes:
            kept.append(reduce(output if isinstance(output, torch.Tensor) else output[0]))

    with watching(module, see):
        yield kept


def middle_block(network: torch.nn.Module) -> torch.nn.Module:
    """The block that ends the first half of the network's largest stack."""
    stacks = [module for module in network.modules() if isinstance(module, torch.nn.ModuleList)]
    blocks = max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters()))
    return blocks[(len(blocks) - 1) // 2]


_CANDIDATES = 20
"""How many top tokens to keep: enough for the top word's variants and one other word."""


class HeadOutput(NamedTuple):
    """The output head at some positions, which are the first axis of each field."""

    features: torch.Tensor
    candidates: torch.Tensor
    candidate_outputs: torch.Tensor
    """The head's own output for each. Some models scale or cap that, to make the logit."""
    candidate_logits: torch.Tensor
    candidate_logprobs: torch.Tensor
    token_logprob: torch.Tensor
    entropy: torch.Tensor
    released_weights: torch.Tensor

    def on_host(self, positions: slice) -> HeadOutput:
        return HeadOutput(*(field[positions].cpu() for field in self))


class Head:
    """Wraps a model's output head, and records its latest inputs and outputs."""

    def __init__(self, model: Any, chat: Chat) -> None:
        self._model, self._chat = model, chat
        self._layer = model.get_output_embeddings()
        weight = getattr(self._layer, "weight", None)
        if weight is None or not weight.is_floating_point():
            raise PolicyError(
                f"{type(model).__name__} has no output head that can be read. Load it with a "
                "language-modelling head that is not quantised."
            )
        self._weight, self._bias = _parameters(self._layer)
        self._row_means = self._weight.mean(1).float()
        self._latest: dict[str, torch.Tensor] = {}

    @contextmanager
    def watched(self) -> Iterator[None]:
        def see_head(inputs: Any, output: torch.Tensor) -> None:
            self._latest.update(features=inputs[0], outputs=output)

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
        logits = self._latest["logits"][where].float()
        device = logits.device  # the last layer, the head and the logits may each have their own
        features = self._latest["features"][where].to(device, torch.float32, copy=True)
        outputs = self._latest["outputs"][where].to(device, torch.float32)
        products = outputs if self._bias is None else outputs - self._bias.to(device)
        centred = products - features.sum(-1, keepdim=True) * self._row_means.to(device)
        size, mean = centred.abs().mean(-1), centred.mean(-1)
        logs = logits.log_softmax(-1)
        top = logits.topk(min(_CANDIDATES, logits.shape[-1]))
        return HeadOutput(
            features=features,
            candidates=top.indices,
            candidate_outputs=outputs.gather(-1, top.indices),
            candidate_logits=top.values,
            candidate_logprobs=logs.gather(-1, top.indices),
            token_logprob=logs.gather(-1, tokens.to(device)[:, None])[:, 0],
            entropy=-(logs.exp() * logs).nansum(-1),
            released_weights=torch.stack([size + mean, size - mean], -1).clamp(min=0) / 2,
        )

    def trace(
        self, reading: HeadOutput, tokens: Sequence[int], ended: bool, seen: list[torch.Tensor]
    ) -> Trace:
        """Build the trace of `tokens` from `reading`, with the end token's weights if `ended`."""
        end = reading.released_weights[len(tokens) : len(tokens) + ended]
        reading = reading.on_host(slice(len(tokens)))
        chances, probability = reading.candidate_logprobs.exp(), reading.token_logprob.exp().numpy()
        frames, scales = [], []
        for position, token in enumerate(tokens):
            candidates = reading.candidates[position].tolist()
            words, own = [self._chat.word(each) for each in candidates], self._chat.word(token)
            rival = next((rank for rank, word in enumerate(words) if word != words[0]), 1)
            frames.append([candidates[0], candidates[rival]])
            scales.append(_scale(reading, position, rival))
            spellings = [
                r for r, word in enumerate(words) if word == own and candidates[r] != token
            ]
            probability[position] += float(chances[position, spellings].sum())
        rows = torch.tensor(frames, dtype=torch.long, device=self._weight.device).reshape(-1, 2)
        bias = torch.zeros_like(rows) if self._bias is None else self._bias[rows]
        scale = np.array(scales, np.float32).reshape(-1, 1)
        return Trace(
            tokens=tuple(self._chat.pieces(tokens)),
            features=_to_host(reading.features),
            frame_weight=_to_host(self._weight[rows]) * scale[..., None],
            frame_bias=_to_host(bias) * scale,
            entropy=_to_host(reading.entropy),
            probability=np.minimum(probability, 1),
            released_weights=_to_host(reading.released_weights),
            input_features=_to_host(torch.stack(seen) if seen else torch.zeros(0, 0)),
            end_weights=_to_host(end),
        )

    def alternatives(self, reading: HeadOutput, count: int) -> tuple[dict[str, float], ...]:
        """At each position, the `count` likeliest tokens and their log probabilities."""

        def likeliest(tokens: list[int], logprobs: list[float]) -> dict[str, float]:
            found: dict[str, float] = {}
            for token, logprob in zip(tokens[:count], logprobs, strict=False):
                text = self._chat.decode([token])  # tokens with one text add up
                found[text] = float(np.logaddexp(found.get(text, -np.inf), logprob))
            return found

        columns = reading.candidates.tolist(), reading.candidate_logprobs.tolist()
        return tuple(map(likeliest, *columns)) if count else ()


def _parameters(layer: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The head's weight and bias: copied if it is offloaded, and with what LoRA adds to it."""
    base = layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer
    with align_module_device(base, "cpu") if base.weight.is_meta else nullcontext():
        weight, bias = base.weight.detach(), getattr(base, "bias", None)
        bias = None if bias is None else bias.detach()
    if base is not layer and not (layer.merged or layer.disable_adapters):
        for adapter in layer.active_adapters:
            weight = weight + layer.get_delta_weight(adapter).detach()
    return weight, bias


def _scale(reading: HeadOutput, position: int, rival: int) -> float:
    """Return the logit gap between the top token and its rival, divided by the head's raw gap.

    If the two are tied, the next token that is not stands in for the rival.
    """
    outputs, logits = reading.candidate_outputs[position], reading.candidate_logits[position]
    gaps = zip(*((row[0] - row[rival:]).tolist() for row in (logits, outputs)), strict=True)
    return next((real / own for real, own in gaps if own), 1.0)


def _to_host(tensor: torch.Tensor) -> Floats:
    return tensor.detach().to("cpu", torch.float32).numpy().copy()
