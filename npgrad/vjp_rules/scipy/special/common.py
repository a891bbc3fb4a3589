"""What the families of special functions share."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.define import elementwise, refusal
from npgrad.dispatch import Op
from npgrad.errors import function_name
from npgrad.registry import register
from npgrad.rules import Rule


def no_derivative(function: str, argument: str) -> Rule:
    """The rule for an argument that cannot be differentiated."""
    return refusal(
        f"{function} has no derivative in its argument {argument}. If that is a constant, pass it "
        "through npgrad.stop_gradient; to supply a rule, wrap the function with npgrad.primitive."
    )


def define(ufunc: np.ufunc, *rules: Rule | str) -> None:
    """``elementwise``, where a string names an argument that has no derivative."""
    name = function_name(ufunc)
    elementwise(ufunc, *[no_derivative(name, r) if isinstance(r, str) else r for r in rules])


def define_several(ufunc: np.ufunc, *rules: Rule) -> None:
    """Register a ufunc with several results."""
    op = Op(function_name(ufunc), ufunc, *rules, multiple=True, host_only=True)
    register(ufunc, "primitive", op)


def contract(g: tuple[Any, ...], *slopes: Any) -> Any:
    """The sum of cotangent times slope, over the results that were used."""
    first, *rest = [part * slope for part, slope in zip(g, slopes, strict=True) if part is not None]
    return sum(rest, first)


def ratio(x: Any, y: Any) -> Any:
    """The slope of ``xlogy(x, y)`` in ``y``: ``x / y``, and 0 where both are 0."""
    return x / (y + ((x == 0) & (y == 0)))


def near_zero(x: Any, radius: float, coefficients: list[float], elsewhere: Any) -> Any:
    """A function whose formula ``elsewhere`` cancels around 0, with its Taylor series there."""
    small = np.abs(x) < radius
    inner = np.where(small, x, 0)
    total: Any = 0.0
    for coefficient in reversed(coefficients):
        total = total * inner + coefficient
    return np.where(small, total, elsewhere(np.where(small, radius, x)))


def log1p_over_x_slope(x: Any) -> Any:
    """The derivative of ``log1p(x) / x``."""
    taylor = [(-1) ** k * k / (k + 1) for k in range(1, 11)]
    return near_zero(x, 0.02, taylor, lambda x: (1 / (1 + x) - np.log1p(x) / x) / x)
