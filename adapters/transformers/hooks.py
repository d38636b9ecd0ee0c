"""Borrow a model that may be someone else's, and hand it back as it was."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

_LOCKS: WeakKeyDictionary[torch.nn.Module, threading.Lock] = WeakKeyDictionary()


@contextmanager
def borrowed(model: torch.nn.Module) -> Iterator[None]:
    """Sole use of `model` among adapters, for inference: some keep state between passes."""
    # A pass that was compiled before the hooks were there would skip them.
    eager = (
        partial(torch.compiler.set_stance, "force_eager") if _is_compiled(model) else nullcontext
    )
    with _LOCKS.setdefault(model, threading.Lock()), torch.inference_mode(), eager():
        training = [module for module in model.modules() if module.training]
        for module in training:
            module.training = False
        try:
            yield
        finally:
            for module in training:
                module.training = True


def _is_compiled(model: torch.nn.Module) -> bool:
    """After `model.compile()` or `model.forward = torch.compile(...)`. torch has no public test."""
    return bool(model._compiled_call_impl) or hasattr(model.forward, "_torchdynamo_orig_callable")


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
