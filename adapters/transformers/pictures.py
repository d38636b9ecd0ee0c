"""Encode each image once, separately from any text, so that many prompts can reuse it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Any

import torch

from .evidence import recording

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


class Pictures:
    def __init__(self, model: Any, process: Callable[..., Any], block: torch.nn.Module) -> None:
        self._model, self._process, self._block = model, process, block
        # Keep recent images, as a draft's probes, its checks and later turns all repeat them.
        self.encoded = lru_cache(_KEPT)(self._encode)

    def are_separable(self, count: int) -> bool:
        kind = self._model.config.model_type
        return kind in _SEPARABLE and (count < 2 or kind not in _SEPARABLE_IF_ALONE)

    def arguments(self, pictures: Sequence[Picture], ids: torch.Tensor) -> dict[str, Any]:
        """Return the model's image arguments. `pictures` are in their order within `ids`."""
        if not pictures:
            return {}
        is_image = (ids == self._model.config.image_token_id).long()
        grids = [picture.grid for picture in pictures if picture.grid is not None]
        return {
            "mm_encoder_outputs": {"image": _joined([picture.encoding for picture in pictures])},
            **dict.fromkeys(pictures[0].token_types, is_image),
            **({_GRID: torch.cat(grids)} if grids else {}),
        }

    def _encode(self, url: str) -> Picture:
        inputs = self._process(url)
        encode = self._model.base_model.get_image_features
        taken = inputs.keys() & inspect.signature(encode).parameters.keys()
        with recording(self._block, summarise, passes=1) as summaries:
            output = encode(**{name: inputs[name] for name in taken}, return_dict=True)
        needed = ("pooler_output", "deepstack_features")
        return Picture(
            text=inputs["text_replacement_offsets"][0][0]["replacement"],
            encoding=type(output)(**{name: output[name] for name in needed if name in output}),
            summary=summaries[0],
            grid=inputs.get(_GRID),
            token_types=tuple(name for name in _TOKEN_TYPES if name in inputs),
        )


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
