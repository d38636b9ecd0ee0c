"""Caches that belong to one request, and are freed with it.

A request's steps parse the same texts again and again. In one cache for all, other requests
would push the results out, and large texts would stay in memory long after their requests.
"""

import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from functools import cache, lru_cache, wraps
from typing import Any, NamedTuple, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


class _Memory(NamedTuple):
    size: int
    caches: dict[object, Callable[..., Any]]


_own: ContextVar[_Memory | None] = ContextVar("memory", default=None)


def once(load: F) -> F:
    """Like `cache`, but concurrent first callers wait for one load instead of each loading."""
    loaded, lock = cache(load), threading.RLock()

    @cache
    @wraps(load)
    def waiting(*args: Any) -> Any:
        with lock:
            return loaded(*args)

    return cast(F, waiting)


def remembered(function: F) -> F:
    """Like `lru_cache`, within the present request. Outside one, nothing is kept."""

    @wraps(function)
    def recall(*args: Any) -> Any:
        if (memory := _own.get()) is None:
            return function(*args)
        if (own := memory.caches.get(function)) is None:
            own = memory.caches[function] = lru_cache(memory.size)(function)
        return own(*args)

    return cast(F, recall)


@asynccontextmanager
async def with_memory(size: int) -> AsyncIterator[None]:
    """Give a call its own `remembered` caches of `size` entries, unless it already has some."""
    memory = _Memory(size, {})
    token = _own.set(_own.get() or memory)
    try:
        yield
    finally:
        memory.caches.clear()  # a connection opened meanwhile holds on to the context
        _own.reset(token)
