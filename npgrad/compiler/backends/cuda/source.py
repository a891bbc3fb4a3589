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

from npgrad.compiler.backends.cpu.expressions import FLOATS, LOADED, operand_dtypes
from npgrad.compiler.backends.strides import collapse
from npgrad.compiler.ir.graph import Group, Step
from npgrad.vjp_rules import basics, reductions

NAME = "fused"
BLOCK = 256
_THREADS = 1 << 18  # About as many as a large GPU holds at once.
_SHORT_REDUCTION = 32  # One thread does all of it.
_TYPES = dict(zip(LOADED, ["double", "float", "bool", "long long", "int"], strict=True))

_LARGER, _SMALLER = "({0} > {1} || {0} != {0}) ? {0} : {1}", "({0} < {1} || {0} != {0}) ? {0} : {1}"
REDUCTIONS: dict[Any, str] = {
    basics.total: "{0} + {1}",
    reductions.highest: _LARGER,
    reductions.lowest: _SMALLER,
    reductions.every: "{0} && {1}",
    reductions.some: "{0} || {1}",
}
_FOR_ANY = {
    "less": "{0} < {1}", "less_equal": "{0} <= {1}", "greater": "{0} > {1}",
    "greater_equal": "{0} >= {1}", "equal": "{0} == {1}", "not_equal": "{0} != {1}",
    "logical_and": "{0} && {1}", "logical_or": "{0} || {1}", "logical_not": "!{0}",
    "maximum": _LARGER, "minimum": _SMALLER,
}  # fmt: skip
_FOR_BOOLS = {
    **_FOR_ANY, "bitwise_and": "{0} && {1}", "bitwise_or": "{0} || {1}",
    "bitwise_xor": "{0} != {1}", "invert": "!{0}",
}  # fmt: skip
_SAME_NAME = "exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan sinh cosh tanh floor ceil"
_SAME_NAME += " trunc rint fabs isnan isinf isfinite erf erfc"
_FOR_FLOATS = {
    **_FOR_ANY,
    **{name: f"{name}({{0}})" for name in _SAME_NAME.split()},
    **{f"arc{name}": f"a{name}({{0}})" for name in "sin cos tan sinh cosh tanh".split()},
    "add": "{0} + {1}", "subtract": "{0} - {1}", "multiply": "{0} * {1}", "divide": "{0} / {1}",
    "negative": "-{0}", "positive": "{0}", "conjugate": "{0}", "square": "{0} * {0}",
    "reciprocal": "1 / {0}", "absolute": "fabs({0})", "power": "pow({0}, {1})",
    "arctan2": "atan2({0}, {1})", "hypot": "hypot({0}, {1})", "expit": "1 / (1 + exp(-{0}))",
    "sign": "{0} != {0} ? {0} : ({0} > 0) - ({0} < 0)",
    "logaddexp": "{0} == {1} ? {0} + 0.6931471805599453 : ({0} > {1} ? {0} : {1}) + "
    "log1p(exp(-fabs({0} - {1})))",
}  # fmt: skip


def _template(step: Step) -> str | None:
    """The expression for an elementwise step, with its operands as format fields."""
    if step.op is basics.select:
        return "{0} ? {1} : {2}"
    if step.op is basics.cast:
        return "{0}"
    if step.op.ufunc is None:
        return None
    dtypes = operand_dtypes(step)
    if not all(dtype in (*FLOATS, bool, np.int64) for dtype in dtypes):
        return None
    table = _FOR_FLOATS if dtypes[0] in FLOATS else _FOR_BOOLS if dtypes[0] == "?" else _FOR_ANY
    return table.get(step.op.ufunc.__name__)


def space_on_gpu(step: Step) -> tuple[int, ...] | None:
    """The index space of a step that a CUDA kernel can compute."""
    if not all(value.dtype in LOADED and 0 not in value.shape for value in (step, *step.parents)):
        return None
    if step.op in REDUCTIONS:
        return step.parents[0].shape
    return step.shape if _template(step) else None


