"""Rules for interpolating scattered data, in the values, their positions and the query points."""

from __future__ import annotations

from copy import copy
from typing import Any

import numpy as np
from scipy import interpolate
from scipy.interpolate import RBFInterpolator

from npgrad.core.operands import as_array
from npgrad.core.registry import register
from npgrad.memory.indexing import read
from npgrad.numpy_api.define import composite
from npgrad.numpy_api.rule_support import call_library, tracked_contents
from npgrad.vjp_rules.scipy._modelled import (
    StandIn,
    arguments_of,
    copied_for,
    exactly,
    refused,
    value_of,
)
from npgrad.vjp_rules.scipy.interpolate.common import column, method, store
from npgrad.vjp_rules.scipy.spatial.distance import _minkowski


def _coordinates(points: Any, ndim: int = 1) -> Any:
    """Return points with their coordinates in the last axis.

    ``points`` is either such an array already, or a tuple with one array for each coordinate.
    """
    if isinstance(points, tuple) and len(points) > 1:
        return np.stack(np.broadcast_arrays(*map(as_array, points)), -1)
    points = points[0] if isinstance(points, tuple) else points
    if isinstance(points, tuple):
        return _coordinates(points, ndim)
    points = as_array(points)
    return points.reshape(-1, ndim) if points.ndim == 1 else points


def _barycentric(plain: Any, points: Any, values: Any, fill: Any, at: Any) -> Any:
    value = plain(*copied_for("LinearNDInterpolator", at))
    at = _coordinates(at, points.shape[1]).astype(np.float64)
    places = copied_for("LinearNDInterpolator", at).reshape(-1, points.shape[1])
    if plain.scale is not None:
        places = (places - plain.offset) / plain.scale
    cell = plain.tri.find_simplex(places)
    inside = np.flatnonzero(cell >= 0)
    corners = plain.tri.simplices[cell[inside]]
    first, others = corners[:, :1], corners[:, 1:]
    edges = read(points, others) - read(points, first)
    offsets = read(at.reshape(places.shape), inside[:, None]) - read(points, first)
    weights = np.linalg.solve(edges.mT, offsets.mT)
    values = values.reshape(len(points), -1)
    found = read(values, first[:, 0]) + np.sum(
        weights * (read(values, others) - read(values, first)), 1
    )
    table = np.concatenate([found, fill * np.ones((1, values.shape[1]))])
    return exactly(value, read(table, np.where(cell >= 0, np.cumsum(cell >= 0) - 1, len(inside))))


class _Linear(StandIn):
    def __init__(
        self, points: Any, values: Any, fill_value: Any = np.nan, rescale: bool = False
    ) -> None:
        meshed = hasattr(points, "simplices")
        self.points = points.points if meshed else _coordinates(points).astype(np.float64)
        self._data = as_array(values).copy(), fill_value
        plain = copied_for("LinearNDInterpolator", (points if meshed else self.points, *self._data))
        super().__init__(interpolate.LinearNDInterpolator(*plain, rescale))

    def __call__(self, *args: Any) -> Any:
        return _barycentric(self._plain, self.points, *self._data, args)


register(interpolate.LinearNDInterpolator, "composite", _Linear)


@composite(interpolate.griddata)
def griddata(
    points: Any,
    values: Any,
    xi: Any,
    method: str = "linear",
    fill_value: Any = np.nan,
    rescale: bool = False,
) -> Any:
    points, values = _coordinates(points), as_array(values)
    if method == "nearest":
        places, at = copied_for("griddata", (points, xi))
        index = interpolate.griddata(places, np.arange(len(values)), at, method, rescale=rescale)
        return read(values, index.astype(np.intp))
    if points.shape[1] == 1:
        order = np.argsort(points[:, 0])
        data = read(points[:, 0], order), read(values, order)
        line = call_library(interpolate.interp1d, *data, method, 0, True, False, fill_value)
        return tracked_contents(call_library(line, xi[0] if isinstance(xi, tuple) else xi))
    if method != "linear":
        raise refused(
            f"scipy.interpolate.griddata cannot be differentiated with method={method!r} in more "
            "than one dimension. Use method='linear', or RBFInterpolator for a smooth result."
        )
    return _Linear(points, values, fill_value, rescale)(xi)


def _thin_plate(r: Any) -> Any:
    return r**2 * np.log(np.where(r == 0, 1, r))


_OF_DISTANCE: dict[str, Any] = {
    "linear": np.negative,
    "thin_plate_spline": _thin_plate,
    "cubic": lambda r: r**3,
    "quintic": lambda r: -(r**5),
}
_OF_SQUARE: dict[str, Any] = {
    "multiquadric": lambda s: -np.sqrt(s + 1),
    "inverse_multiquadric": lambda s: 1 / np.sqrt(s + 1),
    "inverse_quadratic": lambda s: 1 / (s + 1),
    "gaussian": lambda s: np.exp(-s),
}


def _terms(rbf: Any, x: Any, y: Any, epsilon: Any) -> tuple[Any, Any]:
    """Return the radial functions and the monomials at ``x``.

    The scaling of the monomials does not change the fit, so it counts as a constant.
    """
    gap = (x[:, None] - y) * epsilon
    if rbf.kernel in _OF_SQUARE:
        radial = _OF_SQUARE[rbf.kernel](np.sum(gap * gap, -1))
    else:
        radial = _OF_DISTANCE[rbf.kernel](_minkowski(gap, 0))
    return radial, np.prod(((x - rbf._shift) / rbf._scale)[:, None] ** rbf.powers, -1)


@composite(RBFInterpolator.__init__)
def init_radial(*args: Any, **kwargs: Any) -> None:
    given = arguments_of(RBFInterpolator.__init__, args, kwargs)
    self = given.pop("self")
    RBFInterpolator.__init__(self, **copied_for("RBFInterpolator", given))
    y, d = as_array(given["y"]).astype(np.float64), as_array(given["d"])
    if d.dtype.kind == "c" or self.neighbors is not None:
        raise refused(
            "scipy.interpolate.RBFInterpolator cannot be differentiated with neighbors= or complex "
            "data. Leave neighbors out, and interpolate the real and imaginary parts separately."
        )
    epsilon = self.epsilon if given["epsilon"] is None else given["epsilon"]
    radial, monomials = _terms(self, y, y, epsilon)
    radial = radial + np.eye(len(y)) * column(as_array(given["smoothing"]), 2)
    d, count = d.reshape(len(y), -1), monomials.shape[1]
    system = np.block([[radial, monomials], [monomials.T, np.zeros((count, count))]])
    model = np.linalg.solve(system, np.concatenate([d, np.zeros((count, d.shape[1]))]))
    store(self, y=y, d=d.copy(), epsilon=epsilon, _coeffs=exactly(self._coeffs, model))


def _radial(rbf: Any, x: Any, y: Any, epsilon: Any, coefficients: Any) -> Any:
    rbf = copy(rbf)
    rbf.y, rbf.epsilon, rbf._coeffs = y, float(epsilon), coefficients
    return RBFInterpolator.__call__(rbf, x)


@method(RBFInterpolator.__call__, "y", "d", "epsilon")
def call_radial(self: Any, x: Any, *, attributes: Any) -> Any:
    x, (y, _, epsilon) = as_array(x), attributes
    if self.neighbors is not None:
        raise refused(
            "scipy.interpolate.RBFInterpolator cannot be differentiated with neighbors=. Leave "
            "that argument out."
        )
    value = value_of(_radial)(self, x, y, epsilon, self._coeffs)
    return exactly(value, np.concatenate(_terms(self, x, y, epsilon), 1) @ self._coeffs)
