"""Turn requests into what the model is fed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.functional import pad

from guardrail.base.errors import InputError
from guardrail.values import images
from guardrail.values.request import Request

from .evidence import middle_block
from .pictures import Picture, Pictures
from .prompts import Chat, common_length, open_thinking

_MOST_CHARACTERS_A_TOKEN = 64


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
        self._pictures = Pictures(model, self._process_image, self.block)

    def prompt(self, request: Request, options: Mapping[str, Any]) -> Prompt:
        """The request's prompt, with these `options` for the chat template."""
        chat, urls = self._chat, request.images
        text = chat.render(request.messages, options)
        self.check_length(len(text) // _MOST_CHARACTERS_A_TOKEN, "over ")
        opening = open_thinking(text)
        if not self.sees:
            ids = chat.encode(text)
            before = chat.encode(chat.render_without_question(request.messages, options))
            prompt = Prompt(ids, opening, common_length(ids, before))
        elif self._pictures.are_separable(len(urls)):
            pictures = tuple(map(self._pictures.encoded, urls))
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
        if prompts[0].is_separable:
            return self._pictures.arguments([each for p in prompts for each in p.pictures], ids)
        [prompt] = prompts
        written = ids.shape[1] - len(prompt.ids)
        return {name: _extended(name, value, written) for name, value in prompt.tensors.items()}

    def _with_pictures(self, text: str, pictures: Sequence[Picture]) -> str:
        first, *after = text.split(self._processor.image_token)
        if len(after) < len(pictures):
            raise InputError("the model's chat template drops an image. Put it in a user message.")
        return first + "".join(p.text + rest for p, rest in zip(pictures, after, strict=True))

    def _process_image(self, url: str) -> dict[str, Any]:
        placeholder = self._processor.image_token
        return self._process(placeholder, [url], return_text_replacement_offsets=True)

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
