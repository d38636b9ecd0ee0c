"""A thread cannot be cancelled, so long computations look up whether anybody still waits."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)


@contextmanager
def scoring_for(seconds: float) -> Iterator[None]:
    """Give the tasks and threads that the block starts this long."""
    token = _deadline.set(time.monotonic() + seconds)
    try:
        yield
    finally:
        _deadline.reset(token)


def stop_if_late() -> None:
    """Call this between the steps of a computation whose length depends on a model's text."""
    if time.monotonic() > _deadline.get():
        raise TimeoutError
