"""Bridges between blocking and async code, so that both share one async implementation."""

import asyncio
import contextvars
import inspect
import os
import sys
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
_Item = TypeVar("_Item")

_END: Any = object()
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
    """Run work inline for a short text, where a thread would cost more, or else in a thread."""
    return function() if characters < _LONG else await in_thread(function)


async def in_turn(characters: int, function: Callable[[], T]) -> T:
    """Run CPU-bound work on a text in a thread. Jobs on long texts run one at a time.

    Run concurrently, they would compete for the GIL and all miss their deadlines.
    """

    def work() -> T:
        with _turn() if characters >= _LONG else nullcontext():
            stop_if_abandoned()
            return function()

    return await in_thread(work)


def stop_if_abandoned() -> None:
    """Raise `CancelledError` in `in_thread` work whose caller has stopped waiting."""
    if (waiter := _waiter.get()) and waiter.cancelled():
        raise asyncio.CancelledError


@contextmanager
def threads_started() -> Iterator[list[Future[Any]]]:
    """Collect the futures of all `in_thread` calls made inside the block."""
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


async def relayed(
    work: Callable[[Callable[[_Item], None]], Coroutine[Any, Any, T]],
) -> AsyncGenerator[_Item | T, None]:
    """Yield what `work` sends, then its result. Closing this cancels it and waits for its end."""
    items: asyncio.Queue[_Item] = asyncio.Queue()
    task = asyncio.create_task(work(items.put_nowait))
    task.add_done_callback(lambda _: items.put_nowait(_END))
    try:
        while (item := await items.get()) is not _END:
            yield item
        yield task.result()
    finally:
        task.cancel()
        await asyncio.shield(asyncio.gather(task, return_exceptions=True))


def iterate_sync(items: AsyncGenerator[_Item, None]) -> Generator[_Item, None, None]:
    """Iterate from blocking code, in the caller's context. Closing this closes `items`."""

    async def step() -> Any:
        return await anext(items, _END)

    async def close() -> None:
        with suppress(RuntimeError):  # Ctrl-C has cancelled a step, which is still ending
            await items.aclose()

    try:
        while (item := run_sync(step())) is not _END:
            yield item
    finally:
        if not sys.is_finalizing():  # at exit, the private loop would never answer
            run_sync(close())


@cache
def private_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    _LoopThread(target=loop.run_forever, name="guardrail", daemon=True).start()
    return loop


def _spawn(function: Callable[[], T], future: Future[T]) -> Future[T]:
    """Run in a new daemon thread. In a pool, hung calls would starve others and block exit."""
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
        _isolate_this_greenlet()
        super().run()


def _isolate_this_greenlet() -> None:
    """Give the caller a running loop of its own, by swapping it in and out at each switch.

    Under gevent a thread is a greenlet, but asyncio remembers one running loop for each real
    thread, so the application would see the private loop. A real thread would not do instead:
    the application's sockets work only in the thread that made them.
    """
    greenlet = sys.modules.get("greenlet")
    if greenlet is None or (own := greenlet.getcurrent()).parent is None:
        return  # a real thread
    earlier = greenlet.gettrace()
    parked: tuple[asyncio.AbstractEventLoop | None, Any] = None, (None, None)

    def swap() -> None:
        nonlocal parked
        loop, hooks = parked
        parked = asyncio._get_running_loop(), sys.get_asyncgen_hooks()
        asyncio._set_running_loop(loop)
        sys.set_asyncgen_hooks(*hooks)

    def trace(event: str, origin_and_target: tuple[object, object]) -> None:
        if origin_and_target.count(own) == 1:
            swap()
        if earlier:
            earlier(event, origin_and_target)

    swap()
    greenlet.settrace(trace)


if hasattr(os, "register_at_fork"):  # a forked child has the loop but not its thread
    os.register_at_fork(after_in_child=private_loop.cache_clear)
    os.register_at_fork(after_in_child=_turn.cache_clear)
