"""Keeps Python's cycle collector out of phases that build many objects and no cycles."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from npgrad.core import forks

P = ParamSpec("P")
T = TypeVar("T")

_pauses: set[object] = set()  # A token for each running call that has switched the collector off.


def paused(f: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function so that the garbage collector is off while it runs.

    The collector would keep rescanning a growing tape or graph, which takes quadratic time.
    """

    # This is no context manager, since Ctrl-C could land between its methods and the block.
    @functools.wraps(f)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        # Only a call that will switch the collector on again may switch it off, because the call of
        # another thread may end at any moment.
        if not gc.isenabled():
            return f(*args, **kwargs)
        token = object()
        try:
            _pauses.add(token)
            gc.disable()
            return f(*args, **kwargs)
        finally:
            try:
                gc.enable()
            finally:
                _pauses.discard(token)

    return call


@forks.in_child
def _resume() -> None:
    """Switch the collector on in a forked child, where the paused calls may never end."""
    if _pauses:
        gc.enable()
        _pauses.clear()
