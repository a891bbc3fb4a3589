"""A batch of cotangents or tangents that looks like a single one to a derivative rule."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from npgrad.batching.calls import BatchCall
from npgrad.batching.rules import run_batch
from npgrad.core.primitive import Primitive
from npgrad.core.values import Duck, Value, raw
from npgrad.numpy_api.wrapped_cotangent import WrappedCotangent


class Directions(WrappedCotangent):
    """A batch of cotangents or tangents, with one direction for each row of ``stack``."""

    __slots__ = ("_raw", "stack")
    _can_be_assigned = False

    def __init__(self, stack: Any) -> None:
        self.stack, self._raw = stack, raw(stack)[0]

    def _intercept(self, op: Primitive, operands: tuple[Any, ...], options: dict[str, Any]) -> Any:
        for x in operands:  # A masked cotangent wraps batches, so it has to unwrap itself first.
            if isinstance(x, Duck) and not isinstance(x, Value | Directions):
                return x._intercept(op, operands, options)
        mapped = [type(x) is Directions for x in operands]
        call = BatchCall(op, list(map(stack_of, operands)), mapped, options, len(raw(self.stack)))
        result = run_batch(call)
        return tuple(map(Directions, result)) if op.multiple else Directions(result)


def stack_of(x: Any) -> Any:
    """Return the data of all directions, or ``x`` itself if it is not a batch."""
    return x.stack if type(x) is Directions else x


def count_of_directions(values: Sequence[Any]) -> int | None:
    """Return the number of directions, or ``None`` if no value is a batch."""
    return next((len(raw(x.stack)) for x in values if type(x) is Directions), None)


def by_directions(
    run: Callable[[list[Any]], Sequence[Any]], values: Sequence[Any], count: int
) -> list[Any]:
    """Call ``run`` on one direction of the values at a time, and make a batch of each result."""
    each = [run([x.stack[i] if type(x) is Directions else x for x in values]) for i in range(count)]
    return list(map(_stacked, zip(*each, strict=True)))


def _stacked(parts: Sequence[Any]) -> Any:
    """Make a batch from one part for each direction. ``None`` stands for zero."""
    like = next((part for part in parts if part is not None), None)
    if like is None:
        return None
    return Directions(np.stack([np.zeros_like(like) if part is None else part for part in parts]))
