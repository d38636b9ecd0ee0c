"""What all decisions know of one upstream: its pauses, its calls that hang, and what it refuses."""

import asyncio
import random
import time
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, Protocol, runtime_checkable

from guardrail.base.concurrency import threads_started
from guardrail.base.errors import ModelError
from guardrail.values.model import Model

MOST_HUNG = 64
_LONGEST_PAUSE = 3600  # seconds, so that one wrong header does not end the service


@runtime_checkable
class _Fronts(Protocol):
    """A model that is one of several, or a passing wrapper, before the same ``service``."""

    service: object


class Health:
    """Threads and event loops share it. Deadlines are by the clock of the caller's loop."""

    def __init__(self) -> None:
        self.refused: set[str] = set()
        """The optional settings of an aside that it has turned down."""
        self._resumes_at = 0.0
        self._status = 429
        self._abandoned: dict[Future[Any], float] = {}
        """The threads of cancelled calls, each with the time from which it counts as hung."""

    async def admit(self, name: str, deadline: float) -> None:
        """Wait out a pause, if that leaves half of the time for the call. Else fail at once."""
        while (pause := self._resumes_at - time.monotonic()) > 0:
            if 2 * pause > _time_left(deadline):
                message = f"{name} asked for a pause (status {self._status}), so it was not called"
                raise ModelError(message, status=self._status, retry_after=pause)
            await asyncio.sleep(pause * random.uniform(1, 1.1))  # so that not all return at once
        if len(self._abandoned) >= MOST_HUNG and (hung := self._hung()) >= MOST_HUNG:
            raise ModelError(
                f"{name} was not called, as {hung} blocking calls to it hang past their deadline. "
                "Give its client a timeout.",
                status=503,
            )

    @contextmanager
    def watching(self, deadline: float) -> Iterator[None]:
        """Learn from how the call in this block ends."""
        with threads_started() as threads:
            try:
                yield
            except ModelError as error:
                self._pause(error)
                raise
            except asyncio.CancelledError:
                for thread in threads:  # nothing can stop them
                    self._abandoned[thread] = time.monotonic() + _time_left(deadline)
                    thread.add_done_callback(self._abandoned.pop)
                raise

    def _pause(self, error: ModelError) -> None:
        # Any other failure may be one request's own, which must not hold up the others.
        if error.retry_after and (error.status == 429 or error.status == 503):
            until = time.monotonic() + min(error.retry_after, _LONGEST_PAUSE)
            if until > self._resumes_at:
                self._resumes_at, self._status = until, error.status

    def _hung(self) -> int:
        now = time.monotonic()
        return sum(since <= now for since in self._abandoned.copy().values())


_by_service: dict[int, Health] = {}  # by identity, as many models cannot be hashed


def health_of(model: Model) -> Health:
    service = model.service if isinstance(model, _Fronts) else model
    if id(service) not in _by_service:
        try:
            weakref.finalize(service, _by_service.pop, id(service), None)
        except TypeError:  # it has slots, and its id could pass to another object unseen
            return Health()
    return _by_service.setdefault(id(service), Health())


def _time_left(deadline: float) -> float:
    return deadline - asyncio.get_running_loop().time()
