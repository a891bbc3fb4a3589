"""The rule for ``np.pad``, which concatenates margin, array and margin along each axis in turn."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from npgrad.core.operands import as_array
from npgrad.numpy_api.define import composite
from npgrad.vjp_rules.shapes import BACKWARDS, along, known, laid_out, resized

_STATISTICS: dict[str, Any] = {
    "maximum": np.max,
    "minimum": np.min,
    "mean": np.mean,
    "median": np.median,
}
# The one keyword that each mode takes.
_KEYWORDS = {
    "constant": "constant_values",
    "linear_ramp": "end_values",
    **dict.fromkeys(("reflect", "symmetric"), "reflect_type"),
    **dict.fromkeys(_STATISTICS, "stat_length"),
    **dict.fromkeys(("edge", "wrap", "empty"), ""),
}


class _Margin(NamedTuple):
    """The padding on one side of one axis."""

    axis: int
    after: bool
    width: int

    def nearest(self, a: Any, count: int) -> Any:
        """Return the ``count`` elements of ``a`` that lie next to the margin."""
        start = max(a.shape[self.axis] - count, 0) if self.after else 0
        return along(a, self.axis, slice(start, start + count))

    def filled(self, a: Any, value: Any) -> Any:
        """Return the margin of ``a``, filled with ``value``."""
        shape = resized(a.shape, self.axis, self.width)
        return np.broadcast_to(value.astype(a.dtype, copy=False), shape)

    def outwards(self, a: Any) -> Any:
        """Reverse the axis if this margin comes before the array. A second call undoes that."""
        return a if self.after else along(a, self.axis, BACKWARDS)


def _copies(a: Any, margin: _Margin, mode: Any) -> Any:
    """Return a margin made of elements of ``a``, by letting NumPy pad their indices."""
    widths = (0, margin.width) if margin.after else (margin.width, 0)
    positions = np.pad(np.arange(a.shape[margin.axis]), widths, mode)
    outer = positions[-margin.width :] if margin.after else positions[: margin.width]
    return along(a, margin.axis, outer)


def _point_reflections(a: Any, margin: _Margin, with_edge: bool) -> Any:
    """Return an odd reflection: reflect ``a`` in its edge value repeatedly to fill the margin."""
    axis, image, parts, missing = margin.axis, margin.outwards(a), [], margin.width
    skip = 0 if with_edge else 1
    while missing:
        mirrored = along(along(image, axis, BACKWARDS), axis, slice(missing + skip))
        image = 2 * along(mirrored, axis, slice(1)) - mirrored
        parts.append(along(image, axis, slice(skip, None)))
        missing -= parts[-1].shape[axis]
    return margin.outwards(np.concatenate(parts, axis)).astype(a.dtype, copy=False)


def _ramp(a: Any, margin: _Margin, end: Any) -> Any:
    edge = np.squeeze(margin.nearest(a, 1), margin.axis)
    inwards = np.linspace(end, edge, margin.width, endpoint=False, dtype=a.dtype, axis=margin.axis)
    return along(inwards, margin.axis, BACKWARDS) if margin.after else inwards


def _statistic(a: Any, margin: _Margin, mode: str, length: int) -> Any:
    if not length and mode in ("maximum", "minimum"):
        raise ValueError("stat_length of 0 yields no value for padding")
    value = _STATISTICS[mode](margin.nearest(a, length), axis=margin.axis, keepdims=True)
    rounds = a.dtype.kind in "iu" and value.dtype.kind == "f"
    return margin.filled(a, np.rint(value) if rounds else value)


def _counts(counts: Any, ndim: int) -> list[list[int]]:
    """Convert widths or lengths to one pair of ints for each axis."""
    counts = np.round(counts).astype(np.intp)
    if (counts < 0).any():
        raise ValueError("index can't contain negative values")
    return np.broadcast_to(counts, (ndim, 2)).tolist()


def _widths(pad_width: Any, ndim: int) -> list[list[int]]:
    if isinstance(pad_width, dict):
        by_axis, pad_width = pad_width, [np.zeros(2, int)] * ndim
        for axis, width in by_axis.items():
            pad_width[axis] = np.broadcast_to(width, 2)
    if np.asarray(pad_width).dtype.kind != "i":
        raise TypeError("`pad_width` must be of integral type.")
    return _counts(pad_width, ndim)


def _filler(mode: str, setting: Any, ndim: int) -> Callable[[Any, _Margin], Any]:
    """Return the function that computes a margin. ``setting`` is the mode's keyword argument."""
    if mode in ("constant", "empty", "linear_ramp"):
        values = np.broadcast_to(as_array(0 if setting is None else setting), (ndim, 2))
        if mode == "linear_ramp":
            return lambda a, margin: _ramp(a, margin, values[margin.axis, int(margin.after)])
        return lambda a, margin: margin.filled(a, values[margin.axis, int(margin.after)])
    if mode in _STATISTICS:
        if setting is None:
            return lambda a, margin: _statistic(a, margin, mode, a.shape[margin.axis])
        lengths = _counts(known(setting), ndim)
        return lambda a, margin: _statistic(a, margin, mode, lengths[margin.axis][margin.after])

    def continued(a: Any, margin: _Margin) -> Any:
        if mode == "edge" or a.shape[margin.axis] == 1:
            return margin.filled(a, margin.nearest(a, 1))
        if setting == "odd":
            return _point_reflections(a, margin, with_edge=mode == "symmetric")
        return _copies(a, margin, mode)

    return continued


def _pad_by_function(array: Any, widths: Any, function: Any, kwargs: dict[str, Any]) -> Any:
    padded = pad(array, widths)
    for axis, pair in enumerate(widths):
        lines = np.moveaxis(padded, axis, -1)
        for index in np.ndindex(lines.shape[:-1]):
            function(lines[index], tuple(pair), axis, kwargs)
    return padded


@composite(np.pad)
def pad(array: Any, pad_width: Any, mode: Any = "constant", **kwargs: Any) -> Any:
    array = as_array(array)
    widths = _widths(known(pad_width), array.ndim)
    if callable(mode):
        return _pad_by_function(array, widths, mode, kwargs) if widths else np.copy(array)
    if mode not in _KEYWORDS:
        raise ValueError(f"mode '{mode}' is not supported")
    setting = kwargs.pop(_KEYWORDS[mode], None)
    if kwargs:
        raise ValueError(f"unsupported keyword arguments for mode '{mode}': {set(kwargs)}")
    if not array.size and mode not in ("constant", "empty"):
        for axis, pair in enumerate(widths):
            if any(pair) and not array.shape[axis]:
                raise ValueError(
                    f"can't extend empty axis {axis} using modes other than 'constant' or 'empty'"
                )
        mode, setting = "empty", None

    fill, result = _filler(mode, setting, array.ndim), array
    for axis, (before, after) in enumerate(widths):
        if before or after:
            first = [fill(result, _Margin(axis, False, before))] if before else []
            last = [fill(result, _Margin(axis, True, after))] if after else []
            result = np.concatenate([*first, result, *last], axis)
    return laid_out(np.copy(array) if result is array else result, array)
