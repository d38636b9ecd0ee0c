"""Rate-limit failed key attempts, for both the API and the console's sign-in."""

import math
import time

from limits import RateLimitItemPerMinute
from limits.storage import MemoryStorage
from limits.strategies import FixedWindowRateLimiter


class Attempts:
    """An address that has failed `most` times waits until a minute after its first failure."""

    def __init__(self, most: int = 10) -> None:
        self._limit = RateLimitItemPerMinute(most)
        self._failures = FixedWindowRateLimiter(MemoryStorage())

    def wait(self, address: str) -> int:
        """Return the seconds until this address may try again, or 0 if it may now."""
        reset_at, remaining = self._failures.get_window_stats(self._limit, address)
        return 0 if remaining else max(0, math.ceil(reset_at - time.time()))

    def failed(self, address: str) -> None:
        self._failures.hit(self._limit, address)
