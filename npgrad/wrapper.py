"""The base of the functions that transforms return."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any


class Wrapper:
    """A function made from another. It is a class so that it can be pickled."""

    def __init__(self, f: Callable[..., Any]) -> None:
        if not callable(f):
            raise TypeError(f"npgrad needs a function here, not a {type(f).__name__}")
        for name in ("__module__", "__name__", "__qualname__", "__doc__"):
            if hasattr(f, name):
                setattr(self, name, getattr(f, name))
        self._f = f

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._f)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def _reachable(self) -> tuple[Any, ...]:
        """The user's objects that a call depends on, for ``jit`` to watch."""
        return (self._f,)
