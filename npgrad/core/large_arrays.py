"""Quicker ways to run NumPy's own operations on large host arrays, with the same results."""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

MIN_LARGE = 1 << 10  # Elements of an operand. Broadcasting may make the result far larger.
MIN_RECYCLED = 1 << 17
MAX_KEPT_BYTES = 1 << 27
_SHORT_ROW = 16
CACHE_LINE = 64  # Bytes.


class _Recycler(threading.local):
    """Keeps memory for results, to use it again.

    A tape keeps all results alive and then frees them at once. The allocator would hand their pages
    back to the system, and each call would fault them in again.
    """

    def __init__(self) -> None:
        self._blocks = [np.empty(0, np.uint8)]
        self._unused = self._references(0)

    def _references(self, i: int) -> int:
        return sys.getrefcount(self._blocks[i])  # Every view of a block refers to it.

    def take(self, size: int) -> Any:
        """Return an unused block of ``size`` bytes, or ``None`` if it would pass the limit."""
        blocks = self._blocks
        idle = [i for i in range(len(blocks)) if self._references(i) == self._unused]
        for i in idle:
            if blocks[i].size == size:
                return blocks[i]
        kept = sum(block.size for block in blocks)
        while idle and kept + size > MAX_KEPT_BYTES:
            kept -= blocks.pop(idle.pop()).size
        if kept + size > MAX_KEPT_BYTES:
            return None
        blocks.append(np.empty(size, np.uint8))
        return blocks[-1]


_recycler = _Recycler()


def aligned(size: int, dtype: np.dtype[Any]) -> Any:
    """Return a flat array that starts on a cache line, so that no vector load spans two lines."""
    length = size * dtype.itemsize
    block = _recycler.take(length + CACHE_LINE) if size >= MIN_RECYCLED else None
    block = np.empty(length + CACHE_LINE, np.uint8) if block is None else block
    start = -block.ctypes.data % CACHE_LINE
    return block[start : start + length].view(dtype)


def recycled(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """Return an uninitialised array in C order, in recycled memory if it is large."""
    size = math.prod(shape)
    block = _recycler.take(size * dtype.itemsize) if size >= MIN_RECYCLED else None
    return np.empty(shape, dtype) if block is None else block.view(dtype).reshape(shape)


# Faster ways to run a ufunc on floats of one dtype, which the compiler adds. Each returns the
# result, or ``None``.
quicker_ways: list[Callable[[np.ufunc, Sequence[Any], np.dtype[Any]], Any]] = []


def large_result(ufunc: np.ufunc, operands: Sequence[Any], like: Any) -> Any:
    """Run a ufunc in threads or into recycled memory, or return ``None`` if neither applies.

    ``like`` is a large operand.
    """
    dtype, is_dense = like.dtype, True
    if dtype.char not in "fd" or not dtype.isnative:
        return None
    for x in operands:
        if type(x) is np.ndarray:
            if x.dtype != dtype or not (flags := x.flags).aligned:
                return None
            is_dense = is_dense and flags.c_contiguous and x.shape == like.shape
        elif type(x) not in (float, int, dtype.type):
            return None
    if ufunc is np.power and type(operands[1]) is not np.ndarray and operands[1] in (0.5, -1):
        return None  # In NumPy 2.2, ``**`` takes a root or a reciprocal and np.power does not.
    for way in quicker_ways:
        if (result := way(ufunc, operands, dtype)) is not None:
            return result
    if (
        is_dense
        and like.size >= MIN_RECYCLED
        and f"{dtype.char * ufunc.nin}->{dtype.char}" in ufunc.types
    ):
        return ufunc(*operands, out=recycled(like.shape, dtype))
    return None


def sum_over(x: Any, axes: tuple[int, ...], dtype: Any = None) -> Any:
    """Return ``x.sum(axes, dtype)``. NumPy has an overhead for each row, so short rows use BLAS."""
    if (
        x.size >= 4096
        and x.shape[-1] <= _SHORT_ROW
        and x.dtype.char in "fd"
        and x.flags.c_contiguous
    ):
        if 0 < len(axes) < x.ndim and axes[-1] - axes[0] == len(axes) - 1:
            before, after = x.shape[: axes[0]], x.shape[axes[-1] + 1 :]
            ones = np.ones(x.size // math.prod(before + after), dtype or x.dtype)
            if after:
                return (ones @ x.reshape(-1, ones.size, math.prod(after))).reshape(before + after)
            if ones.size <= _SHORT_ROW:
                return (x.reshape(-1, ones.size) @ ones).reshape(before)
    return np.add.reduce(x, axes, dtype)
