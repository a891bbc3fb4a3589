"""How a kernel walks arrays that it broadcasts against each other."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


def collapse(
    shape: Sequence[int], strides: Sequence[Sequence[int]]
) -> tuple[list[int], list[list[int]]]:
    """Drop axes of length 1, and merge neighbours that every array walks as one."""
    lengths: list[int] = []
    merged: list[list[int]] = [[] for _ in strides]
    for axis, length in enumerate(shape):
        if length == 1:
            continue
        pairs = list(zip(merged, strides, strict=True))
        if lengths and all(mine[-1] == given[axis] * length for mine, given in pairs):
            lengths[-1] *= length
            for mine, given in pairs:
                mine[-1] = given[axis]
        else:
            lengths.append(length)
            for mine, given in pairs:
                mine.append(given[axis])
    return lengths, merged


def spread(array: Any, rank: int) -> list[int]:
    """An array's strides in elements, over an index space that it broadcasts to."""
    pairs = zip(array.shape, array.strides, strict=True)
    own = [0 if n == 1 else step // array.dtype.itemsize for n, step in pairs]
    return [0] * (rank - len(own)) + own
