"""Make ``fork`` safe: it waits for open transactions, and the child inherits no connection."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

_PATIENCE_SECONDS = 5


class Forkable(Protocol):
    def before_fork(self) -> None: ...

    def after_fork(self) -> None:
        """Called in the child."""


class _Gate:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.inside = 0
        self.forks = 0


_gate = _Gate()
_watched: weakref.WeakSet[Forkable] = weakref.WeakSet()


def watch(thing: Forkable) -> None:
    with _gate.changed:
        _watched.add(thing)


@contextmanager
def postponed() -> Iterator[None]:
    """Hold up any fork while the block runs."""
    gate = _gate
    with gate.changed:
        gate.changed.wait_for(lambda: not gate.forks)
        gate.inside += 1
    try:
        yield
    finally:
        with gate.changed:
            gate.inside -= 1
            gate.changed.notify_all()


def _before() -> None:
    with _gate.changed:
        _gate.forks += 1
        _gate.changed.wait_for(lambda: not _gate.inside, _PATIENCE_SECONDS)
        for thing in list(_watched):
            thing.before_fork()


def _in_parent() -> None:
    with _gate.changed:
        _gate.forks -= 1
        _gate.changed.notify_all()


def _in_child() -> None:
    global _gate
    _gate = _Gate()
    for thing in list(_watched):
        thing.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
