"""Gauss's rules on the intervals into which an integral is divided."""

from __future__ import annotations

import math
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import legendre

FINE, COARSE = 21, 10  # Nodes. The difference between the two rules estimates the error.
INSET = 1e-9  # Of an interval: how near to its ends the integrand is looked at for switches.


@cache
def _gauss() -> tuple[Any, Any]:
    """Nodes in (0, 1), and a row of weights for each rule."""
    (fine, a), (coarse, b) = map(legendre.leggauss, (FINE, COARSE))
    nodes = np.concatenate([[INSET, 1 - INSET], (fine + 1) / 2, (coarse + 1) / 2])
    weights = np.array([[0, 0, *a, *0 * b], [0, 0, *0 * a, *b]]) / 2
    return np.sort(nodes), weights[:, np.argsort(nodes)]


@cache
def interpolation() -> Any:
    """The matrix that takes values at all nodes to those of the fine rule's polynomial there."""
    nodes, weights = _gauss()
    basis, is_fine = legendre.legvander(2 * nodes - 1, FINE - 1), weights[0] != 0
    matrix = np.zeros((len(nodes), len(nodes)))
    matrix[:, is_fine] = basis @ np.linalg.inv(basis[is_fine])
    return matrix


@lru_cache(maxsize=64)
def _singular(exponent: float, order: int) -> tuple[Any, Any]:
    """The same for ``u**exponent`` times powers of ``u`` and of its logarithm.

    Each derivative in the exponent brings one more logarithm.
    """
    u, logs = ((legendre.leggauss(FINE + COARSE)[0] + 1) / 2) ** 1.5, min(order, 2) + 1
    weights = np.zeros((2, len(u) + 2))
    for row, powers in zip(weights, (7, 5) if logs == 2 else (5, 4), strict=True):
        pairs = list(np.ndindex(powers, logs))
        scale = u ** ((exponent + 1) / 2)
        basis = [scale * u**k * np.log(u) ** m for k, m in pairs]
        moments = [(-1) ** m * math.factorial(m) / (exponent + k + 1) ** (m + 1) for k, m in pairs]
        row[1:-1] = scale * np.linalg.lstsq(basis, moments, rcond=1e-14)[0] / u**exponent
    return np.concatenate([[u[0] / 2], u, [1 - INSET]]), weights


class Panel(NamedTuple):
    """An interval.

    Attributes:
        exponents: The powers of the distance by which the integrand is singular at each end,
            or ``None`` where it is not.
        scale: For an infinite one, the length that holds half of its nodes.
    """

    low: float
    high: float
    exponents: tuple[float | None, float | None] = (None, None)
    scale: float = 0.0

    @property
    def ends(self) -> tuple[float, float]:
        return self.low, self.high

    def rule(self, order: int) -> tuple[Any, Any]:
        """Return the sorted nodes, and their weights in the two rules."""
        found = [x for x in self.exponents if x is not None]
        u, weights = _singular(found[0], order) if found else _gauss()
        if self.scale:
            u = np.minimum(u, 1 - 1e-3)
            x, weights = self.scale * u / (1 - u), weights * self.scale / (1 - u) ** 2
        else:
            x, weights = (self.high - self.low) * u, (self.high - self.low) * weights
        if self.exponents[1] is not None or self.low == -np.inf:
            return (self.high - x)[::-1], weights[:, ::-1]
        return self.low + x, weights

    def divided(self, cuts: Any) -> list[Panel]:
        """Divide it at those of some places that lie inside."""
        cuts = sorted({float(x) for x in cuts if self.low < x < self.high})
        if not cuts:
            return [self]
        inner = [Panel(a, b) for a, b in zip(cuts, cuts[1:], strict=False)]
        first = Panel(self.low, cuts[0], (self.exponents[0], None))
        last = Panel(cuts[-1], self.high, (None, self.exponents[1]))
        if self.low == -np.inf:
            first = first._replace(
                scale=self.scale + min(self.high, cuts[-1] + 1e300 * (self.high < np.inf)) - cuts[0]
            )
        if self.high == np.inf:
            last = last._replace(
                scale=self.scale + cuts[-1] - max(self.low, cuts[0] - 1e300 * (self.low > -np.inf))
            )
        return [first, *inner, last]

    def quarters(self) -> Any:
        """Return three places at which to divide it."""
        if not self.scale:
            return self.low + (self.high - self.low) * np.array([0.25, 0.5, 0.75])
        steps = self.scale * np.array([1.0, 3, 7])
        return self.high - steps if self.low == -np.inf else self.low + steps


def estimates(weights: Any, rows: Any) -> tuple[Any, Any, Any]:
    """Return for each panel the integrals, those of the absolute values, and the errors.

    The arguments have the axes (panel, rule, node) and (panel, node, entry).
    """
    sums, sizes = weights @ rows, (np.abs(weights[:, :1]) @ np.abs(rows))[:, 0]
    # The finer rule is far more accurate than the difference, once that is small.
    parts = np.abs(sums[:, 0] - sums[:, 1]) / (sizes + 1e-320)
    return sums[:, 0], sizes, sizes * np.fmin(1, (200 * parts) ** 1.5)
