"""Where a model is to be loaded, and in what precision."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from guardrail.base.errors import PolicyError, unknown

DeviceMap: TypeAlias = str | Mapping[str, str | int]

_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


@dataclass(frozen=True)
class Placement:
    device: str | None
    dtype: str | None
    device_map: Any

    def __post_init__(self) -> None:
        if self.device_map is None:
            return
        if self.device:
            raise PolicyError("give device or device_map, not both")
        if not isinstance(self.device_map, Mapping) and self.device_map not in (
            *_STRATEGIES,
            "cpu",
        ):
            raise PolicyError(unknown("device_map", self.device_map, _STRATEGIES))
