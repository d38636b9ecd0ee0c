"""Load a model and its processor from the hub or a folder, on the chosen device and precision."""

from __future__ import annotations

import json
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils.hub import cached_file
from transformers.utils.logging import set_tqdm_hook
from transformers.utils.peft_utils import find_adapter_config_file

from guardrail.base.errors import PolicyError, unknown

_auto: Any = transformers  # its automatic classes are untyped

_DTYPES = ("auto", "float32", "bfloat16", "float16")
_LOADING = threading.Lock()
_EXTRA_OF = {"torchvision": "vision", "num2words": "vision", "peft": "local"}


def load(
    name: str, device: str | None, dtype: str | None, device_map: Any, revision: str | None
) -> tuple[Any, Any]:
    """The model, on its devices, and its processor or tokenizer. No code of the model's is run."""
    place = _device(device)
    dtype, source = _dtype(dtype, place), _source(name)
    with _while_loading(name):
        base = _base_of(source, revision)

        def fetch(kind: Any, repository: str, **options: Any) -> Any:
            version = revision if repository == source else None
            return kind.from_pretrained(
                repository, revision=version, trust_remote_code=False, **options
            )

        _check_images_are_read(config := fetch(_auto.AutoConfig, base))
        if type(config) in _auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            model_class, processor_class = _auto.AutoModelForImageTextToText, _auto.AutoProcessor
        else:
            model_class, processor_class = _auto.AutoModelForCausalLM, _auto.AutoTokenizer
        has_processor = _has_file(source, "tokenizer_config.json", revision)
        processor = fetch(processor_class, source if has_processor else base)
        model = fetch(model_class, base, dtype=dtype, device_map=device_map)
        if base != source:
            with torch.random.fork_rng(devices=[]):
                model.load_adapter(source, adapter_kwargs={"revision": revision})
        return model if device_map else model.to(place), processor


def load_detector(
    name: str, device: str | None, dtype: str | None, revision: str | None
) -> tuple[Any, Any]:
    """An OWL-ViT model, on its device, and its processor."""
    place = _device(device)
    dtype, source = _dtype(dtype, place), _source(name)
    options = {"revision": revision, "trust_remote_code": False}
    with _while_loading(name):
        # Any other checkpoint would load too, with random weights.
        if (kind := _auto.AutoConfig.from_pretrained(source, **options).model_type) != "owlvit":
            raise PolicyError(f"its architecture is {kind}, and not owlvit")
        model = _auto.OwlViTForObjectDetection.from_pretrained(source, dtype=dtype, **options)
        return model.to(place), _auto.OwlViTProcessor.from_pretrained(source, **options)


@contextmanager
def _while_loading(name: str) -> Iterator[None]:
    try:
        with bars_on_terminals_only():
            yield
    except Exception as error:  # the hub, each file format and torch all have errors of their own
        raise PolicyError(f'the model "{name}" could not be loaded: {_cause(error)}') from error


def runnable(given: Any) -> Any:
    """Unwrap the transformers model from any PEFT or torch wrapper, and reject unsupported ones."""
    inner = given.modules() if isinstance(given, torch.nn.Module) else ()
    model: Any = next((m for m in inner if isinstance(m, transformers.GenerationMixin)), None)
    if model is None or model.config.is_encoder_decoder:
        raise PolicyError(
            f"{type(given).__name__} is not a decoder-only model that generates text. "
            "Load it with AutoModelForCausalLM or AutoModelForImageTextToText."
        )
    for adapter in getattr(given, "peft_config", {}).values():
        if adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None):
            raise PolicyError(
                f"an adapter with a {type(adapter).__name__} that adds or looks for tokens in the "
                "prompt cannot be run. Use one that changes the weights alone, such as plain LoRA."
            )
    _check_images_are_read(model.config)
    return model


def _check_images_are_read(config: Any) -> None:
    """Reject vision models, like Phi-4-multimodal, that would load as text and ignore images."""
    is_supported = type(config) in _auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if "vision_config" in config.sub_configs and not is_supported:
        raise PolicyError(
            f"the architecture {config.model_type} is not supported, as transformers does not run "
            "it as an image-text-to-text model. Serve it behind an API, with `provider: openai`."
        )


def _base_of(source: str, revision: str | None) -> str:
    """The model that an adapter was trained on. A whole model is its own base."""
    file = find_adapter_config_file(source, revision=revision)
    if file is None or _has_file(source, "config.json", revision):
        return source
    return str(json.loads(Path(file).read_bytes())["base_model_name_or_path"])


def _has_file(source: str, name: str, revision: str | None) -> bool:
    try:
        return cached_file(source, name, revision=revision) is not None
    except OSError:
        return False


def _cause(error: Exception) -> str:
    lacking = re.search("|".join(_EXTRA_OF), str(error).lower())
    if lacking and find_spec(lacking[0]) is None:
        command = f'pip install "uncertainty-guardrail[{_EXTRA_OF[lacking[0]]}]"'
        return f"it needs {lacking[0]}, which is not installed. Run: {command}"
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def bars_on_terminals_only() -> Iterator[None]:
    """Show progress bars only on a terminal, since they flood a server's log."""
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


def _dtype(name: str | None, place: torch.device) -> str:
    # Default to float32 on a CPU, as most only emulate a checkpoint's half precision.
    name = name or ("float32" if place.type == "cpu" else "auto")
    if name not in _DTYPES:
        raise PolicyError(unknown("dtype", name, _DTYPES))
    return name


def _device(name: str | None) -> torch.device:
    if name in (None, "auto"):
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise PolicyError(
            f'the device "{name}" cannot be used here. Name another, such as cpu, or leave it out.'
        ) from error
