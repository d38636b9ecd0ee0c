"""Gather concurrent calls, from any thread or event loop, into batches for one worker."""

from __future__ import annotations

import asyncio
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from guardrail.values.answer import Answer
from guardrail.values.request import Request

_MOST_CALLS = 64
_MOST_SCENES = 8
"""The most distinct image sets in a batch. All are encoded before generation starts."""
_GATHERING_TICKS = 16


@dataclass(eq=False)
class Call:
    """A request that waits for its answer."""

    request: Request
    given: str | None = None
    """An existing answer to trace, instead of generating one."""
    on_text: Callable[[str], None] | None = None
    """If the answer is streamed, this is called repeatedly with the text so far."""
    seed: int = field(default_factory=lambda: secrets.randbits(64))
    """The seed for a request that sets none, so that a retry gives the same answer."""
    outcome: Answer | Exception | None = None
    result: Future[Answer] = field(default_factory=Future)

    @cached_property
    def scene(self) -> tuple[str, ...]:
        return tuple(self.request.images)

    @property
    def over(self) -> bool:
        """Whether the call is answered, failed or cancelled, and so needs no more work."""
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
    """Hands batches of calls to `run`, in a thread that ends when it is idle."""

    def __init__(self, run: Callable[[Iterable[Call]], None]) -> None:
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
        while self._has_work():
            batch: list[Call] = []
            try:
                self._run(self._admitted(batch))
            except Exception as error:  # raised again in each caller
                for call in batch or list(self._admitted(batch)):
                    call.settle(error)
            # Deliver only now, so that the model is restored before the last caller resumes.
            for call in batch:
                call.deliver()

    def _has_work(self) -> bool:
        with self._lock:
            self._waiting = [call for call in self._waiting if not call.over]
            if not self._waiting:
                self._worker = None
            return bool(self._waiting)

    def _admitted(self, batch: list[Call]) -> Iterator[Call]:
        """Move waiting calls into the batch one by one, so that late arrivals can still join."""
        scenes: set[tuple[str, ...]] = set()
        while len(batch) < _MOST_CALLS:
            with self._lock:
                fitting = (c for c in self._waiting if len(scenes | {c.scene}) <= _MOST_SCENES)
                if (call := next(fitting, None)) is None:
                    return
                self._waiting.remove(call)
            scenes.add(call.scene)
            batch.append(call)
            yield call
