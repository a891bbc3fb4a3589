"""Rules for differences and integrals of sampled data."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from npgrad.core.operands import as_array, as_operand
from npgrad.numpy_api.define import composite
from npgrad.vjp_rules.basics import NO_VALUE


def between(x: Any, axis: int, start: int | None, stop: int | None) -> Any:
    """Return ``x[start:stop]`` along a non-negative axis."""
    return x[(slice(None),) * axis + (slice(start, stop),)]


def along(vector: Any, axis: int, ndim: int) -> Any:
    """Reshape a vector to broadcast along a non-negative axis."""
    return vector.reshape(vector.shape + (1,) * (ndim - axis - 1))


@composite(np.diff)
def diff(
    a: Any, n: int = 1, axis: int = -1, prepend: Any = NO_VALUE, append: Any = NO_VALUE
) -> Any:
    if n == 0:
        return a
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n!r}")
    a = as_array(a)
    if not a.ndim:
        raise ValueError("diff requires input that is at least one dimensional")
    axis = normalize_axis_index(axis, a.ndim)
    if prepend is not NO_VALUE or append is not NO_VALUE:
        edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        parts = [as_array(part) for part in (prepend, a, append) if part is not NO_VALUE]
        a = np.concatenate([p if p.ndim else np.broadcast_to(p, edge) for p in parts], axis)
    subtract = np.not_equal if a.dtype == bool else np.subtract
    for _ in range(n):
        a = subtract(between(a, axis, 1, None), between(a, axis, None, -1))
    return a


@composite(np.ediff1d)
def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Any:
    ary = as_array(ary).ravel()
    steps = ary[1:] - ary[:-1]
    if to_begin is None and to_end is None:
        return steps
    parts = [as_array(part).ravel() for part in (to_begin, steps, to_end) if part is not None]
    return np.concatenate(parts, dtype=ary.dtype, casting="same_kind")


def _spacing(given: Any, length: int) -> Any:
    """Return the scalar step of an axis, or the steps between its coordinates."""
    if np.ndim(given := as_operand(given)) == 0:
        return given
    if given.ndim != 1:
        raise ValueError("distances must be either scalars or 1d")
    if len(given) != length:
        raise ValueError("when 1d, distances must match the length of the corresponding dimension")
    steps = diff(given.astype(np.float64) if given.dtype.kind in "iu" else given)
    # Tracked coordinates can vary, so they need the general formula even if evenly spaced.
    return steps[0] if type(steps) is np.ndarray and np.all(steps == steps[0]) else steps


def _edge_derivative(f0: Any, f1: Any, f2: Any, near: Any, far: Any) -> Any:
    """Return the derivative of the parabola through three points, at the first point."""
    span = near + far
    return -(near + span) / (near * span) * f0 + span / (near * far) * f1 - near / (far * span) * f2


def _differences(f: Any, step: Any, axis: int, edge_order: int) -> Any:
    if f.shape[axis] < edge_order + 1:
        raise ValueError(
            "Shape of array too small to calculate a numerical gradient, "
            "at least (edge_order + 1) elements are required."
        )

    def sample(i: int) -> Any:
        return between(f, axis, i, i + 1 or None)

    def gap(i: int) -> Any:
        return step[i] if np.ndim(step) else step

    before, after = between(f, axis, None, -2), between(f, axis, 2, None)
    if np.ndim(step):
        back, ahead = along(step[:-1], axis, f.ndim), along(step[1:], axis, f.ndim)
        inner = (
            -ahead / (back * (back + ahead)) * before
            + (ahead - back) / (back * ahead) * between(f, axis, 1, -1)
            + back / (ahead * (back + ahead)) * after
        )
    else:
        inner = (after - before) / (2.0 * step)
    if edge_order == 1:
        first, last = (sample(1) - sample(0)) / gap(0), (sample(-1) - sample(-2)) / gap(-1)
    else:
        first = _edge_derivative(sample(0), sample(1), sample(2), gap(0) * 1.0, gap(1) * 1.0)
        last = -_edge_derivative(sample(-1), sample(-2), sample(-3), gap(-1) * 1.0, gap(-2) * 1.0)
    return np.concatenate([first, inner, last], axis).astype(f.dtype, copy=False)


@composite(np.gradient)
def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    f = as_array(f)
    axes = range(f.ndim) if axis is None else normalize_axis_tuple(axis, f.ndim)
    if not varargs or (len(varargs) == 1 and np.ndim(as_operand(varargs[0])) == 0):
        varargs = (varargs or (1.0,)) * len(axes)
    if len(varargs) != len(axes):
        raise TypeError("invalid number of arguments")
    if edge_order > 2:
        raise ValueError("'edge_order' greater than 2 not supported")
    if f.dtype.kind in "iu":
        f = f.astype(np.float64)
    derivatives = [
        _differences(f, _spacing(given, f.shape[i]), i, edge_order)
        for i, given in zip(axes, varargs, strict=True)
    ]
    return derivatives[0] if len(derivatives) == 1 else tuple(derivatives)


@composite(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y = as_array(y)
    own = range(y.ndim)[axis]  # ``axis`` itself may name another position in ``x``.
    if x is None:
        widths = as_operand(dx)
    else:
        x = as_array(x)
        widths = along(diff(x), own, y.ndim) if x.ndim == 1 else diff(x, axis=axis)
    return np.sum(widths * (between(y, own, 1, None) + between(y, own, None, -1)) / 2.0, axis)
