"""Jets, or hyper-dual numbers, which carry one mixed derivative through code on plain arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np


@cache
def _disjoint(count: int) -> list[tuple[int, int]]:
    """Return the pairs of parts whose product is not 0, sorted by the part that it adds to."""
    pairs = [(i, j) for i in range(1, count) for j in range(count) if not i & j]
    return sorted(pairs, key=sum)


class Jet:
    """A vector of polynomials in some infinitesimals, each of which has the square 0.

    ``parts[k]`` multiplies the infinitesimals whose bits are set in ``k``. So the first part is the
    value, and the last is the derivative in all of them.
    """

    __slots__ = ("parts",)
    __array_ufunc__ = None

    def __init__(self, parts: Any) -> None:
        self.parts = parts

    @property
    def value(self) -> Any:
        return self.parts[0]

    @property
    def order(self) -> int:
        return len(self.parts).bit_length() - 1

    def constant(self, value: Any) -> Jet:
        """Return a jet of the same shape that has this value and no derivatives."""
        return Jet(np.zeros(self.parts.shape)) + value

    def __getitem__(self, index: Any) -> Jet:
        return Jet(self.parts[:, index])

    def __abs__(self) -> Jet:
        return Jet(np.abs(self.parts))

    def __neg__(self) -> Jet:
        return Jet(-self.parts)

    def __add__(self, other: Any) -> Jet:
        if isinstance(other, Jet):
            return Jet(self.parts + other.parts)
        parts = self.parts.astype(np.result_type(self.parts, other))
        parts[0] += other
        return Jet(parts)

    def __sub__(self, other: Any) -> Jet:
        return self + -other

    def __rsub__(self, other: Any) -> Jet:
        return -self + other

    def __mul__(self, other: Any) -> Jet:
        if not isinstance(other, Jet):
            return Jet(self.parts * other)
        x, y = self.parts, other.parts
        product = x[0] * y
        for i, j in _disjoint(len(x)):
            product[i + j] += x[i] * y[j]
        return Jet(product)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Any) -> Jet:
        if not isinstance(other, Jet):
            return Jet(self.parts / other)
        y = other.parts
        quotient = self.parts / y[0]
        for i, j in _disjoint(len(y)):
            quotient[i + j] -= y[i] / y[0] * quotient[j]
        return Jet(quotient)

    def mapped(self, derivatives: Sequence[Any]) -> Jet:
        """Apply a function to this jet, given its derivatives of orders 0 to ``order``."""
        change, total = Jet(self.parts) - self.value, self.constant(0.0)
        for k in range(self.order, 0, -1):
            total = (total + derivatives[k] / math.factorial(k)) * change
        return total + derivatives[0]


class Parameter(Jet):
    """A real jet whose sums keep their rounding error, as a ``tail`` of the value.

    Next to a pole, the rounding error of a sum such as ``c - a`` would be large compared with the
    distance to the pole.
    """

    __slots__ = ("tail",)

    def __init__(self, parts: Any, tail: Any) -> None:
        self.parts, self.tail = parts, tail

    def __getitem__(self, index: Any) -> Parameter:
        return Parameter(self.parts[:, index], self.tail[index])

    def __neg__(self) -> Parameter:
        return Parameter(-self.parts, -self.tail)

    def __add__(self, other: Any) -> Jet:
        total = super().__add__(other)
        if type(other) is Jet or np.iscomplexobj(total.parts):
            return total
        value, tail = (other.value, other.tail) if type(other) is Parameter else (other, 0.0)
        rounded = total.value.copy()
        tail = self.tail + tail + _lost(self.value, value, rounded)
        total.parts[0] += tail
        return Parameter(total.parts, _lost(rounded, tail, total.value))

    __radd__ = __add__


def _lost(x: Any, y: Any, total: Any) -> Any:
    """Return the rounding error of ``total = x + y``, by Knuth's two-sum."""
    part = total - x
    return (x - (total - part)) + (y - part)


def variables(values: Sequence[Any], orders: Sequence[int]) -> list[Parameter]:
    """Return a jet for each vector, seeded for the mixed derivative that has these orders."""
    jets, bit = [], 1
    for value, order in zip(values, orders, strict=True):
        parts = np.zeros((2 ** sum(orders), len(value)))
        parts[0] = value
        for _ in range(order):
            parts[bit], bit = 1, 2 * bit
        jets.append(Parameter(parts, np.zeros(len(value))))
    return jets
