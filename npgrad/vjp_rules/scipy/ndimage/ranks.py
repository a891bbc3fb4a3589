"""Rules for filters that pick one element of each window. Equal elements share the gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import ndimage

from npgrad.core.operands import as_array
from npgrad.numpy_api.define import composite
from npgrad.vjp_rules.scipy._modelled import arguments_of, exactly, refused, setting, value_of
from npgrad.vjp_rules.scipy._sliding import extend
from npgrad.vjp_rules.scipy.ndimage.output import delivered, dtype_of


def windows(x: Any, axes: Any, footprint: Any, origins: Any, modes: Any, cval: Any) -> Any:
    """Stack one shifted view of ``x`` for each element of the footprint, along a new first axis."""
    shape = x.shape
    for axis, m, origin, mode in zip(axes, footprint.shape, origins, modes, strict=True):
        x = extend(x, axis, m // 2 + origin, (m - 1) // 2 - origin, mode, cval)
    views = []
    for place in np.argwhere(footprint).tolist():
        starts = dict(zip(axes, place, strict=True))
        box = (slice(starts.get(i, 0), starts.get(i, 0) + n) for i, n in enumerate(shape))
        views.append(x[tuple(box)])
    return np.stack(views)


def picked(value: Any, candidates: Any) -> Any:
    """Return ``value`` with the derivative of the candidates that it was taken from."""
    same = (candidates == value) | (np.isnan(candidates) & np.isnan(value))
    # Choose the nearest candidates, since the output may have a lower precision.
    gap = abs(np.where(same, 0, candidates) - np.where(same, 0, value))
    gap = np.where(np.isnan(gap), np.inf, gap)
    chosen = gap == np.min(gap, 0)
    return exactly(value, np.sum(np.where(chosen, candidates, 0), 0) / np.sum(chosen, 0))


def _candidates(name: str, x: Any, given: dict[str, Any]) -> Any:
    axes = given.get("axis", given.get("axes"))
    axes = list(range(x.ndim)) if axes is None else (np.atleast_1d(axes) % x.ndim).tolist()
    # SciPy's filters differ in which arguments they reorder with the axes.
    if axes != sorted(axes):
        raise refused(
            f"{name} can be differentiated only with its axes in increasing order. Sort axes=, and "
            "reorder the other arguments to match."
        )
    structure = None if given.get("structure") is None else as_array(given["structure"])
    if given.get("footprint") is not None:
        footprint = np.asarray(given["footprint"], bool)
    else:
        size = given["size"] if structure is None else structure.shape
        footprint = np.ones(np.broadcast_to(size, len(axes)).astype(int), bool)
    origins, modes = (np.broadcast_to(given[key], len(axes)) for key in ("origin", "mode"))
    dilates = name.endswith("dilation")
    if dilates:
        footprint, origins = np.flip(footprint), np.array(footprint.shape) % 2 - 1 - origins
    seen = windows(x, axes, footprint, origins.tolist(), modes.tolist(), given["cval"])
    if structure is None:
        return seen
    heights = (np.flip(structure) if dilates else -structure)[footprint]
    return seen + heights.reshape(-1, *[1] * x.ndim)


def _register(func: Callable[..., Any]) -> None:
    name = f"scipy.ndimage.{func.__name__}"

    @composite(func)
    def handler(*args: Any, **kwargs: Any) -> Any:
        given = arguments_of(func, args, kwargs)
        x, output = as_array(given.pop("input")), given.pop("output")
        for key in given.keys() - {"cval", "structure"}:
            given[key] = setting(name, key, given[key])
        value = value_of(func)(x, output=dtype_of(output), **given)
        return delivered(picked(value, _candidates(name, x, given)) if x.size else value, output)


for _func in (
    ndimage.median_filter,
    ndimage.rank_filter,
    ndimage.percentile_filter,
    ndimage.minimum_filter,
    ndimage.maximum_filter,
    ndimage.minimum_filter1d,
    ndimage.maximum_filter1d,
    ndimage.grey_erosion,
    ndimage.grey_dilation,
):
    _register(_func)
