"""Finish pending work before the process ends, be it by itself or on SIGTERM."""

import atexit
import concurrent.futures.thread  # noqa: F401  Its exit hook must be older than ours, to run later.
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress

_hooks: list[Callable[[], None]] = []
_begun = threading.Event()


def before_exit(finish: Callable[[], None]) -> None:
    """`atexit` is too late for this: by then asyncio cannot even look up a host's address."""
    _hooks.append(finish)
    with suppress(RuntimeError):  # the process is ending already
        threading._register_atexit(finish)  # type: ignore[attr-defined]
    atexit.register(finish)  # for what other threads have added meanwhile


def also_on_sigterm() -> None:
    """Unless the application handles that signal, or this is not its main thread."""
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        with suppress(ValueError):
            signal.signal(signal.SIGTERM, _terminate)


def has_begun() -> bool:
    """Whether SIGTERM has come, so that work which is added now would be lost."""
    return _begun.is_set()


def _terminate(number: int, frame: object) -> None:
    """The wait is in another thread, since the checks may need this one's event loop."""
    signal.signal(number, signal.SIG_DFL)  # a second signal ends the process at once
    _begun.set()

    def finish_and_die() -> None:
        try:
            for finish in _hooks:
                finish()
        finally:
            os.kill(os.getpid(), number)

    threading.Thread(target=finish_and_die, name="guardrail-exit", daemon=False).start()
