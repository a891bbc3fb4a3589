"""Functions that locate a view in its root, the array that it was taken from."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from npgrad.core.region import Window
from npgrad.device.registry import device_of


def _part_and_offset(root: Any, view: Any) -> tuple[str | None, int]:
    address = device_of(root).address
    offset = address(view) - address(root)
    if view.dtype == root.dtype:
        return None, offset
    inside = offset % root.dtype.itemsize
    return "imag" if inside else "real", offset - inside


def overlaps_itself(view: Any) -> bool:
    """Return whether two elements of an array may have the same address."""
    return _overlaps(view.shape, view.strides, view.dtype.itemsize)


@lru_cache(maxsize=256)
def _overlaps(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> bool:
    reach = itemsize
    for step, length in sorted(zip(map(abs, strides), shape, strict=True)):
        if length > 1:
            if step < reach:
                return True
            reach += step * (length - 1)
    return False


def memory_order(array: Any) -> tuple[int, ...]:
    """Return an array's axes, from the largest stride to the smallest."""
    if array.flags.c_contiguous:
        return tuple(range(array.ndim))
    return tuple(sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis])))


def find_window(root: Any, view: Any) -> tuple[Window | None, str | None]:
    """Return the window of a view in its root, and which complex part the view is, if any.

    The window is ``None`` if the root has gaps in memory or the view overlaps itself.
    """
    part, offset = _part_and_offset(root, view)
    order = memory_order(root)
    is_dense = root.flags.c_contiguous or root.transpose(order).flags.c_contiguous
    if not is_dense or overlaps_itself(view):
        return None, part
    return Window(order, offset, view.shape, view.strides, root.dtype.itemsize), part


def find_elements(root: Any, view: Any) -> tuple[Any, ...]:
    """Return index arrays that pick the elements of any view out of its root."""
    offsets = np.full(view.shape, _part_and_offset(root, view)[1], np.intp)
    for positions, step in zip(np.indices(view.shape, sparse=True), view.strides, strict=True):
        offsets += positions * step
    for length, step in zip(root.shape, root.strides, strict=True):
        offsets -= min(step, 0) * (length - 1)
    indices = [np.zeros_like(offsets)] * root.ndim
    for axis in memory_order(root):
        length, step = root.shape[axis], root.strides[axis]
        if length > 1 and step:
            positions, offsets = np.divmod(offsets, abs(step))
            indices[axis] = positions if step > 0 else length - 1 - positions
    return tuple(indices)


def is_writeable(array: Any) -> bool:
    """Return whether an array is writeable. CuPy has no flag, so only broadcast ones are not."""
    if isinstance(array, (np.ndarray, np.generic)):
        return bool(array.flags.writeable)
    return not array.size or all(
        s or n == 1 for s, n in zip(array.strides, array.shape, strict=True)
    )


def restrided(x: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    """Return a view of a contiguous raw array with the given shape and strides."""
    return device_of(x).strided(x.reshape(-1), 0, shape, strides)


def flags_of(array: Any) -> Any:
    """Return NumPy's flags. CuPy lacks most, so use a tiny ndarray with the same layout for it."""
    if isinstance(array, np.ndarray | np.generic):
        return array.flags
    by_rows, by_columns = array.flags.c_contiguous, array.flags.f_contiguous
    model = np.empty((2, 1 if by_rows and by_columns else 2), order="F" if by_columns else "C")
    model = model if by_rows or by_columns else model[::-1]
    model.flags.writeable = is_writeable(array)
    return model.flags
