"""Keeps npgrad usable in a forked child, which keeps all the memory but only one thread."""

from __future__ import annotations

# These modules have fork hooks that take locks which an import may need. Importing them first makes
# npgrad's hooks, which are registered later, run before theirs.
import concurrent.futures.thread  # noqa: F401
import functools
import logging  # noqa: F401
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakSet

T = TypeVar("T")

PATIENCE = 30.0  # Seconds for which a fork waits, since the other thread may be waiting for it.
_locks: WeakSet[Any] = WeakSet()
_awaited: list[Any] = []


def in_child(repair: Callable[[], None]) -> Callable[[], None]:
    """Have a function called in each forked child."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=repair)
    return repair


def lock(*, awaited: bool = False) -> threading.RLock:
    """Return a reentrant lock that is free in a forked child, unless the forking thread holds it.

    A fork waits for an ``awaited`` lock. That is for work that nobody could finish or undo in the
    child, such as an import.
    """
    made = threading.RLock()
    _locks.add(made)
    if awaited:
        _awaited.append(made)
    return made


importing = lock(awaited=True)


class cached_property(functools.cached_property[T]):
    """A cached property that survives a fork.

    Python 3.11 holds one lock for all instances while it computes such a property.
    """

    def __init__(self, func: Callable[[Any], T]) -> None:
        super().__init__(func)
        self.lock = lock()


class _Taken(threading.local):
    """The awaited locks that this thread holds for the sake of its fork."""

    def __init__(self) -> None:
        self.locks: list[Any] = []


_taken = _Taken()


def _wait() -> None:
    for each in _awaited:
        if each.acquire(timeout=PATIENCE):
            _taken.locks.append(each)


def _go_on() -> None:
    while _taken.locks:
        _taken.locks.pop().release()


def _free_locks() -> None:
    _go_on()
    for each in _locks:
        if each.acquire(blocking=False):
            each.release()
        else:
            each._at_fork_reinit()  # As the standard library does with its own.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_wait, after_in_parent=_go_on, after_in_child=_free_locks)
