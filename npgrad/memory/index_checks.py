"""Bounds checks for index arrays. NumPy raises ``IndexError``, but CuPy would wrap around."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from npgrad.core.region import SLOT
from npgrad.core.values import Value, live_nodes, on_host, raw, wrap
from npgrad.device.cpu import CPU
from npgrad.device.registry import device_of


def check_bounds(shape: tuple[int, ...], index: tuple[Any, ...], arrays: Sequence[Any]) -> None:
    """Raise ``IndexError`` as NumPy would, without waiting for the GPU where that is possible."""
    for array, axis in zip(arrays, _axes(len(shape), index, arrays), strict=True):
        if array.dtype != bool and 0 <= axis < len(shape):
            size = shape[axis]
            if not lies_within(array, -size, size):
                values = on_host(array)
                worst = values[(values < -size) | (values >= size)][0]
                raise IndexError(f"index {worst} is out of bounds for axis {axis} with size {size}")


def lies_within(integers: Any, start: int, stop: int) -> bool:
    """Return whether all the integers are in ``[start, stop)``. Under ``jit`` this is a guard."""
    if not integers.size or _is_known_within(integers, start, stop):
        return True
    if not isinstance(integers, Value) and device_of(integers) is not CPU:
        integers = wrap(integers)
    return bool((integers.min() >= start) & (integers.max() < stop))


def _axes(ndim: int, index: tuple[Any, ...], arrays: Sequence[Any]) -> Iterator[int]:
    """Yield the first axis that each array in an index applies to."""
    spans = iter([array.ndim if array.dtype == bool else 1 for array in arrays])
    widths = [next(spans) if item is SLOT else item not in (None, ...) for item in index]
    axis = 0
    for item, width in zip(index, widths, strict=True):
        if item is SLOT:
            yield axis
        axis += ndim - sum(widths) if item is ... else width


def _is_known_within(array: Any, start: int, stop: int) -> bool:
    link = getattr(array, "_link", None)
    if link is None or link.storage.bounds is None or live_nodes(array):
        return False
    low, high = link.storage.bounds
    return (
        not (link.storage.version or link.storage.has_plain_alias) and start <= low and high < stop
    )


def involves_a_gpu(x: Any, arrays: Sequence[Any]) -> bool:
    return any(device_of(raw(array)) is not CPU for array in (x, *arrays))
