"""A limit on wrong keys, for the API and the console's sign-in alike."""

import math
import threading
import time
from collections.abc import Callable

_MOST_ADDRESSES = 10_000


class Attempts:
    """An address that has failed ``most`` times waits until ``seconds`` after its first failure."""

    def __init__(
        self, most: int = 10, seconds: float = 60, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._most, self._seconds, self._clock = most, seconds, clock
        self._failures: dict[str, tuple[int, float]] = {}
        self._lock = threading.Lock()

    def wait(self, address: str) -> int:
        """The seconds until this address may try again; 0 if it may now."""
        count, until = self._current(address)
        return math.ceil(until - self._clock()) if count >= self._most else 0

    def failed(self, address: str) -> None:
        with self._lock:
            count, until = self._current(address)
            self._failures.pop(address, None)
            self._failures[address] = count + 1, until
            if len(self._failures) > _MOST_ADDRESSES:
                del self._failures[next(iter(self._failures))]

    def _current(self, address: str) -> tuple[int, float]:
        now = self._clock()
        count, until = self._failures.get(address, (0, now))
        return (count, until) if until > now else (0, now + self._seconds)
