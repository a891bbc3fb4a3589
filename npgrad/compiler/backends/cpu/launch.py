"""Runs a fused group: lays out its loops, and splits it over threads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from npgrad.compiler.backends.cpu import kernel_cache, threads
from npgrad.compiler.backends.cpu.expressions import is_exact, is_sum
from npgrad.compiler.backends.cpu.source import KernelSource
from npgrad.compiler.backends.formulas import formula_of
from npgrad.compiler.backends.strides import collapse, spread
from npgrad.compiler.ir.graph import Equation, Var
from npgrad.compiler.ir.schedule import Group

WORK_PER_THREAD = 1_000_000  # In cheap operations; less does not repay the hand-over.
LOOP_COST = 50  # Of a call such as exp, in the same units.


class _Binding:
    """A kernel with its arguments, for arrays with particular strides."""

    def __init__(self, group: Group, arrays: Sequence[Any], numbers: Any) -> None:
        summed = [
            _kept_shape(group.reductions[y], group) for y in group.outputs if y in group.reductions
        ]
        examples = [*arrays, *map(np.empty, summed)]
        order, steps = group.axis_order(), [spread(x, len(group.space)) for x in examples]
        lengths, strides = collapse(
            [group.space[axis] for axis in order], [[s[axis] for axis in order] for s in steps]
        )
        source = KernelSource(group, lengths, strides)
        self.kernel, loops = kernel_cache.compiled(str(source)), list(source.loops.values())
        calls = sum(not (is_sum(e) or is_exact(formula_of(e))) for e in group.members)
        work = math.prod(lengths) * (len(group.members) + len(examples) + LOOP_COST * calls)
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


def _kept_shape(equation: Equation, group: Group) -> tuple[int, ...]:
    return tuple(1 if axis in equation.options["axis"] else n for axis, n in enumerate(group.space))


class Launcher:
    """Runs a group on the operands whose memory is not fixed, and gives its sums.

    The operands are the group's inputs, and then the arrays for its elementwise outputs.
    """

    def __init__(self, group: Group, fixed: Sequence[Any]) -> None:
        operands = [*group.inputs, *(var for var in group.outputs if var not in group.reductions)]
        self._group, self._sums = group, [var for var in group.outputs if var in group.reductions]
        self._arrays: list[Any] = []
        scalars: list[Any] = []
        self._passed_arrays: list[tuple[int, int]] = []
        self._passed_scalars: list[tuple[int, int]] = []
        passed = 0
        for var, value in zip(operands, fixed, strict=True):
            own = self._arrays if var.shape else scalars
            if value is None:
                (self._passed_arrays if var.shape else self._passed_scalars).append(
                    (passed, len(own))
                )
                passed += 1
            own.append(value if value is not None else var if var.shape else 0.0)
        self._numbers = np.array(scalars, np.float64)
        # Compiled now, for the strides that were traced. Others get a kernel when they come.
        self._first = _Binding(group, self._arrays, self._numbers)
        self._bindings = {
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
        binding = self._bindings.get(key)
        if binding is None:
            examples = list(self._arrays)
            for (_, i), array in zip(self._passed_arrays, arrays, strict=True):
                examples[i] = array
            binding = self._bindings[key] = _Binding(self._group, examples, self._numbers)
        for (_, i), array in zip(self._passed_arrays, arrays, strict=True):
            binding.addresses[:, i] = array.ctypes.data
        for partials in binding.sums:
            partials.fill(0)
        threads.pool.run(binding.kernel, binding.calls, (self, arrays))
        return list(map(_finished, self._sums, binding.sums))


def _aligned(array: Any) -> Any:
    return array if array.flags.aligned else array.copy()


def _finished(var: Var, partials: Any) -> Any:
    """Add up the threads' parts of a sum, always in the same order."""
    total = np.add.reduce(partials).reshape(var.shape).astype(var.dtype, copy=False)
    return total if var.is_array else total[()]
