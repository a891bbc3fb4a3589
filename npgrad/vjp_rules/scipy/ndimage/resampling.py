"""Rules for spline interpolation of images, in the values and in the coordinates."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import ndimage

from npgrad.core.operands import as_array
from npgrad.dispatch import Op
from npgrad.memory.indexing import read
from npgrad.numpy_api.define import composite
from npgrad.vjp_rules.scipy._modelled import exactly, refused, setting, value_of
from npgrad.vjp_rules.scipy._sliding import extend, fold
from npgrad.vjp_rules.scipy.ndimage.output import delivered, dtype_of

# SciPy pads by this much in the modes that its prefilter has no boundary condition for.
_MARGIN = 12
_SYMMETRIC = ("nearest", "reflect", "grid-mirror", "grid-wrap")


def _spline_filter(x: Any, *, order: int, axis: int, mode: str, transposed: bool) -> Any:
    def run(x: Any, axis: int) -> Any:
        return ndimage.spline_filter1d(x, order, axis, np.result_type(x, np.float64), mode)

    if not transposed:
        return run(x, axis)
    x, n = np.moveaxis(x, axis, -1), x.shape[axis]
    if n < 64:  # SciPy's boundary conditions are exact only on a long axis.
        return np.moveaxis(x @ run(np.eye(n), 0), -1, axis)
    # The filter is symmetric, if the ends of a mirrored axis count half.
    weights = np.ones(n)
    weights[[0, -1]] = 1 if mode in _SYMMETRIC else 0.5
    return np.moveaxis(run(x / weights, -1) * weights, -1, axis)


_prefilter: Op = Op(
    "scipy.ndimage.spline_filter1d",
    _spline_filter,
    lambda g, order, axis, mode, transposed: _prefilter(
        g, order=order, axis=axis, mode=mode, transposed=not transposed
    ),
    host_only=True,
)


@composite(ndimage.spline_filter1d)
def spline_filter1d(
    input: Any, order: int = 3, axis: int = -1, output: Any = np.float64, mode: str = "mirror"
) -> Any:
    x = as_array(input)
    value = value_of(ndimage.spline_filter1d)(x, order, axis, dtype_of(output), mode)
    model = _prefilter(x, order=order, axis=axis, mode=mode, transposed=False)
    return delivered(exactly(value, model), output)


def _weights(fraction: Any, order: int) -> Any:
    """Evaluate the ``order + 1`` B-splines on integer knots that cover each point."""
    weights = [np.ones(fraction.shape)]
    for k in range(1, order + 1):
        rising = [w * ((fraction + (k - 1 - i)) / k) for i, w in enumerate(weights)]
        falling = [w - up for w, up in zip(weights, rising, strict=True)]
        weights = [falling[0], *map(np.add, rising, falling[1:]), rising[-1]]
    return np.stack(weights)


def _taps(at: Any, n: int, order: int, mode: str) -> tuple[Any, Any]:
    """Return the indices and weights of the samples that each point reads along one axis."""
    if mode == "wrap" and n > 1:
        at = np.where((at < 0) | (at > n - 1), at % (n - 1), at)
    at = at if order % 2 else at + 0.5
    cell = np.floor(at)
    # At the last sample, only the derivative from the left exists.
    if order == 1 and mode in ("constant", "wrap"):
        cell = np.minimum(cell, n - 2)
    index = cell.astype(np.intp) + (np.arange(order + 1) - order // 2)[:, None]
    if mode == "grid-constant":
        mode = "nearest"  # The caller has padded the array with the constant.
    return fold(index, n, mode if mode in _SYMMETRIC else "mirror"), _weights(at - cell, order)


def _sampled(x: Any, points: Any, order: int, mode: str, cval: Any, prefilter: bool) -> Any:
    """Evaluate the spline through ``x`` at ``points``, which has a row for each axis."""
    points = points.astype(np.float64)
    inside = np.isfinite(points)
    if mode == "constant":
        inside = (points >= 0) & (points <= np.array(x.shape)[:, None] - 1)
    points = np.where(inside, points, 0)

    def pad(x: Any, width: int) -> Any:
        for axis in range(x.ndim):
            x = extend(x, axis, width, width, mode, cval)
        return x

    if prefilter and order > 1:
        if mode in ("nearest", "grid-constant"):
            x, points = pad(x, _MARGIN), points + _MARGIN
        for axis in range(x.ndim):
            x = _prefilter(x, order=order, axis=axis, mode=mode, transposed=False)
    if mode == "grid-constant":
        x, points = pad(x, 1), points + 1
    taps = [_taps(points[axis], n, order, mode) for axis, n in enumerate(x.shape)]
    flat = taps[0][0]
    for (index, _), n in zip(taps[1:], x.shape[1:], strict=True):
        flat = flat[..., None, :] * n + index
    samples = read(x.reshape(-1), flat)
    for _, weights in reversed(taps):
        samples = np.sum(samples * weights, -2)
    return np.where(np.all(inside, 0), samples, cval)


@composite(ndimage.map_coordinates)
def map_coordinates(
    input: Any,
    coordinates: Any,
    output: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
) -> Any:
    x, points, options = as_array(input), as_array(coordinates), (order, mode, cval, prefilter)
    value = value_of(ndimage.map_coordinates)(x, points, dtype_of(output), *options)
    return delivered(exactly(value, _sampled(x, points.reshape(x.ndim, -1), *options)), output)


def _grid(shape: tuple[int, ...]) -> Any:
    return np.indices(shape, np.float64).reshape(len(shape), -1)


@composite(ndimage.shift)
def shift(
    input: Any,
    shift: Any,
    output: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
) -> Any:
    x, shift, options = as_array(input), as_array(shift), (order, mode, cval, prefilter)
    value = value_of(ndimage.shift)(x, shift, dtype_of(output), *options)
    points = _grid(x.shape) - shift.reshape(-1, 1)
    return delivered(exactly(value, _sampled(x, points, *options)), output)


@composite(ndimage.affine_transform)
def affine_transform(
    input: Any,
    matrix: Any,
    offset: Any = 0.0,
    output_shape: Any = None,
    output: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
) -> Any:
    x, matrix, offset = as_array(input), as_array(matrix), as_array(offset)
    n, options = x.ndim, (order, mode, cval, prefilter)
    shape = setting("scipy.ndimage.affine_transform", "output_shape", output_shape)
    if shape is None and dtype_of(output) is not output:
        shape = output.shape
    value = value_of(ndimage.affine_transform)(x, matrix, offset, shape, dtype_of(output), *options)
    if matrix.ndim == 2 and matrix.shape[1] == n + 1:  # The matrix is in homogeneous coordinates.
        matrix, offset = matrix[:n, :n], matrix[:n, n]
    grid = _grid(value.shape)
    points = (matrix @ grid if matrix.ndim == 2 else matrix[:, None] * grid) + offset.reshape(-1, 1)
    return delivered(exactly(value, _sampled(x, points, *options)), output)


@composite(ndimage.zoom)
def zoom(
    input: Any,
    zoom: Any,
    output: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
    *,
    grid_mode: bool = False,
) -> Any:
    x, options = as_array(input), (order, mode, cval, prefilter)
    zoom = setting("scipy.ndimage.zoom", "zoom", zoom)
    # SciPy fails to pass grid_mode on when it zooms the real and imaginary parts.
    if grid_mode and x.dtype.kind == "c":
        raise refused(
            "scipy.ndimage.zoom cannot be differentiated with grid_mode=True on a complex image. "
            "Zoom the real and imaginary parts separately."
        )
    value = value_of(ndimage.zoom)(x, zoom, dtype_of(output), *options, grid_mode=grid_mode)
    old, new = (np.array(shape)[:, None] - (not grid_mode) for shape in (x.shape, value.shape))
    half = 0.5 * grid_mode
    points = (_grid(value.shape) + half) * (old / np.maximum(new, 1)) - half
    return delivered(exactly(value, _sampled(x, points, *options)), output)
