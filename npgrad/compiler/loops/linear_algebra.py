"""Applies the native linear algebra for small matrices to the arrays of a loop."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.compiler.loops import arrays
from npgrad.compiler.loops.arrays import Reader
from npgrad.compiler.loops.translation import Translation
from npgrad.compiler.loops.values import Array
from npgrad.compiler.native import elements
from npgrad.compiler.native.elements import Element, NoNativeCode
from npgrad.compiler.native.small_matrices import Rows, SmallMatrix

MAX_ORDER = 8


class SquareArray:
    def __init__(self, t: Translation, a: Array, dtype: np.dtype[Any]) -> None:
        order = a.shape[0].value if a.ndim == 2 else None
        if not order or order > MAX_ORDER or a.shape[1].value != order:
            raise NoNativeCode
        self._t, self._order, self._dtype = t, order, dtype
        self._wide = np.result_type(dtype, a.dtype, float)
        self._matrix = SmallMatrix(t.b, self._load(a), self._wide)

    def _load(self, a: Array) -> Rows:
        b, read = self._t.b, Reader(self._t, a)
        columns = range(a.shape[1].data)
        return [
            [elements.convert(b, read([b.constant(i), b.constant(j)]), self._wide) for j in columns]
            for i in range(self._order)
        ]

    def _stored(self, values: list[Element], shape: tuple[int, ...]) -> Array:
        result = arrays.allocate(self._t, self._dtype, shape)
        for i, x in enumerate(values):
            x = elements.convert(self._t.b, x, result.dtype)
            elements.store(self._t.b, result.buffer, i * result.buffer.width, x)
        return result

    def solve(self, right: Array) -> Array:
        shape = tuple(n.value for n in right.shape)
        if right.ndim > 2 or None in shape or shape[0] != self._order or shape[-1] > 2 * MAX_ORDER:
            raise NoNativeCode
        if right.ndim == 1:
            right = arrays.reshape(self._t, right, [*right.shape, self._t.b.constant(1)])
        return self._stored(self._matrix.solve(self._load(right)), shape)

    def inverse(self) -> Array:
        return self._stored(self._matrix.inverse(), (self._order,) * 2)

    def determinant(self) -> Array:
        return self._stored(self._matrix.determinant(), ())

    def signed_log_determinant(self) -> list[Array]:
        return [self._stored([x], ()) for x in self._matrix.signed_log_determinant()]

    def cholesky(self) -> Array:
        return self._stored(self._matrix.cholesky(), (self._order,) * 2)
