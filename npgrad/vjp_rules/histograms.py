"""Rules for histograms. Counts are constant, but weights and bin edges have derivatives."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from npgrad.core.operands import as_array
from npgrad.dispatch import Op
from npgrad.memory.indexing import scatter_add
from npgrad.numpy_api.define import composite, constant_call


def _histogramdd(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
    counts, edges = np.histogramdd(*args, **kwargs)
    return counts, *edges


_bincount = constant_call(np.bincount)
_bin_edges = constant_call(np.histogram_bin_edges)
_count = constant_call(np.histogram, multiple=True)
_count_boxes = constant_call(_histogramdd, multiple=True, label="np.histogramdd")

# This returns NumPy's edges unchanged, with their derivatives in the two ends of the range.
_evenly_spaced = Op(
    "even_bin_edges",
    lambda edges, first, last: edges,
    None,
    lambda g: g * np.linspace(1, 0, len(g)),
    lambda g: g * np.linspace(0, 1, len(g)),
    label="np.histogram_bin_edges",
)


def _optional(x: Any) -> Any:
    return None if x is None else as_array(x)


def _as_bins(bins: Any) -> Any:
    return as_array(bins) if isinstance(bins, list | tuple) else bins


def _track_edges(edges: Any, samples: Any, bins: Any, span: Any) -> Any:
    """Attach to constant bin edges their dependence on the bins, the range or the samples."""
    if np.ndim(bins):
        return as_array(bins)
    if span is None and (not samples.size or samples.dtype.kind != "f"):
        return edges
    first, last = (np.min(samples), np.max(samples)) if span is None else span
    return _evenly_spaced(edges, first, last)


def _weigh(columns: list[Any], edges: list[Any], weights: Any) -> Any:
    """Return the sum of the weights in each bin. Outliers go to border bins that are dropped."""
    shape = tuple(len(ends) + 1 for ends in edges)
    cell: Any = 0
    for column, ends, size in zip(columns, edges, shape, strict=True):
        cell = cell * size + np.searchsorted(ends, column, "right") - (column == ends[-1])
    sums = scatter_add(weights, cell, (math.prod(shape),))
    return sums.reshape(shape)[(slice(1, -1),) * len(shape)].copy()


@composite(np.bincount)
def bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    x = np.zeros(0, np.intp) if isinstance(x, list | tuple) and not x else as_array(x)
    counts = _bincount(x, minlength=minlength)
    if weights is None:
        return counts
    weights = as_array(weights).astype(np.float64, casting="safe", copy=False)
    if weights.shape != x.shape:
        raise ValueError("The weights and list don't have the same length.")
    return scatter_add(weights, x.astype(np.intp, copy=False), counts.shape) if x.size else counts


@composite(np.histogram_bin_edges)
def histogram_bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Any:
    a, bins = as_array(a), _as_bins(bins)
    return _track_edges(_bin_edges(a, bins, range, _optional(weights)), a, bins, range)


@composite(np.histogram)
def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Any, Any]:
    a, bins, weights = as_array(a), _as_bins(bins), _optional(weights)
    # Named bin estimators run only on the host. With their edges, a GPU can still do the counting.
    chosen = _bin_edges(a, bins, range, weights) if isinstance(bins, str) else bins
    counts, edges = _count(a, chosen, range, weights=weights)
    if weights is not None:
        counts = _weigh([a.reshape(-1)], [edges], weights.reshape(-1))
    edges = _track_edges(edges, a, bins, range)
    if density:
        counts = counts / (edges[1:] - edges[:-1]).astype(np.float64) / counts.sum()
    return counts, edges


@composite(np.histogramdd)
def histogramdd(
    sample: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Any, list[Any]]:
    if len(getattr(sample, "shape", ())) != 2:  # A sequence of coordinates.
        sample = as_array(sample)
        sample = sample[(None,) * (2 - sample.ndim)].T
    sample, weights = as_array(sample), _optional(weights)
    dimensions = sample.shape[1]
    bins = [_as_bins(item) for item in bins] if np.iterable(bins) else [bins] * dimensions
    counts, *edges = _count_boxes(sample, bins, range, weights=weights)
    columns = list(sample.T)
    if weights is not None:
        counts = _weigh(columns, edges, weights.astype(np.float64, copy=False))
    spans = [None] * dimensions if range is None else range
    edges = [_track_edges(*axis) for axis in zip(edges, columns, bins, spans, strict=True)]
    if density:
        mass = counts.sum()
        for i, ends in enumerate(edges):
            counts = counts / (ends[1:] - ends[:-1]).reshape(-1, *[1] * (dimensions - 1 - i))
        counts = counts / mass
    return counts, edges


@composite(np.histogram2d)
def histogram2d(
    x: Any, y: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Any, ...]:
    if len(x) != len(y):
        raise ValueError("x and y must have the same length.")
    if np.iterable(bins) and len(list(bins)) not in (1, 2):
        bins = [bins, bins]
    counts, edges = histogramdd([x, y], bins, range, density, weights)
    return counts, *edges
