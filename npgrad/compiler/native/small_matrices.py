"""Unrolled code for linear systems, inverses, determinants and Cholesky factors of small matrices.

The derivatives are those of the elimination itself. A singular matrix stops the run.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.compiler.native import elements
from npgrad.compiler.native.builder import Builder
from npgrad.compiler.native.elements import Element, NoNativeCode
from npgrad.compiler.native.program import Instruction, Reason
from npgrad.core.primitive import PRIMITIVES

Rows = list[list[Element]]


class SmallMatrix:
    """A square matrix of separate float64 or complex128 values. Results are flat, in C order."""

    def __init__(self, b: Builder, rows: Rows, dtype: np.dtype[Any]) -> None:
        self._b, self._rows, self._order, self._dtype = b, rows, len(rows), dtype

    def _op(self, name: str, *xs: Element) -> Element:
        dtypes = [self._dtype] * len(xs)
        return elements.compute(self._b, PRIMITIVES[f"np.{name}"], {}, xs, dtypes, self._dtype)

    def _minus_product(self, x: Element, y: Element, z: Element) -> Element:
        return self._op("subtract", x, self._op("multiply", y, z))

    def _size(self, x: Element) -> Instruction:
        sizes = [self._b.apply("np.absolute", part) for part in elements.parts(x)]
        return sizes[0] if len(sizes) == 1 else self._b.apply("np.add", *sizes)

    def _constant(self, value: float) -> Element:
        return elements.convert(self._b, self._b.constant(value), self._dtype)

    def _eliminate(self, rows: Rows) -> Element:
        """Make the rows upper triangular by partial pivoting. Return the permutation's sign."""
        b, sign = self._b, self._constant(1.0)
        for k in range(self._order):
            for i in range(k + 1, self._order):
                swaps = b.test("np.greater", self._size(rows[i][k]), self._size(rows[k][k]))
                for j in range(k, len(rows[k])):
                    x, y = rows[k][j], rows[i][j]
                    rows[k][j] = elements.select(b, swaps, y, x)
                    rows[i][j] = elements.select(b, swaps, x, y)
                sign = elements.select(b, swaps, self._op("negative", sign), sign)
            b.guard(
                b.test("np.greater", self._size(rows[k][k]), 0.0), Reason("a matrix is singular")
            )
            for row in rows[k + 1 :]:
                factor = self._op("divide", row[k], rows[k][k])
                for j in range(k + 1, len(row)):
                    row[j] = self._minus_product(row[j], factor, rows[k][j])
        return sign

    def solve(self, right: Rows) -> list[Element]:
        n, rows = self._order, [p + q for p, q in zip(self._rows, right, strict=True)]
        self._eliminate(rows)
        for k in reversed(range(n)):
            for j in range(n, len(rows[k])):
                for i in range(k + 1, n):
                    rows[k][j] = self._minus_product(rows[k][j], rows[k][i], rows[i][j])
                rows[k][j] = self._op("divide", rows[k][j], rows[k][k])
        return [x for row in rows for x in row[n:]]

    def inverse(self) -> list[Element]:
        order = range(self._order)
        return self.solve([[self._constant(float(i == j)) for j in order] for i in order])

    def _pivots(self) -> tuple[Element, list[Element]]:
        sign = self._eliminate(self._rows)
        return sign, [row[k] for k, row in enumerate(self._rows)]

    def determinant(self) -> list[Element]:
        if self._order == 2:  # This formula also works for a singular matrix.
            (p, q), (r, s) = self._rows
            return [self._minus_product(self._op("multiply", p, s), q, r)]
        total, pivots = self._pivots()
        for pivot in pivots:
            total = self._op("multiply", total, pivot)
        return [total]

    def cofactors(self) -> list[Element]:
        """Return the cofactors of a matrix up to 3 x 3, which may be singular."""
        n, rows = self._order, self._rows
        if n < 3:
            sides = [self._op("negative", x) for x in (rows[-1][0], rows[0][-1])]
            return [rows[1][1], *sides, rows[0][0]] if n == 2 else [self._constant(1.0)]
        return [
            self._minus_product(
                self._op("multiply", rows[i - 2][j - 2], rows[i - 1][j - 1]),
                rows[i - 2][j - 1],
                rows[i - 1][j - 2],
            )
            for i in range(3)
            for j in range(3)
        ]

    def signed_log_determinant(self) -> list[Element]:
        if self._dtype.kind == "c":
            raise NoNativeCode
        (sign, pivots), total = self._pivots(), self._constant(-0.0)
        for pivot in pivots:
            sign = self._op("multiply", sign, self._b.apply("np.sign", *elements.parts(pivot)))
            total = self._op("add", total, self._op("log", self._size(pivot)))
        return [sign, total]

    def cholesky(self) -> list[Element]:
        if self._dtype.kind == "c":
            raise NoNativeCode
        b, rows, n = self._b, self._rows, self._order
        lower = [[self._constant(0.0)] * n for _ in rows]
        for i in range(n):
            for j in range(i + 1):
                rest = rows[i][j]
                for k in range(j):
                    rest = self._minus_product(rest, lower[i][k], lower[j][k])
                if i == j:
                    is_positive = b.test("np.greater", *elements.parts(rest), 0.0)
                    b.guard(is_positive, Reason("a matrix is not positive definite"))
                lower[i][j] = (
                    self._op("sqrt", rest) if i == j else self._op("divide", rest, lower[j][j])
                )
        return [x for row in lower for x in row]
