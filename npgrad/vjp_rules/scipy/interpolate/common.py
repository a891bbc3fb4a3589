"""Helpers for the interpolators: storing tracked arrays in objects, and solving for splines."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import csc_array
from scipy.sparse.linalg import splu

from npgrad.core import registry
from npgrad.dispatch import Op
from npgrad.errors import NonDifferentiableError
from npgrad.memory.indexing import read
from npgrad.numpy_api.define import F, composite
from npgrad.numpy_api.rule_support import stores_in_attribute


def method(func: Any, *attributes: str) -> Callable[[F], F]:
    """Register a method, whose handler gets these attributes of the object as ``attributes``."""
    registry.attributes[func] = attributes
    return composite(func)


def store(obj: Any, **arrays: Any) -> Any:
    """Set attributes of ``obj``, bypassing the properties that would convert them to ndarrays."""
    inner = getattr(obj, "_delegate_to", obj)  # From SciPy 1.18, another object has the data.
    for name, array in arrays.items():
        stored = f"_{name}" if isinstance(getattr(type(inner), name, None), property) else name
        if not hasattr(inner, stored):
            raise NonDifferentiableError(
                f"{type(obj).__name__} cannot be differentiated with this version of SciPy, since "
                f"npgrad cannot find its attribute {name}. Use an earlier version of SciPy."
            )
        setattr(inner, stored, array)
        stores_in_attribute(inner, stored)
    return obj


def column(x: Any, ndim: int) -> Any:
    """Append axes of length 1 to ``x`` until it has ``ndim`` axes."""
    return x.reshape(x.shape + (1,) * (ndim - x.ndim))


def within(points: Any, start: Any, end: Any, extrapolate: Any) -> tuple[Any, Any]:
    """Return where to evaluate each point, and a mask of the points that have a value at all."""
    points = points.reshape(-1).astype(np.float64)
    defined = ~np.isnan(points)
    if extrapolate == "periodic":
        points = start + (points - start) % (end - start)
    elif not extrapolate:
        defined = (points >= np.minimum(start, end)) & (points <= np.maximum(start, end))
    return np.where(defined, points, start), defined


def arranged(values: Any, defined: Any, shape: tuple[int, ...], axis: int) -> Any:
    """Reshape the values at a flat list of points, so that the points' axes replace ``axis``."""
    values = np.where(column(defined, values.ndim), values, np.nan).reshape(
        shape + values.shape[1:]
    )
    return np.moveaxis(values, range(len(shape)), range(axis, axis + len(shape)))


def periodic_integral(primitive: Callable[[Any], Any], limits: Any, start: Any, end: Any) -> Any:
    """Integrate between two limits, given the antiderivative ``primitive`` on one period."""
    turns = np.floor((limits - start) / (end - start))
    at = primitive(np.concatenate([limits - turns * (end - start), np.stack([start, end])]))
    return at[1] - at[0] + (turns[1] - turns[0]) * (at[3] - at[2])


def _solve(entries: Any, rows: Any, columns: Any, rhs: Any) -> Any:
    n = len(rhs)
    entries = entries.astype(np.result_type(entries, rhs, np.float64))
    factors = splu(csc_array((entries, (rows, columns)), (n, n)))
    return factors.solve(rhs.reshape(n, -1).astype(entries.dtype)).reshape(rhs.shape)


def _solve_vjp(
    g: Any, entries: Any, rows: Any, columns: Any, out: Any, wanted: tuple[bool, ...]
) -> tuple[Any, ...]:
    g = solve(entries, columns, rows, g)
    if not wanted[0]:
        return None, None, None, g
    return -np.sum(read(g, rows) * read(out, columns), tuple(range(1, out.ndim))), None, None, g


# Solves a sparse system, whose matrix is given by its entries and their rows and columns.
solve: Op = Op(
    "spline_solve", _solve, label="the equations of a spline", joint=_solve_vjp, host_only=True
)
