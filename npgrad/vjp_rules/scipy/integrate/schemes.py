"""Polynomial interpolation within one step of an ODE's solution, from its values at a few nodes."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.polynomial import legendre


class Scheme:
    """The interpolation nodes of a step, from 0 to 1 with both ends included.

    Attributes
    ----------
    degree
        The degree of the polynomial, which is the number of nodes after the first.
    differentiation
        The matrix that maps the values at the nodes to the derivatives there, for a step size of 1.
    mean, highest
        The weights of the nodes in the first and the last coefficient of the Legendre series.
    """

    def __init__(self, nodes: Any) -> None:
        self.nodes, self.degree = nodes, len(nodes) - 1
        self._coefficients = np.linalg.inv(np.vander(2 * nodes - 1, increasing=True))
        self.differentiation = self.weights(nodes, 1)
        self.mean, *_, self.highest = np.linalg.inv(legendre.legvander(2 * nodes - 1, self.degree))

    def weights(self, places: Any, order: int = 0) -> Any:
        """Return the weights of the nodes in the Taylor coefficient ``order`` at ``places``."""
        powers = np.vander(2 * places - 1, max(self.degree + 1 - order, 0), increasing=True)
        if order:
            powers *= [2**order * math.comb(i, order) for i in range(order, self.degree + 1)]
        weights = powers @ self._coefficients[order:]
        if not order:
            weights[places == 0, 1:] = 0  # Reproduce the initial value exactly, without rounding.
        return weights


@cache
def radau(stages: int) -> Scheme:
    """Return the nodes of the Radau IIA method, which has the order ``2 * stages - 1``."""
    roots = legendre.legroots([0] * (stages - 1) + [-1, 1]).real
    return Scheme(np.concatenate([[0], (roots[:-1] + 1) / 2, [1]]))
