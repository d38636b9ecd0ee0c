"""An encoder with a LoRA adapter that scores every part of an answer in one pass, and its training.

It is a token classifier. A part's logit is a mean of its tokens' logits in which the highest weigh
most, so one wrong word decides however long the part is.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import peft
import torch
import transformers
from safetensors.torch import save
from torch import Tensor
from torch.nn import Linear, ModuleList
from torch.nn.functional import binary_cross_entropy_with_logits

Spans: TypeAlias = Sequence[tuple[int, int]]
Window: TypeAlias = tuple[str, str, Spans]
"""A premise, a hypothesis, and the offsets of the parts in the hypothesis."""
Example: TypeAlias = tuple[Window, Sequence[Spans | None]]
"""A window, and for each of `OUTPUTS` where in the hypothesis it holds, or None if unknown."""

OUTPUTS = ("unsupported", "contradicted", "no_claim", "urgent")
_WINDOW = 1024  # tokens that are read at once
_BATCH = 8192  # tokens in a step of training
_CACHED = 2**17  # attention scores that fit a CPU's cache
_RANK = 24
_BY_TOKEN = 0.1  # the weight in the loss of a token's label, against a part's
_HASTE = {"overlap": 16, "classifier": 3}  # these start from nothing, so they learn faster
_FROZEN = 0.5  # the share of layers, from the bottom, that training need not go back through


class Tagger:
    """A base model with the adapter in a folder, or with a new adapter for its first `layers`."""

    def __init__(
        self,
        base: str,
        revision: str | None,
        layers: int | None,
        adapter: Path | None,
        device: str | None,
    ) -> None:
        auto: Any = transformers  # its automatic classes are untyped
        self.tokenizer = auto.AutoTokenizer.from_pretrained(base, revision=revision)
        verbosity = auto.logging.get_verbosity()
        auto.logging.set_verbosity_error()  # it would warn that the base's head is replaced
        try:
            model = auto.AutoModelForTokenClassification.from_pretrained(
                base,
                revision=revision,
                id2label=dict(enumerate(OUTPUTS)),
                ignore_mismatched_sizes=True,
                dtype=torch.float32,
                **{"num_hidden_layers": layers} if layers else {},
            )
        finally:
            auto.logging.set_verbosity(verbosity)
        is_relative = getattr(model.config, "relative_attention", False)
        self.window = (
            _WINDOW if is_relative else min(_WINDOW, model.config.max_position_embeddings - 2)
        )
        for attention in model.modules():
            if getattr(attention, "share_att_key", False):
                _speed_up(attention, model.base_model.encoder.get_rel_embedding())
        depth = model.config.num_hidden_layers
        stack = next(m for m in model.modules() if isinstance(m, ModuleList) and len(m) == depth)
        model.overlap = torch.nn.Embedding(6, model.config.hidden_size)
        torch.nn.init.zeros_(model.overlap.weight)
        torch.nn.init.zeros_(model.classifier.weight)
        torch.nn.init.constant_(model.classifier.bias, -2)
        if adapter:
            model = peft.PeftModel.from_pretrained(
                model, adapter, is_trainable=True, torch_device="cpu"
            )
        else:
            adapted = {*stack[int(depth * _FROZEN) :].modules()}
            linear = [n for n, m in model.named_modules() if m in adapted and type(m) is Linear]
            lora = peft.LoraConfig(
                r=_RANK,
                lora_alpha=32,
                target_modules="|".join(linear),
                modules_to_save=["classifier", "overlap"],
            )
            model = peft.get_peft_model(model, lora)
        self._model = model.to(
            device or torch.accelerator.current_accelerator(True) or "cpu"
        ).eval()
        self._layers, self._uses_bfloat16 = stack, False
        self._first_adapted = next(m for m in stack if any(p.requires_grad for p in m.parameters()))

    def freeze(self) -> None:
        """Merge the adapter and lower the precision. It cannot be trained or saved after that."""
        self._model = self._model.merge_and_unload().requires_grad_(False)
        if _has_int8(self._model.device):
            for name in [n for n, m in self._layers.named_modules() if type(m) is Linear]:
                self._layers.set_submodule(name, _Int8(self._layers.get_submodule(name)))
        self._uses_bfloat16 = _has_bfloat16(self._model.device)

    @torch.no_grad()
    def logits(self, window: Window) -> Tensor:
        """Return the logit of each of `OUTPUTS`, in one row for each part."""
        with torch.autocast(self._model.device.type, torch.bfloat16, self._uses_bfloat16):
            return _pooled(*self._by_token([window])[:2]).cpu()

    def fit(
        self, examples: Sequence[Example], epochs: int, rate: float, done: Callable[[float], None]
    ) -> None:
        """Train the adapter. After each step, `done` gets the share of the steps so far."""
        batches = [batch for epoch in range(epochs) for batch in self._batches(examples, epoch)]
        weights = [each for each in self._model.parameters() if each.requires_grad]
        groups = [
            {"params": [each], "lr": rate * max(_HASTE.get(step, 1) for step in name.split("."))}
            for name, each in self._model.named_parameters()
            if each.requires_grad
        ]
        optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)
        schedule = transformers.get_scheduler("linear", optimizer, len(batches) // 16, len(batches))
        device = self._model.device
        self._model.train(epochs > 1)  # dropout only slows a single pass
        for step, batch in enumerate(batches, 1):
            # A CPU gains nothing from a batch, and would need several gigabytes for it.
            for some in [[each] for each in batch] if device.type == "cpu" else [batch]:
                with torch.autocast(device.type, torch.bfloat16, _has_bfloat16(device)):
                    loss: Any = self._loss(some)
                loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, 1)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            done(step / len(batches))
        self._model.eval()

    def save(self, folder: Path) -> None:
        """Write the adapter in PEFT's format, in float16."""
        self._model.peft_config["default"].save_pretrained(folder)
        weights = peft.get_peft_model_state_dict(self._model, save_embedding_layers=False)
        packed = save({name: each.half() for name, each in weights.items()})
        (folder / "adapter_model.safetensors").write_bytes(packed)

    def _by_token(self, windows: Sequence[Window]) -> tuple[Tensor, Tensor, Tensor]:
        """For each part: its window's logits by token, which tokens are its own, and offsets."""
        premises, hypotheses, spans = map(list, zip(*windows, strict=True))
        inputs = self.tokenizer(premises, hypotheses, padding=True, verbose=False).encodings
        ids, mask, overlap, offsets = (
            torch.tensor([read(each) for each in inputs], device=self._model.device)
            for read in (lambda e: e.ids, lambda e: e.attention_mask, _overlap, lambda e: e.offsets)
        )
        added = self._model.overlap(overlap)
        with self._first_adapted.register_forward_pre_hook(lambda _, x: (x[0] + added, *x[1:])):
            logits = self._model(input_ids=ids, attention_mask=mask).logits.float()
        rows = [row for row, own in enumerate(spans) for _ in own]
        inside = _touch(offsets[rows], [[span] for own in spans for span in own])
        return logits[rows], inside & (overlap[rows] >= 3), offsets[rows]

    def _loss(self, examples: Sequence[Example]) -> Tensor:
        """Cross-entropy by part, and by token where the wrong words of a part are marked."""
        logits, inside, offsets = self._by_token([window for window, _ in examples])
        marks = [own for (_, _, spans), own in examples for _ in spans]
        marked = [_touch(offsets, column) & inside for column in zip(*marks, strict=True)]
        labels = torch.stack(marked, -1).any(1)
        known = labels.new_tensor([[each is not None for each in own] for own in marks])
        known[:, 1] &= labels[:, 0]  # "contradicted" tells two kinds of unsupported part apart
        misfit = partial(binary_cross_entropy_with_logits, reduction="none")
        by_part = misfit(_pooled(logits, inside), labels.float()) * known
        is_exact = (marked[0] != inside).any(1, keepdim=True)
        by_token = misfit(logits[..., 0], marked[0].float()) * inside * is_exact
        return (by_part.sum() + by_token.sum() * _BY_TOKEN) / 64

    def _batches(self, examples: Sequence[Example], seed: int) -> Iterator[list[Example]]:
        """Shuffle the examples into batches of like length, which need little padding."""
        chance = random.Random(seed)
        texts = [f"{premise} {hypothesis}" for (premise, hypothesis, _), _ in examples]
        sizes = [len(ids) for ids in self.tokenizer(texts, verbose=False)["input_ids"]]
        room = min(_BATCH, sum(sizes) / 256)
        batches: list[list[Example]] = [[]]
        for at in sorted(range(len(sizes)), key=lambda at: sizes[at] * chance.uniform(1, 1.2)):
            if len(batches[-1]) * sizes[at] >= room:
                batches.append([])
            batches[-1].append(examples[at])
        yield from chance.sample(batches, len(batches))


