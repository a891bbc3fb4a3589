"""Rules for ``RegularGridInterpolator`` and ``interpn``, in the values, grid and points."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import interpolate
from scipy.interpolate import RegularGridInterpolator

from npgrad.core.operands import as_array
from npgrad.core.values import Value, as_plain
from npgrad.memory.indexing import read
from npgrad.numpy_api.define import arrays_in, composite, reject_keywords, replace_arrays
from npgrad.vjp_rules.scipy._modelled import exactly, refused, value_of
from npgrad.vjp_rules.scipy.interpolate.bsplines import basis, coefficients, default_knots
from npgrad.vjp_rules.scipy.interpolate.common import column, method, store

_DEGREES = {"nearest": 1, "linear": 1, "slinear": 1, "cubic": 3, "quintic": 5}


def _ascending(grid: Any, values: Any) -> tuple[Any, Any]:
    grid = [x.astype(np.float64) for x in grid]
    for axis, x in enumerate(grid):
        if x[0] > x[-1]:
            grid[axis], values = x[::-1], np.flip(values, axis)
    return tuple(grid), values


@composite(RegularGridInterpolator.__init__)
def construct(
    self: Any,
    points: Any,
    values: Any,
    method: str = "linear",
    bounds_error: bool = True,
    fill_value: Any = np.nan,
    *,
    solver: Any = None,
    solver_args: Any = None,
) -> None:
    reject_keywords("RegularGridInterpolator", solver=solver, solver_args=solver_args)
    grid, values = [as_array(x) for x in points], as_array(values)
    plain = replace_arrays((grid, values, method, bounds_error, fill_value), as_plain)
    RegularGridInterpolator.__init__(self, *plain)
    grid, values = _ascending(grid, values)
    values = values.astype(self.values.dtype, copy=False)
    store(self, grid=grid, values=values, fill_value=fill_value)


def _taps(x: Any, at: Any, name: str, nu: int) -> tuple[Any, Any]:
    """Return the indices and weights of the coefficients that each point reads along one axis."""
    if len(x) == 1:
        return np.zeros((1, len(at)), np.intp), np.ones((1, len(at)))
    k = _DEGREES[name]
    index, weights = basis(default_knots(x, k), k, at, nu)
    if name != "nearest":
        return index, weights
    low, high = read(x, index[0]), read(x, index[1])
    return index[:1] + ((at - low) / (high - low) > 0.5), np.ones((1, len(at)))


def _interpolated(grid: Any, values: Any, points: Any, name: str, nu: Any) -> Any:
    k, count, taps = _DEGREES[name], len(grid), []
    for axis, x in enumerate(grid):
        if k > 1:
            solved = coefficients(default_knots(x, k), k, x, np.moveaxis(values, axis, 0))
            values = np.moveaxis(solved, 0, axis)
        taps.append(_taps(x, points[:, axis], name, 0 if nu is None else int(nu[axis])))
    flat = taps[0][0]
    for (index, _), x in zip(taps[1:], grid[1:], strict=True):
        flat = flat[..., None, :] * len(x) + index
    samples = read(values.reshape((-1, *values.shape[count:])), flat)
    for axis in reversed(range(count)):
        samples = np.sum(samples * column(taps[axis][1], samples.ndim - axis), axis)
    return samples


def _as_points(xi: Any) -> Any:
    return tuple(map(as_array, xi)) if isinstance(xi, tuple) else as_array(xi)


def _model(grid: Any, values: Any, fill: Any, name: str, xi: Any, nu: Any) -> Any:
    if name not in _DEGREES:
        raise refused(
            f"RegularGridInterpolator and interpn cannot be differentiated with method={name!r}. "
            f"Use one of these methods: {', '.join(_DEGREES)}."
        )
    if isinstance(xi, tuple):
        xi = xi[0] if len(xi) == 1 else np.stack(np.broadcast_arrays(*xi), -1)
    points = xi.reshape(-1, len(grid)).astype(np.float64)
    low, high = (np.stack([x[end] for x in grid]) for end in (0, -1))
    outside, missing = np.any((points < low) | (points > high), 1), np.any(np.isnan(points), 1)
    unused = missing if fill is None else missing | outside
    model = _interpolated(grid, values, np.where(unused[:, None], low, points), name, nu)
    if fill is not None:
        model = np.where(column(outside, model.ndim), fill, model)
    return np.where(column(missing, model.ndim), np.nan, model)


def _rebuilt(arguments: Any, xi: Any, nu: Any) -> Any:
    return RegularGridInterpolator(*arguments)(xi, nu=nu)


@method(RegularGridInterpolator.__call__, "grid", "values", "fill_value")
def call(self: Any, xi: Any, method: Any = None, *, nu: Any = None, attributes: Any) -> Any:
    grid, values, fill = attributes
    name = self.method if method is None else method
    xi = _as_points(xi)
    if any(isinstance(x, Value) for x in arrays_in(attributes)):
        value = value_of(_rebuilt)((grid, values, name, self.bounds_error, fill), xi, nu)
    else:
        value = value_of(RegularGridInterpolator.__call__)(self, xi, method, nu=nu)
    return exactly(value, _model(grid, as_array(values), fill, name, xi, nu))


@composite(interpolate.interpn)
def interpn(
    points: Any,
    values: Any,
    xi: Any,
    method: str = "linear",
    bounds_error: bool = True,
    fill_value: Any = np.nan,
) -> Any:
    grid, values, xi = [as_array(x) for x in points], as_array(values), _as_points(xi)
    value = value_of(interpolate.interpn)(grid, values, xi, method, bounds_error, fill_value)
    return exactly(value, _model(*_ascending(grid, values), fill_value, method, xi, None))
