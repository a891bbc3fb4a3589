"""Gauss's rules on the intervals into which an integral is divided."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from scipy import special

FINE, COARSE = 21, 10  # Nodes. The difference between the two rules estimates the error.
INSET = 1e-9  # Of an interval: how near to its ends the integrand is looked at for switches.


@lru_cache(maxsize=64)
def _rule(exponent: float) -> tuple[Any, Any]:
    """Nodes in (0, 1), and a row of weights for each rule, exact for ``u**exponent * polynomial``."""
    nodes, weights = [np.array([INSET, 1 - INSET])], np.zeros((2, 2 + FINE + COARSE))
    for row, count, start in (0, FINE, 2), (1, COARSE, 2 + FINE):
        x, w = special.roots_jacobi(count, 0, exponent)
        nodes.append((x + 1) / 2)
        weights[row, start : start + count] = w / 2 / (x + 1) ** exponent
    order = np.argsort(np.concatenate(nodes))
    return np.concatenate(nodes)[order], weights[:, order]


class Panel(NamedTuple):
    """An interval.

    Attributes:
        exponents: The powers of the distance by which the integrand is singular at each end.
        scale: For an infinite one, the length that holds half of its nodes.
    """

    low: float
    high: float
    exponents: tuple[float, float] = (0.0, 0.0)
    scale: float = 0.0

    def rule(self) -> tuple[Any, Any]:
        """Return the sorted nodes, and their weights in the two rules."""
        u, weights = _rule(self.exponents[0] or self.exponents[1])
        if self.scale:
            u = np.minimum(u, 1 - 1e-3)
            x, weights = self.scale * u / (1 - u), weights * self.scale / (1 - u) ** 2
        else:
            x, weights = (self.high - self.low) * u, (self.high - self.low) * weights
        if self.exponents[1] or self.low == -np.inf:
            return (self.high - x)[::-1], weights[:, ::-1]
        return self.low + x, weights

    def divided(self, cuts: Any) -> list[Panel]:
        """Divide it at those of some places that lie inside."""
        cuts = sorted({float(x) for x in cuts if self.low < x < self.high})
        if not cuts:
            return [self]
        inner = [Panel(a, b) for a, b in zip(cuts, cuts[1:], strict=False)]
        first = Panel(self.low, cuts[0], (self.exponents[0], 0.0))
        last = Panel(cuts[-1], self.high, (0.0, self.exponents[1]))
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
    sums, sizes = weights @ rows, (weights[:, :1] @ np.abs(rows))[:, 0]
    with np.errstate(all="ignore"):
        # The finer rule is far more accurate than the difference, once that is small.
        parts = np.nan_to_num(np.abs(sums[:, 0] - sums[:, 1]) / sizes)
    return sums[:, 0], sizes, sizes * np.minimum(1, (200 * parts) ** 1.5)
