"""Prints a kernel of the low-level form as CUDA source.

Each thread takes one position along the axes that are kept, and a share of the axes that are
reduced. Threads never communicate, so sums are the same on every run. Sizes and strides are
literals, which lets NVRTC turn the divisions in index arithmetic into multiplications.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from npgrad.compiler.native.elements import MARKERS
from npgrad.compiler.native.formulas import LIBM, Call, Term, formula_of, parse
from npgrad.compiler.native.llvm_memory import identity
from npgrad.compiler.native.loop_order import steps_along
from npgrad.compiler.native.precision import computed_in_single
from npgrad.compiler.native.program import ACCUMULATES, LOADS, WRITES, Buffer, Instruction, Kernel

NAME = "fused"
BLOCK = 256
_THREADS = 1 << 18  # About as many threads as a large GPU holds at once.
_SHORT_REDUCTION = 32  # A reduction of up to this many terms is done by one thread.
_STORED = {
    "f8": "double", "f4": "float", "b1": "bool", "i8": "long long", "i4": "int", "i2": "short",
    "i1": "signed char", "u4": "unsigned int", "u2": "unsigned short", "u1": "unsigned char",
}  # fmt: skip
_COMPARISONS = {
    "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">=", "equal": "==",
    "not_equal": "!=",
}  # fmt: skip
TEMPLATES = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _COMPARISONS.items()},
    **{name: f"{name}({{0}})" for name in LIBM},
    **{name: f"{name}({{0}}, {{1}})" for name in ("pow", "atan2", "hypot")},
    "add": "{0} + {1}", "subtract": "{0} - {1}", "multiply": "{0} * {1}", "divide": "{0} / {1}",
    "negative": "-{0}", "and": "{0} && {1}", "or": "{0} || {1}", "not": "!{0}",
    "abs": "fabs({0})", "where": "{0} ? {1} : {2}",
    "maximum": "({0} > {1} || {0} != {0}) ? {0} : {1}",
    "minimum": "({0} < {1} || {0} != {0}) ? {0} : {1}",
}  # fmt: skip
_WRAPPING = {"add": "+", "sub": "-", "mul": "*", "shl": "<<"}
_UNSIGNED = "(unsigned long long)"  # Only unsigned integers wrap around in C.
_OPERATIONS = {
    **{op: f"{_UNSIGNED}{{0}} {sign} {{1}}" for op, sign in _WRAPPING.items()},
    "and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "shr": "{0} >> {1}", "not": "!{0}",
    "lt": "{0} < {1}", "le": "{0} <= {1}", "eq": "{0} == {1}",
    "below": f"{_UNSIGNED}{{0}} < {_UNSIGNED}{{1}}", "select": "{0} ? {1} : {2}",
    "min": "{0} < {1} ? {0} : {1}", "max": "{0} > {1} ? {0} : {1}", "widen": "{0}",
    "to_float": "{0}", "to_single": "{0}", "detach": "{0}", "bits": "signbit({0}) ? -1 : 0",
}  # fmt: skip


def _number(x: bool | int | float, kind: str) -> str:
    """Return a C literal. inf and NaN are computed, since NVRTC does not define INFINITY."""
    if type(x) is float and not math.isfinite(x):
        text = "(1e300 * 1e300)" + ("" if x == x else " * 0")
        return f"(({kind})({'-' * (x < 0)}{text}))"
    return f"(({kind}){'(-9223372036854775807 - 1)' if x == -(2**63) else repr(x).lower()})"


def _render(term: Term, operands: Sequence[str], kind: str) -> str:
    if not isinstance(term, Call):
        return _number(term, kind) if isinstance(term, float) else operands[term]
    arguments = [_render(x, operands, kind) for x in term.arguments]
    return f"({TEMPLATES[term.function].format(*arguments)})"


def _stored_type(buffer: Buffer) -> str:
    return _STORED[buffer.dtype.str[1:]]


class CudaSource:
    """The CUDA function for one kernel. ``str`` gives its source.

    For each buffer the function takes a pointer and an offset in elements. For a buffer in
    ``by_value``, it takes the one number that the buffer holds.

    Attributes
    ----------
    threads
        The number of threads to launch.
    parts
        The number of partial results for each element of a buffer in ``totals``.
    parts_last
        Whether the partial results of an element are adjacent. Otherwise each part has a whole copy
        of the buffer, one after the other.
    """

    def __init__(
        self,
        instructions: Sequence[Instruction],
        buffers: Sequence[Buffer],
        by_value: Collection[Buffer],
    ) -> None:
        last = instructions[-1]
        kernel = last.data if last.op == "kernel" else Kernel([], [])
        self._lengths = dict(zip(kernel.indices, [n.data for n in last.args], strict=False))
        self._outside, self._body = [x for x in instructions if x.op != "kernel"], kernel.body
        self._buffers, self._by_value = buffers, by_value
        self._singles = computed_in_single(self._outside + self._body, same_bits=False)
        self._names = {
            x: f"v{i}" for i, x in enumerate([*kernel.indices, *self._outside, *self._body])
        }
        steps = {index: steps_along(index, kernel.body) for index in kernel.indices}
        addresses = [x.args[0] for x in kernel.body if x.op in LOADS or x.op in WRITES]
        order = sorted(
            kernel.indices, key=lambda i: -max(abs(steps[i].get(x) or 0) for x in addresses)
        )
        self._fresh = [x for x in kernel.body if x.op in ACCUMULATES and x.data in kernel.fresh]
        self._reduced = [i for i in order if any(x.args[0] not in steps[i] for x in self._fresh)]
        self._kept = [i for i in order if i not in self._reduced]
        self._count, self._terms = (
            math.prod(map(self._lengths.__getitem__, x)) for x in (self._kept, self._reduced)
        )
        self.totals = {x.data: x.op for x in self._fresh}
        # Neighbouring threads take neighbouring elements of the last axis.
        self.parts_last = bool(order) and order[-1] in self._reduced
        wanted = max(_THREADS // self._count, 8 if self.parts_last else 1)
        self.parts = 1 if self._terms <= _SHORT_REDUCTION else min(self._terms // 4, wanted)
        self.threads = self._count * self.parts

    def __str__(self) -> str:
        parts, count = self.parts, self._count
        index = "int" if 2 * max(self.threads + BLOCK, self._terms) < 1 << 31 else "long long"
        split = (
            f"k = t / {parts}, part = t % {parts}"
            if self.parts_last
            else f"k = t % {count}, part = t / {count}"
        )
        totals = [(x, f"total{i}", self._value_type(x)) for i, x in enumerate(self._fresh)]
        self._totals = {x: name for x, name, _ in totals}
        spread = f"* {parts} + part" if self.parts_last else f"+ (long long)part * {count}"
        starts = {x: 0 if x.op == "add_to" else identity(x.op, x.data.type) for x in self._fresh}
        body = [
            f"const {index} t = ({index})blockIdx.x * {BLOCK} + threadIdx.x;",
            f"if (t >= {self.threads}) return;",
            f"const {index} {split};",
            *map(self._line, self._outside),
            *self._unravel("k", self._kept),
            *(
                f"{kind} {name} = {_number(starts[x], kind)}; long long {name}_at;"
                for x, name, kind in totals
            ),
            f"for ({index} r = part; r < {self._terms}; r += {parts}) {{",
            *(
                f"  {line}"
                for line in (*self._unravel("r", self._reduced), *map(self._line, self._body))
            ),
            "}",
            *(f"{self._cell(x.data, f'{name}_at {spread}')} = {name};" for x, name, _ in totals),
        ]
        parameters = ", ".join(map(self._parameter, self._buffers))
        return "\n  ".join([f'extern "C" __global__ void {NAME}({parameters}) {{', *body]) + "\n}\n"

    def _unravel(self, flat: str, indices: Sequence[Instruction]) -> list[str]:
        """Return the lines that unravel a flat position into some indices."""
        lengths = [self._lengths[index] for index in indices]
        return [
            f"const long long {self._names[index]} = "
            f"{flat} / {math.prod(lengths[i + 1 :])} % {lengths[i]};"
            for i, index in enumerate(indices)
        ]

    def _parameter(self, buffer: Buffer) -> str:
        i, kind = self._buffers.index(buffer), _stored_type(buffer)
        if buffer in self._by_value:
            return f"const {kind} a{i}"
        is_written = any(x.op in WRITES and x.data is buffer for x in self._outside + self._body)
        return f"{'const ' * (not is_written)}{kind}* __restrict__ a{i}, const long long offset{i}"

    def _cell(self, buffer: Buffer, address: str) -> str:
        i = self._buffers.index(buffer)
        return f"a{i}" if buffer in self._by_value else f"a{i}[offset{i} + {address}]"

    def _value_type(self, x: Instruction) -> str:
        """Return the C type of an instruction's value, or of the elements that it writes."""
        if x.op in WRITES:
            return _stored_type(x.data) if x.data.type != "i" else "long long"
        return {"f": "float" if x in self._singles else "double", "i": "long long", "b": "bool"}[
            x.type
        ]

    def _operand(self, x: Instruction, real: str) -> str:
        kind = real if x.type == "f" else self._value_type(x)
        if x.op == "constant":
            return _number(x.data, kind)
        return self._names[x] if kind == self._value_type(x) else f"(({kind}){self._names[x]})"

    def _line(self, x: Instruction) -> str:
        op, kind = x.op, self._value_type(x)
        real = "float" if x in self._singles or kind == "float" else "double"
        args = [self._operand(arg, real) for arg in x.args]
        if op == "store":
            return f"{self._cell(x.data, args[0])} = {args[1]};"
        if op in ACCUMULATES:
            total = self._totals.get(x) or self._cell(x.data, args[0])
            formula = "x + y" if op == "add_to" else f"{op[:3]}imum(x, y)"
            note = f" {total}_at = {args[0]};" if x in self._totals else ""
            return f"{total} = {_render(parse(formula), [total, args[1]], kind)};{note}"
        if op in LOADS:
            value = self._cell(x.data, args[0])
            value = f"{args[1]} ? {value} : 0" if op == "load_if" else value
        elif op != "apply":
            value = _OPERATIONS[op].format(*args)
        else:
            term = 0 if x.data.primitive.name in MARKERS else formula_of(x.data.primitive)
            assert term is not None
            value = _render(term, args, real)
        return f"const {kind} {self._names[x]} = {value};"
