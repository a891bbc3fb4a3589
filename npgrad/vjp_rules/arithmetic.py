"""Rules for Python's operators and the ufuncs behind them."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from npgrad.autodiff.masked_pass import kink
from npgrad.core.registry import register
from npgrad.core.values import PYTHON_NUMBERS
from npgrad.dispatch import Op
from npgrad.numpy_api.define import composite, elementwise
from npgrad.numpy_api.rule_support import may_need_derivative
from npgrad.vjp_rules.slopes import hypot_slope, with_rules


def _operator(fn: Any, op: Op) -> None:
    """Register an operator with the rules of its ufunc, but computed by the operator itself.

    On scalars that is ten times as fast, and it raises the same errors as in the plain program.
    """
    register(
        fn,
        "constant" if op.constant else "primitive",
        op.computed_by(f"operator.{fn.__name__}", fn),
    )


def power_base_vjp(g: Any, x: Any, y: Any) -> Any:
    if type(y) in PYTHON_NUMBERS:
        if y == 2:
            return g * 2 * x
        return g * 0 if y == 0 else g if y == 1 else g * y * np.power(x, y - 1.0)
    # x**0 is constant even at x = 0, where x**-1 is not finite. Replace x only at that point,
    # because the rule may be differentiated with respect to y too.
    return g * y * np.power(np.where((x == 0) & (y == 0), 1, x), y - 1.0)


def _log_of_base(x: Any, y: Any, power: Any, above: int = 0) -> Any:
    # At 0, x**(y - above) * log(x) is 0 for all y > above.
    base = np.where((x == 0) & (np.real(y) > above), 1, x)
    return np.log(base.astype(np.result_type(power, 1.0), copy=False))


# The derivative of x**y with respect to y, given ``power = x**y``. It has its own rules, because
# the power may underflow where the second derivative does not.
exponent_slope = with_rules(
    lambda x, y, power: power * _log_of_base(x, y, power),
    lambda g, x, y, z: g * (np.power(x, y - 1.0) * (1 + y * _log_of_base(x, y, z, above=1))),
    lambda g, x, y, z, out: g * (out * _log_of_base(x, y, z)),
    None,
)


def _absolute_vjp(g: Any, x: Any) -> Any:
    if not np.iscomplexobj(x):
        return g * kink(np.sign(x), lambda: x == 0, x)
    real, imag, radius = np.real(x), np.imag(x), np.absolute(x)
    if may_need_derivative(x):  # Differentiating the quotient below would cancel along the radius.
        return g * (hypot_slope(real, imag, radius) - 1j * hypot_slope(imag, real, radius))
    return g * (np.conjugate(x) / np.where(x == 0, 1, radius))


_POWER = power_base_vjp, lambda g, x, y, out: g * exponent_slope(x, y, out)
_operator(operator.add, elementwise(np.add, lambda g: g, lambda g: g, formula="x + y", linear=True))
_operator(
    operator.sub, elementwise(np.subtract, lambda g: g, lambda g: -g, formula="x - y", linear=True)
)
_operator(
    operator.mul, elementwise(np.multiply, lambda g, y: g * y, lambda g, x: g * x, formula="x * y")
)
_operator(
    operator.truediv,
    elementwise(np.divide, lambda g, y: g / y, lambda g, out, y: -g * out / y, formula="x / y"),
)
_operator(operator.floordiv, elementwise(np.floor_divide))
_operator(
    operator.mod,
    elementwise(np.remainder, lambda g: g, lambda g, x, y: -g * np.floor_divide(x, y)),
)
_operator(operator.pow, elementwise(np.power, *_POWER, formula="pow(x, y)"))
_operator(operator.neg, elementwise(np.negative, lambda g: -g, formula="-x", linear=True))
_operator(operator.pos, elementwise(np.positive, lambda g: g, formula="x", linear=True))
_operator(operator.abs, elementwise(np.absolute, _absolute_vjp, formula="abs(x)"))
elementwise(np.fabs, _absolute_vjp, formula="abs(x)")
elementwise(np.float_power, *_POWER)
elementwise(np.conjugate, lambda g: np.conjugate(g), formula="x", linear=True)
elementwise(np.fmod, lambda g: g, lambda g, x, y, out: -g * np.rint((x - out) / y))

_operator(operator.lt, elementwise(np.less, formula="x < y", kinds="fbi"))
_operator(operator.le, elementwise(np.less_equal, formula="x <= y", kinds="fbi"))
_operator(operator.gt, elementwise(np.greater, formula="x > y", kinds="fbi"))
_operator(operator.ge, elementwise(np.greater_equal, formula="x >= y", kinds="fbi"))
_operator(operator.eq, elementwise(np.equal, formula="x == y", kinds="fbi"))
_operator(operator.ne, elementwise(np.not_equal, formula="x != y", kinds="fbi"))
_operator(operator.and_, elementwise(np.bitwise_and, formula="x and y", kinds="b"))
_operator(operator.or_, elementwise(np.bitwise_or, formula="x or y", kinds="b"))
_operator(operator.xor, elementwise(np.bitwise_xor, formula="x != y", kinds="b"))
_operator(operator.invert, elementwise(np.invert, formula="not x", kinds="b"))
_operator(operator.lshift, elementwise(np.left_shift))
_operator(operator.rshift, elementwise(np.right_shift))


@composite(np.divmod)
def divmod_(x: Any, y: Any) -> tuple[Any, Any]:
    return np.floor_divide(x, y), np.remainder(x, y)
