"""Translates small steps into instructions for the interpreter.

Indexing, reshaping, joining and writing cost nothing at run time: they are carried out here, by
the primitives themselves, on arrays of addresses.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from npgrad.compiler.backends.cpu.expressions import (
    COMPUTED,
    FLOATS,
    FOR_FLOATS,
    LOADED,
    inner_loop,
    matmul_loop,
    operand_dtypes,
)
from npgrad.compiler.backends.interpreter.assembler import Assembled, Assembler, only, start_of_run
from npgrad.compiler.backends.interpreter.machine import LIBM, MIXED
from npgrad.compiler.ir.buffer_plan import plan_memory
from npgrad.compiler.ir.graph import Step, expect_type, expect_value
from npgrad.memory import regions
from npgrad.vjp_rules import basics, python_numbers, reductions
from npgrad.vjp_rules.linalg import determinants, solvers
from npgrad.vjp_rules.linalg.norms import euclidean
from npgrad.vjp_rules.matmul import matmul

_DOUBLE, _SINGLE = FLOATS
_ON_BOOLS: dict[Any, Any] = {
    np.bitwise_and: np.logical_and,
    np.bitwise_or: np.logical_or,
    np.bitwise_xor: np.not_equal,
    np.invert: np.logical_not,
}
_ON_BOOLS |= {f: f for f in (np.logical_and, np.logical_or, np.logical_not, np.equal, np.not_equal)}
_FOLDS = {
    basics.total: "sum",
    reductions.highest: "max",
    reductions.lowest: "min",
    reductions.some: "max",
    reductions.every: "min",
}
_SYSTEMS = (
    solvers.solved, solvers.inverted, solvers.inverse_or_nan, determinants.determinant,
    determinants.cofactors,
)  # fmt: skip
_MAX_SYSTEM = 16  # From here on LAPACK repays its overhead.
_WRITES = (regions.put, regions.add)
# On Python's floats these raise where NumPy gives inf or NaN, and then the replay has to give way.
_SAFE_ON_FLOATS = (np.add, np.subtract, np.multiply, np.negative, np.positive, np.absolute)


def _ufunc(step: Step) -> Any:
    """The ufunc on float64 that computes a step, if there is one."""
    if step.op.ufunc is None:
        return python_numbers.UFUNCS.get(step.op.fn) if step.kind is float else None
    dtypes = operand_dtypes(step)
    if all(dtype in FLOATS for dtype in dtypes):
        return step.op.ufunc
    return _ON_BOOLS.get(step.op.ufunc) if all(dtype.kind == "b" for dtype in dtypes) else None


def _is_move(step: Step) -> bool:
    return (step.op.view and step.op.masking == "structure") or step.op in basics.JOINS


def can_interpret(step: Step, small: Callable[[Step], bool]) -> bool:
    """Whether the interpreter can compute this step."""
    op, parents = step.op, step.parents
    if step.device != "cpu":
        return False
    if step.kind is np.float64 and op.ufunc in MIXED:
        return parents[0].dtype in LOADED and parents[1].dtype in LOADED
    indices = parents[1:] if op is regions.take else parents[2:] if op in _WRITES else ()
    if indices:
        if any(index.value is None or index.device != "cpu" for index in indices):
            return False
        parents = parents[: -len(indices)]
    for value in parents:
        if value.dtype not in LOADED or value.device != "cpu" or 0 in value.shape:
            return False
    if op is expect_value:
        return parents[0].dtype == bool and small(parents[0])
    counts = op is basics.total and parents[0].dtype == bool
    if not (counts or step.dtype in COMPUTED) or 0 in step.shape:
        return False
    if op in _WRITES:
        exact = step.dtype == _DOUBLE or parents[1].dtype == step.dtype
        filled = all(
            np.any(index.value) if index.dtype == bool else np.size(index.value)
            for index in indices
        )
        return (
            exact and filled and small(parents[1]) and (op is regions.put or step.dtype in FLOATS)
        )
    if not small(step) or (op is not regions.take and not all(map(small, parents))):
        return False
    if op is expect_type:  # Only of Python's **, which the test for a finite result covers.
        return parents[0].op is not None and parents[0].op.ufunc is np.power
    if _is_move(step) or op is basics.select or op.converts:
        return True
    if op in _FOLDS or op is euclidean:
        return counts or parents[0].dtype == step.dtype
    if op in _SYSTEMS:
        shapes = [parent.shape for parent in parents]
        one_matrix = len(shapes[0]) == 2 and len(shapes[-1]) <= 2 and step.dtype == _DOUBLE
        return one_matrix and shapes[0][0] <= (3 if op is determinants.cofactors else _MAX_SYSTEM)
    if op.rules is matmul.rules:
        return step.dtype in FLOATS and matmul_loop() is not None
    ufunc = _ufunc(step)
    return ufunc is not None and (ufunc in FOR_FLOATS or inner_loop(ufunc, _DOUBLE) is not None)


def translate(
    inputs: Sequence[Step], members: Sequence[Step], outputs: Sequence[Step]
) -> Assembled:
    """Its ``places`` are those of the inputs that are not constant, and then of the outputs."""
    translator = _Translator(inputs, members, outputs)
    results = [translator.run_of(step) for step in outputs]
    return translator.asm.finish([*translator.inputs, *results])


class _Translator:
    def __init__(
        self, inputs: Sequence[Step], members: Sequence[Step], outputs: Sequence[Step]
    ) -> None:
        self.asm = asm = Assembler()
        self.at: dict[Step, Any] = {}
        self.inputs: list[int] = []
        self._runs: dict[tuple[Step, tuple[int, ...]], int] = {}
        self._zero = asm.number(0.0)
        for step in inputs:
            if step.value is None:
                self.inputs.append(asm.preset(math.prod(step.shape)))
                self._define(step, self.inputs[-1])
            elif not step.shape:
                self.at[step] = asm.number(step.value)
            elif step.value.size and not any(step.strides):
                self.at[step] = np.broadcast_to(asm.number(step.value.flat[0]), step.shape)
            else:
                self._define(step, asm.preset(step.value.size, step.value.ravel()))
        self._plan = plan_memory(members, outputs)
        for step in members:
            self._translate(step)

    def _define(self, step: Step, start: int) -> None:
        if step.shape:
            self._runs[step, step.shape] = start
        self.at[step] = self.asm.spread(start, step.shape)

    def _computed(self, step: Step, start: int) -> None:
        """float32 is computed in float64 and then rounded, which is exact for arithmetic."""
        self._define(step, self._rounded(start, step.shape) if step.dtype == _SINGLE else start)

    def _rounded(self, start: int, shape: tuple[int, ...]) -> int:
        size = math.prod(shape)
        return self.asm.emit(("round", "scalar" if size == 1 else "vector"), size, start)

    def run_of(self, step: Step, shape: tuple[int, ...] | None = None) -> int:
        """The address of a step's elements as one run, broadcast to ``shape``."""
        shape, addresses = step.shape if shape is None else shape, self.at[step]
        if not shape:
            return addresses
        if (step, shape) not in self._runs:
            spread = addresses if step.shape == shape else np.broadcast_to(addresses, shape)
            self._runs[step, shape] = self.asm.contiguous(spread, math.prod(shape))
        return self._runs[step, shape]

    def _translate(self, step: Step) -> None:
        op, parents, asm = step.op, step.parents, self.asm
        first = parents[0]
        if step.kind is np.float64 and op.ufunc in MIXED:  # Most of a scalar loop.
            self.at[step] = asm.emit((op.ufunc, "scalar"), 1, self.at[first], self.at[parents[1]])
        elif op.ufunc is not None or op.fn in python_numbers.UFUNCS:
            self._elementwise(step)
        elif op in _WRITES:
            self._write(step)
        elif op is expect_value:
            expected = np.ravel(step.options["value"])
            asm.emit(
                "expect", expected.size, self.run_of(first), asm.preset(expected.size, expected)
            )
        elif op is expect_type or op.converts:
            self._convert(step)
        elif op is basics.select:
            condition, *branches = (self.run_of(parent, step.shape) for parent in parents)
            self._computed(
                step, asm.emit_long("select", math.prod(step.shape), condition, (), branches)
            )
        elif op in _FOLDS:
            folded = self._fold(_FOLDS[op], self.at[first], step.options["axis"])
            self._computed(step, folded)
        elif op is determinants.cofactors:
            self._cofactors(step)
        elif op in _SYSTEMS:
            self._solve(step)
        elif op is euclidean:
            self._norm(step)
        elif op.rules is matmul.rules:
            self._matmul(step)
        else:
            operands = [
                np.asarray(self.at[p]) for p in parents[: 1 if op is regions.take else None]
            ]
            moved = op.fn(*operands, *[p.value for p in parents[len(operands) :]], **step.options)
            copied = step in self._plan.copied_views
            self.at[step] = (moved.copy() if copied else moved) if step.shape else int(moved)

    def _convert(self, step: Step) -> None:
        source = step.parents[0]
        if step.dtype in (source.dtype, _DOUBLE):
            # A copy of the addresses, since a write may go on to change them.
            self.at[step] = np.array(self.at[source]) if step.shape else only(self.at[source])
        elif step.dtype == _SINGLE:
            self._computed(step, self.run_of(source))
        else:
            size = math.prod(step.shape)
            zeros = self.asm.contiguous(self._zero, size)
            self._define(
                step, self.asm.emit((np.not_equal, "vector"), size, self.run_of(source), zeros)
            )

    def _elementwise(self, step: Step) -> None:
        ufunc, asm, size = _ufunc(step), self.asm, math.prod(step.shape)
        singles = [only(self.at[parent]) for parent in step.parents]
        if step.dtype is not _DOUBLE and any(parent.dtype == _SINGLE for parent in step.parents):
            for i, dtype in enumerate(operand_dtypes(step)):
                single = singles[i]
                if dtype == _SINGLE != step.parents[i].dtype and single is not None:
                    singles[i] = self._rounded(single, ())  # A Python number is weak.

        def vector(i: int) -> int:
            single = singles[i]
            return (
                self.run_of(step.parents[i], step.shape)
                if single is None
                else asm.contiguous(single, size)
            )

        count = len(singles)
        if size == 1 and (ufunc in FOR_FLOATS or ufunc in LIBM):
            out = asm.emit((ufunc, "scalar"), 1, *singles)  # type: ignore[arg-type]
        elif ufunc in MIXED and singles[0] is not None:
            out = asm.emit((ufunc, "left"), size, singles[0], vector(1))
        elif ufunc in MIXED and singles[1] is not None:
            out = asm.emit((ufunc, "right"), size, vector(0), singles[1])
        elif ufunc in FOR_FLOATS:
            out = asm.emit((ufunc, "vector"), size, *map(vector, range(count)))
        elif count == 1:
            out = asm.emit_long("loop1", size, vector(0), inner_loop(ufunc, _DOUBLE))
        else:
            a, b = (vector(i) if single is None else single for i, single in enumerate(singles))
            steps = [8 if single is None else 0 for single in singles]
            out = asm.emit_long(
                "loop2", size, a, [*(inner_loop(ufunc, _DOUBLE) or ()), *steps], [b]
            )
        if step.kind is float and ufunc not in _SAFE_ON_FLOATS:
            asm.emit("expect_finite", 1, out)
        self._computed(step, out)

    def _write(self, step: Step) -> None:
        target, value, *index_steps = step.parents
        indices, region = [index.value for index in index_steps], step.options["region"]
        addresses, new = self.at[target], self.at[value]
        if value.shape:  # It may overlap the target, which NumPy does not always notice.
            new = new.copy()
        if step in self._plan.copied_targets or not step.shape:
            addresses = np.array(addresses, order="C")
        addresses = region.arrange(addresses)
        if step.op is regions.add:
            old = regions.take.fn(addresses, *indices, region=region)
            if indices:
                self._scatter(step, addresses, indices, np.broadcast_to(new, old.shape))
                return
            if old.size and not np.all(old == self._zero):
                runs = (
                    self.asm.contiguous(old if old.ndim else int(old), old.size),
                    self.run_of(value, old.shape),
                )
                start = self.asm.emit((np.add, "vector" if old.ndim else "scalar"), old.size, *runs)
                start = self._rounded(start, old.shape) if step.dtype == _SINGLE else start
                new = self.asm.spread(start, old.shape)
        addresses = regions.put.fn(addresses, new, *indices, region=region)
        self.at[step] = addresses if step.shape else int(addresses)

    def _scatter(self, step: Step, addresses: Any, indices: list[Any], terms: Any) -> None:
        """``np.add.at``: each element that is hit becomes the sum of itself and its terms."""
        region = step.options["region"]
        frame, key = region.frame(addresses), region.key(indices)
        coordinates = [
            np.broadcast_to(axis, frame.shape)[key] for axis in np.indices(frame.shape, sparse=True)
        ]
        hit, which = np.unique(np.ravel_multi_index(coordinates, frame.shape), return_inverse=True)
        where = np.unravel_index(hit, frame.shape)
        owners = np.concatenate([np.arange(hit.size), which.ravel()])
        sources = np.concatenate([frame[where], terms.ravel()])[np.argsort(owners, kind="stable")]
        bounds = np.concatenate([[0], np.cumsum(np.bincount(owners))])
        start = self.asm.emit_long("sum_segments", hit.size, 0, bounds, sources)
        start = self._rounded(start, hit.shape) if step.dtype == _SINGLE else start
        frame[where] = self.asm.spread(start, hit.shape)
        self.at[step] = addresses

    def _fold(self, name: str, addresses: Any, axes: tuple[int, ...]) -> int:
        source = np.asarray(addresses)
        width = math.prod(source.shape[axis] for axis in axes)
        rows = np.moveaxis(source, axes, range(-len(axes), 0)).reshape(-1, width)
        start = start_of_run(rows.T) if name == "sum" and len(rows) > 1 else None
        if start is None:
            start = self.asm.contiguous(rows, rows.size)
        else:
            name = "sum_columns"
        return self.asm.emit_long(name, len(rows), start, [width])

    def _norm(self, step: Step) -> None:
        x, axes, asm = step.parents[0], step.options["axes"], self.asm
        squares = asm.emit((np.square, "vector"), math.prod(x.shape), self.run_of(x))
        axes = range(len(x.shape)) if axes is None else normalize_axis_tuple(axes, len(x.shape))
        sums = self._fold("sum", asm.spread(squares, x.shape), tuple(axes))
        self._computed(step, asm.emit((np.sqrt, "vector"), math.prod(step.shape), sums))

    def _solve(self, step: Step) -> None:
        size, asm = step.parents[0].shape[0], self.asm
        if step.op is determinants.determinant:
            count, right = 0, 0
        elif step.op is solvers.solved:
            count, right = math.prod(step.shape), self.run_of(step.parents[1])
        else:
            count, right = size * size, asm.preset(size * size, np.eye(size).ravel())
        length, matrix = count + 1 + size * size, self.run_of(step.parents[0])
        self._define(step, asm.emit_long("solve", length, matrix, [size, count // size], [right]))

    def _cofactors(self, step: Step) -> None:
        """Written out, for up to 3 x 3, so that they exist at a singular matrix too."""
        asm, size = self.asm, step.shape[0]
        a = np.where(np.eye(3), asm.number(1.0), self._zero)
        a[:size, :size] = self.at[step.parents[0]]

        def product(*shifts: tuple[int, int]) -> int:
            factors = [
                asm.contiguous(np.roll(a, shift, (0, 1))[:size, :size], size**2) for shift in shifts
            ]
            return asm.emit((np.multiply, "vector"), size**2, *factors)

        terms = product((-1, -1), (-2, -2)), product((-1, -2), (-2, -1))
        self._define(step, asm.emit((np.subtract, "vector"), size**2, *terms))

    def _matmul(self, step: Step) -> None:
        a, b = (self.at[parent] for parent in step.parents)
        a, b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        (n, k), m = a.shape[-2:], b.shape[-1]
        (first, *steps_a), (second, *steps_b) = (self._matrices(x, batch) for x in (a, b))
        steps = [steps_a[0], steps_b[0], n * m, *steps_a[1:], *steps_b[1:], m, 1]
        numbers = [*(matmul_loop() or ()), math.prod(batch), n, k, m, *(8 * s for s in steps)]
        size = math.prod(step.shape)
        self._computed(step, self.asm.emit_long("matmul", size, first, numbers, [second]))

    def _matrices(self, x: Any, batch: tuple[int, ...]) -> tuple[int, int, int, int]:
        """The start of a stack of matrices, and its steps between matrices, rows and columns."""
        rows, columns = x.shape[-2:]
        stack = 0 if x.size == rows * columns else rows * columns
        x = np.broadcast_to(x, (*batch, rows, columns)) if stack else x
        if (start := start_of_run(x.mT)) is not None and min(rows, columns) > 1:
            return start, stack, 1, rows
        return self.asm.contiguous(x, x.size), stack, columns, 1
