"""Gauss-Legendre rules on *panels*, the subintervals into which an integral is divided."""

from __future__ import annotations

import math
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import legendre

# The numbers of nodes of the two rules, whose difference gives the error estimate.
FINE, COARSE = 21, 10
# Two nodes of weight 0 lie this fraction of a panel from its ends, to detect switches.
INSET = 1e-9


@cache
def _gauss() -> tuple[Any, Any]:
    """Return the nodes in (0, 1), and a row of weights for each of the two rules."""
    (fine, a), (coarse, b) = map(legendre.leggauss, (FINE, COARSE))
    nodes = np.concatenate([[INSET, 1 - INSET], (fine + 1) / 2, (coarse + 1) / 2])
    weights = np.array([[0, 0, *a, *0 * b], [0, 0, *0 * a, *b]]) / 2
    return np.sort(nodes), weights[:, np.argsort(nodes)]


@cache
def interpolation() -> Any:
    """Return the matrix that evaluates the fine rule's interpolating polynomial at all nodes."""
    nodes, weights = _gauss()
    basis, is_fine = legendre.legvander(2 * nodes - 1, FINE - 1), weights[0] != 0
    matrix = np.zeros((len(nodes), len(nodes)))
    matrix[:, is_fine] = basis @ np.linalg.inv(basis[is_fine])
    return matrix


@lru_cache(maxsize=64)
def _singular(exponent: float, order: int) -> tuple[Any, Any]:
    """Return nodes and two rows of weights for an integrand with a singularity at 0.

    The rules integrate ``u**exponent`` times powers of ``u`` and of ``log(u)``. Each derivative in
    the exponent adds a factor of ``log(u)``.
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
    """A subinterval of an integral.

    Attributes
    ----------
    exponents
        For each end, the power of the distance with which the integrand is singular there, or
        ``None`` if it is not singular.
    scale
        For an infinite panel, the length that holds half of its nodes. It is 0 for a finite one.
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
        """Divide the panel at those ``cuts`` that lie inside it."""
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
        """Return three points at which to divide the panel."""
        if not self.scale:
            return self.low + (self.high - self.low) * np.array([0.25, 0.5, 0.75])
        steps = self.scale * np.array([1.0, 3, 7])
        return self.high - steps if self.low == -np.inf else self.low + steps


def estimates(weights: Any, rows: Any) -> tuple[Any, Any, Any]:
    """Return each panel's integrals, integrals of absolute values and error estimates.

    ``weights`` has the axes (panel, rule, node), and ``rows`` has the axes (panel, node, entry).
    """
    sums, sizes = weights @ rows, (np.abs(weights[:, :1]) @ np.abs(rows))[:, 0]
    # Once the two rules nearly agree, the error of the finer one is far below their difference.
    parts = np.abs(sums[:, 0] - sums[:, 1]) / (sizes + 1e-320)
    return sums[:, 0], sizes, sizes * np.fmin(1, (200 * parts) ** 1.5)
