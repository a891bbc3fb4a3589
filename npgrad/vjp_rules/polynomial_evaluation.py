"""Rules for the functions of ``np.polynomial`` that an array type can override."""

from __future__ import annotations

from typing import Any

from numpy.polynomial import polynomial

from npgrad.core.operands import as_array, as_operand
from npgrad.numpy_api.define import composite


def _evaluate(c: Any, x: Any, on_grid: bool) -> Any:
    """Apply Horner's rule over the first axis of ``c``. ``on_grid`` appends the axes of ``x``."""
    c = as_array(c)
    c = c if c.ndim else c.reshape(1)
    if c.dtype.kind in "biu":
        c = c + 0.0
    if on_grid:
        c = c.reshape(c.shape + (1,) * getattr(x, "ndim", 0))
    value = c[-1] + x * 0
    for power in range(len(c) - 2, -1, -1):
        value = c[power] + value * x
    return value


@composite(polynomial.polyval2d)
def polyval2d(x: Any, y: Any, c: Any) -> Any:
    x, y = as_array(x), as_array(y)
    if x.shape != y.shape:
        raise ValueError("x, y are incompatible")
    return _evaluate(_evaluate(c, x, on_grid=True), y, on_grid=False)


@composite(polynomial.polygrid2d)
def polygrid2d(x: Any, y: Any, c: Any) -> Any:
    return _evaluate(_evaluate(c, as_operand(x), on_grid=True), as_operand(y), on_grid=True)


def polyvalnd(pts: Any, c: Any) -> Any:
    first, *rest = map(as_array, pts)
    if any(x.shape != first.shape for x in rest):
        raise ValueError("ordinates are incompatible")
    c = _evaluate(c, first, on_grid=True)
    for x in rest:
        c = _evaluate(c, x, on_grid=False)
    return c


if hasattr(polynomial, "polyvalnd"):  # From NumPy 2.5.
    composite(polynomial.polyvalnd)(polyvalnd)
