"""Inline vector code for ``exp``, ``expm1``, ``log``, ``log1p``, ``tanh``, ``sin`` and ``cos``.

``ULP`` has each function's error bound in units in the last place, which holds in float64 and in
float32. The functions give the C library's results for NaN, inf and signed zeros. Like that
library, they set the processor's flags for overflow, division by zero and invalid operations.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import cache
from typing import NamedTuple

from npgrad.compiler.native.llvm_text import Operand, Text

ULP = {"exp": 2, "expm1": 3, "log": 2, "log1p": 2, "tanh": 3, "sin": 3, "cos": 3}
_LN2 = Fraction("0.69314718055994530941723212145817656807550013436025525412068")
_HALF_PI = Fraction("1.57079632679489661923132169163975144209858469968755291048747")
_MAX_ANGLE = 2.0**20  # Beyond this angle, the multiples of the pieces of pi / 2 are not exact.


class _Format(NamedTuple):
    integer: str  # The integer type of the same width.
    fraction_bits: int
    bias: int
    exp_terms: int
    log_terms: int


_FORMATS = {"double": _Format("i64", 52, 1023, 10, 7), "float": _Format("i32", 23, 127, 5, 3)}


def _pieces(number: Fraction, bits: int, count: int) -> list[float]:
    """Split a number into ``count`` floats that add up to it, for argument reduction.

    All but the last have few significant bits, so their integer multiples are exact.
    """
    pieces = []
    for i in range(1, count):
        pieces.append(Fraction(math.floor(number * 2 ** (bits * i)), 2 ** (bits * i)))
        number -= pieces[-1]
    return [*map(float, pieces), float(number)]


def _economised(series: Sequence[Fraction], low: float, high: float, terms: int) -> list[float]:
    """Shorten a power series to ``terms`` coefficients, with nearly minimax error on an interval.

    This is Chebyshev economisation: each step subtracts a multiple of a Chebyshev polynomial.
    """
    middle, radius = (Fraction(high) + Fraction(low)) / 2, (Fraction(high) - Fraction(low)) / 2
    chebyshev, zero = [[Fraction(1)], [-middle / radius, 1 / radius]], Fraction(0)
    while len(chebyshev) < len(series):
        before, last = chebyshev[-2:]
        triples = zip([zero, *last], [*last, zero], [*before, zero, zero], strict=True)
        chebyshev.append([2 * (a - middle * b) / radius - c for a, b, c in triples])
    while len(series) > terms:
        highest = chebyshev[len(series) - 1]
        scale = series[-1] / highest[-1]
        series = [a - scale * b for a, b in zip(series[:-1], highest, strict=False)]
    return list(map(float, series))


@cache
def _exp_series(terms: int) -> list[float]:
    """Return the coefficients of ``(exp(r) - 1 - r) / r**2``, for ``abs(r) <= log(2) / 2``."""
    series = [Fraction(1, math.factorial(n + 2)) for n in range(terms + 4)]
    return _economised(series, -0.34765625, 0.34765625, terms)


@cache
def _log_series(terms: int) -> list[float]:
    """Return the coefficients of ``(2 * arctanh(s) - 2 * s) / s**3`` as a polynomial in ``s**2``.

    They are valid for ``abs(s) <= 3 - 2 * sqrt(2)``.
    """
    return _economised([Fraction(2, 2 * n + 3) for n in range(terms + 4)], 0, 0.029541015625, terms)


@cache
def _trig_series(first: int) -> list[float]:
    """Return the coefficients of the sine or cosine from the power ``first`` on.

    They form a polynomial in ``r**2``, which is valid for ``abs(r) <= pi / 4``.
    """
    series = [Fraction((-1) ** (n + 1), math.factorial(2 * n + first)) for n in range(10)]
    return _economised(series, 0, 0.6171875, 7)


class _Functions:
    def __init__(self, text: Text) -> None:
        self._text, self._format = text, _FORMATS[text.real]
        self.op, self.select, self.call = text.binary, text.select, text.intrinsic
        bits = self._format.fraction_bits
        # Adding the rounder rounds a float to an integer, which lands in the low bits of the sum.
        self._rounder = 1.5 * 2.0**bits
        self._ln2 = _pieces(_LN2, bits * 5 // 8, 2)
        self._overflows = math.ceil((self._format.bias + 1) * math.log(2))  # Here exp overflows.

    def fma(self, x: Operand, y: Operand, z: Operand) -> str:
        return self.call("fmuladd", x, y, z)

    def on_bits(self, x: str, *steps: tuple[str, int]) -> str:
        """Apply integer operations to the bits of a float, and return the result as a float."""
        integer = self._format.integer
        bits = self._text.cast("bitcast", x, "f", integer)
        for op, constant in steps:
            bits = self.op(op, bits, constant, integer)
        return self._text.cast("bitcast", bits, integer, "f")

    def polynomial(self, x: str, coefficients: Sequence[float]) -> str:
        """Evaluate a polynomial whose coefficients start with the lowest power.

        The even and the odd terms are summed separately, so that the processor can overlap them.
        """
        square, halves = self.op("fmul", x, x), []
        for part in coefficients[1::2], coefficients[::2]:
            total: Operand = part[-1]
            for coefficient in part[-2::-1]:
                total = self.fma(total, square, coefficient)
            halves.append(total)
        return self.fma(halves[0], x, halves[1])

    def at_most(self, x: str, limit: float) -> str:
        """Return the minimum of ``x`` and ``limit``. NaN stays NaN."""
        return self.select(self.op("fcmp ogt", x, limit), limit, x)

    def power_of_two(self, rounded: str, shift: int = 0) -> str:
        """Return ``2**(k + shift)``, where ``rounded`` is ``k`` plus the rounder."""
        form = self._format
        return self.on_bits(rounded, ("add", form.bias + shift), ("shl", form.fraction_bits))

    def reduced(self, x: str) -> tuple[str, str]:
        """Return ``k`` plus the rounder, and ``q``, such that ``exp(x) = 2**k * (1 + q)``."""
        rounded = self.fma(x, 1 / math.log(2), self._rounder)
        k = self.op("fsub", rounded, self._rounder)
        r = self.fma(k, -self._ln2[1], self.fma(k, -self._ln2[0], x))
        terms = _exp_series(self._format.exp_terms)
        return rounded, self.fma(self.op("fmul", r, r), self.polynomial(r, terms), r)

    def exp(self, x: str) -> str:
        form = self._format
        # A product that underflows is slow on many processors, and masks make such results common.
        vanishes = self.op("fcmp olt", x, -(form.bias + form.fraction_bits + 1) * math.log(2))
        rounded, q = self.reduced(self.select(vanishes, 0.0, self.at_most(x, self._overflows)))
        # The scale is applied in two factors, since 2**k alone may overflow or be subnormal.
        half = self.fma(self.op("fsub", rounded, self._rounder), 0.5, self._rounder)
        rest = self.op("fadd", self.op("fsub", rounded, half), self._rounder)
        scale = self.power_of_two(half)
        value = self.op("fmul", self.fma(q, scale, scale), self.power_of_two(rest))
        return self.select(vanishes, 0.0, value)

    def expm1(self, x: str) -> str:
        bounded = self.select(
            self.op("fcmp olt", x, -40.0), -40.0, self.at_most(x, self._overflows)
        )
        rounded, q = self.reduced(bounded)
        half = self.power_of_two(rounded, -1)  # 2**k itself may overflow.
        value = self.op("fmul", self.fma(half, q, self.op("fsub", half, 0.5)), 2.0)
        is_small = self.op("fcmp oeq", rounded, self._rounder)
        return self.call("copysign", self.select(is_small, q, value), x)

    def tanh(self, x: str) -> str:
        rounded, q = self.reduced(self.op("fmul", self.at_most(self.call("fabs", x), 20.0), 2.0))
        scale = self.power_of_two(rounded)
        expm1 = self.fma(scale, q, self.op("fsub", scale, 1.0))
        return self.call("copysign", self.op("fdiv", expm1, self.op("fadd", expm1, 2.0)), x)

    def log(self, x: str, lost: str | None = None) -> str:
        """Return ``log(x)``, or ``log(x + lost)`` if ``lost`` is the rounding error of ``x``.

        With ``lost``, a positive ``x`` has to be at least 2**-53.
        """
        bits, bias, terms = self._format.fraction_bits, self._format.bias, self._format.log_terms
        one, root_half = bias << bits, ((bias - 1) << bits) + int((2**0.5 - 1) * 2**bits)
        normal, shift = self.call("fabs", x), ("add", one - root_half)
        offset: Operand = 2.0**bits + bias
        if lost is None:
            is_subnormal = self.op("fcmp olt", x, 2.0 ** (1 - bias))
            normal = self.op("fmul", normal, self.select(is_subnormal, 2.0**bits, 1.0))
            offset = self.select(is_subnormal, 2.0**bits + bias + bits, offset)
        # x = 2**k * (1 + f), where 1 + f is between sqrt(1/2) and sqrt(2).
        biased = self.on_bits(normal, shift, ("lshr", bits), ("or", (bias + bits) << bits))
        k = self.op("fsub", biased, offset)
        f = self.op(
            "fsub", self.on_bits(normal, shift, ("and", 2**bits - 1), ("add", root_half)), 1.0
        )
        if lost is not None:
            inverse = self.power_of_two(self.op("fsub", self._rounder, self.at_most(k, bits + 8)))
            f = self.fma(lost, inverse, f)
        # The same division gives -1 / 0 at x = 0 and 0 / 0 below, and so sets the flags.
        is_inside = self.op("fcmp ugt", x, 0.0)
        above = self.select(is_inside, f, self.select(self.op("fcmp oeq", x, 0.0), -1.0, 0.0))
        quotient = self.op("fdiv", above, self.select(is_inside, self.op("fadd", f, 2.0), 0.0))
        # log(1 + f) = 2 * arctanh(s) = f - s * (f - z * series).
        s = self.select(is_inside, quotient, 0.0)
        z = self.op("fmul", s, s)
        tail = self.op("fmul", z, self.polynomial(z, _log_series(terms)))
        small = self.fma(s, self.op("fsub", tail, f), self.op("fmul", k, self._ln2[1]))
        value = self.fma(k, self._ln2[0], self.op("fadd", f, small))
        value = self.select(self.op("fcmp ueq", x, math.inf), x, value)
        return self.select(is_inside, value, quotient)

    def log1p(self, x: str) -> str:
        small = self.select(self.op("fcmp olt", self.call("fabs", x), 2.0**60), x, 0.0)
        lost = self.op("fsub", small, self.op("fsub", self.op("fadd", small, 1.0), 1.0))
        return self.select(self.op("fcmp oeq", x, 0.0), x, self.log(self.op("fadd", x, 1.0), lost))

    def sin(self, x: str) -> str:
        return self.select(self.op("fcmp oeq", x, 0.0), x, self._shifted_sine("sin", x, 0))

    def cos(self, x: str) -> str:
        return self._shifted_sine("cos", x, 1)

    def _shifted_sine(self, name: str, x: str, quarters: int) -> str:
        """Return ``sin(x + quarters * pi / 2)``. For large ``x``, call the C function ``name``."""
        text = self._text
        if text.real == "float":  # Argument reduction needs double precision.
            wide = text.cast("fpext", x, "f", "double")
            text.real = "double"
            value = _Functions(text)._shifted_sine(name, wide, quarters)
            text.real = "float"
            return text.cast("fptrunc", value, "double", "f")
        is_moderate = self.op("fcmp olt", self.call("fabs", x), _MAX_ANGLE)
        r = self.select(is_moderate, x, 0.0)
        rounded = self.fma(r, 2 / math.pi, self._rounder)
        k = self.op("fsub", rounded, self._rounder)
        for piece in _pieces(_HALF_PI, 32, 4):
            r = self.fma(k, -piece, r)
        z = self.op("fmul", r, r)
        odd, even = (self.polynomial(z, _trig_series(first)) for first in (3, 2))
        sine, cosine = self.fma(self.op("fmul", r, z), odd, r), self.fma(z, even, 1.0)
        quarter = self.op("add", text.cast("bitcast", rounded, "f", "i"), quarters, "i")
        is_odd, is_behind = (
            self.op("icmp ne", self.op("and", quarter, n, "i"), 0, "i") for n in (1, 2)
        )
        value = self.select(is_odd, cosine, sine)
        value = self.select(is_behind, text.emit(f"fneg {text.type('f')} {value}"), value)
        return text.either(is_moderate, value, lambda: text.from_libm(name, x))


def emit(text: Text, function: str, x: str) -> str:
    return str(getattr(_Functions(text), function)(x))
