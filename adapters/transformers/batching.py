"""Gather concurrent calls, from any thread or event loop, into batches for one worker."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

from guardrail.values.answer import Answer
from guardrail.values.request import Request

_MOST_CALLS = 16
_GATHERING_TICKS = 16


@dataclass(eq=False)
class Call:
    """A request that waits for its answer."""

    request: Request
    given: str | None = None
    """The answer to read, when none is to be generated."""
    outcome: Answer | Exception | None = None
    result: Future[Answer] = field(default_factory=Future)

    @property
    def over(self) -> bool:
        """Answered, failed or cancelled: no more work is to be spent on it."""
        return self.outcome is not None or self.result.done()

    def settle(self, outcome: Answer | Exception) -> None:
        self.outcome = self.outcome or outcome

    def deliver(self) -> None:
        """Wake the caller, if the call is settled."""
        # Ignore a call that is already over: its caller may cancel at any moment.
        with suppress(InvalidStateError):
            if isinstance(self.outcome, Exception):
                self.result.set_exception(self.outcome)
            elif self.outcome:
                self.result.set_result(self.outcome)


class Batcher:
    """Hands calls with the same images to `run`, in a thread that ends when it is idle."""

    def __init__(self, run: Callable[[Sequence[Call]], None]) -> None:
        self._run = run
        self._lock = threading.Lock()
        self._waiting: list[Call] = []
        self._worker: threading.Thread | None = None

    async def submit(self, call: Call) -> Answer:
        with self._lock:
            self._waiting.append(call)
        try:
            # A draft's probes start within a few turns of the loop. Turns, unlike a timer,
            # cost a lone call nothing and do not run out on a busy machine.
            for _ in range(_GATHERING_TICKS):
                await asyncio.sleep(0)
            self._wake()
            return await asyncio.wrap_future(call.result)
        finally:
            call.result.cancel()

    def _wake(self) -> None:
        with self._lock:
            # Start a worker unless one is alive. A forked child inherits a dead one.
            if self._waiting and not (self._worker and self._worker.is_alive()):
                self._worker = threading.Thread(target=self._work, name="guardrail-local-model")
                self._worker.start()

    def _work(self) -> None:
        while batch := self._next_batch():
            try:
                self._run(batch)
            except Exception as error:  # raised again in each caller
                for call in batch:
                    call.settle(error)
            # Deliver only now, so that the last caller wakes to a model that was handed back.
            for call in batch:
                call.deliver()

    def _next_batch(self) -> list[Call]:
        with self._lock:
            live = [call for call in self._waiting if not call.over]
            shown = live[0].request.images if live else None
            batch = [call for call in live if call.request.images == shown][:_MOST_CALLS]
            self._waiting = [call for call in live if call not in batch]
            if not batch:
                self._worker = None
            return batch
