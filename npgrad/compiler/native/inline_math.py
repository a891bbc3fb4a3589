"""``exp``, ``log`` and ``tanh`` without a call or a branch, so that LLVM can vectorise a kernel.

Each is within 3 units in the last place, and sets the processor's flags as the C library does.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from npgrad.compiler.native.llvm_values import ValueWriter

Operand = str | float
_ROUNDER = 1.5 * 2.0**52  # Adding it rounds to an integer, which is then in the low bits.
_LN2_HIGH = math.ldexp(math.floor(math.ldexp(math.log(2), 32)), -32)  # Its multiples are exact.
_LN2_LOW = 1.9082149292705877e-10
_BITS_OF_ONE, _BITS_OF_ROOT_HALF = 0x3FF << 52, 0x3FE6A09E667F3BCD


class _Floats:
    def __init__(self, writer: ValueWriter, name: Callable[[Operand], str]) -> None:
        self._w, self._name = writer, name

    def op(self, op: str, x: Operand, y: Operand) -> str:
        return self._w.emit(f"{op} double {self._name(x)}, {self._name(y)}")

    def call(self, intrinsic: str, *xs: Operand) -> str:
        typed = [(self._name(x), "double") for x in xs]
        return self._w.call("double", f"llvm.{intrinsic}.f64", *typed)

    def select(self, condition: str, x: Operand, y: Operand) -> str:
        return self._w.emit(
            f"select i1 {condition}, double {self._name(x)}, double {self._name(y)}"
        )

    def on_bits(self, x: str, *steps: tuple[str, int]) -> str:
        """Integer operations on the bits of a float, whose result is taken as a float again."""
        bits = self._w.emit(f"bitcast double {x} to i64")
        for op, constant in steps:
            bits = self._w.emit(f"{op} i64 {bits}, {constant}")
        return self._w.emit(f"bitcast i64 {bits} to double")

    def polynomial(self, x: str, coefficients: Sequence[float]) -> str:
        """From the lowest coefficient up. Even and odd terms are summed side by side."""
        square, halves = self.op("fmul", x, x), []
        for part in coefficients[1::2], coefficients[::2]:
            total: Operand = part[-1]
            for coefficient in part[-2::-1]:
                total = self.call("fmuladd", total, square, coefficient)
            halves.append(total)
        return self.call("fmuladd", halves[0], x, halves[1])

    def at_most(self, x: str, limit: float) -> str:
        """NaN stays NaN."""
        return self.select(self.op("fcmp ogt", x, limit), limit, x)

    def power_of_two(self, rounded: str) -> str:
        """For an exponent to which ``_ROUNDER`` has been added."""
        return self.on_bits(rounded, ("add", 1023), ("shl", 52))

    def reduced(self, x: str) -> tuple[str, str]:
        """``k + _ROUNDER`` and ``q``, where ``exp(x) = 2**k * (1 + q)``."""
        rounded = self.call("fmuladd", x, 1 / math.log(2), _ROUNDER)
        k = self.op("fsub", rounded, _ROUNDER)
        r = self.call("fmuladd", k, -_LN2_LOW, self.call("fmuladd", k, -_LN2_HIGH, x))
        series = self.polynomial(r, [1 / math.factorial(n) for n in range(2, 14)])
        return rounded, self.call("fmuladd", self.op("fmul", r, r), series, r)

    def exp(self, x: str) -> str:
        x = self.at_most(self.select(self.op("fcmp olt", x, -746.0), -746.0, x), 710.0)
        rounded, q = self.reduced(x)
        # Two factors, since 2**k alone may overflow or be subnormal.
        half = self.call("fmuladd", self.op("fsub", rounded, _ROUNDER), 0.5, _ROUNDER)
        rest = self.op("fadd", self.op("fsub", rounded, half), _ROUNDER)
        first = self.op("fmul", self.op("fadd", q, 1.0), self.power_of_two(half))
        return self.op("fmul", first, self.power_of_two(rest))

    def tanh(self, x: str) -> str:
        rounded, q = self.reduced(self.op("fmul", self.at_most(self.call("fabs", x), 20.0), 2.0))
        scale = self.power_of_two(rounded)
        expm1 = self.call("fmuladd", scale, q, self.op("fsub", scale, 1.0))
        return self.call("copysign", self.op("fdiv", expm1, self.op("fadd", expm1, 2.0)), x)

    def log(self, x: str) -> str:
        is_subnormal, shift = self.op("fcmp olt", x, 2.0**-1022), _BITS_OF_ONE - _BITS_OF_ROOT_HALF
        normal = self.op("fmul", self.call("fabs", x), self.select(is_subnormal, 2.0**54, 1.0))
        # x = 2**k * m, where m is between the roots of 1/2 and 2.
        biased = self.on_bits(normal, ("add", shift), ("lshr", 52), ("or", 0x433 << 52))
        k = self.op("fsub", biased, self.select(is_subnormal, 2.0**52 + 1077, 2.0**52 + 1023))
        m = self.on_bits(normal, ("add", shift), ("and", 2**52 - 1), ("add", _BITS_OF_ROOT_HALF))
        # log(1 + f) = 2 * arctanh(s) = f - s * (f - z * series).
        f = self.op("fsub", m, 1.0)
        s = self.op("fdiv", f, self.op("fadd", f, 2.0))
        z = self.op("fmul", s, s)
        tail = self.op("fmul", z, self.polynomial(z, [2 / (2 * n + 3) for n in range(10)]))
        small = self.call("fmuladd", s, self.op("fsub", tail, f), self.op("fmul", k, _LN2_LOW))
        value = self.call("fmuladd", k, _LN2_HIGH, self.op("fadd", f, small))
        # The root is NaN below 0. At 0 this divides -1 by 0.
        is_positive = self.op("fcmp ogt", x, 0.0)
        root = self.call("sqrt", self.select(is_positive, 1.0, x))
        special = self.op("fdiv", -1.0, self.call("fabs", root))
        return self.select(
            is_positive, self.select(self.op("fcmp oeq", x, math.inf), x, value), special
        )


FUNCTIONS = frozenset({"exp", "log", "tanh"})


def emit(writer: ValueWriter, literal: Callable[[float], str], function: str, x: str) -> str:
    floats = _Floats(writer, lambda y: y if isinstance(y, str) else literal(y))
    return str(getattr(floats, function)(x))
