"""Keeps Python's cycle collector out of phases that build many objects and no cycles."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def paused(f: Callable[P, T]) -> Callable[P, T]:
    """Else it rescans the growing tape or graph, and a long loop takes more than linear time."""

    # No context manager: Ctrl-C can land between its methods and the block.
    @functools.wraps(f)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        was_enabled = gc.isenabled()
        try:
            gc.disable()
            return f(*args, **kwargs)
        finally:
            if was_enabled:
                gc.enable()

    return call
