"""The pattern of a convolution with a constant kernel, which leaves out the kernel's zeros."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from npgrad.core.tape import Node
from npgrad.core.values import on_host, raw
from npgrad.sparsity.constants import nonzeros
from npgrad.sparsity.sets import EMPTY, Sets

NAMES = "np.convolve", "convolution_window", "modelled_convolution", "scipy.signal.lfilter"
MAX_TAPS = 500  # With more nonzeros in the kernel, probing for the pattern is cheaper.


class Window(NamedTuple):
    """A result that is a rectangular part of the full convolution of the operand at ``slot``."""

    slot: int
    taps: Any  # The position along ``axes`` of each nonzero of the kernel, one in each row.
    axes: tuple[int, ...]
    starts: tuple[int, ...]


def window_of(node: Node) -> Window | None:
    """Return the window if the node convolves with a small constant kernel, or else ``None``."""
    assert node.op is not None
    name, moving = node.op.name, [i for i, parent in enumerate(node.parents) if parent]
    if name not in NAMES or len(moving) != 1:
        return None
    [slot], is_filter = moving, name == "scipy.signal.lfilter"
    if is_filter and (slot != 2 or np.size(raw(node.saved[1])) > 1):  # It may have feedback.
        return None
    kernel = node.saved[0 if is_filter else 1 - slot]
    if np.count_nonzero(on_host(kernel)) > MAX_TAPS:
        return None
    mask = nonzeros(kernel)
    mask = np.ones(raw(kernel).shape, bool) if mask is None else mask
    if is_filter:
        return Window(slot, np.argwhere(mask), (node.options["axis"],), (0,))
    if name == "np.convolve":
        full = len(mask) + math.prod(node.parents[slot].shape) - 1  # type: ignore[union-attr]
        return Window(slot, np.argwhere(mask), (0,), ((full - node.shape[0]) // 2,))
    axes = node.options["axes"]
    return Window(slot, np.unique(np.argwhere(mask)[:, axes], axis=0), axes, node.options["starts"])


def sets_of_result(sets: Sets, node: Node, window: Window, operands: list[Any]) -> Any:
    """Return the result's sets: the union of one shifted copy of the operand's for each tap."""
    x = operands[window.slot]
    padded = np.pad(x, [(0, int(i in window.axes)) for i in range(x.ndim)], constant_values=EMPTY)
    copies = []
    for tap in window.taps:
        part = padded
        for axis, start, shift in zip(window.axes, window.starts, tap, strict=True):
            index = start - shift + np.arange(node.shape[axis])
            part = part.take(np.where((index >= 0) & (index < x.shape[axis]), index, -1), axis)
        copies.append(part)
    return sets.union(copies) if copies else None
