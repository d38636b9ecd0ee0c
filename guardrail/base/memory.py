"""Caches that stay of use when many requests are in flight.

A request's steps ask for the same readings again and again. In one cache for all, other requests
would push them out in between, and a busy server would do the work several times over.
"""

import threading
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import ContextVar
from functools import cache, lru_cache, wraps
from typing import Any, NamedTuple, ParamSpec, TypeAlias, TypeVar, cast

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
Step: TypeAlias = Callable[P, Coroutine[Any, Any, T]]


class _Memory(NamedTuple):
    size: int
    caches: dict[object, Callable[..., Any]]


_own: ContextVar[_Memory | None] = ContextVar("memory", default=None)


def once(load: F) -> F:
    """Like ``cache``, but threads that come together wait for the first, and do not all load."""
    loaded, lock = cache(load), threading.RLock()

    @cache
    @wraps(load)
    def waiting(*args: Any) -> Any:
        with lock:
            return loaded(*args)

    return cast(F, waiting)


def remembered(size: int) -> Callable[[F], F]:
    """Like ``lru_cache``, behind a cache of the present request's own."""

    def decorate(function: F) -> F:
        shared = lru_cache(size)(function)

        @wraps(function)
        def recall(*args: Any) -> Any:
            if (memory := _own.get()) is None:
                return shared(*args)
            if (own := memory.caches.get(shared)) is None:
                own = memory.caches[shared] = lru_cache(memory.size)(shared)
            return own(*args)

        return cast(F, recall)

    return decorate


def with_memory(size: int) -> Callable[[Callable[P, Awaitable[T]]], Step[P, T]]:
    """Keep this many results of each function during a call, unless its caller keeps them."""

    def decorate(function: Callable[P, Awaitable[T]]) -> Step[P, T]:
        @wraps(function)
        async def run(*args: P.args, **kwargs: P.kwargs) -> T:
            if _own.get():
                return await function(*args, **kwargs)
            token = _own.set(memory := _Memory(size, {}))
            try:
                return await function(*args, **kwargs)
            finally:
                memory.caches.clear()  # a connection opened meanwhile holds on to the context
                _own.reset(token)

        return run

    return decorate
