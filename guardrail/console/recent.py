"""Reuse what was slow to read, so that people watching a large log do not load the gateway."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from threading import Lock
from typing import Any, TypeVar

T = TypeVar("T")

_REUSE = 20
"""A result is good for this many times as long as it took, which caps the load at a twentieth."""


@dataclass
class _Slot:
    lock: Lock = field(default_factory=Lock)
    value: Any = None
    good_until: float = float("-inf")


class Recent:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._slots: dict[Hashable, _Slot] = defaultdict(_Slot)

    def get(
        self, key: Hashable, read: Callable[[], T], keep: Callable[[T], bool] | None = None
    ) -> T:
        """``keep`` says which results are reused. By default, those that took over a second."""
        slot = self._slots[key]
        with slot.lock:  # those who ask meanwhile wait for the one reading
            if (started := self._clock()) >= slot.good_until:
                slot.value = read()
                seconds = self._clock() - started
                if keep(slot.value) if keep else seconds > 1:
                    slot.good_until = started + seconds * _REUSE
            value: T = slot.value
        return value
