"""Reads and writes of regions, for a batch of arrays, of indices or of values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from npgrad.batching.calls import BatchCall, by_members, shape_of
from npgrad.core.operands import as_array
from npgrad.core.region import SLOT, Region
from npgrad.core.values import duplicate, raw
from npgrad.dispatch import apply
from npgrad.memory.region_primitives import may_be_view, mutate, put, take


class _Selection(NamedTuple):
    """One region that selects the regions of all members."""

    region: Region
    indices: list[Any]
    ndim: int  # The number of axes that one member's selection has.
    # The permutation of the selected array that puts the members first, and then a member's own
    # axes.
    axes: list[int]


def _select(call: BatchCall, first_index: int, is_mapped: bool) -> _Selection:
    region: Region = call.options["region"]
    slots = range(first_index, len(call.operands))
    shape = region.window.shape if region.window else call.shape(0)
    masks = {i for i in slots if np.result_type(raw(call.operands[i])).kind == "b"}
    picked = max([1 if i in masks else len(call.shape(i)) for i in slots], default=0)
    widths = [len(call.shape(i)) if i in masks else 1 for i in slots]
    ndim, start, is_adjacent = _layout(region.index, widths, len(shape), picked)
    axes, indices = list(range(ndim + 1)), [call.padded(i, picked) for i in slots]
    if is_mapped and region.window:
        order, offset, _, strides, itemsize = region.window
        step = itemsize * math.prod(call.shape(0))
        order = 0, *[axis + 1 for axis in order]
        window = type(region.window)(order, offset, (call.size, *shape), (step, *strides), itemsize)
        region = region._replace(window=window)
    if not any(call.mapped[first_index:]):
        if not is_adjacent:  # NumPy puts the axes of separated index arrays first.
            axes.insert(0, axes.pop(picked))
        return _Selection(region._replace(index=(slice(None), *region.index)), indices, ndim, axes)
    if not is_mapped:
        axes.insert(0, axes.pop(start))
        return _Selection(region, indices, ndim, axes)
    members = np.arange(call.size).reshape(-1, *[1] * picked)
    axes[1 : 1 + picked + start] = axes[1 + picked : 1 + picked + start] + axes[1 : 1 + picked]
    return _Selection(region._replace(index=(SLOT, *region.index)), [members, *indices], ndim, axes)


def _layout(
    index: Sequence[Any], widths: Sequence[int], ndim: int, picked: int
) -> tuple[int, int, bool]:
    """Return a selection's ndim, the first axis of its index arrays, and whether they adjoin."""
    rest = ndim - sum(widths) - sum(type(item) in (int, slice) for item in index)
    kept = [rest if item is ... else int(item is None or type(item) is slice) for item in index]
    total = sum(kept) + picked + (0 if ... in index else rest)
    if not widths:
        return total, 0, True
    places = [i for i, item in enumerate(index) if item is SLOT or type(item) is int]
    is_adjacent = places[-1] - places[0] + 1 == len(places)
    return total, sum(kept[: places[0]]) if is_adjacent else 0, is_adjacent


def _has_mapped_mask(call: BatchCall, first_index: int) -> bool:
    pairs = list(zip(call.operands, call.mapped, strict=True))[first_index:]
    return any(mapped and x.dtype == bool for x, mapped in pairs)


def _transposed(x: Any, axes: Sequence[int]) -> Any:
    return x if list(axes) == sorted(axes) else x.transpose(axes)


def batched_read(call: BatchCall) -> Any:
    if _has_mapped_mask(call, 1):
        return by_members(call)
    region, indices, ndim, axes = _select(call, 1, call.mapped[0])
    result = _transposed(apply(take, (call.operands[0], *indices), {"region": region}), axes)
    # A member's single element is a scalar, so it must not be a view that a later write changes.
    return result.copy() if not ndim and may_be_view(indices) else result


def batched_write(call: BatchCall) -> Any:
    """Write to a region of each member. The first operand changes in place, if it is mapped."""
    target = call.operands[0] if call.mapped[0] else duplicate(call.repeated(0), "C")
    if _has_mapped_mask(call, 2):
        return _write_under_masks(call, target)
    region, indices, ndim, axes = _select(call, 2, True)
    value, shape = call.operands[1], call.shape(1)
    if call.mapped[1] or (shape and axes != sorted(axes)):
        # NumPy also accepts a value with extra leading axes of length 1.
        shape = ((1,) * ndim + shape)[len(shape) :]
        value = value.reshape((call.size if call.mapped[1] else 1, *shape))
        value = _transposed(value, np.argsort(axes).tolist())
    return mutate(call.op, target, value, indices, region)


def is_masked_fill(call: BatchCall) -> bool:
    """Return whether the call is ``x[mask] = number``, where masks may select unequal counts."""
    region = call.options["region"]
    is_whole = region.is_plain_index and region.index == (SLOT,)
    return call.op is put and is_whole and not call.shape(1) and call.operands[2].dtype == bool


def _write_under_masks(call: BatchCall, target: Any) -> Any:
    if not is_masked_fill(call):
        raise NotImplementedError("the masks of a write have to be turned into indices first")
    mask, ndim = call.operands[2], len(call.shape(0))
    mask = mask.reshape(shape_of(mask) + (1,) * (ndim - len(call.shape(2))))
    value = call.padded(1, ndim)
    value = as_array(value).astype(target.dtype)
    return np.where(mask, value, target)
