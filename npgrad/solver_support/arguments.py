"""A solver's callback together with the extra arguments that the solver passes to it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from npgrad.capture.array_likes import as_numbers
from npgrad.capture.call_hooks import call
from npgrad.core.operands import as_array
from npgrad.core.values import raw
from npgrad.core.wrapper import Wrapper

Point = Sequence[Any]


class MadeCall(NamedTuple):
    """A call of a callback that already had its side effects while ``jit`` tried to trace it.

    The uncompiled solve that follows reuses the result, so that the effects do not happen twice.
    """

    f: Any
    point: Point
    result: Any

    def matches(self, f: Any, args: Point) -> bool:
        return f is self.f and all(map(np.array_equal, self.point, args))


class WithArguments(Wrapper):
    """A callback that is bound to the extra arguments that its solver passes on.

    If the callback returns a list or a tuple whose items have equal shapes, they are stacked into
    an array. ``ordered``, if given, maps the point to the callback's own leading arguments.
    """

    def __init__(
        self, f: Any, args: tuple[Any, ...], kwargs: dict[str, Any], ordered: Any = None
    ) -> None:
        self._f, self._args, self._kwargs, self._ordered = f, args, kwargs, ordered

    def __call__(self, *point: Any) -> Any:
        point = self._ordered(*point) if self._ordered else point
        result = as_numbers(call(self._f, *point, *self._args, **self._kwargs))
        is_vector = type(result) in (list, tuple) and len({np.shape(raw(y)) for y in result}) == 1
        return as_array(result) if is_vector else result

    def made(self, point: Point, result: Any) -> MadeCall:
        """Describe a finished call in terms of the user's own function and its arguments."""
        point = self._ordered(*point) if self._ordered else point
        if isinstance(self._f, WithArguments):
            return self._f.made(point, result)
        return MadeCall(self._f, point, result)

    def _reachable(self) -> tuple[Any, ...]:
        return self._f, *self._args, *self._kwargs.values()
