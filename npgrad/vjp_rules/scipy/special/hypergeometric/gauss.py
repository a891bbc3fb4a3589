"""Formulas for ``hyp2f1``, on jets of its parameters."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import special

from npgrad.vjp_rules.scipy.special.hypergeometric.continuation import Equation, continued
from npgrad.vjp_rules.scipy.special.hypergeometric.series import (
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

_FAST, _SLOW = 0.75, 0.99  # The radii within which a series is tried first, and tried at all.


def _direct(a: Jet, b: Jet, c: Jet, z: Any) -> Estimate:
    return series([a, b], [c], z)


def _log_rest(z: Any) -> Any:
    """Return ``log(1 - z)``, accurately for a small ``z`` and on its side of the branch cut."""
    return np.where(np.abs(z) < 0.5, special.log1p(-z), np.log(-(z - 1)))


def _euler(a: Jet, b: Jet, c: Jet, z: Any) -> Estimate:
    return exp((c - a - b) * _log_rest(z)) * series([c - a, c - b], [c], z)


def _pfaff(a: Jet, b: Jet, c: Jet, z: Any) -> Estimate:
    return exp(-a * _log_rest(z)) * series([a, c - b], [c], z / (z - 1))


def _at_one(a: Jet, b: Jet, c: Jet, z: Any) -> Estimate:
    return gamma(c) * gamma(c - a - b) * gamma(c - a, -1) * gamma(c - b, -1)


def _around_one(a: Jet, b: Jet, c: Jet, z: Any) -> Estimate:
    # Unlike 1 - z, this keeps the signed zero that tells the side of the branch cut.
    gap, rest = c - a - b, -(z - 1)
    regular = _at_one(a, b, c, z) * series([a, b], [1 - gap], rest)
    factor = power(rest, gap) * gamma(c) * gamma(-gap) * gamma(a, -1) * gamma(b, -1)
    return regular + factor * series([c - a, c - b], [1 + gap], rest)


def _around_infinity(a: Jet, b: Jet, c: Jet, z: Any) -> Estimate:
    def part(a: Jet, b: Jet) -> Estimate:
        factor = exp(-a * _log_rest(z)) * gamma(c) * gamma(b - a) * gamma(b, -1) * gamma(c - a, -1)
        return factor * series([a, c - b], [1 - (b - a)], 1 / (1 - z))

    return part(a, b) + part(b, a)


def _continued(a: Jet, b: Jet, c: Jet, z: Any) -> Estimate:
    def solution(z: Any) -> tuple[Estimate, Estimate]:
        return _direct(a, b, c, z), exact(a * b / c) * _direct(a + 1, b + 1, c + 1, z)

    corner = z
    if np.iscomplexobj(z):  # The path goes round the singular point at 1.
        corner = np.where(z.real > 1, 1 + 1j * np.copysign(0.6, z.imag), z)
    radius = 3 * (1 + np.abs(c.value)) / (1 + np.abs(a.value)) / (1 + np.abs(b.value))
    start = corner * np.minimum(np.minimum(radius, 0.6) / np.abs(corner), 0.9)
    return continued(Equation(1, c, a + b + 1, a * b), solution, [start, corner, z], 1)


def _is_regular(c: Jet, z: Any) -> Any:
    """Return where the transformations hold. A polynomial can have a pole for ``c``, and fails."""
    return ~is_pole(c) & (z != 1) & (np.iscomplexobj(z) | (z.real < 1))


def _converges(a: Jet, b: Jet, z: Any, radius: float) -> Any:
    return (np.abs(z) <= radius) | np.isfinite(last_term([a, b]))


def _by_series(radius: float) -> list[Way]:
    def after_pfaff(a: Jet, b: Jet, c: Jet, z: Any) -> Any:
        return _is_regular(c, z) & _converges(a, c - b, z / (z - 1), radius)

    return [
        (lambda a, b, c, z: _converges(a, b, z, radius), _direct),
        (after_pfaff, _pfaff),
        (lambda a, b, c, z: after_pfaff(b, a, c, z), lambda a, b, c, z: _pfaff(b, a, c, z)),
        (lambda a, b, c, z: _is_regular(c, z) & _converges(c - a, c - b, z, radius), _euler),
        (lambda a, b, c, z: _is_regular(c, z) & (np.abs(1 - z) <= radius), _around_one),
        (lambda a, b, c, z: _is_regular(c, z) & (np.abs(1 - z) * radius >= 1), _around_infinity),
    ]


WAYS: list[Way] = [
    (lambda a, b, c, z: (z == 1) & (c.value > a.value + b.value), _at_one),
    *_by_series(_FAST),
    (lambda a, b, c, z: _is_regular(c, z) & (z != 0), _continued),
    *_by_series(_SLOW),
]
