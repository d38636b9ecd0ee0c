"""Work that goes on after its caller has the answer: a monitor's checks, and late audit rows.

It is finished before the process ends, whether that is by itself or on SIGTERM. While the database
is away, rows wait in memory.
"""

from __future__ import annotations

import asyncio
import atexit
import concurrent.futures.thread  # noqa: F401  Its exit hook must be older than ours, to run later.
import logging
import math
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

from guardrail.base.concurrency import private_loop
from guardrail.base.errors import AuditError
from guardrail.pipeline.record import Record

Check: TypeAlias = Callable[[], Coroutine[Any, Any, Record]]
Store: TypeAlias = Callable[[Record], Coroutine[Any, Any, bool]]
"""Writes a record, and says whether that worked."""

_log = logging.getLogger("guardrail")

_QUIET = 60  # seconds between warnings
_POLL_SECONDS = 0.5  # between polls for event loops that have stopped
_LAST_WAIT = 30  # seconds that a process which is ending waits for its database
_MOST_KEPT = 256_000_000  # bytes


@dataclass
class LateOutcomes:
    """Counts the process's outcomes that could not be written at once."""

    kept: int = 0
    """How many wait in memory for a database."""
    size: int = 0
    """About how many bytes those take."""
    lost: int = 0
    """How many were given up. Their rows stay unfinished."""

    @contextmanager
    def keeping(self, size: int, why: str) -> Iterator[None]:
        """Count an outcome while it waits on the private loop, or raise if there is no room."""
        if self.size + size > _MOST_KEPT:
            raise AuditError(f"{why}, and {self.size / 1e6:.0f} MB of outcomes wait already")
        if not self.kept:
            _log.warning("outcomes are kept in memory until the database is back: %s", why)
        self.kept, self.size = self.kept + 1, self.size + size
        try:
            yield
        finally:
            self.kept, self.size = self.kept - 1, self.size - size


outcomes = LateOutcomes()


@dataclass(eq=False)
class _Job:
    store: Store
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    context: Context = field(default_factory=copy_context)
    task: asyncio.Task[Record] | None = None
    done: futures.Future[None] = field(default_factory=futures.Future)