class _Int8(torch.nn.Module):
    """A linear layer that multiplies in 8 bits, about twice as fast as in float32.

    Each token has its own range, because DeBERTa has a few huge activations. Weights keep 7 bits,
    so that AVX2's sums of two products cannot overflow.
    """

    def __init__(self, linear: Any) -> None:
        super().__init__()
        self._scales = linear.weight.abs().amax(1).clamp(min=1e-12) / 63
        weights = (linear.weight / self._scales[:, None]).round()
        self._packed = torch.ops.onednn.qlinear_prepack(weights.to(torch.int8), None)
        self._zeros = torch.zeros(len(weights), dtype=torch.long)
        self._sums = weights.sum(1) * self._scales
        self._bias = self._zeros if linear.bias is None else linear.bias

    def forward(self, states: Tensor) -> Tensor:
        low = states.amin(-1, keepdim=True)
        step = (states.amax(-1, keepdim=True) - low).clamp(min=1e-12) / 255
        levels = (states - low).div_(step).add_(0.5).to(torch.uint8)
        # No bias and no activation.
        unscaled: tuple[object, ...] = None, 1.0, 0, torch.float32, "none", [], ""
        product: Tensor = torch.ops.onednn.qlinear_pointwise(
            levels, 1.0, 0, self._packed, self._scales, self._zeros, *unscaled
        )
        return product.mul_(step).addcmul_(low, self._sums).add_(self._bias)


