"""Rules for medians, quantiles and percentiles, as weighted sums of order statistics."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from npgrad.autodiff.masked_pass import kink
from npgrad.core.operands import as_array
from npgrad.core.values import Duck, raw
from npgrad.dispatch import Op
from npgrad.errors import warn
from npgrad.numpy_api.define import composite
from npgrad.vjp_rules.moments import align_weights, mean
from npgrad.vjp_rules.nan_reductions import ALL_NAN, nanmean
from npgrad.vjp_rules.reductions import Axes, as_reduced, keeps, merge_axes
from npgrad.vjp_rules.sorting import order_statistics

# Hyndman and Fan's alpha and beta, for the methods that are continuous in q.
_CONTINUOUS = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (0.5, 0.5),
    "weibull": (0, 0),
    "linear": (1, 1),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
# The rank that a method picks among n elements.
_PICKING = {
    "inverted_cdf": lambda n, q: np.ceil(n * q - 1),
    "closest_observation": lambda n, q: np.rint(n * q) - 1,
    "lower": lambda n, q: np.floor((n - 1) * q),
    "higher": lambda n, q: np.ceil((n - 1) * q),
    "nearest": lambda n, q: np.rint((n - 1) * q),
}
_METHODS = (*_CONTINUOUS, *_PICKING, "averaged_inverted_cdf", "midpoint")


def _as_rows(a: Any, axes: Axes) -> Any:
    rows = merge_axes(a, axes)
    return rows.reshape(math.prod(rows.shape[:-1]), rows.shape[-1])


class _Samples:
    """The slices of an array as rows, with the number of elements that count in each."""

    def __init__(self, a: Any, axis: Any, skips_nan: bool) -> None:
        every_axis = range(a.ndim) if axis is None else normalize_axis_tuple(axis, a.ndim)
        self.axes = tuple(sorted(every_axis))
        self.rows = _as_rows(a, self.axes)
        self.count: Any = self.rows.shape[1]
        self.skipped: Any = None
        self.spoiled: Any = False
        if a.dtype.kind in "fc" and not skips_nan:
            self.spoiled = np.any(np.isnan(self.rows), axis=1, keepdims=True)
        elif a.dtype.kind in "fc":
            self.skipped = np.isnan(self.rows)
            self.rows = np.where(self.skipped, np.nan, self.rows)  # Constant NaNs get no gradient.
            self.count = np.sum(~self.skipped, axis=1, keepdims=True)
            if np.any(self.count == 0):
                warn(ALL_NAN, RuntimeWarning)

    def at(self, *ranks: Any) -> Any:
        """Return the elements of the sorted rows at each array of ranks. NaN sorts last."""
        height, width = self.rows.shape
        starts = np.arange(height)[:, None] * width
        flat = []
        for rank in ranks:
            rank = np.maximum(np.minimum(rank.astype(np.intp), self.count - 1), 0)
            flat.append(starts + np.where(self.spoiled, width - 1, rank))
        return order_statistics(self.rows, np.stack(flat))


def _median(a: Any, axis: Any, keepdims: Any, skips_nan: bool) -> Any:
    a = as_array(a)
    if not a.size:
        axes = None if axis is None else normalize_axis_tuple(axis, a.ndim)
        return (nanmean if skips_nan else mean)(a, axes, keepdims=keepdims)
    samples = _Samples(a, axis, skips_nan)
    count = as_array(samples.count)
    is_odd = type(samples.count) is int and samples.count % 2
    middle = samples.at(count // 2) if is_odd else samples.at((count - 1) // 2, count // 2)
    return as_reduced(mean(middle, 0), a.shape, samples.axes, keepdims)


def _define_median(func: Any, skips_nan: bool) -> None:
    @composite(func)
    def median(
        a: Any,
        axis: Any = None,
        out: Any = None,
        overwrite_input: bool = False,  # This only permits overwriting, so it can be ignored.
        keepdims: Any = False,
    ) -> Any:
        return _median(a, axis, keepdims, skips_nan)


_define_median(np.median, skips_nan=False)
_define_median(np.nanmedian, skips_nan=True)


def _between(samples: _Samples, rank: Any, fraction: Any, dtype: Any) -> Any:
    """Interpolate from ``rank`` to the next, starting at the nearer so both ends are exact."""
    ends = samples.at(rank, rank + 1)
    low, high = ends[0], ends[1]
    fraction = fraction.astype(dtype, copy=False)
    is_past_half = fraction >= 0.5
    step = np.where(is_past_half, fraction - 1, fraction)
    return np.where(is_past_half, high, low) + (high - low) * step


_knots = Op(
    "quantile_knots",
    lambda x, at: x,
    lambda g, x, at: g * kink(np.ones(x.shape, x.dtype), lambda: at, x),
    None,
    label="np.quantile",
)


def _unweighted(samples: _Samples, q: Any, method: str, is_weak: bool) -> Any:
    n = samples.count if type(samples.count) is int else samples.count.astype(q.dtype)
    if method in _PICKING:
        return samples.at(_PICKING[method](n, q))[0]
    if method == "linear" and q.dtype.kind != "f":
        return samples.at((n - 1) * q)[0]
    if method in ("linear", "midpoint"):
        place = (n - 1) * q
    else:
        alpha, beta = _CONTINUOUS.get(method, (0, 1))
        place = n * q + (alpha + q * (1 - alpha - beta)) - 1
    dtype = np.result_type(samples.rows.dtype, 1.0 if is_weak else place.dtype, 1.0)
    below = np.floor(place)
    if method == "midpoint":
        return _between(samples, below, np.where(place == below, 0.0, 0.5), dtype)
    if method == "averaged_inverted_cdf":
        return _between(samples, below, np.where(place == below, 0.5, 1.0), dtype)
    if not isinstance(q, Duck):
        return _between(samples, below, place - below, dtype)
    # Where q falls on an element, the derivative in q is the mean of the one-sided derivatives that
    # lie within [0, 1].
    before = np.ceil(place) - 1
    left, right = np.where(q == 0, below, before), np.where(q == 1, before, below)
    place = _knots(place, left != right)
    from_left = _between(samples, left, place - left, dtype)
    from_right = _between(samples, right, place - right, dtype)
    return np.where(np.isfinite(from_left), from_left / 2 + from_right / 2, from_right)


def _weighted_ranks(rows: Any, weights: Any, q: Any) -> Any:
    """Return the first rank at which each row's distribution function reaches each q."""
    mass = np.take_along_axis(weights, np.argsort(rows, axis=1), 1).cumsum(1, np.float64)
    cdf = mass / mass[:, -1:]
    cdf = np.where(cdf == 0, -1, cdf.astype(q.dtype) if q.dtype.kind == "f" else cdf)
    if len(cdf) <= len(q):
        return np.stack([np.searchsorted(row, q) for row in cdf])
    return np.stack([(cdf < level).sum(axis=1) for level in q], 1)