class Backlog:
    """A queue of up to `most` checks, of which `at_once` run. Threads and event loops share it.

    A check runs on its caller's loop, as the model's client may work on no other. If that loop
    ends first, the check starts again on the private one. Rows are always stored from there.
    """

    def __init__(self, most: int, at_once: int) -> None:
        self._most, self._at_once = most, at_once
        self._start_empty()

    def _start_empty(self) -> None:
        self._lock = threading.RLock()
        self._jobs: set[_Job] = set()
        self._waiting: deque[tuple[_Job, Check]] = deque()
        self._running: dict[_Job, Check] = {}
        self._dropped, self._warned_at = 0, -math.inf
        self._has_lost = False

    def __reduce__(self) -> tuple[type[Backlog], tuple[int, int]]:
        return Backlog, (self._most, self._at_once)

    def __len__(self) -> int:
        return len(self._jobs)

    def add(self, check: Check, store: Store) -> bool:
        """Run a check and store its record, unless there is no room."""
        with self._lock:
            if len(self._jobs) >= self._most or _terminating.is_set():
                self._warn()
                return False
            self._waiting.append((self._enter(store), check))
            self._start_waiting()
        return True

    def store(self, record: Record, store: Store) -> futures.Future[None]:
        """Store a record, even if the caller is cancelled or its event loop stops."""
        with self._lock:
            self._store(job := self._enter(store), record)
        return job.done

    def flush(self, timeout: float | None = None, blocked: object = None) -> bool:
        """Wait for the current jobs, moving any off the `blocked` loop.

        The result is whether all finished, and no outcome was lost since the last flush.
        """
        with self._lock:
            left = {job.done for job in self._jobs}
        end = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            with self._lock:
                for job in list(self._running):
                    if job.loop is blocked or not job.loop.is_running():
                        self._move(job)
                for job, _ in self._waiting:
                    job.loop = private_loop() if job.loop is blocked else job.loop
            left = futures.wait(left, min(end - time.monotonic(), _POLL_SECONDS)).not_done
            if not left or time.monotonic() >= end:
                break
        with self._lock:
            has_lost, self._has_lost = self._has_lost, False
        return not (left or has_lost)

    def finish(self) -> None:
        """Wait for every check, but not for ever for a database that is away."""
        had_checks = True
        while had_checks and self._jobs:
            had_checks = bool(self._running)
            self.flush(_LAST_WAIT)
        _busy.discard(self)
        if self._jobs:
            _log.error("%d outcomes are lost, as the audit log could not be written", len(self))

    def _warn(self) -> None:
        self._dropped += 1
        if time.monotonic() - self._warned_at > _QUIET:
            self._warned_at = time.monotonic()
            _log.warning(
                "%d checks are pending, so further ones are dropped (%d so far). Lower `sample`, "
                "or raise limits.concurrent_checks or limits.pending_checks.",
                *(len(self._jobs), self._dropped),
            )

    def _enter(self, store: Store) -> _Job:
        job = _Job(store)
        job.done.set_running_or_notify_cancel()
        self._jobs.add(job)
        _busy.add(self)
        return job

    def _start_waiting(self) -> None:
        for job in [job for job in self._running if job.loop.is_closed()]:
            self._move(job)
        while self._waiting and len(self._running) < self._at_once:
            job, check = self._waiting.popleft()
            self._running[job] = check
            if job.loop is running_loop():
                self._start(job)
            elif not (job.loop.is_running() and _call_on(job.loop, self._start, job)):
                self._move(job)

    def _start(self, job: _Job) -> None:
        with self._lock:
            if job.task is None and job in self._running and job.loop is running_loop():
                job.task = job.loop.create_task(self._running[job](), context=job.context.copy())
                job.task.add_done_callback(partial(self._ended, job))

    def _move(self, job: _Job) -> None:
        if job.task:
            _call_on(job.loop, job.task.cancel)
        job.loop, job.task = private_loop(), None
        _call_on(job.loop, self._start, job)

    def _ended(self, job: _Job, task: asyncio.Task[Record]) -> None:
        with self._lock:
            if task is not job.task:  # it has moved
                return
            if task.cancelled() and job.loop is not private_loop():
                self._move(job)
                return
            del self._running[job]
            job.task = None  # it holds the check's working memory
            if error := asyncio.CancelledError() if task.cancelled() else task.exception():
                _log.error("a check raised %s; its row stays unfinished", type(error).__name__)
                self._leave(job, is_written=False)
            else:
                self._store(job, task.result())
            self._start_waiting()

    def _store(self, job: _Job, record: Record) -> None:
        stored = job.context.run(
            asyncio.run_coroutine_threadsafe, job.store(record), private_loop()
        )
        stored.add_done_callback(lambda it: self._leave(job, not it.exception() and it.result()))

    def _leave(self, job: _Job, is_written: bool) -> None:
        with self._lock:
            outcomes.lost += not is_written
            self._has_lost |= not is_written
            self._jobs.discard(job)
            if not self._jobs:
                _busy.discard(self)
        job.done.set_result(None)


def running_loop() -> asyncio.AbstractEventLoop | None:
    with suppress(RuntimeError):
        return asyncio.get_running_loop()
    return None


def _call_on(loop: asyncio.AbstractEventLoop, function: Callable[..., Any], *args: Any) -> bool:
    with suppress(RuntimeError):  # it is closed
        return bool(loop.call_soon_threadsafe(function, *args))
    return False


_busy: set[Backlog] = set()
_terminating = threading.Event()  # SIGTERM has come, so work that is added now would be lost


def flush_on_sigterm() -> None:
    """Finish pending work on SIGTERM, unless the application handles that signal itself."""
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        with suppress(ValueError):  # this is not the main thread
            signal.signal(signal.SIGTERM, _terminate)


def _terminate(number: int, frame: object) -> None:
    """Flush and then exit, in another thread, as the checks may need this one's event loop."""
    signal.signal(number, signal.SIG_DFL)  # a second signal ends the process at once
    _terminating.set()

    def finish_and_die() -> None:
        try:
            finish_all()
        finally:
            os.kill(os.getpid(), number)

    threading.Thread(target=finish_and_die, name="guardrail-exit", daemon=False).start()


def finish_all() -> None:
    """Finish the work of every guard, as the process is about to end."""
    for backlog in list(_busy):
        backlog.finish()


def _leave_all_to_the_parent() -> None:
    outcomes.kept = outcomes.size = outcomes.lost = 0
    while _busy:
        _busy.pop()._start_empty()


# `atexit` alone is too late: by then asyncio cannot even look up a host's address.
with suppress(RuntimeError):  # the process is ending already
    threading._register_atexit(finish_all)  # type: ignore[attr-defined]
atexit.register(finish_all)  # for what other threads have added meanwhile
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_all_to_the_parent)
