"""Load a model and its processor from the hub or a folder."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils.logging import set_tqdm_hook

from guardrail.base.errors import PolicyError, unknown

_DTYPES = ("auto", "float32", "bfloat16", "float16")
_LOADING = threading.Lock()


def load(name: str, device: str | None, dtype: str | None, revision: str | None) -> tuple[Any, Any]:
    """The model, on its device, and its processor or tokenizer. No code of the model's is run."""
    place = _device(device)
    # Default to float32 on a CPU, as most only emulate a checkpoint's half precision.
    dtype = dtype or ("float32" if place.type == "cpu" else "auto")
    if dtype not in _DTYPES:
        raise PolicyError(unknown("dtype", dtype, _DTYPES))
    source = _source(name)
    auto: Any = transformers  # its automatic classes are untyped
    options = {"revision": revision, "trust_remote_code": False}
    try:
        config = auto.AutoConfig.from_pretrained(source, **options)
        if type(config) in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            model_class, processor_class = auto.AutoModelForImageTextToText, auto.AutoProcessor
        else:
            model_class, processor_class = auto.AutoModelForCausalLM, auto.AutoTokenizer
        processor = processor_class.from_pretrained(source, **options)
        with bars_on_terminals_only():
            model = model_class.from_pretrained(source, dtype=dtype, **options)
        return model.to(place), processor
    except Exception as error:  # the hub, each file format and torch all have errors of their own
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise PolicyError(f'the model "{name}" could not be loaded: {cause}') from error


@contextmanager
def bars_on_terminals_only() -> Iterator[None]:
    """In a server's log, a progress bar is a hundred lines."""
    with _LOADING:
        before = set_tqdm_hook(lambda bar, args, options: bar(*args, **{"disable": None} | options))
        try:
            yield
        finally:
            set_tqdm_hook(before)


def _source(name: str) -> str:
    if not name.startswith((".", "/", "~")):
        return name
    if not (folder := Path(name).expanduser()).is_dir():
        raise PolicyError(f'the model "{name}" could not be loaded: there is no such folder')
    return str(folder)


def _device(name: str | None) -> torch.device:
    if name in (None, "auto"):
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise PolicyError(
            f'the device "{name}" cannot be used here. Name another, such as cpu, or leave it out.'
        ) from error