_find_weighted = Op("weighted_ranks", _weighted_ranks, label="np.quantile")


def _weighted(samples: _Samples, q: Any, weights: Any) -> Any:
    if np.any(weights < 0):
        raise ValueError("Weights must be non-negative.")
    if samples.skipped is not None:
        weights = np.where(samples.skipped, samples.count == 0, weights)
    mass = np.sum(weights, axis=1, dtype=np.float64)
    if not np.all(np.isfinite(mass) & (mass > 0)):
        raise ValueError("Weights included NaN, inf or were all zero.")
    if not q.size or not len(samples.rows):
        return samples.at(q)[0]
    return samples.at(_find_weighted(samples.rows, weights, q))[0]


def _define_quantile(func: Any, whole: int, skips_nan: bool) -> None:
    @composite(func)
    def quantile(
        a: Any,
        q: Any,
        axis: Any = None,
        out: Any = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: Any = False,
        *,
        weights: Any = None,
        interpolation: str | None = None,  # The name of `method` in older NumPy.
    ) -> Any:
        method = interpolation or method
        a, is_weak, q = as_array(a), type(raw(q)) in (int, float), as_array(q)
        levels = q.reshape(-1) if whole == 1 else q.reshape(-1) / whole
        _check(a, levels, whole, method, weights)
        if skips_nan and not a.size:
            return nanmean(a, axis, keepdims=keepdims)
        samples = _Samples(a, axis, skips_nan)
        if not samples.rows.shape[1]:
            raise IndexError("cannot take a quantile along an axis of size 0")
        if weights is None:
            result = _unweighted(samples, levels, method, is_weak)
        else:
            weights = np.broadcast_to(align_weights(weights, a, axis), a.shape)
            result = _weighted(samples, levels, _as_rows(weights, samples.axes))
        shape = [1 if i in samples.axes else n for i, n in enumerate(a.shape)]
        if not keeps(keepdims):
            shape = [n for i, n in enumerate(shape) if i not in samples.axes]
        result = result.T.reshape((*q.shape, *shape))
        return result if result.ndim else result[()]


def _check(a: Any, levels: Any, whole: int, method: str, weights: Any) -> None:
    if a.dtype.kind == "c":
        raise TypeError("a must be an array of real numbers")
    if not np.all((levels >= 0) & (levels <= 1)):
        name = "Quantiles" if whole == 1 else "Percentiles"
        raise ValueError(f"{name} must be in the range [0, {whole}]")
    if weights is not None and method != "inverted_cdf":
        raise ValueError(f"Only method 'inverted_cdf' supports weights. Got: {method}.")
    if method not in _METHODS:
        raise ValueError(f"{method!r} is not a valid method. Use one of: {_METHODS}")


_define_quantile(np.quantile, 1, skips_nan=False)
_define_quantile(np.nanquantile, 1, skips_nan=True)
_define_quantile(np.percentile, 100, skips_nan=False)
_define_quantile(np.nanpercentile, 100, skips_nan=True)
