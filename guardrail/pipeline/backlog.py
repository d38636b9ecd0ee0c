"""Work that goes on after its caller has the answer: a monitor's checks, and late audit rows.

It is finished before the process ends, whether that is by itself or on SIGTERM.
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
from contextlib import suppress
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

from guardrail.base.concurrency import private_loop
from guardrail.pipeline.record import Record

Check: TypeAlias = Callable[[], Coroutine[Any, Any, Record]]
Store: TypeAlias = Callable[[Record], Coroutine[Any, Any, None]]

_log = logging.getLogger("guardrail")

_QUIET = 60  # seconds between warnings
_GLANCE = 0.5  # seconds between polls for event loops that have stopped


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
        """Wait for the current jobs, moving any off the `blocked` loop. True if all finished."""
        with self._lock:
            left = {job.done for job in self._jobs}
        for seconds in _glances(timeout):
            with self._lock:
                for job in list(self._running):
                    if job.loop is blocked or not job.loop.is_running():
                        self._move(job)
                for job, _ in self._waiting:
                    job.loop = private_loop() if job.loop is blocked else job.loop
            if not (left := futures.wait(left, seconds).not_done):
                break
        return not left

    def _start_empty(self) -> None:
        self._lock = threading.RLock()
        self._jobs: set[_Job] = set()
        self._waiting: deque[tuple[_Job, Check]] = deque()
        self._running: dict[_Job, Check] = {}
        self._dropped, self._warned_at = 0, -math.inf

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
            if error := asyncio.CancelledError() if task.cancelled() else task.exception():
                _log.error("a check raised %s; its row stays unfinished", type(error).__name__)
                self._leave(job)
            else:
                self._store(job, task.result())
            self._start_waiting()

    def _store(self, job: _Job, record: Record) -> None:
        stored = job.context.run(
            asyncio.run_coroutine_threadsafe, job.store(record), private_loop()
        )
        stored.add_done_callback(lambda _: self._leave(job))

    def _leave(self, job: _Job) -> None:
        with self._lock:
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


def _glances(timeout: float | None) -> Iterator[float]:
    end = time.monotonic() + (math.inf if timeout is None else timeout)
    while True:
        left = max(0, end - time.monotonic())
        yield min(left, _GLANCE)
        if left <= _GLANCE:
            return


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
            _flush_all()
        finally:
            os.kill(os.getpid(), number)

    threading.Thread(target=finish_and_die, name="guardrail-exit", daemon=False).start()


def _flush_all() -> None:
    for backlog in list(_busy):
        backlog.flush()


def _leave_all_to_the_parent() -> None:
    while _busy:
        _busy.pop()._start_empty()


# `atexit` alone is too late: by then asyncio cannot even look up a host's address.
with suppress(RuntimeError):  # the process is ending already
    threading._register_atexit(_flush_all)  # type: ignore[attr-defined]
atexit.register(_flush_all)  # for what other threads have added meanwhile
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_all_to_the_parent)