class CudaSource:
    """A kernel that takes the group's inputs and then its outputs, the host's numbers by value."""

    def __init__(self, group: Group, strides: dict[Step, Sequence[int]]) -> None:
        """``strides`` are in elements, for each array that is walked along the whole space."""
        self._group, self._ids = group, {s: i for i, s in enumerate(group.inputs + group.members)}
        self._reductions = [step for step in group.outputs if step.op in REDUCTIONS]
        axes = self._reductions[0].options["axis"] if self._reductions else ()
        kept = [axis for axis in range(len(group.shape)) if axis not in axes]
        self._kept = math.prod(group.shape[axis] for axis in kept)
        self._reduced = math.prod(group.shape) // self._kept
        # Neighbouring threads take neighbouring elements of the last axis.
        self.parts_last = max((i for i, n in enumerate(group.shape) if n > 1), default=0) in axes
        wanted = max(_THREADS // self._kept, 8 if self.parts_last else 1)
        self.parts = 1 if self._reduced <= _SHORT_REDUCTION else min(self._reduced // 4, wanted)
        self.threads = self._kept * self.parts
        reach = [
            sum(abs(step) * n for step, n in zip(steps, group.shape, strict=True))
            for steps in strides.values()
        ]
        fits = 2 * max(self.threads + BLOCK, self._reduced, *reach) < 1 << 31
        self._index = "int" if fits else "long long"
        self._terms: dict[Step, list[str]] = {step: [] for step in strides}
        self._kept_lines = self._unravel("k", kept, strides)
        self._reduced_lines = self._unravel("r", axes, strides)

    def _unravel(self, flat: str, axes: Sequence[int], strides: dict[Step, Any]) -> list[str]:
        """The lines that split a flat position along some axes. Each array gets its terms."""
        along = [[steps[axis] for axis in axes] for steps in strides.values()]
        lengths, merged = collapse([self._group.shape[axis] for axis in axes], along)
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
            *(f"{_TYPES[step.dtype]} {self._name(step)} = 0;" for step in self._reductions),
            f"for ({index} r = part; r < {self._reduced}; r += {parts}) {{",
            *(f"  {line}" for line in (*self._reduced_lines, *self._element())),
            "}",
            *(f"a{self._ids[step]}[t] = {self._name(step)};" for step in self._reductions),
        ]
        parameters = ", ".join(map(self._parameter, group.inputs + group.outputs))
        lines = [f'extern "C" __global__ void {NAME}({parameters}) {{', *body]
        return "\n  ".join(lines) + "\n}\n"

    def _name(self, step: Step) -> str:
        return f"v{self._ids[step]}"

    def _parameter(self, step: Step) -> str:
        kind = _TYPES[step.dtype]
        if not step.is_array:
            return f"const {kind} {self._name(step)}"
        qualifier = "const " if step in self._group.inputs else ""
        return f"{qualifier}{kind}* __restrict__ a{self._ids[step]}"

    def _cell(self, step: Step) -> str:
        return f"a{self._ids[step]}[{' + '.join(self._terms[step]) or 0}]"

    def _as(self, step: Step, dtype: np.dtype[Any]) -> str:
        name = self._name(step)
        return name if step.dtype == dtype else f"(({_TYPES[dtype]}){name})"

    def _element(self) -> list[str]:
        lines = [
            f"const {_TYPES[step.dtype]} {self._name(step)} = {self._cell(step)};"
            for step in self._group.inputs
            if step.is_array
        ]
        for step in self._group.members:
            name = self._name(step)
            if step.op in REDUCTIONS:
                term = self._as(step.parents[0], step.dtype)
                combined = REDUCTIONS[step.op].format(name, term)
                lines.append(f"{name} = r == part ? {term} : ({combined});")
                continue
            operands = map(self._as, step.parents, operand_dtypes(step))
            expression = str(_template(step)).format(*operands)
            lines.append(f"const {_TYPES[step.dtype]} {name} = {expression};")
            if step in self._terms:
                lines.append(f"{self._cell(step)} = {name};")
        return lines
