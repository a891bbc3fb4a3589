"""Helpers that the rules of several families of special functions share."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.core.registry import register
from npgrad.core.rule_binding import Rule
from npgrad.core.structures import Elementwise
from npgrad.dispatch import Op
from npgrad.errors import function_name
from npgrad.numpy_api.define import elementwise, refusal
from npgrad.vjp_rules.python_numbers import BERNOULLI
from npgrad.vjp_rules.scipy.special import names as special
from npgrad.vjp_rules.slopes import double, near_zero

_STIRLING = [b / (2 * k) for k, b in enumerate(BERNOULLI, 1)]


def no_derivative(function: str, argument: str) -> Rule:
    """Return the rule for an argument that cannot be differentiated."""
    return refusal(
        f"{function} has no derivative in its argument {argument}. If that is a constant, pass it "
        "through npgrad.stop_gradient; to supply a rule, wrap the function with npgrad.primitive."
    )


def define(ufunc: np.ufunc, *rules: Rule | str, formula: str | None = None) -> None:
    """Register an elementwise ufunc. A string in place of a rule names a refused argument."""
    name = function_name(ufunc)
    elementwise(
        ufunc,
        *[no_derivative(name, r) if isinstance(r, str) else r for r in rules],
        formula=formula,
    )


def define_several(ufunc: np.ufunc, *rules: Rule) -> None:
    """Register a ufunc with several results."""
    op = Op(
        function_name(ufunc), ufunc, *rules, structure=Elementwise(), multiple=True, host_only=True
    )
    register(ufunc, "primitive", op)


def contract(g: tuple[Any, ...], *derivatives: Any) -> Any:
    """Sum cotangent times derivative over the results that were used."""
    first, *rest = [
        part * derivative
        for part, derivative in zip(g, derivatives, strict=True)
        if part is not None
    ]
    return sum(rest, first)


def ratio(x: Any, y: Any) -> Any:
    """Return ``x / y``, or 0 where both are 0. This is the derivative of ``xlogy`` in ``y``."""
    return np.divide(x, y + ((x == 0) & (y == 0)))


def log1p_over_x_derivative(x: Any) -> Any:
    """Return the derivative of ``log1p(x) / x``."""
    taylor = [(-1) ** k * k / (k + 1) for k in range(1, 18)]
    return near_zero(x, 0.1, taylor, lambda x: (1 / (1 + x) - np.log1p(x) / x) / x)


def digamma_step(x: Any, step: Any) -> Any:
    """Return ``digamma(x + step) - digamma(x)``, without cancellation for a small step."""
    x, step = double(x), double(step)
    short = np.abs(step) < x / 8
    low, gap = np.where(short, x, 1), np.where(short, step, 0)
    # The recurrence moves both ends up to where Stirling's series holds. Each term has the gap as
    # a factor, and ``divided`` is the divided difference of the series.
    total: Any = 0.0
    for _ in range(8):
        total, low = total + gap / low / (low + gap), low + 1
    u, v = 1 / low, 1 / (low + gap)
    u2, v2 = u * u, v * v
    series: Any = 0.0
    divided: Any = 0.0
    for coefficient in _STIRLING[::-1]:
        series = series * u2 + coefficient
        divided = divided * v2 + series
    total = total + np.log1p(gap * u) + gap * u * v * (0.5 + (u + v) * divided)
    long = special.digamma(np.where(short, 1, x + step)) - special.digamma(np.where(short, 1, x))
    return np.where(short, total, long)
