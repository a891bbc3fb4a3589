"""Runs a fused group: lays out its loops, allocates its results, and splits it over threads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from npgrad.compiler import kernel_cache, threads
from npgrad.compiler.fusion import Group
from npgrad.compiler.kernel_source import KernelSource, calls_loop, is_sum, stored_dtype
from npgrad.compiler.lowering import inner_loop
from npgrad.compiler.steps import Step

WORK_PER_THREAD = 1_000_000  # In cheap operations; less does not repay the hand-over.
LOOP_COST = 10  # Of a call such as exp, in the same units.


def _collapse(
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


def _spread(array: Any, rank: int) -> list[int]:
    """An array's strides in elements, over an index space that it broadcasts to."""
    pairs = zip(array.shape, array.strides, strict=True)
    own = [0 if n == 1 else step // array.dtype.itemsize for n, step in pairs]
    return [0] * (rank - len(own)) + own


class _Layout:
    """A kernel, and its arguments apart from addresses, for inputs with particular strides."""

    def __init__(self, group: Group, arrays: Sequence[Any]) -> None:
        rank = len(group.shape)
        self.results = [(_kept_shape(s, group), stored_dtype(s, group)) for s in group.outputs]
        examples = [*arrays, *(np.empty(*result) for result in self.results)]
        lengths, strides = _collapse(group.shape, [_spread(array, rank) for array in examples])
        self.kernel = kernel_cache.compiled(str(KernelSource(group, lengths, strides)))
        loops = [inner_loop(s.op.ufunc, s.dtype) or () for s in group.members if calls_loop(s)]
        words = [*lengths, *(w for mine in strides for w in (0, *mine)), *sum(loops, ())]
        self.words = np.array(words, np.int64)
        self.addresses = slice(len(lengths), len(words) - 2 * len(loops), len(lengths) + 1)
        work = math.prod(lengths) * (len(group.members) + len(examples) + LOOP_COST * len(loops))
        parts = max(1, min(threads.CORES, lengths[0], work // WORK_PER_THREAD))
        self.ranges = [
            (lengths[0] * i // parts, lengths[0] * (i + 1) // parts) for i in range(parts)
        ]
        # A sum over the axis that threads split needs a partial result for each of them.
        self.partial = [not mine[0] for mine in strides[len(arrays) :]]


def _kept_shape(step: Step, group: Group) -> tuple[int, ...]:
    summed = step.options["axis"] if is_sum(step) else ()
    return tuple(1 if axis in summed else n for axis, n in enumerate(group.shape))


class Launcher:
    """A group as a function from its inputs to its outputs."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._is_array = [bool(step.shape) for step in group.inputs]
        # Compiled now, for the strides that were traced. Others get a kernel when they come.
        traced = [step for step in group.inputs if step.shape]
        self._layouts = {tuple(step.strides for step in traced): _Layout(group, traced)}

    def __call__(self, *inputs: Any) -> list[Any]:
        pairs = list(zip(inputs, self._is_array, strict=True))
        arrays = [x if x.flags.aligned else x.copy() for x, is_array in pairs if is_array]
        numbers = np.array([x for x, is_array in pairs if not is_array], np.float64)
        key = tuple([array.strides for array in arrays])
        layout = self._layouts.get(key)
        if layout is None:
            layout = self._layouts[key] = _Layout(self._group, arrays)
        parts, steps = len(layout.ranges), self._group.outputs
        results = [
            np.zeros((parts if partial else 1, *shape)) if is_sum(step) else np.empty(shape, dtype)
            for step, (shape, dtype), partial in zip(
                steps, layout.results, layout.partial, strict=True
            )
        ]
        sources = [array.ctypes.data for array in arrays]
        targets = [result.ctypes.data for result in results]
        calls = []
        for part, (start, stop) in enumerate(layout.ranges):
            words = layout.words.copy()
            words[layout.addresses] = sources + [
                address + part * result.strides[0] if partial else address
                for address, result, partial in zip(targets, results, layout.partial, strict=True)
            ]
            calls.append((words, numbers, start, stop))
        threads.pool.run(layout.kernel, calls, (arrays, results))
        return [_finished(s, r) if is_sum(s) else r for s, r in zip(steps, results, strict=True)]


def _finished(step: Step, partials: Any) -> Any:
    """Add up the threads' parts of a sum, always in the same order."""
    total = partials.sum(axis=0) if len(partials) > 1 else partials
    total = total.reshape(step.shape).astype(step.dtype, copy=False)
    return total if step.is_array else total[()]