def _overlap(encoding: Any) -> list[int]:
    """For each token: 0 if the other text lacks it, 1 if it has it, 2 if also after the same token.

    Tokens of the hypothesis get 3 more. The model learns from few rows what a new word is worth.
    """
    words = [token.lower().lstrip("▁Ġ#") for token in encoding.tokens]
    tokens = list(zip(encoding.sequence_ids, ["", *words], words, strict=False))
    seen = {key for side, last, word in tokens for key in ((side, word), (side, last, word))}
    return [
        0
        if side is None
        else 3 * side + ((1 - side, word) in seen) + ((1 - side, last, word) in seen)
        for side, last, word in tokens
    ]


def _touch(offsets: Tensor, spans: Sequence[Spans | None]) -> Tensor:
    """For each row of tokens, which of them overlap any of that row's spans."""
    most = max(len(own or ()) for own in spans) or 1
    padded = offsets.new_tensor([[*(own or ()), *[(0, 0)] * most][:most] for own in spans])[:, None]
    return ((offsets[..., :1] < padded[..., 1]) & (padded[..., 0] < offsets[..., 1:])).any(-1)


def _pooled(logits: Tensor, inside: Tensor) -> Tensor:
    return (logits.masked_fill(~inside[..., None], -1e4).softmax(1) * logits).sum(1)


def _has_int8(device: torch.device) -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    has_kernels: bool = torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
    return device.type == "cpu" and is_x86 and has_kernels


def _has_bfloat16(device: torch.device) -> bool:
    """Whether the device computes in bfloat16 itself. Emulating it is slower than float32."""
    if device.type == "cpu":
        return bool(torch.cpu._is_avx512_bf16_supported())
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


@torch.no_grad()
def _speed_up(attention: Any, positions: Tensor) -> None:
    """Project DeBERTa's relative positions once, with the base's weights, and use `_attend`."""
    attention.register_buffer("by_key", attention.key_proj(positions[None]), persistent=False)
    attention.register_buffer("by_query", attention.query_proj(positions[None]), persistent=False)
    attention.forward = partial(_attend, attention)


def _attend(own: Any, states: Tensor, mask: Tensor, *_: Any, **given: Any) -> tuple[Tensor, None]:
    """DeBERTa's attention, with the results of transformers' own in less time and memory.

    transformers gathers the position terms for all heads at once, which no CPU cache holds.
    """

    def heads(flat: Tensor) -> Tensor:
        return torch.unflatten(flat, -1, (own.num_attention_heads, -1)).transpose(-2, -3)

    size, scale = states.size(1), (3 * own.attention_head_size) ** -0.5
    reach = min(size, own.pos_ebd_size)
    in_reach = slice(own.pos_ebd_size - reach, own.pos_ebd_size + reach)
    places = (given["relative_pos"] + reach).clamp_(0, 2 * reach - 1)
    inputs = own.query_proj(states), own.key_proj(states), own.value_proj(states)
    positions = own.by_key[:, in_reach] * scale, own.by_query[:, in_reach] * scale
    padding = (mask[:, :, :1] == 0).to(torch.bfloat16) * -1e4
    at_once = max(_CACHED // size**2, 1) if states.is_cpu else own.num_attention_heads
    attended = []
    for q, k, v, by_key, by_query in zip(
        *(torch.split(heads(x), at_once, 1) for x in (*inputs, *positions)), strict=True
    ):
        index = places.expand(*q.shape[:2], size, size)
        bias = (q @ by_key.mT).gather(-1, index)
        bias += (by_query @ k.mT).add_(padding).gather(-2, index)
        attended.append(bias.add_(q @ k.mT, alpha=scale).softmax(-1) @ v)
    return torch.cat(attended, 1).transpose(1, 2).flatten(2).to(states.dtype), None
