"""A quicker matrix product for the few rows of a draft and its probes on a CPU."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

_MOST_ROWS = 6


def products_for(ids: torch.Tensor) -> AbstractContextManager[object]:
    """The context in which to extend a batch of these token ids."""
    return _FewRows() if ids.is_cpu and 1 < len(ids) <= _MOST_ROWS else nullcontext()


class _FewRows(TorchFunctionMode):
    """Computes x Wᵀ as (W xᵀ)ᵀ, in this thread alone and without touching the model.

    For so few rows, MKL on an AMD EPYC takes about two thirds of the time that way round.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is linear and len(args) == 3 and _suits(args[0], args[1]):
            rows, weight, bias = args
            product = (weight @ rows[:, 0].T).T.contiguous()[:, None]
            return product if bias is None else product + bias
        return func(*args, **kwargs or {})


def _suits(rows: torch.Tensor, weight: torch.Tensor) -> bool:
    is_plain = type(weight) is torch.nn.Parameter and weight.dtype == torch.float32
    return is_plain and rows.ndim == 3 and rows.shape[1] == 1
