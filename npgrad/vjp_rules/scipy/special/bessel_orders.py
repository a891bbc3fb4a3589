"""The derivatives of the Bessel functions in their order, on plain arrays.

The functions are entire in the order, and SciPy computes them almost to rounding, so a central
difference of high order serves for integer, negative and large orders alike. Other methods take
over where the derivative is small beside the function.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from npgrad.vjp_rules.scipy.special import names as special
from npgrad.vjp_rules.scipy.special.accuracy import (
    STEP,
    Method,
    accurate,
    best_of,
    differenced,
    everywhere,
)
from npgrad.vjp_rules.scipy.special.jets import variables

# Twice the derivative in z is these multiples of the function at the orders v - 1, v and v + 1. For
# jve, yve and a complex ive, that omits the derivative of the scaling, which is not holomorphic.
_RECURRENCES: dict[str, tuple[complex, complex, complex]] = {
    **dict.fromkeys(("jv", "jve", "yv", "yve", "hankel1", "hankel2"), (1, 0, -1)),
    "hankel1e": (1, -2j, -1),
    "hankel2e": (1, 2j, -1),
    "iv": (1, 0, 1),
    "ive": (1, 0, 1),
    "kv": (-1, 0, -1),
    "kve": (-1, 2, -1),
}
_FAR_TERMS = 24


def _in_z(f: Any, recurrence: Any, count: int, z: Any, v: Any) -> Any:
    """Differentiate ``f(v, z)`` in ``z``, by applying the recurrence ``count`` times."""
    weights = np.ones(1)
    for _ in range(count):
        weights = np.convolve(weights, recurrence) / 2
    return sum(w * f(v + (k - count), z) for k, w in enumerate(weights) if w)


def _rate(v: Any, z: Any) -> Any:
    """Estimate the fastest change of the logarithm of a Bessel function, per unit of its order."""
    return np.arcsinh((np.abs(v) + 1) / np.abs(z)) + np.pi + np.abs(np.angle(z))


def _by_differences(
    name: str, in_v: int, in_z: int, step: float, v: Any, z: Any
) -> tuple[Any, Any]:
    recurrence, rate = _RECURRENCES[name], _rate(v, z)
    if name in ("iv", "ive") and not np.iscomplexobj(z):
        recurrence = (1, -2, 1) if name == "ive" else recurrence
        # For a large z, I is a wide bell curve in v around 0, with a ripple that grows for v < 0.
        bell = np.arcsinh((np.abs(v) + 1) / z) + 3 * np.hypot(v, z) ** -0.5
        rate = np.where(v > -z / 4, bell + np.pi * np.exp(-z / 5), rate)
    f = partial(_in_z, getattr(special, name), recurrence, in_z, z)
    return differenced(f, v, step / rate, in_v)


def _far(name: str, in_v: int, in_z: int, v: Any, x: Any) -> tuple[Any, Any]:
    """Differentiate Hankel's series for I, which holds at a large real argument."""
    order, point = variables([v, x], [in_v, in_z])
    square, term = 4 * order * order, order.constant(1.0)
    total = term
    for k in range(1, _FAR_TERMS):
        term = term * ((2 * k - 1) ** 2 - square) / (8 * k * point)
        total = total + term
    powers = np.cumprod([(2 * np.pi * x) ** -0.5, *[(-0.5 - k) / x for k in range(point.order)]], 0)
    factor = point.mapped(list(powers))
    if name == "iv":
        factor = factor * point.mapped([1.0] * (point.order + 1))
    half = np.exp(x / 2) if name == "iv" else 1.0
    result = (factor * total).parts[-1] * half * half
    return result, 1e-14 * np.abs(result)


def _odd_part(name: str, in_v: int, in_z: int, v: Any, z: Any) -> tuple[Any, Any]:
    """Differentiate the part of I that is odd in the order, ``-sin(pi v) K / pi``."""
    recurrence = (-1, -2 * (name == "ive" and not np.iscomplexobj(z)), -1)

    def f(v: Any) -> Any:
        return -np.sin(np.pi * v) / np.pi * _in_z(special.kve, recurrence, in_z, z, v)

    result, error = differenced(f, v, STEP / _rate(v, z), in_v)
    scale = np.exp(-z - (name == "ive") * np.abs(z.real))
    return result * scale, error * np.abs(scale)


