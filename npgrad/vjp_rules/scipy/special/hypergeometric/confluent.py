"""Formulas for ``hyp0f1``, ``hyp1f1`` and ``hyperu``, on jets of their parameters."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.vjp_rules.scipy.special.hypergeometric.continuation import Equation, continued
from npgrad.vjp_rules.scipy.special.hypergeometric.series import (
    EPS,
    Estimate,
    Way,
    exact,
    exp,
    gamma,
    is_pole,
    last_term,
    power,
    series,
)
from npgrad.vjp_rules.scipy.special.jets import Jet

_FAR = 35.0  # From here on, an asymptotic series may reach full precision.
_LEAST_POWER = 0.25  # With a lower a, the integrand of hyperu falls off too slowly towards 0.
_MAX_NODES = 5000


def _towards(z: Any, radius: Any) -> Any:
    return z * np.minimum(radius / np.abs(z), 0.9)


def _is_regular(b: Jet, z: Any) -> Any:
    return ~is_pole(b) & (z != 0)


def _limit_far(b: Jet, z: Any) -> Estimate:
    """Compute ``hyp0f1`` by Hankel's expansion of the Bessel function that it is a multiple of."""
    root = np.sqrt(z + 0j)

    def wave(root: Any) -> Estimate:
        factor = exp(b.constant(2 * root - np.log(4 * np.pi) / 2)) * power(root, 0.5 - b)
        return factor * series([b - 0.5, 1.5 - b], [], 0.25 / root)

    return gamma(b) * (wave(root) + wave(-root))


def _limit_continued(b: Jet, z: Any) -> Estimate:
    one = b.constant(1.0)

    def solution(z: Any) -> tuple[Estimate, Estimate]:
        return series([], [b], z), exact(one / b) * series([], [b + 1], z)

    # With a negative b, the other solution would outgrow this one until about b**2 / 4.
    radius = 3 * (1 + np.abs(b.value)) + np.minimum(b.value, 0) ** 2 / 8
    return continued(Equation(0, b, one * 0.0, one), solution, [_towards(z, radius), z], 1)


LIMIT_WAYS: list[Way] = [
    (lambda b, z: _is_regular(b, z) & (16 * np.abs(z) > _FAR**2), _limit_far),
    (lambda b, z: True, lambda b, z: series([], [b], z)),
    (_is_regular, _limit_continued),
]


def _tricomi_far(a: Jet, b: Jet, z: Any) -> Estimate:
    return power(z, -a) * series([a, a - b + 1], [], -1 / z)


def _kummer_far(a: Jet, b: Jet, z: Any) -> Estimate:
    z = z + 0j
    algebraic = gamma(b - a, -1) * power(-z, -a) * series([a, a - b + 1], [], -1 / z)
    growing = gamma(a, -1) * exp(a.constant(z)) * power(z, a - b)
    return gamma(b) * (algebraic + growing * series([b - a, 1 - a], [], 1 / z))


def _kummer(a: Jet, b: Jet, z: Any) -> Estimate:
    return series([a], [b], z)


def _kummer_mirrored(a: Jet, b: Jet, z: Any) -> Estimate:
    return exp(a.constant(z)) * series([b - a], [b], -z)


def _kummer_continued(a: Jet, b: Jet, z: Any) -> Estimate:
    def solution(z: Any) -> tuple[Estimate, Estimate]:
        return _kummer(a, b, z), exact(a / b) * _kummer(a + 1, b + 1, z)

    start = _towards(z, 3 * (1 + np.abs(b.value)) / (1 + np.abs(a.value)))
    return continued(Equation(0, b, a.constant(1.0), a), solution, [start, z], 1)


KUMMER_WAYS: list[Way] = [
    (lambda a, b, z: np.isfinite(last_term([a])), _kummer),
    (lambda a, b, z: _is_regular(b, z) & (np.abs(z) > _FAR), _kummer_far),
    (lambda a, b, z: _is_regular(b, z) & (z.real < -1), _kummer_mirrored),
    (lambda a, b, z: True, _kummer),
    (lambda a, b, z: _is_regular(b, z), _kummer_continued),
]


def _tricomi_integral(a: Jet, b: Jet, z: Any) -> Estimate:
    """Integrate ``exp(-z t) t**(a - 1) (1 + t)**(b - a - 1) / gamma(a)`` over t > 0.

    In log t the integrand is smooth and has one peak. The trapezoidal sum starts there and goes
    outwards.
    """
    middle = b.value - 1 - z
    root = np.hypot(middle, 2 * np.sqrt(a.value * z))
    peak = np.where(middle > 0, (middle + root) / (2 * z), 2 * a.value / (root - middle))
    step = np.minimum(0.4 * np.sqrt((1 + 1 / peak) / root), 0.2)

    def exponent(t: Any) -> Jet:
        return (b - 1) * np.log1p(t) - a * np.log1p(1 / t) - z * t

    top = exponent(peak).value
    total = size = a.constant(0.0)
    for side in (1, -1):
        for k in range(side < 0, _MAX_NODES):
            term = exp(exponent(peak * np.exp(side * k * step)) - top)
            weight = step * np.exp(term.scale)
            total, size = total + term.jet * weight, size + term.size * weight
            going = (term.size.parts * weight > EPS / 100 * size.parts).any(axis=0)
            if not going.any():
                break
        total = total * np.where(going, np.nan, 1)
    roundings = 10 + np.abs(top) + z * peak + a.value * np.log1p(1 / peak)
    return gamma(a, -1) * Estimate(total, size, top, roundings)


def _tricomi_mirrored(a: Jet, b: Jet, z: Any) -> Estimate:
    return power(z, 1 - b) * _tricomi_integral(a - b + 1, 2 - b, z)


def _tricomi_at_zero(a: Jet, b: Jet, z: Any) -> Estimate:
    return gamma(1 - b) * gamma(a - b + 1, -1)


def _tricomi_near(a: Jet, b: Jet, z: Any) -> Estimate:
    singular = gamma(b - 1) * gamma(a, -1) * power(z, 1 - b) * series([a - b + 1], [2 - b], z)
    return _tricomi_at_zero(a, b, z) * _kummer(a, b, z) + singular


def _tricomi_continued(a: Jet, b: Jet, z: Any) -> Estimate:
    def solution(z: Any) -> tuple[Estimate, Estimate]:
        return _tricomi_far(a, b, z), exact(-a) * _tricomi_far(a + 1, b + 1, z)

    p, q = np.abs(a.value), np.abs(a.value - b.value + 1)
    start = np.maximum(1.5 * _FAR + 4 * (p + q) + p * q / 2, z)
    return continued(Equation(0, b, a.constant(1.0), a), solution, [start, z], -1)


def _ends_or_is_far(a: Jet, b: Jet, z: Any) -> Any:
    return (z > _FAR) | ((z > 0) & np.isfinite(last_term([a, a - b + 1])))


TRICOMI_WAYS: list[Way] = [
    (lambda a, b, z: (z == 0) & (b.value < 1), _tricomi_at_zero),
    (_ends_or_is_far, _tricomi_far),
    (lambda a, b, z: (z > 0) & (z < 4) & (b.value % 1 != 0), _tricomi_near),
    (lambda a, b, z: (z > 0) & (a.value >= _LEAST_POWER), _tricomi_integral),
    (lambda a, b, z: (z > 0) & (a.value - b.value + 1 >= _LEAST_POWER), _tricomi_mirrored),
    (lambda a, b, z: (z >= 4) & (z < 1000) & (b.value % 1 != 0), _tricomi_near),
    (lambda a, b, z: z > 0, _tricomi_continued),
]
