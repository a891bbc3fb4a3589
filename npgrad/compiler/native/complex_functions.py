"""Functions of complex numbers, written in terms of their real and imaginary parts."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from npgrad.compiler.native.builder import Builder, Operand
from npgrad.compiler.native.program import (
    ZERO_DIVISOR,
    Reason,
)


class Real:
    """A float instruction with Python's arithmetic operators, for writing the formulas below."""

    def __init__(self, b: Builder, x: Operand) -> None:
        self.b, self.x = b, b.constant(x)

    def of(self, name: str, *others: Real | float) -> Real:
        rest = [other.x if isinstance(other, Real) else other for other in others]
        return Real(self.b, self.b.apply(f"np.{name}", self.x, *rest))

    def __add__(self, other: Real | float) -> Real:
        return self.of("add", other)

    def __sub__(self, other: Real | float) -> Real:
        return self.of("subtract", other)

    def __mul__(self, other: Real | float) -> Real:
        return self.of("multiply", other)

    def __truediv__(self, other: Real | float) -> Real:
        return self.of("divide", other)

    def __neg__(self) -> Real:
        return self.of("negative")


_Pair = tuple[Real, Real]
_AT_ZERO = Reason("a complex logarithm, square root or power is taken of 0")


def _times(z: _Pair, w: _Pair) -> _Pair:
    return z[0] * w[0] - z[1] * w[1], z[0] * w[1] + z[1] * w[0]


def _over(z: _Pair, w: _Pair) -> _Pair:
    b = z[0].b
    # The quotient does not depend on the scale, so the scale needs no derivative.
    scale = Real(b, b.op("detach", w[0].of("absolute").of("maximum", w[1].of("absolute")).x))
    b.guard(b.test("np.not_equal", scale.x, 0.0), ZERO_DIVISOR)
    unit = w[0] / scale, -w[1] / scale
    real, imag = _times(z, unit)
    size = w[0] * unit[0] - w[1] * unit[1]
    return real / size, imag / size


def _exp(z: _Pair) -> _Pair:
    size = z[0].of("exp")
    return size * z[1].of("cos"), size * z[1].of("sin")


def _log(z: _Pair) -> _Pair:
    size = z[0].of("hypot", z[1])
    size.b.guard(size.b.test("np.not_equal", size.x, 0.0), _AT_ZERO)
    return size.of("log"), z[1].of("arctan2", z[0])


def _sqrt(z: _Pair) -> _Pair:
    b, (x, y) = z[0].b, z
    is_right = b.test("np.greater_equal", x.x, 0.0)
    sign = Real(b, b.op("select", b.op("lt", b.op("bits", y.x), 0), -1.0, 1.0))
    large = ((x.of("hypot", y) + Real(b, b.op("select", is_right, x.x, (-x).x))) * 0.5).of("sqrt")
    b.guard(b.test("np.not_equal", large.x, 0.0), _AT_ZERO)
    small = y / large * 0.5
    real = b.op("select", is_right, large.x, (small * sign).x)
    return Real(b, real), Real(b, b.op("select", is_right, small.x, (large * sign).x))


def _power(z: _Pair, w: _Pair) -> _Pair:
    b, n = z[0].b, w[0].x.value
    if n is None or w[1].x.value != 0 or not math.isfinite(n) or n % 1 or abs(n) > 16:
        return _exp(_times(w, _log(z)))
    one = total = Real(b, 1.0), Real(b, 0.0)
    for i in range(abs(int(n))):
        total = _times(total, z) if i else z
    return _over(one, total) if n < 0 else total


def _hyperbolic(z: _Pair, first: str, second: str) -> _Pair:
    return z[0].of(first) * z[1].of("cos"), z[0].of(second) * z[1].of("sin")


def _tanh(z: _Pair) -> _Pair:
    """Emit tanh by Kahan's formula. Where ``abs(z.real) > 150``, the result rounds to 1 or -1."""
    tan, size = z[1].of("tan"), z[0].of("minimum", 150.0).of("maximum", -150.0)
    stretch, sinh = tan * tan + 1.0, size.of("sinh")
    below = stretch * sinh * sinh + 1.0
    return stretch * size.of("cosh") * sinh / below, tan / below


def _tan(z: _Pair) -> _Pair:
    real, imag = _tanh((-z[1], z[0]))
    return imag, -real


def _scaled(z: _Pair, factor: float) -> _Pair:
    return z[0] * factor, z[1] * factor


ON_COMPLEX: dict[str, Callable[..., Any]] = {
    "add": lambda z, w: (z[0] + w[0], z[1] + w[1]),
    "subtract": lambda z, w: (z[0] - w[0], z[1] - w[1]),
    "multiply": _times,
    "divide": _over,
    "power": _power,
    "square": lambda z: _times(z, z),
    "reciprocal": lambda z: _over((Real(z[0].b, 1.0), Real(z[0].b, 0.0)), z),
    "negative": lambda z: (-z[0], -z[1]),
    "positive": lambda z: z,
    "conjugate": lambda z: (z[0], -z[1]),
    "exp": _exp,
    "log": _log,
    "exp2": lambda z: _exp(_scaled(z, math.log(2))),
    "log2": lambda z: _scaled(_log(z), 1 / math.log(2)),
    "log10": lambda z: _scaled(_log(z), 1 / math.log(10)),
    "tanh": _tanh,
    "tan": _tan,
    "sqrt": _sqrt,
    "sin": lambda z: (z[0].of("sin") * z[1].of("cosh"), z[0].of("cos") * z[1].of("sinh")),
    "cos": lambda z: (z[0].of("cos") * z[1].of("cosh"), -z[0].of("sin") * z[1].of("sinh")),
    "sinh": lambda z: _hyperbolic(z, "sinh", "cosh"),
    "cosh": lambda z: _hyperbolic(z, "cosh", "sinh"),
    "absolute": lambda z: (z[0].of("hypot", z[1]),),
    "np.angle": lambda z: (z[1].of("arctan2", z[0]),),
    "np.real": lambda z: z[:1],
    "np.imag": lambda z: z[1:],
    "complex": lambda z, w: (z[0] - w[1], w[0] if z[1].x.value == 0 else z[1] + w[0]),
}
