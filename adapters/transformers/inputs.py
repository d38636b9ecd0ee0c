"""Turn requests into what the model is fed. Each image is encoded once, for many prompts."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain
from typing import Any

import torch
from torch.nn.functional import pad

from guardrail.base.errors import InputError
from guardrail.values import images
from guardrail.values.request import Request

from .evidence import middle_block, recording
from .prompts import Chat, common_length, open_thinking

_MOST_CHARACTERS_A_TOKEN = 64
_SEPARABLE = (
    *("idefics3", "smolvlm", "llava", "llava_next", "llava_onevision", "internvl", "mistral3"),
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "gemma3", "gemma4"),
)
"""Architectures in which an image is a run of tokens that depends on nothing else in the prompt."""
_SEPARABLE_IF_ALONE = ("llava_onevision",)
"""Architectures that tile an image only if it is the only one in the prompt."""
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_GRID = "image_grid_thw"
_KEPT = 32


@dataclass(frozen=True, eq=False)
class Picture:
    text: str
    """The placeholder tokens that represent the image in a prompt."""
    encoding: Any
    summary: torch.Tensor
    grid: torch.Tensor | None
    """Its size in patches, for a model whose positions have rows and columns."""
    token_types: tuple[str, ...]
    """The arguments by which the model is told which tokens are an image's."""


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    opening: str
    """`<think>` if the chat template has already opened a thinking block, or else empty."""
    question_start: int = 0
    """Where the last user message begins in `ids`, for a text model."""
    pictures: tuple[Picture, ...] = ()
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    is_separable: bool = True
    """Whether images are encoded separately. If not, it uses `tensors` and is never batched."""


class Inputs:
    def __init__(self, model: Any, processor: Any, chat: Chat, split_images: bool | None) -> None:
        self._model, self._processor, self._chat = model, processor, chat
        self.context: int = getattr(
            model.config.get_text_config(), "max_position_embeddings", 2**20
        )
        self.sees = processor is not chat.tokenizer
        self.block = middle_block(model.get_encoder("image") if self.sees else model)
        """The layer whose states summarise the input: the middle of the vision encoder or model."""
        can_split = hasattr(getattr(processor, "image_processor", None), "do_image_splitting")
        is_set = can_split and split_images is not None
        self._image_options = {"do_image_splitting": split_images} if is_set else {}
        # Keep recent images, as a draft's probes, its checks and later turns all repeat them.
        self._encoded = lru_cache(_KEPT)(self._encode)

    def prompt(self, request: Request, options: Mapping[str, Any]) -> Prompt:
        """The request's prompt, with these `options` for the chat template."""
        chat, urls = self._chat, request.images
        text = chat.render(request.messages, options)
        self.check_length(len(text) // _MOST_CHARACTERS_A_TOKEN, "over ")
        opening, kind = open_thinking(text), self._model.config.model_type
        if not self.sees:
            ids = chat.encode(text)
            before = chat.encode(chat.render_without_question(request.messages, options))
            prompt = Prompt(ids, opening, common_length(ids, before))
        elif kind in _SEPARABLE and (len(urls) < 2 or kind not in _SEPARABLE_IF_ALONE):
            pictures = tuple(map(self._encoded, urls))
            ids = chat.encode(self._with_pictures(text, pictures), chat.lacks_start(text))
            prompt = Prompt(ids, opening, pictures=pictures)
        else:
            tensors = self._process(text, urls, add_special_tokens=chat.lacks_start(text))
            ids = tensors.pop("input_ids")[0].tolist()
            prompt = Prompt(ids, opening, tensors=tensors, is_separable=False)
        self.check_length(len(prompt.ids) + 1)
        return prompt

    def check_length(self, tokens: int, qualifier: str = "") -> None:
        if tokens > self.context:
            raise InputError(
                f"the prompt and its answer need {qualifier}{tokens:,} tokens, and the model "
                f"reads {self.context:,}. Shorten the prompt, or use a model that reads more."
            )

    def images(self, prompts: Sequence[Prompt], ids: torch.Tensor) -> dict[str, Any]:
        """The model's arguments for the images in `ids`, which has a row for each prompt."""
        if not prompts[0].is_separable:
            written = ids.shape[1] - len(prompts[0].ids)
            return {name: _extended(name, t, written) for name, t in prompts[0].tensors.items()}
        if not (pictures := [picture for prompt in prompts for picture in prompt.pictures]):
            return {}
        is_image = (ids == self._model.config.image_token_id).long()
        grids = [picture.grid for picture in pictures if picture.grid is not None]
        return {
            "mm_encoder_outputs": {"image": _joined([picture.encoding for picture in pictures])},
            **dict.fromkeys(pictures[0].token_types, is_image),
            **({_GRID: torch.cat(grids)} if grids else {}),
        }

    def _with_pictures(self, text: str, pictures: Sequence[Picture]) -> str:
        first, *after = text.split(self._processor.image_token)
        if len(after) < len(pictures):
            raise InputError("the model's chat template drops an image. Put it in a user message.")
        return first + "".join(p.text + rest for p, rest in zip(pictures, after, strict=True))

    def _encode(self, url: str) -> Picture:
        inputs = self._process(
            self._processor.image_token, [url], return_text_replacement_offsets=True
        )
        encode = self._model.base_model.get_image_features
        taken = inputs.keys() & inspect.signature(encode).parameters.keys()
        with recording(self.block, summarise, passes=1) as summaries:
            output = encode(**{name: inputs[name] for name in taken}, return_dict=True)
        needed = ("pooler_output", "deepstack_features")
        return Picture(
            text=inputs["text_replacement_offsets"][0][0]["replacement"],
            encoding=type(output)(**{name: output[name] for name in needed if name in output}),
            summary=summaries[0],
            grid=inputs.get(_GRID),
            token_types=tuple(name for name in _TOKEN_TYPES if name in inputs),
        )

    def _process(self, text: str, urls: list[str], **options: bool) -> dict[str, Any]:
        # Given a string for an image, the processor would fetch it or open it as a file.
        shown = [[images.decode(url) for url in urls]] if urls else None
        output = self._processor(
            text=[text], images=shown, return_tensors="pt", **options, **self._image_options
        )
        output.pop("attention_mask", None)
        return dict(output.to(self._model.device, self._model.dtype))


def _extended(name: str, value: torch.Tensor, tokens: int) -> torch.Tensor:
    """Extend a processor's tensor to cover `tokens` more text tokens after the prompt."""
    if name.endswith("token_type_ids"):
        return pad(value, (0, tokens))
    if name == "cross_attention_mask":  # the answer sees the images that the prompt's end sees
        return torch.cat([value, value[:, -1:].repeat_interleave(tokens, 1)], 1)
    return value


def summarise(states: torch.Tensor) -> torch.Tensor:
    """The mean state over all patches of all tiles."""
    return states.flatten(0, -2).float().mean(0)


def _joined(encodings: Sequence[Any]) -> Any:
    """One output of the encoder, as if it had been given all the images."""
    fields = {"pooler_output": _one_after_another([each.pooler_output for each in encodings])}
    if "deepstack_features" in encodings[0]:
        depths = zip(*(each.deepstack_features for each in encodings), strict=True)
        fields["deepstack_features"] = list(map(_one_after_another, depths))
    return type(encodings[0])(**fields)


def _one_after_another(parts: Sequence[Any]) -> Any:
    return torch.cat(list(parts)) if isinstance(parts[0], torch.Tensor) else list(chain(*parts))
