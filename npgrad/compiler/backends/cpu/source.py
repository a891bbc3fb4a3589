"""The numba source for a fused group.

A kernel walks its index space in blocks that stay in the cache. It is cut into stages at each
call of one of NumPy's loops, and values that cross a cut wait in scratch rows. Sizes, strides and
constants are arguments, so that groups of one structure share a kernel.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from npgrad.compiler.backends.cpu.expressions import operand_dtypes, template
from npgrad.compiler.ir.graph import Group, Step
from npgrad.vjp_rules import basics

BLOCK = 512
SHORT_ROW = 32  # A last axis up to this long is unrolled, and blocks span the axis before it.


def is_sum(step: Step) -> bool:
    return step.op is basics.total


def calls_loop(step: Step) -> bool:
    return not is_sum(step) and template(step) is None


def stored_dtype(step: Step, group: Group) -> np.dtype[Any]:
    return np.dtype(np.float64) if is_sum(step) and step in group.members else step.dtype


def _type(dtype: np.dtype[Any]) -> str:
    return "np.bool_" if dtype.kind == "b" else f"np.{dtype.name}"


class KernelSource:
    """Writes ``kernel(words, numbers, start, stop)``, which covers a range of the first axis.

    ``words`` holds the lengths, then each array's address and strides (in elements), then the
    addresses for each loop that is called. ``numbers`` holds the scalar inputs.
    """

    def __init__(
        self, group: Group, lengths: Sequence[int], strides: Sequence[Sequence[int]]
    ) -> None:
        self.group, self.rank = group, len(lengths)
        self.arrays = [step for step in group.inputs if step.shape]
        self.arrays += sorted(group.outputs, key=is_sum)
        self.scalars = [step for step in group.inputs if not step.shape]
        self.strides = dict(zip(self.arrays, strides, strict=True))
        self.ids = {step: i for i, step in enumerate([*group.inputs, *group.members])}
        self.width = lengths[-1] if self.rank > 1 and lengths[-1] <= SHORT_ROW else 0
        self.blocked = self.rank - (2 if self.width else 1)
        self.lines = ["def kernel(words, numbers, start, stop):"]
        self.depth = 1
        self.stage: dict[Step, int] = {}
        for step in group.members:
            after = max((self.stage.get(parent, 0) for parent in step.parents), default=0)
            self.stage[step] = after + calls_loop(step)
        self._preamble()
        self._loops()

    def __str__(self) -> str:
        return "\n".join(self.lines)

    def _line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    def _open(self, text: str) -> None:
        self._line(text)
        self.depth += 1

    def _preamble(self) -> None:
        names = [f"n{axis}" for axis in range(self.rank)]
        for step in self.arrays:
            names += [f"a{self.ids[step]}", *(f"s{self.ids[step]}_{d}" for d in range(self.rank))]
        calls = [step for step in self.group.members if calls_loop(step)]
        for step in calls:
            names += [f"loop{self.ids[step]}", f"data{self.ids[step]}"]
        for position, name in enumerate(names):
            self._line(f"{name} = words[{position}]")
        for position, step in enumerate(self.scalars):
            self._line(f"v{self.ids[step]} = numbers[{position}]")
        self.carried = dict.fromkeys(calls)
        for step in self.group.members:
            for parent in step.parents:
                if self.stage.get(parent, np.inf) < self.stage[step] - calls_loop(step):
                    self.carried[parent] = None
        for step in self.carried:
            self._line(f"row{self.ids[step]} = scratch()")
        for step in calls:
            for position in range(len(step.parents)):
                self._line(f"in{self.ids[step]}_{position} = scratch()")

    def _loops(self) -> None:
        for axis in range(self.blocked + 1):
            low, high = ("start", "stop") if axis == 0 else ("0", f"n{axis}")
            if axis < self.blocked:
                self._open(f"for i{axis} in range({low}, {high}):")
            else:
                rows = BLOCK // (self.width or 1)
                self._open(f"for i{axis} in range({low}, {high}, {rows}):")
                self._line(f"count = min({rows}, {high} - i{axis})")
        for step in self.arrays:
            i, size = self.ids[step], stored_dtype(step, self.group).itemsize
            offset = " + ".join(f"i{axis} * s{i}_{axis}" for axis in range(self.blocked + 1))
            self._line(f"p{i} = a{i} + {size} * ({offset})")
        for stage in range(max(self.stage.values()) + 1):
            self._stage(stage)

    def _index(self, step: Step, inner: bool = True) -> str:
        """Where the current element lies in a block of an array."""
        i, last = self.ids[step], self.strides[step][-1]
        terms = [f"r * s{i}_{self.blocked}"] if self.width else []
        if inner and last:
            terms.append("j" if last == 1 else f"j * s{i}_{self.rank - 1}")
        return " + ".join(terms) or "0"

    def _stage(self, stage: int) -> None:
        members = [step for step in self.group.members if self.stage[step] == stage]
        calls = [s for s in self.group.members if self.stage[s] == stage + 1 and calls_loop(s)]
        row_sums = [step for step in members if is_sum(step) and not self.strides[step][-1]]
        depth = self.depth
        if self.width:
            self._open("for r in range(count):")
        for step in row_sums:
            self._line(f"total{self.ids[step]} = 0.0")
        self._open(f"for j in range({self.width or 'count'}):")
        self._line(f"k = r * {self.width} + j" if self.width else "k = j")
        self.known = set(self.scalars)
        for step in members:
            self._compute(step, step in row_sums)
        for step in calls:
            for position, operand in enumerate(self._operands(step)):
                slot = len(self.ids) * (2 + position) + self.ids[step]
                self._line(f"store({operand}, in{self.ids[step]}_{position}, k, {slot})")
        self.depth -= 1
        for step in row_sums:
            self._add_to(step, f"total{self.ids[step]}", self._index(step, inner=False))
        self.depth = depth
        for step in calls:
            i, size = self.ids[step], step.dtype.itemsize
            rows = "".join(f"in{i}_{position}, " for position in range(len(step.parents)))
            # NumPy's power has fast paths for an exponent that does not vary.
            steps = "".join(f"np.int64({size if p.shape else 0}), " for p in (*step.parents, step))
            length = f"count * {self.width or 1}"
            self._line(f"call_loop(loop{i}, data{i}, {length}, ({rows}row{i}), ({steps}))")

    def _compute(self, step: Step, is_row_sum: bool) -> None:
        i = self.ids[step]
        if is_row_sum:
            self._line(
                f"total{i} = accumulate(total{i}, np.float64({self._value(step.parents[0])}))"
            )
        elif is_sum(step):
            self._add_to(step, self._value(step.parents[0]), self._index(step))
        else:
            if (expression := template(step)) is not None:
                self._line(f"v{i} = {expression.format(*self._operands(step))}")
                self.known.add(step)
                if step in self.carried:
                    self._line(f"store(v{i}, row{i}, k, {len(self.ids) + i})")
            if step in self.strides:
                self._line(f"store({self._value(step)}, p{i}, {self._index(step)}, {i})")

    def _add_to(self, step: Step, term: str, index: str) -> None:
        i = self.ids[step]
        self._line(f"store(load(np.float64, p{i}, {index}, {i}) + {term}, p{i}, {index}, {i})")

    def _operands(self, step: Step) -> list[str]:
        operands = []
        for parent, dtype in zip(step.parents, operand_dtypes(step), strict=True):
            held = parent.dtype if parent.shape else np.dtype(np.float64)
            name = self._value(parent)
            cast = f"({name} != 0)" if dtype.kind == "b" else f"{_type(dtype)}({name})"
            operands.append(name if held == dtype else cast)
        return operands

    def _value(self, step: Step) -> str:
        """The variable that holds a step's current element, loaded if need be."""
        i = self.ids[step]
        if step not in self.known:
            self.known.add(step)
            if step in self.stage:
                source = f"row{i}, k, {len(self.ids) + i}"
            else:
                source = f"p{i}, {self._index(step)}, {i}"
            self._line(f"v{i} = load({_type(step.dtype)}, {source})")
        return f"v{i}"
