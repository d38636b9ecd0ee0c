"""Bridges between blocking and async code, so that both share one async implementation."""

import asyncio
import contextvars
import inspect
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")


def run_sync(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine to its end from blocking code, whether or not this thread has a loop.

    It runs on a private loop in the caller's context, so the caller's own loop is never touched.
    """
    if caller_is_blocking():
        # An async model function made a blocking call; the private loop cannot wait for itself.
        return _spawn(lambda: asyncio.run(work)).result()
    future = asyncio.run_coroutine_threadsafe(work, _private_loop())
    try:
        return future.result()
    finally:
        future.cancel()  # on Ctrl-C, stop the calls that are still out


def caller_is_blocking() -> bool:
    """Whether this coroutine runs on the private loop, and so not on one of the application's."""
    return isinstance(threading.current_thread(), _LoopThread)


async def in_thread(function: Callable[..., T], *args: Any) -> T:
    """Run blocking work in the caller's context without holding up the loop."""
    return await asyncio.wrap_future(_spawn(function, *args))


async def call(function: Callable[..., Any], *args: Any) -> Any:
    """Call a user's function, be it blocking or async."""
    is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
    result = function(*args) if is_async else await in_thread(function, *args)
    return await result if inspect.isawaitable(result) else result


def _spawn(function: Callable[..., T], *args: Any) -> Future[T]:
    """Start a daemon thread. In a pool, calls that hang would starve others and block the exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function(*args))
        except StopIteration:  # asyncio cannot carry this one, and would wait for ever
            future.set_exception(RuntimeError("the function raised StopIteration"))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
    return future


class _LoopThread(threading.Thread):
    """Marks the thread that runs the private loop."""


@cache
def _private_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    _LoopThread(target=loop.run_forever, name="guardrail", daemon=True).start()
    return loop


if hasattr(os, "register_at_fork"):  # a forked child has the loop but not its thread
    os.register_at_fork(after_in_child=_private_loop.cache_clear)
