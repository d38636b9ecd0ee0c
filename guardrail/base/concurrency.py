"""Bridges between blocking and async code, so that both share one async implementation."""

import asyncio
import contextvars
import inspect
import os
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, TypeVar

from guardrail.base.greenlets import isolate_this_greenlet

T = TypeVar("T")

_LONG = 30_000  # characters
_turn = cache(threading.Lock)

_started = contextvars.ContextVar[list[Future[Any]] | None]("guardrail_threads", default=None)
_waiter = contextvars.ContextVar[asyncio.Future[Any] | None]("guardrail_waiter", default=None)


def run_sync(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine to its end from blocking code, whether or not this thread has a loop.

    It runs on a private loop in the caller's context, so the caller's own loop is never touched.
    """
    if caller_is_blocking():
        # An async model function made a blocking call; the private loop cannot wait for itself.
        return _spawn(lambda: asyncio.run(work), Future[T]()).result()
    future = asyncio.run_coroutine_threadsafe(work, private_loop())
    try:
        return future.result()
    finally:
        future.cancel()  # on Ctrl-C, stop the calls that are still out


def caller_is_blocking() -> bool:
    """Whether this coroutine runs on the private loop, and so not on one of the application's."""
    return isinstance(threading.current_thread(), _LoopThread)


async def in_thread(function: Callable[..., T], *args: Any) -> T:
    """Run blocking work in the caller's context without holding up the loop."""
    result: Future[T] = Future()
    waiter = asyncio.wrap_future(result)
    if (started := _started.get()) is not None:
        started.append(result)

    def work() -> T:
        _waiter.set(waiter)
        return function(*args)

    _spawn(work, result)
    return await waiter


async def in_thread_if_long(characters: int, function: Callable[[], T]) -> T:
    """Run work on a text at once, if it is over sooner than a thread could be started."""
    return function() if characters < _LONG else await in_thread(function)


async def in_turn(characters: int, function: Callable[[], T]) -> T:
    """Run Python work on a text in a thread. Work on long texts goes one piece after another.

    Side by side, the pieces would share one interpreter, and all miss their deadlines together.
    """

    def work() -> T:
        with _turn() if characters >= _LONG else nullcontext():
            stop_if_abandoned()
            return function()

    return await in_thread(work)


def stop_if_abandoned() -> None:
    """End long work under ``in_thread`` that nobody waits for any more, as after the deadline."""
    if (waiter := _waiter.get()) and waiter.cancelled():
        raise asyncio.CancelledError


@contextmanager
def threads_started() -> Iterator[list[Future[Any]]]:
    """Collect the results to come of all that the block gives to ``in_thread``."""
    started: list[Future[Any]] = []
    token = _started.set(started)
    try:
        yield started
    finally:
        _started.reset(token)


async def call(function: Callable[..., Any], *args: Any) -> Any:
    """Call a user's function, be it blocking or async."""
    is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
    result = function(*args) if is_async else await in_thread(function, *args)
    return await result if inspect.isawaitable(result) else result


def _spawn(function: Callable[[], T], future: Future[T]) -> Future[T]:
    """Start a daemon thread. In a pool, calls that hang would starve others and block the exit."""
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function())
        except StopIteration:  # asyncio cannot carry this one, and would wait for ever
            future.set_exception(RuntimeError("the function raised StopIteration"))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
    return future


class _LoopThread(threading.Thread):
    """Runs the private loop."""

    def run(self) -> None:
        isolate_this_greenlet()
        super().run()


@cache
def private_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    _LoopThread(target=loop.run_forever, name="guardrail", daemon=True).start()
    return loop


if hasattr(os, "register_at_fork"):  # a forked child has the loop but not its thread
    os.register_at_fork(after_in_child=private_loop.cache_clear)
    os.register_at_fork(after_in_child=_turn.cache_clear)
