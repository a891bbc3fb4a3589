"""The CUDA source for a fused group.

Each thread takes one position along the axes that are kept, and a share of those that are reduced.
Threads never communicate, so sums come out the same on every run. Sizes and strides are literals,
which turns the divisions that find an element into multiplications.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from npgrad.compiler.backends.formulas import (
    COMPUTED,
    INFIX,
    LIBM,
    LOADED,
    Term,
    combiner_of,
    formula_of,
    render,
)
from npgrad.compiler.backends.strides import collapse
from npgrad.compiler.ir.graph import Equation, Var
from npgrad.compiler.ir.inference import operand_dtypes
from npgrad.compiler.ir.schedule import Group

NAME = "fused"
BLOCK = 256
_THREADS = 1 << 18  # About as many as a large GPU holds at once.
_SHORT_REDUCTION = 32  # One thread does all of it.
_TYPES = dict(zip(LOADED, ["double", "float", "bool", "long long", "int"], strict=True))


TEMPLATES = {
    **INFIX,
    **{name: f"{name}({{0}})" for name in LIBM},
    **{name: f"{name}({{0}}, {{1}})" for name in ("pow", "atan2", "hypot")},
    "and": "{0} && {1}",
    "or": "{0} || {1}",
    "not": "!{0}",
    "abs": "fabs({0})",
    "where": "{0} ? {1} : {2}",
    "maximum": "({0} > {1} || {0} != {0}) ? {0} : {1}",
    "minimum": "({0} < {1} || {0} != {0}) ? {0} : {1}",
}


def _expression(formula: Term | None, operands: Sequence[str], dtype: np.dtype[Any]) -> str:
    def number(x: float) -> str:
        # NVRTC has no header that defines INFINITY.
        return f"(({_TYPES[dtype]}){'(1e300 * 1e300)' if x == math.inf else x})"

    assert formula is not None
    return render(formula, TEMPLATES, operands, number)


def can_compute(equation: Equation) -> bool:
    """Whether a CUDA kernel can compute this equation."""
    if not all(x.dtype in LOADED and 0 not in x.shape for x in (equation.out, *equation.inputs)):
        return False
    if formula_of(equation) is not None:
        # A Python int that a ufunc compares with an int32 may not fit one.
        return equation.op.ufunc is None or all(
            dtype in (*COMPUTED, np.int64) for dtype in operand_dtypes(equation)
        )
    return combiner_of(equation) is not None


class CudaSource:
    """A kernel that takes the group's inputs and then its outputs, the host's numbers by value."""

    def __init__(self, group: Group, strides: dict[Var, Sequence[int]]) -> None:
        """``strides`` are in elements, for each array that is walked along the whole space."""
        self._group = group
        self._ids = {var: i for i, var in enumerate(group.inputs + [e.out for e in group.members])}
        self._reductions = [var for var in group.outputs if var in group.reductions]
        axes = group.reductions[self._reductions[0]].options["axis"] if self._reductions else ()
        kept = [axis for axis in range(len(group.space)) if axis not in axes]
        self._kept = math.prod(group.space[axis] for axis in kept)
        self._reduced = math.prod(group.space) // self._kept
        # Neighbouring threads take neighbouring elements of the last axis.
        self.parts_last = max((i for i, n in enumerate(group.space) if n > 1), default=0) in axes
        wanted = max(_THREADS // self._kept, 8 if self.parts_last else 1)
        self.parts = 1 if self._reduced <= _SHORT_REDUCTION else min(self._reduced // 4, wanted)
        self.threads = self._kept * self.parts
        reach = [
            sum(abs(step) * n for step, n in zip(steps, group.space, strict=True))
            for steps in strides.values()
        ]
        fits = 2 * max(self.threads + BLOCK, self._reduced, *reach) < 1 << 31
        self._index = "int" if fits else "long long"
        self._terms: dict[Var, list[str]] = {var: [] for var in strides}
        self._kept_lines = self._unravel("k", kept, strides)
        self._reduced_lines = self._unravel("r", axes, strides)

    def _unravel(
        self, flat: str, axes: Sequence[int], strides: dict[Var, Sequence[int]]
    ) -> list[str]:
        """The lines that split a flat position along some axes. Each array gets its terms."""
        along = [[steps[axis] for axis in axes] for steps in strides.values()]
        lengths, merged = collapse([self._group.space[axis] for axis in axes], along)
        for terms, steps in zip(self._terms.values(), merged, strict=True):
            terms += [f"{flat}{i} * {step}" for i, step in enumerate(steps) if step]
        return [
            f"const {self._index} {flat}{i} = {flat} / {math.prod(lengths[i + 1 :])} % {length};"
            for i, length in enumerate(lengths)
        ]

    def __str__(self) -> str:
        group, index, parts = self._group, self._index, self.parts
        split = f"k = t / {parts}, part = t % {parts}"
        if not self.parts_last:
            split = f"k = t % {self._kept}, part = t / {self._kept}"
        body = [
            f"const {index} t = ({index})blockIdx.x * {BLOCK} + threadIdx.x;",
            f"if (t >= {self.threads}) return;",
            f"const {index} {split};",
            *self._kept_lines,
            *(f"{_TYPES[var.dtype]} {self._name(var)} = 0;" for var in self._reductions),
            f"for ({index} r = part; r < {self._reduced}; r += {parts}) {{",
            *(f"  {line}" for line in (*self._reduced_lines, *self._element())),
            "}",
            *(f"a{self._ids[var]}[t] = {self._name(var)};" for var in self._reductions),
        ]
        parameters = ", ".join(map(self._parameter, group.inputs + group.outputs))
        lines = [f'extern "C" __global__ void {NAME}({parameters}) {{', *body]
        return "\n  ".join(lines) + "\n}\n"

    def _name(self, var: Var) -> str:
        return f"v{self._ids[var]}"

    def _parameter(self, var: Var) -> str:
        kind = _TYPES[var.dtype]
        if not var.is_array:
            return f"const {kind} {self._name(var)}"
        qualifier = "const " if var in self._group.inputs else ""
        return f"{qualifier}{kind}* __restrict__ a{self._ids[var]}"

    def _cell(self, var: Var) -> str:
        return f"a{self._ids[var]}[{' + '.join(self._terms[var]) or 0}]"

    def _as(self, var: Var, dtype: np.dtype[Any]) -> str:
        name = self._name(var)
        return name if var.dtype == dtype else f"(({_TYPES[dtype]}){name})"

    def _element(self) -> list[str]:
        lines = [
            f"const {_TYPES[var.dtype]} {self._name(var)} = {self._cell(var)};"
            for var in self._group.inputs
            if var.is_array
        ]
        for equation in self._group.members:
            out, name = equation.out, self._name(equation.out)
            if out in self._group.reductions:
                term = self._as(equation.inputs[0], out.dtype)
                combined = _expression(combiner_of(equation), (name, term), out.dtype)
                lines.append(f"{name} = r == part ? {term} : {combined};")
                continue
            dtypes = operand_dtypes(equation)
            operands = list(map(self._as, equation.inputs, dtypes))
            expression = _expression(formula_of(equation), operands, dtypes[-1])
            lines.append(f"const {_TYPES[out.dtype]} {name} = {expression};")
            if out in self._terms:
                lines.append(f"{self._cell(out)} = {name};")
        return lines
