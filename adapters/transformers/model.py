"""`TransformersModel`, which imports neither torch nor transformers until a model is needed."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import AsyncGenerator, Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from guardrail.base.concurrency import in_thread, relayed
from guardrail.base.errors import PolicyError, needs_extra, unknown
from guardrail.values.answer import Answer, Piece
from guardrail.values.model import ModelSpec
from guardrail.values.request import Request

from .batching import Batcher, Call

_OPTIONS = ("split_images", "device_map")
_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


class TransformersModel:
    """A chat model that runs in this process. Concurrent requests are answered in batches.

    A batch holds up to eight different images, and each request gets the signals that it would get
    alone, to rounding. The last 32 images stay encoded. A cancelled call stops at the next token,
    but a pass that has begun runs to its end.

    With no `temperature`, the checkpoint's own sampling applies. With one, as every probe has, its
    `top_p` and `top_k` do not. `top_logprobs` goes up to 20, and is taken before any temperature.
    `max_completion_tokens` is taken for `max_tokens`. A special token in a message, such as
    `<image>`, is read as text. A detector's own questions are asked with thinking off.

    Args:
        model: A hub name or a folder, of a model or a LoRA adapter, loaded on first use; or a
            loaded model, which may be a `PeftModel`. Its weights and settings, and torch's random
            state, stay as they were. A compiled model runs uncompiled, so that its layers are seen.
        processor: The processor or tokenizer of a loaded model.
        name: What decisions and calibrations call it. By default, where it was loaded from.
        device: `cpu`, `cuda:1` and so on. By default the accelerator, if there is one.
        dtype: By default `float32` on a CPU, and the checkpoint's own elsewhere.
        revision: The branch, tag or commit of a hub model.
        params: Defaults for every request, such as `temperature` and `max_tokens`.
        split_images: Whether to read each image as tiles too, which sees finer detail at up to
            17 times the cost. By default off, unless the processor is the caller's.
        device_map: In place of `device`: `auto`, or each module's device, as in transformers.

    Raises:
        PolicyError: If a loaded model comes without its processor, or with options for loading.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Any,
        processor: Any = None,
        *,
        name: str | None = None,
        device: str | None = None,
        dtype: str | None = None,
        revision: str | None = None,
        params: Mapping[str, Any] | None = None,
        split_images: bool | None = None,
        device_map: str | Mapping[str, str | int] | None = None,
    ) -> None:
        if isinstance(model, str | os.PathLike):
            model = os.fspath(model)
        elif processor is None:
            raise PolicyError(
                "a loaded model needs its processor or tokenizer: "
                "TransformersModel(model, processor)"
            )
        elif device or device_map or dtype or revision:
            raise PolicyError(
                "a loaded model is used as it is; leave out device, device_map, dtype and revision"
            )
        if device_map is not None and device:
            raise PolicyError("give device or device_map, not both")
        if not isinstance(device_map, Mapping | None) and device_map not in (*_STRATEGIES, "cpu"):
            raise PolicyError(unknown("device_map", device_map, _STRATEGIES))
        source = model if isinstance(model, str) else getattr(model, "name_or_path", "")
        self.name: str = name or source or type(model).__name__
        self.params = dict(params or {})
        self._given, self._split_images = (model, processor), split_images
        self._loading = device, dtype, device_map, revision
        self._starting = threading.Lock()
        self._batcher: Batcher | None = None

    async def prepare(self) -> None:
        """Load the model, unless it is loaded already.

        Raises:
            PolicyError: If it cannot be loaded.
        """
        await self._ready()

    async def generate(self, request: Request) -> Answer:
        """Write a whole answer.

        Args:
            request: The messages, and settings that take the place of the model's `params`.

        Returns:
            The answer. A draft carries the trace that EUQ reads.

        Raises:
            InputError: If the request holds something that the model cannot take.
            ModelError: If the request runs out of memory even alone.
        """
        return await self._submit(Call(request))

    async def read(self, request: Request, text: str) -> Answer:
        """Trace an answer that is already written, in one pass.

        Args:
            request: What was asked.
            text: The answer.

        Returns:
            The answer with its trace.
        """
        return await self._submit(Call(request, text))

    def stream(self, request: Request) -> AsyncGenerator[Piece | Answer, None]:
        """The streaming form of `generate`, with the same argument, errors and batches.

        Yields:
            The pieces of text as they are written, and last the whole `Answer`.
        """
        return relayed(partial(self._stream, request))

    async def _stream(self, request: Request, send: Callable[[Any], object]) -> Answer:
        loop, sent = asyncio.get_running_loop(), 0

        def on_text(text: str) -> None:
            nonlocal sent
            if piece := text[sent:]:
                sent = len(text)
                loop.call_soon_threadsafe(send, Piece(piece))

        return await self._submit(Call(request, on_text=on_text))

    async def _submit(self, call: Call) -> Answer:
        batcher = await self._ready()
        own = {name: value for name, value in call.request.params.items() if value is not None}
        call.request = replace(call.request, params=self.params | own)
        return await batcher.submit(call)

    async def _ready(self) -> Batcher:
        return self._batcher or await in_thread(self._start_once)

    def _start_once(self) -> Batcher:
        with self._starting:
            if self._batcher is None:
                with needs_extra("local", "a local model"):
                    from .engine import Engine
                    from .loading import load
                (model, processor), split_images = self._given, self._split_images
                if isinstance(model, str):
                    model, own_processor = load(model, *self._loading)
                    if processor is None:
                        processor, split_images = own_processor, bool(split_images)
                self._batcher = Batcher(Engine(model, processor, split_images).run)
            return self._batcher


def from_spec(spec: ModelSpec) -> TransformersModel:
    """Build the model that a policy's `provider: transformers` block describes.

    Args:
        spec: The block. Its options are `split_images` and `device_map`.

    Returns:
        The model.

    Raises:
        PolicyError: If an option is unknown or invalid.
    """
    for key in spec.options.keys() - _OPTIONS:
        raise PolicyError(unknown("option of the provider transformers", key, _OPTIONS))
    if not isinstance(split_images := spec.options.get("split_images"), bool | None):
        raise PolicyError(f"split_images must be true or false, not {split_images!r}")
    given = spec.model_dump(include={"device", "dtype", "revision", "params"})
    given.update(spec.options)
    return TransformersModel(spec.name, **given)
