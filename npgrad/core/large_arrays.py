"""Quicker ways to run NumPy's own operations on large host arrays, with the same results."""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

MIN_RECYCLED = 1 << 17  # Elements.
MAX_KEPT_BYTES = 1 << 27
_SHORT_ROW = 16
_LINE = 64


class _Recycler(threading.local):
    """Memory for results. A tape keeps them all alive and then frees them at once, so the
    allocator hands their pages back to the system, and each call would fault them in again.
    """

    def __init__(self) -> None:
        self._blocks = [np.empty(0, np.uint8)]
        self._unused = self._references(0)

    def _references(self, i: int) -> int:
        return sys.getrefcount(self._blocks[i])  # Every view of a block refers to it.

    def take(self, size: int) -> Any:
        """A block of ``size`` bytes that nothing refers to, if the limit allows one."""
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
    """A flat array that starts on a cache line, so that no vector lies across two."""
    length = size * dtype.itemsize
    block = _recycler.take(length + _LINE) if size >= MIN_RECYCLED else None
    block = np.empty(length + _LINE, np.uint8) if block is None else block
    start = -block.ctypes.data % _LINE
    return block[start : start + length].view(dtype)


def recycled_result(ufunc: np.ufunc, operands: Sequence[Any], like: Any) -> Any:
    """Memory for a differentiable ufunc's result, if it is sure to be laid out as ``like``."""
    dtype = like.dtype
    for x in operands:
        if type(x) is np.ndarray:
            if x.shape != like.shape or x.dtype != dtype or not x.flags.c_contiguous:
                return None
        elif type(x) not in (float, int, dtype.type):
            return None
    keeps_dtype = dtype.kind == "f" and f"{dtype.char * ufunc.nin}->{dtype.char}" in ufunc.types
    block = _recycler.take(like.nbytes) if keeps_dtype else None
    return None if block is None else block.view(dtype).reshape(like.shape)


def sum_over(x: Any, axes: tuple[int, ...], dtype: Any = None) -> Any:
    """``x.sum(axes, dtype)``. NumPy pays for each row, so short rows go to BLAS instead."""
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
