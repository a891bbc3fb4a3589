"""The functions that expressions apply to single elements."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from npgrad.compiler.fusion.expressions import DType
from npgrad.compiler.native import elements
from npgrad.compiler.native.builder import Builder
from npgrad.compiler.native.elements import Complex, Element, NoNativeCode
from npgrad.compiler.native.formulas import formula_of
from npgrad.compiler.native.loop_order import weight
from npgrad.compiler.native.program import Buffer, Instruction, Reason
from npgrad.compiler.native.small_matrices import SmallMatrix
from npgrad.core.primitive import PRIMITIVES

_NOT_FINITE = Reason("a result is inf or NaN")
# On complex numbers, the native code for these treats inf and NaN as NumPy does.
_EXACT_ON_COMPLEX = frozenset(
    "add subtract multiply square negative positive conjugate absolute equal not_equal isnan isinf "
    "isfinite np.angle np.real np.imag np.where astype stop_gradient".split()
)
_CLOSE_ON_COMPLEX = frozenset("divide reciprocal exp sin cos sinh cosh sqrt".split())


@dataclass(frozen=True, eq=False)
class Elementwise:
    """A primitive applied to single elements. The function ``elementwise`` caches the instances.

    Attributes
    ----------
    dtypes
        The dtypes to which the operands are converted.
    checks
        Whether a result that is not finite stops the run, since NumPy or Python may differ there.
    may_stop
        Whether the code has a guard, so that some operands stop the run.
    needs_the_host
        Whether the code calls a function that only the CPU has.
    """

    name: str
    dtypes: tuple[DType, ...]
    dtype: DType
    checks: bool
    cost: int = 0
    may_stop: bool = False
    needs_the_host: bool = False

    def __call__(self, b: Builder, *xs: Element) -> Element:
        y = elements.compute(b, PRIMITIVES[self.name], {}, xs, self.dtypes, self.dtype)
        for part in elements.parts(y) if self.checks else ():
            b.guard(b.test("np.isfinite", part), _NOT_FINITE)
        return y


@cache
def elementwise(
    name: str, given: tuple[DType, ...], dtypes: tuple[DType, ...], dtype: DType, checks: bool
) -> Elementwise | None:
    """Return the function for operands of the ``given`` dtypes, or ``None`` without native code."""
    primitive = elements.as_ufunc(PRIMITIVES[name])
    if any(each.kind == "c" for each in (*dtypes, dtype)):
        short = primitive.ufunc.__name__ if primitive.ufunc else name
        if short not in _EXACT_ON_COMPLEX | _CLOSE_ON_COMPLEX:
            return None
        checks |= short in _CLOSE_ON_COMPLEX
    b, function = Builder(wraps=True), Elementwise(name, dtypes, dtype, checks)
    try:
        function(b, *[elements.load(b, Buffer(each), 0) for each in given])
    except NoNativeCode:
        return None
    body = [x for x in b.entry.instructions if x.op != "load"]
    calls = any(x.op == "apply" and formula_of(x.data.primitive) is None for x in body)
    if calls and any(each.kind not in "fc" for each in dtypes):
        return None  # A ufunc's loop for integers may differ from that for floats.
    cost, may_stop = sum(map(weight, body)), any(x.op == "guard" for x in body)
    return Elementwise(name, dtypes, dtype, checks, cost, may_stop, calls)


@dataclass(frozen=True)
class CheckedIndex:
    """Makes a negative index nonnegative. An index that is out of range stops the run."""

    length: int
    cost = 3

    def __call__(self, b: Builder, index: Instruction) -> Instruction:
        index = b.op("select", b.op("lt", index, 0), b.op("add", index, self.length), index)
        b.guard(b.op("below", index, self.length), Reason("an index is out of range"))
        return index


@dataclass(frozen=True)
class Running:
    """The cumulative sum or product along the last axis of a loop nest."""

    name: str
    dtype: DType
    cost = 4

    def __call__(self, b: Builder, x: Element) -> Element:
        totals = [b.effect("scan", [part], self.name, part.type) for part in elements.parts(x)]
        return elements.convert(b, Complex(*totals) if totals[1:] else totals[0], self.dtype)


@dataclass(frozen=True)
class OfMatrix:
    """Computes all results of a function of a small matrix.

    The operands are the matrix's elements in C order, followed by those of any right-hand side.
    """

    method: Callable[..., Sequence[Element]]
    order: int
    cost = 30

    def __call__(self, b: Builder, *xs: Element) -> Sequence[Element]:
        n = self.order
        rows = [list(xs[i * n : (i + 1) * n]) for i in range(n)]
        width = len(xs) // n - n
        right = [list(xs[n * n + i * width : n * n + (i + 1) * width]) for i in range(n)]
        matrix = SmallMatrix(b, rows, np.dtype(np.float64))
        return self.method(matrix, right) if width else self.method(matrix)


@dataclass(frozen=True)
class Item:
    """Selects one of the results of an ``OfMatrix``."""

    position: int
    dtype: DType
    cost = 0

    def __call__(self, b: Builder, results: Any) -> Element:
        return elements.convert(b, results[self.position], self.dtype)
