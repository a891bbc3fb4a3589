"""Rules for barycentric interpolation.

SciPy's code cannot be followed: at a node it looks the value up, and near a node the derivative of
its formula cancels.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from scipy import interpolate

from npgrad.core.operands import as_array
from npgrad.numpy_api.rule_support import tracked_contents
from npgrad.vjp_rules.scipy._modelled import exactly
from npgrad.vjp_rules.shortcuts import any_differentiated, detour, value_of


def _interpolated(x: Any, nodes: Any, weights: Any, values: Any) -> Any:
    """Evaluate the barycentric quotient, scaling both sums by the distance to the nearest node."""
    gaps = x.reshape(-1, 1) - nodes
    nearest = np.argmin(np.abs(gaps), axis=1)[:, None] == np.arange(len(nodes))
    distance = np.sum(np.where(nearest, gaps, 0), axis=1, keepdims=True)
    terms = weights * np.where(nearest, 1, distance / np.where(nearest, 1, gaps))
    return terms @ values.reshape(len(nodes), -1) / np.sum(terms, axis=1, keepdims=True)


def _polynomial(method: Any, self: Any, x: Any) -> Any:
    value = value_of(method, self, x)
    model = _interpolated(as_array(x), *tracked_contents((self.xi, self.wi, self.yi)))
    return exactly(value, model)


def _rational(method: Any, self: Any, z: Any) -> Any:
    value, z = value_of(method, self, z), as_array(z)
    model = _interpolated(
        z, *tracked_contents((self._support_points, self.weights, self._support_values))
    )
    # The points take the place of the axis of interpolation.
    axis = getattr(self, "_axis", 0) % (np.ndim(value) - z.ndim + 1)
    model = model.reshape(z.size, math.prod(np.shape(value)[:axis]), -1)
    return exactly(value, np.swapaxes(model, 0, 1))


def _points_or_nodes_vary(x: Any, nodes: Any) -> bool:
    """Return whether the points or the nodes are being differentiated.

    If only the values are, following SciPy's code gives the right derivative.
    """
    return any_differentiated(x, nodes) and as_array(tracked_contents(x)).size > 0


# The derivative methods call ``_evaluate`` too, and AAA shares ``__call__`` with
# FloaterHormannInterpolator.
detour(
    interpolate.BarycentricInterpolator._evaluate,
    _polynomial,
    lambda self, x: _points_or_nodes_vary(x, self.xi),
)
detour(
    interpolate.FloaterHormannInterpolator.__call__,
    _rational,
    lambda self, *z: _points_or_nodes_vary(z, self._support_points),
)
