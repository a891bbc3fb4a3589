"""The elementwise functions. They are NumPy's, except in special cases that the standard sets."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from npgrad.array_api._elementwise_docs import docstring
from npgrad.array_api._results import standard


def _named(name: str, fn: Any) -> Any:
    fn.__name__ = fn.__qualname__ = name
    fn.__doc__ = docstring(name)
    return standard(fn)


def _unary(name: str) -> Callable[[Any], Any]:
    func = getattr(np, name)

    def unary(x: Any, /) -> Any:
        return func(x)

    return _named(name, unary)


def _binary(name: str) -> Callable[[Any, Any], Any]:
    func = getattr(np, name)

    def binary(x1: Any, x2: Any, /) -> Any:
        return func(x1, x2)

    return _named(name, binary)


abs = _unary("abs")
acos = _unary("acos")
acosh = _unary("acosh")
asin = _unary("asin")
asinh = _unary("asinh")
atan = _unary("atan")
atanh = _unary("atanh")
bitwise_invert = _unary("bitwise_invert")
ceil = _unary("ceil")
conj = _unary("conj")
cos = _unary("cos")
cosh = _unary("cosh")
exp = _unary("exp")
floor = _unary("floor")
imag = _unary("imag")
isfinite = _unary("isfinite")
isinf = _unary("isinf")
isnan = _unary("isnan")
log = _unary("log")
log1p = _unary("log1p")
log2 = _unary("log2")
log10 = _unary("log10")
logical_not = _unary("logical_not")
negative = _unary("negative")
positive = _unary("positive")
real = _unary("real")
reciprocal = _unary("reciprocal")
round = _unary("round")
sign = _unary("sign")
signbit = _unary("signbit")
sin = _unary("sin")
sinh = _unary("sinh")
sqrt = _unary("sqrt")
square = _unary("square")
tan = _unary("tan")
trunc = _unary("trunc")

add = _binary("add")
atan2 = _binary("atan2")
bitwise_and = _binary("bitwise_and")
bitwise_left_shift = _binary("bitwise_left_shift")
bitwise_or = _binary("bitwise_or")
bitwise_right_shift = _binary("bitwise_right_shift")
bitwise_xor = _binary("bitwise_xor")
copysign = _binary("copysign")
divide = _binary("divide")
equal = _binary("equal")
greater = _binary("greater")
greater_equal = _binary("greater_equal")
hypot = _binary("hypot")
less = _binary("less")
less_equal = _binary("less_equal")
logaddexp = _binary("logaddexp")
logical_and = _binary("logical_and")
logical_or = _binary("logical_or")
logical_xor = _binary("logical_xor")
maximum = _binary("maximum")
minimum = _binary("minimum")
multiply = _binary("multiply")
nextafter = _binary("nextafter")
not_equal = _binary("not_equal")
pow = _binary("pow")
remainder = _binary("remainder")
subtract = _binary("subtract")


@standard
def clip(x: Any, /, min: Any = None, max: Any = None) -> Any:
    """Move each element that lies outside a range to the nearer end of the range.

    Unlike `numpy.clip`, this keeps the precision of `x` when a bound has a wider type.

    Parameters
    ----------
    x : Array or ndarray
        The input array.
    min : array or scalar, optional
        The lower bound. By default there is none.
    max : array or scalar, optional
        The upper bound. By default there is none.

    Returns
    -------
    Array
        The clipped values.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.clip(xp.asarray([-2.0, 0.5, 3.0]), 0.0, 1.0)
    Array([0. , 0.5, 1. ])
    """
    result = np.clip(x, min, max)
    return result.astype(x.dtype, copy=False) if result.dtype.kind == x.dtype.kind else result


@standard
def expm1(x: Any, /) -> Any:
    """Compute ``exp(x) - 1`` for each element, accurately also near 0.

    At a complex infinity or NaN the result is literally ``exp(x) - 1``. NumPy gives NaN for some
    parts that have a value there.

    Parameters
    ----------
    x : Array or ndarray
        The input array.

    Returns
    -------
    Array
        The result, with the shape of `x`.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.expm1(xp.asarray([0.0, 1e-20]))
    Array([0.e+00, 1.e-20])
    """
    if not np.iscomplexobj(x):
        return np.expm1(x)
    regular = np.isfinite(x) & (x != 0)
    return np.where(regular, np.expm1(np.where(regular, x, 0)), np.exp(np.where(regular, 0, x)) - 1)


@standard
def floor_divide(x1: Any, x2: Any, /) -> Any:
    """Divide `x1` by `x2` and round down, for each pair of elements.

    If an operand is infinite, the result is ``floor(x1 / x2)``. NumPy follows Python's ``//``
    there.

    Parameters
    ----------
    x1 : Array, ndarray or scalar
        The dividend.
    x2 : Array, ndarray or scalar
        The divisor.

    Returns
    -------
    Array
        The result, with the broadcast shape of the operands.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.floor_divide(xp.asarray([7.0, xp.inf]), 2.0)
    Array([ 3., inf])
    """
    if np.result_type(x1, x2).kind != "f":
        return np.floor_divide(x1, x2)
    with np.errstate(all="ignore"):
        infinite = np.isinf(x1 * 1.0) | np.isinf(x2 * 1.0)
        limit = np.floor(np.divide(x1, x2))
    with np.errstate(invalid="ignore"):
        return np.where(infinite, limit, np.floor_divide(x1, x2))


@standard
def tanh(x: Any, /) -> Any:
    """Compute the hyperbolic tangent of each element.

    If the real part of a complex element is infinite, the imaginary part of the result is a zero
    with the sign of ``imag(x)``.

    Parameters
    ----------
    x : Array or ndarray
        The input array.

    Returns
    -------
    Array
        The result, with the shape of `x`.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.tanh(xp.asarray([0.0, 1.0]))
    Array([0.        , 0.76159416])
    """
    result = np.tanh(x)
    if not np.iscomplexobj(x):
        return result
    flipped = np.isinf(x.real) & (np.signbit(result.imag) != np.signbit(x.imag))
    return np.where(flipped, np.conj(result), result)
