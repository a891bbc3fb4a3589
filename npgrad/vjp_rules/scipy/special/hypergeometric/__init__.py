"""Rules for the hypergeometric functions.

The derivatives in the parameters have no closed form, and SciPy's values are too noisy for finite
differences. So each function is computed again on jets (see ``jets.py``), by whichever formula
cancels least.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from npgrad.core.structures import Elementwise
from npgrad.dispatch import Op
from npgrad.vjp_rules.scipy.special import names as special
from npgrad.vjp_rules.scipy.special.accuracy import Method, accurate, times
from npgrad.vjp_rules.scipy.special.common import define
from npgrad.vjp_rules.scipy.special.hypergeometric import confluent, gauss
from npgrad.vjp_rules.scipy.special.hypergeometric.series import Way, exact
from npgrad.vjp_rules.scipy.special.jets import Jet, variables

_WAYS = {
    "hyp0f1": confluent.LIMIT_WAYS,
    "hyp1f1": confluent.KUMMER_WAYS,
    "hyperu": confluent.TRICOMI_WAYS,
    "hyp2f1": gauss.WAYS,
}


def _derivative_factor(name: str, parameters: Sequence[Any]) -> Any:
    """Return the derivative in ``z``, divided by the function with each parameter raised by 1."""
    if name == "hyperu":
        return -parameters[0]
    *upper, lower = parameters
    product = lower.constant(1.0)
    for a in upper:
        product = product * a
    return product / lower


def _method(name: str, way: Way, orders: tuple[int, ...]) -> Method:
    *in_parameters, in_z = orders

    def raised(values: Sequence[Any], by: int) -> list[Jet]:
        return [x + by for x in variables(values, in_parameters)]

    def run(*args: Any) -> tuple[Any, Any]:
        estimate = way[1](*raised(args[:-1], in_z), args[-1])
        for k in range(in_z):
            estimate = estimate * exact(_derivative_factor(name, raised(args[:-1], k)))
        return estimate.derivative()

    return Method(lambda *args: way[0](*raised(args[:-1], in_z), args[-1]), run)


def _derivative_fn(*args: Any, name: str, orders: tuple[int, ...]) -> Any:
    """Compute the mixed derivative that has these orders in the parameters and in ``z``."""
    methods = [_method(name, way, orders) for way in _WAYS[name]]
    return accurate(methods, *args, is_complex=np.iscomplexobj(args[-1]))


def derivative(name: str, position: int, *args: Any, orders: Sequence[int] = (0, 0, 0, 0)) -> Any:
    """Differentiate a function, or its derivative with these orders, once more in one argument."""
    raised = tuple(orders[i] + (i == position) for i in range(len(args)))
    return _derivative.labelled(f"scipy.special.{name}")(*args, name=name, orders=raised)


_derivative: Op = Op(
    "hypergeometric_derivative",
    _derivative_fn,
    lambda g, args, name, orders, position: times(
        g, derivative(name, position, *args, orders=orders)
    ),
    structure=Elementwise(),
    host_only=True,
)

define(
    special.hyp0f1,
    lambda g, x, y: times(g, derivative("hyp0f1", 0, x, y)),
    lambda g, x, y: g * (special.hyp0f1(x + 1, y) / x),
)
define(
    special.hyp1f1,
    lambda g, x, y, z: times(g, derivative("hyp1f1", 0, x, y, z)),
    lambda g, x, y, z: times(g, derivative("hyp1f1", 1, x, y, z)),
    lambda g, x, y, z: g * (x / y * special.hyp1f1(x + 1, y + 1, z)),
)
define(
    special.hyperu,
    lambda g, x, y, z: times(g, derivative("hyperu", 0, x, y, z)),
    lambda g, x, y, z: times(g, derivative("hyperu", 1, x, y, z)),
    lambda g, x, y, z: g * (-x * special.hyperu(x + 1, y + 1, z)),
)
define(
    special.hyp2f1,
    lambda g, x, y, z, w: times(g, derivative("hyp2f1", 0, x, y, z, w)),
    lambda g, x, y, z, w: times(g, derivative("hyp2f1", 1, x, y, z, w)),
    lambda g, x, y, z, w: times(g, derivative("hyp2f1", 2, x, y, z, w)),
    lambda g, x, y, z, w: g * (x * y / z * special.hyp2f1(x + 1, y + 1, z + 1, w)),
)
