"""OWL-ViT, an open-vocabulary object detector, as a witness for `visual_grounding`."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from guardrail.base.concurrency import in_thread
from guardrail.base.errors import InputError, ModelError, PolicyError, needs_extra
from guardrail.values import images
from guardrail.values.answer import Answer
from guardrail.values.model import ModelSpec
from guardrail.values.request import Request

from .batching import Batcher, Call

_QUERY = "a photo of a {}"
_KEPT = 16


class OwlViT:
    """Says whether a thing is in a request's images. The prompt is the thing's name, in English.

    The reply is yes or no, with the probability that the detector gives its best box. An image is
    encoded once for all the things that are looked for in it.

    Args:
        spec: A block with `provider: owlvit`, and a hub name or a folder.

    Raises:
        PolicyError: If the block has `params` or `options`, of which this model has none.
    """

    def __init__(self, spec: ModelSpec) -> None:
        if spec.params or spec.options:
            raise PolicyError("the provider owlvit takes no params and no options")
        self.name, self._spec = spec.name, spec
        self._model: Any = None
        self._loading = threading.Lock()
        self._batcher = Batcher(self._answer)
        self._patches = lru_cache(_KEPT)(self._encode)

    async def prepare(self) -> None:
        """Load the model, unless it is loaded already. If that fails, so does each check.

        Raises:
            PolicyError: If the `local` extra is missing.
        """
        if self._model is None:
            with suppress(ModelError):
                await in_thread(self._load)

    async def generate(self, request: Request) -> Answer:
        """Look for one thing.

        Args:
            request: The images, and the thing's name.

        Returns:
            "Yes" or "No", with the log probabilities of both.

        Raises:
            InputError: If it is asked for a draft, or has no image that it can read.
            ModelError: If the model cannot be loaded.
        """
        if request.purpose != "aside" or not request.images:
            raise InputError(f"{self.name} writes no text, and is only for use as a witness")
        return await self._batcher.submit(Call(request))

    def _load(self) -> None:
        with needs_extra("local", "a local witness"):
            from .loading import load_detector
        place = self._spec.name, self._spec.device, self._spec.dtype, self._spec.revision
        with self._loading:
            if self._model is None:
                try:
                    model, self._processor = load_detector(*place)
                except PolicyError as error:
                    raise ModelError(str(error)) from error
                self._model = model

    def _answer(self, calls: Iterable[Call]) -> None:
        self._load()
        import torch

        with torch.inference_mode():
            for call in calls:
                try:
                    logit = self._best_box(call.request)
                except InputError as error:
                    call.settle(error)
                    continue
                yes, no = torch.nn.functional.logsigmoid(torch.tensor([logit, -logit])).tolist()
                odds = {"Yes": yes, "No": no}
                call.settle(Answer("Yes" if yes > no else "No", top_logprobs=(odds,)))

    def _best_box(self, request: Request) -> float:
        model, text = self._model, _QUERY.format(request.prompt)
        most = model.config.text_config.max_position_embeddings
        tokens = self._processor.tokenizer(
            text, truncation=True, max_length=most, return_tensors="pt"
        )
        query = model.owlvit.get_text_features(**tokens.to(model.device)).pooler_output[None]
        boxes = (model.class_predictor(self._patches(url), query)[0] for url in request.images)
        return max(float(logits.max()) for logits in boxes)

    def _encode(self, url: str) -> Any:
        pixels = self._processor(images=images.decode(url), return_tensors="pt")["pixel_values"]
        grid, _ = self._model.image_embedder(pixels.to(self._model.device, self._model.dtype))
        return grid.flatten(1, 2)
