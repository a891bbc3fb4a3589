"""Systems, inverses, determinants and Cholesky factors of small matrices, without loops.

The derivatives are those of the elimination itself. At a singular matrix the run stops.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.compiler.loops import arrays
from npgrad.compiler.loops.arrays import Reader
from npgrad.compiler.loops.reductions import arithmetic
from npgrad.compiler.loops.translation import Translation
from npgrad.compiler.loops.values import Array
from npgrad.compiler.native import elements
from npgrad.compiler.native.elements import Element, NoNativeCode
from npgrad.compiler.native.program import Instruction

MAX_ORDER = 8
Rows = list[list[Element]]


class SmallMatrix:
    """A square matrix as separate values."""

    def __init__(self, t: Translation, a: Array, dtype: np.dtype[Any]) -> None:
        order = a.shape[0].value if a.ndim == 2 else None
        if not order or order > MAX_ORDER or a.shape[1].value != order:
            raise NoNativeCode
        self._t, self._order, self._dtype = t, order, dtype
        self._wide = np.result_type(dtype, a.dtype, float)
        self._rows = self._load(a)

    def _load(self, a: Array) -> Rows:
        b, read = self._t.b, Reader(self._t, a)
        columns = range(a.shape[1].data)
        return [
            [elements.convert(b, read([b.constant(i), b.constant(j)]), self._wide) for j in columns]
            for i in range(self._order)
        ]

    def _stored(self, values: list[Element], shape: tuple[int, ...], dtype: Any = None) -> Array:
        result = arrays.allocate(self._t, dtype or self._dtype, shape)
        for i, x in enumerate(values):
            x = elements.convert(self._t.b, x, result.dtype)
            elements.store(self._t.b, result.buffer, i * result.buffer.width, x)
        return result

    def _op(self, name: str, *xs: Element) -> Element:
        return arithmetic(self._t, name, self._wide, *xs)

    def _size(self, x: Element) -> Instruction:
        b = self._t.b
        sizes = [b.apply("np.absolute", part) for part in elements.parts(x)]
        return sizes[0] if len(sizes) == 1 else b.apply("np.add", *sizes)

    def _constant(self, value: float) -> Element:
        return elements.convert(self._t.b, self._t.b.constant(value), self._wide)

    def _eliminate(self, rows: Rows) -> Element:
        """Make the rows upper triangular, with partial pivoting. Gives the sign of the swaps."""
        b, sign = self._t.b, self._constant(1.0)
        for k in range(self._order):
            for i in range(k + 1, self._order):
                swaps = b.test("np.greater", self._size(rows[i][k]), self._size(rows[k][k]))
                for j in range(k, len(rows[k])):
                    x, y = rows[k][j], rows[i][j]
                    rows[k][j], rows[i][j] = (
                        elements.select(b, swaps, y, x),
                        elements.select(b, swaps, x, y),
                    )
                sign = elements.select(b, swaps, self._op("negative", sign), sign)
            self._t.guard(b.test("np.greater", self._size(rows[k][k]), 0.0), "a matrix is singular")
            for row in rows[k + 1 :]:
                factor = self._op("divide", row[k], rows[k][k])
                for j in range(k + 1, len(row)):
                    row[j] = self._op("subtract", row[j], self._op("multiply", factor, rows[k][j]))
        return sign

    def _solved(self, right: Rows) -> list[Element]:
        n, rows = self._order, [p + q for p, q in zip(self._rows, right, strict=True)]
        self._eliminate(rows)
        for k in reversed(range(n)):
            for j in range(n, len(rows[k])):
                for i in range(k + 1, n):
                    rows[k][j] = self._op(
                        "subtract", rows[k][j], self._op("multiply", rows[k][i], rows[i][j])
                    )
                rows[k][j] = self._op("divide", rows[k][j], rows[k][k])
        return [x for row in rows for x in row[n:]]

    def solve(self, right: Array) -> Array:
        shape = tuple(n.value for n in right.shape)
        if right.ndim > 2 or None in shape or shape[0] != self._order or shape[-1] > 2 * MAX_ORDER:
            raise NoNativeCode
        columns = (
            right
            if right.ndim == 2
            else arrays.reshape(self._t, right, [*right.shape, self._t.b.constant(1)])
        )
        return self._stored(self._solved(self._load(columns)), shape)

    def inverse(self) -> Array:
        order = range(self._order)
        identity = [[self._constant(float(i == j)) for j in order] for i in order]
        return self._stored(self._solved(identity), (self._order,) * 2)

    def _pivots(self) -> tuple[Element, list[Element]]:
        sign = self._eliminate(self._rows)
        return sign, [row[k] for k, row in enumerate(self._rows)]

    def determinant(self) -> Array:
        if self._order == 2:  # This one also holds at a singular matrix.
            (p, q), (r, s) = self._rows
            return self._stored(
                [self._op("subtract", self._op("multiply", p, s), self._op("multiply", q, r))], ()
            )
        total, pivots = self._pivots()
        for pivot in pivots:
            total = self._op("multiply", total, pivot)
        return self._stored([total], ())

    def signed_log_determinant(self) -> list[Array]:
        if self._wide.kind == "c":
            raise NoNativeCode
        b, (sign, pivots), total = self._t.b, self._pivots(), self._constant(-0.0)
        for pivot in pivots:
            sign = self._op("multiply", sign, b.apply("np.sign", *elements.parts(pivot)))
            total = self._op("add", total, self._op("log", self._size(pivot)))
        return [self._stored([sign], ()), self._stored([total], ())]

    def cholesky(self) -> Array:
        if self._wide.kind == "c":
            raise NoNativeCode
        b, rows, n = self._t.b, self._rows, self._order
        lower = [[self._constant(0.0)] * n for _ in rows]
        for i in range(n):
            for j in range(i + 1):
                rest = rows[i][j]
                for k in range(j):
                    rest = self._op(
                        "subtract", rest, self._op("multiply", lower[i][k], lower[j][k])
                    )
                if i == j:
                    is_positive = b.test("np.greater", *elements.parts(rest), 0.0)
                    self._t.guard(is_positive, "a matrix is not positive definite")
                lower[i][j] = (
                    self._op("sqrt", rest) if i == j else self._op("divide", rest, lower[j][j])
                )
        return self._stored([x for row in lower for x in row], (n, n))