def _near_order_zero(name: str, in_v: int, in_z: int, v: Any, z: Any) -> tuple[Any, Any]:
    """Return an odd derivative of I or K in the order ``v``, for ``v`` near 0.

    For the part that is even in ``v``, it is the integral of the next derivative from 0 to ``v``.
    """
    node = v / np.sqrt(3)  # The node of the two-point Gauss rule on [-v, v].
    curvature, error = best_of(_methods(name, in_v + 1, in_z), node, z)
    if name.startswith("k"):
        return v * curvature, np.abs(v) * error
    first, first_error = _odd_part(name, in_v, in_z, v, z)
    odd, odd_error = _odd_part(name, in_v + 1, in_z, node, z)
    return v * (curvature - odd) + first, np.abs(v) * (error + odd_error) + first_error


def _methods(name: str, in_v: int, in_z: int) -> list[Method]:
    def is_near_order_zero(v: Any, z: Any) -> Any:
        is_small = name[0] == "k" or (name[0] == "i" and z.real > 1)
        return in_v % 2 == 1 and is_small & (np.abs(v) * _rate(v, z) < 3e-3)

    def is_far(v: Any, z: Any) -> Any:
        is_real_i = name[0] == "i" and not np.iscomplexobj(z)
        return is_real_i and (z > 25 + v * v / 2) & np.logical_not(is_near_order_zero(v, z))

    def is_flat(v: Any, z: Any) -> Any:
        return name[0] in "ij" and (z == 0) & (v > in_z)

    return [
        Method(is_flat, lambda v, z: (0 * v, 0 * v)),
        Method(is_near_order_zero, partial(_near_order_zero, name, in_v, in_z)),
        Method(is_far, partial(_far, name, in_v, in_z)),
        Method(everywhere, partial(_by_differences, name, in_v, in_z, 2 * STEP)),
        Method(everywhere, partial(_by_differences, name, in_v, in_z, STEP)),
    ]


def derivative(v: Any, z: Any, *, name: str, in_v: int, in_z: int) -> Any:
    """Return a derivative of SciPy's function of this name, or NaN where it is not accurate."""
    is_complex = np.iscomplexobj(z) or name.startswith("hankel")
    return accurate(_methods(name, in_v, in_z), v, z, is_complex=is_complex)


def kve_derivative(v: Any, x: Any, *, in_v: int, in_x: int) -> Any:
    """Differentiate ``kve`` in ``x`` and in its order, the smoothness of a Matern kernel.

    ``kv`` is the integral of ``cosh(v t) exp(-x cosh t)`` over t > 0. The integrand is even and
    smooth, so the midpoint rule converges geometrically on the range where it matters.
    """
    if np.iscomplexobj(x):
        return derivative(v, x, name="kve", in_v=in_v, in_z=in_x)
    v, x = (a.astype(np.float64)[..., None] for a in np.broadcast_arrays(v, x))
    size, room = np.abs(v), (40 + 4 * (in_v + in_x - 1)) / np.hypot(v, x)
    start = np.maximum(np.arcsinh(size / x) - room - np.sqrt(2 * room), 0)
    length = np.arcsinh((size + in_x) / x) + 2 * np.arcsinh(np.sqrt(room / 2)) - start
    count = max(96, int(4 * np.max(length, initial=0, where=np.isfinite(length))))
    total: Any = 0.0
    for nodes in np.split((np.arange(count) + 0.5) / count, 1 if v.size < 1000 else count):
        t = start + length * nodes
        mirror, drop = np.expm1(-2 * size * t), -2 * np.sinh(t / 2) ** 2
        both = -np.sign(v) * mirror if in_v % 2 else 2 + mirror
        total = total + np.sum(t**in_v * drop**in_x * both * np.exp(size * t + x * drop), axis=-1)
    return total * length[..., 0] / (2 * count)
