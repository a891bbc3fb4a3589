"""Translates small equations into instructions for the interpreter.

Indexing, reshaping, joining and writing cost nothing at run time: they are carried out here, by
the primitives themselves, on arrays of addresses.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from npgrad.compiler.backends.cpu.numpy_loops import inner_loop, matmul_loop
from npgrad.compiler.backends.formulas import Call, Term
from npgrad.compiler.backends.interpreter.assembler import Assembled, Assembler, only, start_of_run
from npgrad.compiler.backends.interpreter.machine import MIXED, ON_SCALARS, ON_VECTORS
from npgrad.compiler.backends.interpreter.support import (
    ARITHMETIC,
    DOUBLE,
    FOLDS,
    MATMULS,
    SINGLE,
    SYSTEMS,
    recipe_for,
)
from npgrad.compiler.ir.buffer_plan import plan_memory
from npgrad.compiler.ir.graph import Equation, Var
from npgrad.compiler.ir.guards import expect_real, expect_value
from npgrad.compiler.ir.inference import operand_dtypes
from npgrad.compiler.ir.schedule import Group
from npgrad.core.structures import Elementwise, Movement, Reduction
from npgrad.memory.region_primitives import add, put, take

# On Python's floats the others raise where NumPy gives inf or NaN, so the replay has to give way.
_SAFE_ON_FLOATS = (np.add, np.subtract, np.multiply, np.negative, np.positive, np.absolute)


def translate(group: Group) -> Assembled:
    """Its ``places`` are those of the inputs that are not constant, and then of the outputs."""
    translator = _Translator(group)
    results = [translator.run_of(var) for var in group.outputs]
    return translator.asm.finish([*translator.inputs, *results])


# An address, and whether the one element there stands for all of them.
_Operand = tuple[int, bool]


class _Translator:
    def __init__(self, group: Group) -> None:
        self.asm = asm = Assembler()
        self.at: dict[Var, Any] = {}
        self.inputs: list[int] = []
        self._runs: dict[tuple[Var, tuple[int, ...]], int] = {}
        self._zero = asm.number(0.0)
        for var in group.inputs:
            if var.value is None:
                self.inputs.append(asm.preset(math.prod(var.shape)))
                self._define(var, self.inputs[-1])
            elif not var.shape:
                self.at[var] = asm.number(var.value)
            elif var.value.size and not any(var.strides):
                self.at[var] = np.broadcast_to(asm.number(var.value.flat[0]), var.shape)
            else:
                self._define(var, asm.preset(var.value.size, var.value.ravel()))
        self._plan = plan_memory(group.members, group.outputs)
        for equation in group.members:
            self._translate(equation)

    def _define(self, var: Var, start: int) -> None:
        if var.shape:
            self._runs[var, var.shape] = start
        self.at[var] = self.asm.spread(start, var.shape)

    def _computed(self, var: Var, start: int) -> None:
        """float32 is computed in float64 and then rounded, which is exact for arithmetic."""
        self._define(var, self._rounded(start, var.shape) if var.dtype == SINGLE else start)

    def _rounded(self, start: int, shape: tuple[int, ...]) -> int:
        size = math.prod(shape)
        return self.asm.emit(("round", "scalar" if size == 1 else "vector"), size, start)

    def run_of(self, var: Var, shape: tuple[int, ...] | None = None) -> int:
        """The address of a variable's elements as one run, broadcast to ``shape``."""
        shape, addresses = var.shape if shape is None else shape, self.at[var]
        if not shape:
            return addresses
        if (var, shape) not in self._runs:
            spread = addresses if var.shape == shape else np.broadcast_to(addresses, shape)
            self._runs[var, shape] = self.asm.contiguous(spread, math.prod(shape))
        return self._runs[var, shape]

    def _translate(self, equation: Equation) -> None:
        op, inputs, asm = equation.op, equation.inputs, self.asm
        first, structure = inputs[0], op.structure
        if op is expect_value:
            expected = np.ravel(equation.options["value"])
            size = expected.size
            asm.emit("expect", size, self.run_of(first), asm.preset(size, expected))
        elif (out := equation.outputs[0]).kind is np.float64 and op.ufunc in ARITHMETIC:
            opcode = ARITHMETIC[op.ufunc], "scalar"
            self.at[out] = asm.emit(opcode, 1, self.at[first], self.at[inputs[1]])
        elif op is expect_real or op.converts:
            self._convert(equation)
        elif isinstance(structure, Elementwise):
            self._elementwise(equation)
        elif isinstance(structure, Movement):
            (self._write if op.mutates else self._move)(equation)
        elif isinstance(structure, Reduction) and structure.combine is not None:
            name, axes = FOLDS[structure.combine], equation.options["axis"]
            self._computed(out, self._fold(name, self.at[first], axes))
        else:
            _BY_NAME[op.name](self, equation)

    def _move(self, equation: Equation) -> None:
        out, indices = equation.out, [index.value for index in equation.indices]
        sources = equation.inputs[: len(equation.inputs) - len(indices)]
        addresses = [np.asarray(self.at[var]) for var in sources]
        moved = equation.op.fn(*addresses, *indices, **equation.options)
        copied = out in self._plan.copied_views
        self.at[out] = (moved.copy() if copied else moved) if out.shape else int(moved)

    def _convert(self, equation: Equation) -> None:
        source = equation.inputs[0]
        if equation.out.dtype in (source.dtype, DOUBLE):
            # A copy of the addresses, since a write may go on to change them.
            self.at[equation.out] = (
                np.array(self.at[source]) if equation.out.shape else only(self.at[source])
            )
        elif equation.out.dtype == SINGLE:
            self._computed(equation.out, self.run_of(source))
        else:
            size = math.prod(equation.out.shape)
            zeros = self.asm.contiguous(self._zero, size)
            self._define(
                equation.out,
                self.asm.emit(("not_equal", "vector"), size, self.run_of(source), zeros),
            )

    def _elementwise(self, equation: Equation) -> None:
        out, size = equation.out, math.prod(equation.out.shape)
        singles = [only(self.at[var]) for var in equation.inputs]
        if out.dtype is not DOUBLE and any(var.dtype == SINGLE for var in equation.inputs):
            for i, dtype in enumerate(operand_dtypes(equation)):
                single = singles[i]
                if dtype == SINGLE != equation.inputs[i].dtype and single is not None:
                    singles[i] = self._rounded(single, ())  # A Python number is weak.

        operands = [
            (self.run_of(var, out.shape), False) if single is None else (single, True)
            for var, single in zip(equation.inputs, singles, strict=True)
        ]
        formula, loop = recipe_for(equation) or (None, None)
        if loop is not None:
            start = self._call_loop(loop, operands, size)
        else:
            assert formula is not None
            start = self._vector(self._term(formula, operands, size), size)
        if out.kind is float and equation.op.ufunc not in _SAFE_ON_FLOATS:
            self.asm.emit("expect_finite", 1, start)
        self._computed(out, start)

    def _term(self, term: Term, operands: list[_Operand], size: int) -> _Operand:
        if isinstance(term, Call):
            arguments = [self._term(x, operands, size) for x in term.arguments]
            return self._call(term.function, arguments, size), size == 1
        return (self.asm.number(term), True) if isinstance(term, float) else operands[term]

    def _vector(self, operand: _Operand, size: int) -> int:
        start, is_single = operand
        return self.asm.contiguous(start, size) if is_single else start

    def _call(self, name: str, operands: list[_Operand], size: int) -> int:
        """One function of the language of formulas."""
        asm, (a, a_is_single), (b, b_is_single) = self.asm, operands[0], operands[-1]
        if size == 1 and name in ON_SCALARS:
            return asm.emit((name, "scalar"), 1, *[start for start, _ in operands])
        if name in MIXED and a_is_single:
            return asm.emit((name, "left"), size, a, self._vector(operands[1], size))
        if name in MIXED and b_is_single:
            return asm.emit((name, "right"), size, a, b)
        if name in ON_VECTORS:
            return asm.emit((name, "vector"), size, *[self._vector(x, size) for x in operands])
        if name == "where":
            condition, *branches = (self._vector(x, size) for x in operands)
            return asm.emit_long("select", size, condition, (), branches)
        loop = inner_loop(getattr(np, name), DOUBLE)
        assert loop is not None
        return self._call_loop(loop, operands, size)

    def _call_loop(self, loop: tuple[int, int], operands: list[_Operand], size: int) -> int:
        if len(operands) == 1:
            return self.asm.emit_long("loop1", size, self._vector(operands[0], size), loop)
        (a, _), (b, _) = operands
        steps = [0 if is_single else 8 for _, is_single in operands]
        return self.asm.emit_long("loop2", size, a, [*loop, *steps], [b])

    def _write(self, equation: Equation) -> None:
        target, value, *index_vars = equation.inputs
        indices, region = [index.value for index in index_vars], equation.options["region"]
        addresses, new = self.at[target], self.at[value]
        if value.shape:  # It may overlap the target, which NumPy does not always notice.
            new = new.copy()
        if equation in self._plan.copied_targets or not equation.out.shape:
            addresses = np.array(addresses, order="C")
        addresses = region.arrange(addresses)
        if equation.op is add:
            old = take.fn(addresses, *indices, region=region)
            if indices:
                self._scatter(equation, addresses, indices, np.broadcast_to(new, old.shape))
                return
            if old.size and not np.all(old == self._zero):
                runs = (
                    self.asm.contiguous(old if old.ndim else int(old), old.size),
                    self.run_of(value, old.shape),
                )
                start = self.asm.emit(("add", "vector" if old.ndim else "scalar"), old.size, *runs)
                start = self._rounded(start, old.shape) if equation.out.dtype == SINGLE else start
                new = self.asm.spread(start, old.shape)
        addresses = put.fn(addresses, new, *indices, region=region)
        self.at[equation.out] = addresses if equation.out.shape else int(addresses)

    def _scatter(self, equation: Equation, addresses: Any, indices: list[Any], terms: Any) -> None:
        """``np.add.at``: each element that is hit becomes the sum of itself and its terms."""
        region = equation.options["region"]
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
        start = self._rounded(start, hit.shape) if equation.out.dtype == SINGLE else start
        frame[where] = self.asm.spread(start, hit.shape)
        self.at[equation.out] = addresses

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

    def _norm(self, equation: Equation) -> None:
        x, axes, asm = equation.inputs[0], equation.options["axes"], self.asm
        squares = asm.emit(("multiply", "vector"), math.prod(x.shape), *[self.run_of(x)] * 2)
        axes = range(len(x.shape)) if axes is None else normalize_axis_tuple(axes, len(x.shape))
        sums = self._fold("sum", asm.spread(squares, x.shape), tuple(axes))
        self._computed(
            equation.out, asm.emit(("sqrt", "vector"), math.prod(equation.out.shape), sums)
        )

    def _solve(self, equation: Equation) -> None:
        size, asm = equation.inputs[0].shape[0], self.asm
        if equation.op.name == "np.linalg.det":
            count, right = 0, 0
        elif equation.op.name == "np.linalg.solve":
            count, right = math.prod(equation.out.shape), self.run_of(equation.inputs[1])
        else:
            count, right = size * size, asm.preset(size * size, np.eye(size).ravel())
        length, matrix = count + 1 + size * size, self.run_of(equation.inputs[0])
        self._define(
            equation.out, asm.emit_long("solve", length, matrix, [size, count // size], [right])
        )

    def _cofactors(self, equation: Equation) -> None:
        """Written out, for up to 3 x 3, so that they exist at a singular matrix too."""
        asm, size = self.asm, equation.out.shape[0]
        a = np.where(np.eye(3), asm.number(1.0), self._zero)
        a[:size, :size] = self.at[equation.inputs[0]]

        def product(*shifts: tuple[int, int]) -> int:
            factors = [
                asm.contiguous(np.roll(a, shift, (0, 1))[:size, :size], size**2) for shift in shifts
            ]
            return asm.emit(("multiply", "vector"), size**2, *factors)

        terms = product((-1, -1), (-2, -2)), product((-1, -2), (-2, -1))
        self._define(equation.out, asm.emit(("subtract", "vector"), size**2, *terms))

    def _matmul(self, equation: Equation) -> None:
        a, b = (self.at[var] for var in equation.inputs)
        a, b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        (n, k), m = a.shape[-2:], b.shape[-1]
        (first, *steps_a), (second, *steps_b) = (self._matrices(x, batch) for x in (a, b))
        steps = [steps_a[0], steps_b[0], n * m, *steps_a[1:], *steps_b[1:], m, 1]
        numbers = [*(matmul_loop() or ()), math.prod(batch), n, k, m, *(8 * s for s in steps)]
        size = math.prod(equation.out.shape)
        self._computed(equation.out, self.asm.emit_long("matmul", size, first, numbers, [second]))

    def _matrices(self, x: Any, batch: tuple[int, ...]) -> tuple[int, int, int, int]:
        """The start of a stack of matrices, and its steps between matrices, rows and columns."""
        rows, columns = x.shape[-2:]
        stack = 0 if x.size == rows * columns else rows * columns
        x = np.broadcast_to(x, (*batch, rows, columns)) if stack else x
        if (start := start_of_run(x.mT)) is not None and min(rows, columns) > 1:
            return start, stack, 1, rows
        return self.asm.contiguous(x, x.size), stack, columns, 1


_BY_NAME = {
    **dict.fromkeys(SYSTEMS, _Translator._solve),
    **dict.fromkeys(MATMULS, _Translator._matmul),
    "cofactors": _Translator._cofactors,
    "np.linalg.norm": _Translator._norm,
}
