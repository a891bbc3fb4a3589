"""Runs a fused group: lays out its loops, and splits it over threads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from npgrad.compiler.backends.cpu import kernel_cache, threads
from npgrad.compiler.backends.cpu.expressions import inner_loop
from npgrad.compiler.backends.cpu.source import KernelSource, calls_loop, is_sum
from npgrad.compiler.backends.strides import collapse, spread
from npgrad.compiler.ir.graph import Group, Step

WORK_PER_THREAD = 1_000_000  # In cheap operations; less does not repay the hand-over.
LOOP_COST = 50  # Of a call such as exp, in the same units.


class _Layout:
    """A kernel with its arguments, for arrays with particular strides."""

    def __init__(self, group: Group, arrays: Sequence[Any], numbers: Any) -> None:
        summed = [_kept_shape(step, group) for step in group.outputs if is_sum(step)]
        examples = [*arrays, *map(np.empty, summed)]
        order, steps = group.axis_order(), [spread(x, len(group.shape)) for x in examples]
        lengths, strides = collapse(
            [group.shape[axis] for axis in order], [[s[axis] for axis in order] for s in steps]
        )
        self.kernel = kernel_cache.compiled(str(KernelSource(group, lengths, strides)))
        loops = [inner_loop(s.op.ufunc, s.dtype) or () for s in group.members if calls_loop(s)]
        work = math.prod(lengths) * (len(group.members) + len(examples) + LOOP_COST * len(loops))
        parts = max(1, min(threads.CORES, lengths[0], work // WORK_PER_THREAD))
        row = [*lengths, *(w for mine in strides for w in (0, *mine)), *sum(loops, ())]
        self.words = np.array([row] * parts, np.int64)
        self.addresses = self.words[:, len(lengths) :: len(lengths) + 1]
        for i, array in enumerate(arrays):
            self.addresses[:, i] = array.ctypes.data if isinstance(array, np.ndarray) else 0
        # In float64, since a long float32 sum would drift. A sum over the axis that the threads
        # split has a partial result for each of them.
        self.sums = []
        for i, shape in enumerate(summed, len(arrays)):
            partials = np.zeros((1 if strides[i][0] else parts, *shape))
            self.addresses[:, i] = [partial.ctypes.data for partial in partials]
            self.sums.append(partials)
        bounds = [lengths[0] * part // parts for part in range(parts + 1)]
        self.calls = [(self.words[i], numbers, *bounds[i : i + 2]) for i in range(parts)]


def _kept_shape(step: Step, group: Group) -> tuple[int, ...]:
    return tuple(1 if axis in step.options["axis"] else n for axis, n in enumerate(group.shape))


class Launcher:
    """Runs a group on the operands whose memory is not fixed, and gives its sums.

    The operands are the group's inputs, and then the arrays for its elementwise outputs.
    """

    def __init__(self, group: Group, fixed: Sequence[Any]) -> None:
        steps = [*group.inputs, *(step for step in group.outputs if not is_sum(step))]
        self._group, self._sums = group, [step for step in group.outputs if is_sum(step)]
        self._arrays: list[Any] = []
        scalars: list[Any] = []
        self._passed_arrays: list[tuple[int, int]] = []
        self._passed_scalars: list[tuple[int, int]] = []
        passed = 0
        for step, value in zip(steps, fixed, strict=True):
            own = self._arrays if step.shape else scalars
            if value is None:
                (self._passed_arrays if step.shape else self._passed_scalars).append(
                    (passed, len(own))
                )
                passed += 1
            own.append(value if value is not None else step if step.shape else 0.0)
        self._numbers = np.array(scalars, np.float64)
        # Compiled now, for the strides that were traced. Others get a kernel when they come.
        self._first = _Layout(group, self._arrays, self._numbers)
        self._layouts = {
            tuple(self._arrays[i].strides for _, i in self._passed_arrays): self._first
        }

    def as_plain_call(self) -> tuple[Any, ...] | None:
        """The kernel and its arguments, if there is nothing more to a launch than that."""
        if self._passed_arrays or self._passed_scalars or self._sums or self._first.calls[1:]:
            return None
        return self._first.kernel, *self._first.calls[0]

    def __call__(self, *operands: Any) -> list[Any]:
        for position, i in self._passed_scalars:
            self._numbers[i] = operands[position]
        arrays = [_aligned(operands[position]) for position, _ in self._passed_arrays]
        key = tuple([array.strides for array in arrays])
        layout = self._layouts.get(key)
        if layout is None:
            examples = list(self._arrays)
            for (_, i), array in zip(self._passed_arrays, arrays, strict=True):
                examples[i] = array
            layout = self._layouts[key] = _Layout(self._group, examples, self._numbers)
        for (_, i), array in zip(self._passed_arrays, arrays, strict=True):
            layout.addresses[:, i] = array.ctypes.data
        for partials in layout.sums:
            partials.fill(0)
        threads.pool.run(layout.kernel, layout.calls, (self, arrays))
        return list(map(_finished, self._sums, layout.sums))


def _aligned(array: Any) -> Any:
    return array if array.flags.aligned else array.copy()


def _finished(step: Step, partials: Any) -> Any:
    """Add up the threads' parts of a sum, always in the same order."""
    total = np.add.reduce(partials).reshape(step.shape).astype(step.dtype, copy=False)
    return total if step.is_array else total[()]
