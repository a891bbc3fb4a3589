"""Shifts (see ``families.py``) that are integrated over the nearer tail by Gauss's rule."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.vjp_rules.scipy.stats.scores import von_mises_score
from npgrad.vjp_rules.slopes import Formula, double

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(80)
_NEGLIGIBLE = 45.0  # The tail is cut off where the log-density has dropped by this much.


def _integral(drop: Formula, score: Formula, room: Any) -> Any:
    """Integrate ``exp(-drop(u)) * score(u)`` from 0 to ``room``, over which ``drop`` increases."""
    length: Any = 2.0**-40
    for power in (32, 16, 8, 4, 2, 1, 0.5, 0.25):  # Bisection on a logarithmic scale.
        longer = length * 2.0**power
        length = np.where((longer < room) & (drop(longer) < _NEGLIGIBLE), longer, length)
    length = np.where(1.2 * length < room, 1.2 * length, room)
    u = length * (_NODES + 1) / 2
    return np.sum(np.exp(-drop(u)) * score(u) * _WEIGHTS, axis=-1) * length[..., 0] / 2


def von_mises_shift(z: Any, kappa: Any) -> Any:
    z, kappa = double(z)[..., None], double(kappa)[..., None]
    z = z - 2 * np.pi * np.rint(z / (2 * np.pi))
    side = np.where(z < 0, -1.0, 1.0)
    z = side * z

    def drop(u: Any) -> Any:
        return 2 * kappa * np.sin(z + u / 2) * np.sin(u / 2)

    return -side[..., 0] * _integral(drop, lambda u: von_mises_score(z + u, kappa), np.pi - z)


def inverse_gaussian_shift(score: Formula, z: Any, p: Any, b: Any) -> Any:
    """Return the shift of ``geninvgauss`` for the parameter with this score, using ``log(z)``."""
    point, p, b = (double(x)[..., None] for x in (z, p, b))
    start = np.log(point)
    side = np.where(p > b * np.sinh(start), -1.0, 1.0)

    def drop(u: Any) -> Any:
        return 2 * b * np.sinh(start + side * u / 2) * np.sinh(side * u / 2) - p * side * u

    tail = _integral(drop, lambda u: score(point * np.exp(side * u), p, b), 500.0)
    return -side[..., 0] * z * tail
