"""What a local model saw and weighed while it wrote a draft."""

from __future__ import annotations

import base64
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """The output head's view of each of a draft's T tokens, for features of width d.

    It depends on no calibration, so a recorded trace can be scored again under any. It has no
    `repr` of its own, because it holds the draft's text.
    """

    tokens: tuple[str, ...]
    """The text that each token adds to the draft."""
    features: Floats
    """(T, d): what entered the output head."""
    frame_weight: Floats
    """(T, 2, d): the head's rows for the two likeliest different words, likeliest first."""
    frame_bias: Floats
    """(T, 2): the head's bias for those two."""
    entropy: Floats
    """(T,): of the whole next-token distribution, in nats."""
    probability: Floats
    """(T,): of the token itself, in any of its spellings."""
    released_weights: Floats
    """(T, 2): the weights for and against, p and q, in the authors' released form."""
    input_features: Floats
    """(inputs, e): a mid-depth summary of each image or, for a text model, of the question."""
    end_weights: Floats = field(default_factory=lambda: np.zeros((0, 2), np.float32))
    """(1, 2): p and q at the step that ended the draft; or (0, 2), if it was cut off."""

    def to_json(self) -> dict[str, Any]:
        """A JSON value from which `from_json` restores the trace exactly."""
        return {"tokens": list(self.tokens)} | {name: pack(getattr(self, name)) for name in _ARRAYS}

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> Trace:
        """Restore a trace, or raise `ValueError` if `value` is not one."""
        try:
            arrays = {name: unpack(value[name]) for name in _ARRAYS if name in value}
            trace = cls(tuple(value["tokens"]), **arrays)
        except (KeyError, TypeError) as error:
            raise ValueError(f"not a recorded trace: {error!r}") from error
        if len(trace.features) != len(trace.tokens):
            raise ValueError("not a recorded trace: its tokens and features differ in number")
        return trace


_ARRAYS = [each.name for each in fields(Trace) if each.name != "tokens"]


def pack(array: NDArray[Any]) -> dict[str, Any]:
    """An array as compact JSON: little-endian float32, deflated, in base64."""
    data = zlib.compress(array.astype("<f4").tobytes())
    return {"shape": list(array.shape), "data": base64.b64encode(data).decode()}


def unpack(value: Mapping[str, Any]) -> Floats:
    """The array that `pack` wrote, or `ValueError`."""
    try:
        data = zlib.decompress(base64.b64decode(value["data"]))
        return np.frombuffer(data, "<f4").reshape(value["shape"])
    except (KeyError, TypeError, zlib.error) as error:
        raise ValueError(f"not a packed array: {error!r}") from error
