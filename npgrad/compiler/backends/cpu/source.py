"""The numba source for a fused group.

A kernel walks its index space in blocks that stay in the cache. It is cut into stages at each
call of one of NumPy's loops, and values that cross a cut wait in scratch rows. Sizes, strides and
constants are arguments, so that groups of one structure share a kernel.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from npgrad.compiler.backends.cpu.expressions import expression, is_sum, loop_of, type_name
from npgrad.compiler.ir.graph import Equation, Var
from npgrad.compiler.ir.inference import operand_dtypes
from npgrad.compiler.ir.schedule import Group

BLOCK = 512
SHORT_ROW = 32  # A last axis up to this long is unrolled, and blocks span the axis before it.


class KernelSource:
    """Writes ``kernel(words, numbers, start, stop)``, which covers a range of the first axis.

    ``words`` holds the lengths, then each array's address and strides (in elements), then the
    addresses for each loop that is called. ``numbers`` holds the scalar inputs.
    """

    def __init__(
        self, group: Group, lengths: Sequence[int], strides: Sequence[Sequence[int]]
    ) -> None:
        self.group, self.rank = group, len(lengths)
        self.arrays = [var for var in group.inputs if var.shape]
        self.arrays += sorted(group.outputs, key=group.reductions.__contains__)
        self.scalars = [var for var in group.inputs if not var.shape]
        self.strides = dict(zip(self.arrays, strides, strict=True))
        self.ids = {var: i for i, var in enumerate(group.inputs + [e.out for e in group.members])}
        self.loops = {e: loop for e in group.members if (loop := loop_of(e))}
        self.width = lengths[-1] if self.rank > 1 and lengths[-1] <= SHORT_ROW else 0
        self.blocked = self.rank - (2 if self.width else 1)
        self.lines = ["def kernel(words, numbers, start, stop):"]
        self.depth = 1
        self.stage: dict[Var, int] = {}
        for equation in group.members:
            after = max(self.stage.get(var, 0) for var in equation.inputs)
            self.stage[equation.out] = after + (equation in self.loops)
        self._preamble()
        self._nest()

    def __str__(self) -> str:
        return "\n".join(self.lines)

    def _line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    def _open(self, text: str) -> None:
        self._line(text)
        self.depth += 1

    def _preamble(self) -> None:
        names = [f"n{axis}" for axis in range(self.rank)]
        for var in self.arrays:
            names += [f"a{self.ids[var]}", *(f"s{self.ids[var]}_{d}" for d in range(self.rank))]
        for equation in self.loops:
            names += [f"loop{self.ids[equation.out]}", f"data{self.ids[equation.out]}"]
        for position, name in enumerate(names):
            self._line(f"{name} = words[{position}]")
        for position, var in enumerate(self.scalars):
            self._line(f"v{self.ids[var]} = numbers[{position}]")
        self.carried = dict.fromkeys(equation.out for equation in self.loops)
        for equation in self.group.members:
            read_in = self.stage[equation.out] - (equation in self.loops)
            for var in equation.inputs:
                if self.stage.get(var, np.inf) < read_in:
                    self.carried[var] = None
        for var in self.carried:
            self._line(f"row{self.ids[var]} = scratch()")
        for equation in self.loops:
            for position in range(len(equation.inputs)):
                self._line(f"in{self.ids[equation.out]}_{position} = scratch()")

    def _nest(self) -> None:
        for axis in range(self.blocked + 1):
            low, high = ("start", "stop") if axis == 0 else ("0", f"n{axis}")
            if axis < self.blocked:
                self._open(f"for i{axis} in range({low}, {high}):")
            else:
                rows = BLOCK // (self.width or 1)
                self._open(f"for i{axis} in range({low}, {high}, {rows}):")
                self._line(f"count = min({rows}, {high} - i{axis})")
        for var in self.arrays:
            # Sums are kept in float64.
            i, size = self.ids[var], 8 if var in self.group.reductions else var.dtype.itemsize
            offset = " + ".join(f"i{axis} * s{i}_{axis}" for axis in range(self.blocked + 1))
            self._line(f"p{i} = a{i} + {size} * ({offset})")
        for stage in range(max(self.stage.values()) + 1):
            self._stage(stage)

    def _index(self, var: Var, inner: bool = True) -> str:
        """Where the current element lies in a block of an array."""
        i, last = self.ids[var], self.strides[var][-1]
        terms = [f"r * s{i}_{self.blocked}"] if self.width else []
        if inner and last:
            terms.append("j" if last == 1 else f"j * s{i}_{self.rank - 1}")
        return " + ".join(terms) or "0"

    def _stage(self, stage: int) -> None:
        members = [e for e in self.group.members if self.stage[e.out] == stage]
        calls = [e for e in self.loops if self.stage[e.out] == stage + 1]
        row_sums = [e.out for e in members if is_sum(e) and not self.strides[e.out][-1]]
        depth = self.depth
        if self.width:
            self._open("for r in range(count):")
        for var in row_sums:
            self._line(f"total{self.ids[var]} = 0.0")
        self._open(f"for j in range({self.width or 'count'}):")
        self._line(f"k = r * {self.width} + j" if self.width else "k = j")
        self.known = set(self.scalars)
        for equation in members:
            self._compute(equation, equation.out in row_sums)
        for equation in calls:
            i = self.ids[equation.out]
            for position, operand in enumerate(self._operands(equation)):
                slot = len(self.ids) * (2 + position) + i
                self._line(f"store({operand}, in{i}_{position}, k, {slot})")
        self.depth -= 1
        for var in row_sums:
            self._add_to(var, f"total{self.ids[var]}", self._index(var, inner=False))
        self.depth = depth
        for equation in calls:
            inputs, out = equation.inputs, equation.out
            i, size = self.ids[out], out.dtype.itemsize
            rows = "".join(f"in{i}_{position}, " for position in range(len(inputs)))
            # NumPy's power has fast paths for an exponent that does not vary.
            steps = "".join(f"np.int64({size if var.shape else 0}), " for var in (*inputs, out))
            length = f"count * {self.width or 1}"
            self._line(f"call_loop(loop{i}, data{i}, {length}, ({rows}row{i}), ({steps}))")

    def _compute(self, equation: Equation, is_row_sum: bool) -> None:
        first, out = equation.inputs[0], equation.out
        i = self.ids[out]
        if is_row_sum:
            self._line(f"total{i} = accumulate(total{i}, np.float64({self._value(first)}))")
        elif is_sum(equation):
            self._add_to(out, self._value(first), self._index(out))
        else:
            if equation not in self.loops:
                self._line(f"v{i} = {expression(equation, self._operands(equation))}")
                self.known.add(out)
                if out in self.carried:
                    self._line(f"store(v{i}, row{i}, k, {len(self.ids) + i})")
            if out in self.strides:
                self._line(f"store({self._value(out)}, p{i}, {self._index(out)}, {i})")

    def _add_to(self, var: Var, term: str, index: str) -> None:
        i = self.ids[var]
        self._line(f"store(load(np.float64, p{i}, {index}, {i}) + {term}, p{i}, {index}, {i})")

    def _operands(self, equation: Equation) -> list[str]:
        operands = []
        for var, dtype in zip(equation.inputs, operand_dtypes(equation), strict=True):
            held = var.dtype if var.shape else np.dtype(np.float64)
            name = self._value(var)
            cast = f"({name} != 0)" if dtype.kind == "b" else f"{type_name(dtype)}({name})"
            operands.append(name if held == dtype else cast)
        return operands

    def _value(self, var: Var) -> str:
        """The name that holds a variable's current element, loaded if need be."""
        i = self.ids[var]
        if var not in self.known:
            self.known.add(var)
            if var in self.stage:
                source = f"row{i}, k, {len(self.ids) + i}"
            else:
                source = f"p{i}, {self._index(var)}, {i}"
            self._line(f"v{i} = load({type_name(var.dtype)}, {source})")
        return f"v{i}"
