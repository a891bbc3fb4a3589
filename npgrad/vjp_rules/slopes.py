"""Tools for writing derivatives that neither cancel nor overflow, even at higher orders.

In names, a *slope* is the derivative of an elementwise function with respect to one operand.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from npgrad.autodiff.masked_pass import kink
from npgrad.core.operands import as_array
from npgrad.core.primitive import Unlisted
from npgrad.core.rule_binding import Rule, parameters
from npgrad.core.structures import Elementwise
from npgrad.core.summation import wide
from npgrad.dispatch import Op
from npgrad.numpy_api.rule_support import may_need_derivative

Formula = Callable[..., Any]


def _slope_vjp(
    g: Any,
    operands: Any,
    out: Any,
    wanted: tuple[bool, ...],
    rules: Unlisted[Sequence[Rule | None]],
) -> list[Any]:
    values = dict(zip("xyz", operands, strict=False), out=out)
    parts = [
        rule(g, *[values[name] for name in parameters(rule)[0][1:]]) if rule and needed else None
        for rule, needed in zip(rules.value, wanted[1:], strict=True)
    ]
    return [None, *parts]


_slope = Op(
    "slope",
    lambda value, *operands, rules: value,
    structure=Elementwise(),
    label="an elementwise function",
    joint=_slope_vjp,
    converts=True,
)


def with_rules(formula: Formula, *rules: Rule | None) -> Formula:
    """Give the formula of a derivative its own rules, where differentiating it is inaccurate.

    The rules name the operands x, y and z, and the formula's value ``out``. They cost nothing when
    only a first derivative is taken.
    """
    option = Unlisted(rules)

    def slope(*operands: Any) -> Any:
        value = formula(*operands)
        if not any(map(may_need_derivative, operands)):
            return value
        return _slope(value, *operands, rules=option)

    return slope


def double(x: Any) -> Any:
    """Return ``x`` in at least double precision, for a formula that loses a few digits."""
    x = as_array(x)
    return x.astype(wide(x.dtype), copy=False)


def power_series(coefficients: Sequence[Any], x: Any) -> Any:
    """Evaluate a polynomial whose coefficients start at the lowest power."""
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def near_zero(x: Any, radius: float, coefficients: Sequence[float], elsewhere: Formula) -> Any:
    """Evaluate a Taylor series within ``radius`` of 0, where the formula ``elsewhere`` cancels."""
    small = np.abs(x) < radius
    series = power_series(coefficients, np.where(small, x, 0))
    return np.where(small, series, elsewhere(np.where(small, radius, x)))


def _nonzero(radius: Any) -> Any:
    return np.where(radius == 0, 1, radius)


_cosine: Formula = with_rules(
    lambda x, y, radius: x / _nonzero(radius),
    lambda g, x, y, z: g * (_cosine(y, x, z) / _nonzero(z) * _cosine(y, x, z)),
    lambda g, x, y, z, out: -g * (_cosine(y, x, z) / _nonzero(z) * out),
    None,  # The rules for x and y already include the radius's dependence on them.
)


def hypot_slope(x: Any, y: Any, radius: Any) -> Any:
    """Return the derivative of ``radius = hypot(x, y)`` in ``x``, which is 0 at the origin."""
    return kink(_cosine(x, y, radius), lambda: radius == 0, radius)
