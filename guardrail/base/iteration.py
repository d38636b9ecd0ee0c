"""Bridges for streams: from work that sends items to a generator, and on to blocking code."""

import asyncio
import sys
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from contextlib import suppress
from typing import Any, TypeVar

from guardrail.base.concurrency import run_sync

Item = TypeVar("Item")
Result = TypeVar("Result")

_END: Any = object()


async def relayed(
    work: Callable[[Callable[[Item], None]], Coroutine[Any, Any, Result]],
) -> AsyncGenerator[Item | Result, None]:
    """What ``work`` sends, and then its result. Closing this cancels it, and waits for its end."""
    items: asyncio.Queue[Item] = asyncio.Queue()
    task = asyncio.create_task(work(items.put_nowait))
    task.add_done_callback(lambda _: items.put_nowait(_END))
    try:
        while (item := await items.get()) is not _END:
            yield item
        yield task.result()
    finally:
        task.cancel()
        await asyncio.shield(asyncio.gather(task, return_exceptions=True))


def iterate_sync(items: AsyncGenerator[Item, None]) -> Generator[Item, None, None]:
    """Iterate from blocking code, in the caller's context. Closing this closes ``items``."""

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
