"""Turn a request into what the model is fed, encoding each image once."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutputWithPooling

from guardrail.base.errors import InputError
from guardrail.values import images
from guardrail.values.request import Request

from .hooks import middle_block, recording
from .prompts import Chat, common_length

_SEPARABLE = ("idefics3", "smolvlm", "llava")
"""Architectures in which an image is a run of tokens that depends on nothing else in the prompt."""
_IMAGES_KEPT = 4
_MOST_CHARACTERS_A_TOKEN = 64


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    question_start: int
    """Where the last user message begins in `ids`."""
    images: tuple[Picture, ...] = ()
    """Images that are encoded apart from the text, and so can be shared."""
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    """Otherwise, the processor's further outputs, which fit this prompt alone."""


@dataclass(eq=False)
class Picture:
    """An image's tokens and pixels, and then its encoding."""

    ids: list[int]
    pixels: dict[str, torch.Tensor]
    embeddings: list[torch.Tensor] = field(default_factory=list)
    summary: torch.Tensor | None = None


class Inputs:
    def __init__(self, model: Any, processor: Any, chat: Chat, split_images: bool | None) -> None:
        self._model, self._processor, self._chat = model, processor, chat
        self.context: int = getattr(
            model.config.get_text_config(), "max_position_embeddings", 2**20
        )
        self.sees = processor is not chat.tokenizer
        self.separable = not self.sees or model.config.model_type in _SEPARABLE
        self.block = middle_block(model.get_encoder("image") if self.sees else model)
        """Where the input is summarised: halfway up the vision encoder, or else the model."""
        can_split = hasattr(getattr(processor, "image_processor", None), "do_image_splitting")
        is_set = can_split and split_images is not None
        self._image_options = {"do_image_splitting": split_images} if is_set else {}
        # Keep recent images encoded, as later waves of probes and turns of a chat repeat them.
        self._picture = lru_cache(_IMAGES_KEPT)(self._new_picture)

    def prompt(self, request: Request) -> Prompt:
        text = self._chat.render(request.messages)
        self.check_length(len(text) // _MOST_CHARACTERS_A_TOKEN, "over ")
        if not self.separable:
            tensors = self._process(text, request.images, self._chat.lacks_start(text))
            prompt = Prompt(tensors.pop("input_ids")[0].tolist(), 0, tensors=tensors)
        elif self.sees:
            prompt = self._with_pictures(text, tuple(map(self._picture, request.images)))
        else:
            before = self._chat.render_without_question(request.messages)
            ids = self._chat.encode(text)
            prompt = Prompt(ids, common_length(ids, self._chat.encode(before)))
        self.check_length(len(prompt.ids) + 1)
        return prompt

    def check_length(self, tokens: int, qualifier: str = "") -> None:
        if tokens > self.context:
            raise InputError(
                f"the prompt and its answer need {qualifier}{tokens:,} tokens, and the model "
                f"reads {self.context:,}. Shorten the prompt, or use a model that reads more."
            )

    def encoded(self, prompt: Prompt, copies: int) -> dict[str, Any]:
        """The model's arguments for the images of `copies` prompts like this one."""
        if not prompt.images:
            return prompt.tensors
        embeddings = [part for picture in prompt.images for part in self._encode(picture)]
        output = BaseModelOutputWithPooling(pooler_output=embeddings * copies)  # type: ignore[arg-type]
        return {"mm_encoder_outputs": {"image": output}}

    def _encode(self, picture: Picture) -> list[torch.Tensor]:
        if not picture.embeddings:
            with recording(self.block, summarise, passes=1) as summaries:
                output = self._model.get_image_features(**picture.pixels, return_dict=True)
            picture.summary, picture.embeddings = summaries[0], list(output.pooler_output)
            picture.pixels = {}
        return picture.embeddings

    def _with_pictures(self, text: str, pictures: tuple[Picture, ...]) -> Prompt:
        ids: list[int] = []
        waiting = list(pictures)
        for token in self._chat.encode(text, self._chat.lacks_start(text)):
            ids += waiting.pop(0).ids if token == self._model.config.image_token_id else [token]
        if waiting:
            raise InputError("the model's chat template drops an image. Put it in a user message.")
        return Prompt(ids, 0, pictures)

    def _new_picture(self, url: str) -> Picture:
        tensors = self._process(self._processor.image_token, [url], False)
        pixels = {name: tensor for name, tensor in tensors.items() if name.startswith("pixel_")}
        return Picture(tensors["input_ids"][0].tolist(), pixels)

    def _process(self, text: str, urls: list[str], add_start: bool) -> dict[str, torch.Tensor]:
        # Given a string for an image, the processor would fetch it or open it as a file.
        pictures = [[images.decode(url) for url in urls]] if urls else None
        output = self._processor(
            text=[text],
            images=pictures,
            add_special_tokens=add_start,
            return_tensors="pt",
            **self._image_options,
        )
        output.pop("attention_mask", None)
        return dict(output.to(self._model.device, self._model.dtype))


def summarise(states: torch.Tensor) -> torch.Tensor:
    """The mean state over all patches of all tiles."""
    return states.flatten(0, -2).float().mean(0)
