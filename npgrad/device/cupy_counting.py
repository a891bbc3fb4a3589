"""GPU versions of NumPy's functions that count, search or index, where CuPy's results differ.

They take the device, followed by NumPy's arguments. If one raises, the call is repeated on the
host, so the user sees NumPy's own error and not the message here.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from npgrad.device.base import Device
from npgrad.device.cupy_precision import in_double


def _is_on_gpu(x: Any) -> bool:
    """Return whether an argument is a GPU array. The alternatives are numbers and lists."""
    return hasattr(x, "strides") and not isinstance(x, np.generic)


def _on_host(gpu: Device, x: Any) -> Any:
    return gpu.download(x)[()] if _is_on_gpu(x) else x


def _check_range(indices: Any, start: int, stop: int) -> None:
    """Raise ``IndexError`` for indices that are out of range, which CuPy would wrap around."""
    if _is_on_gpu(indices) and indices.dtype.kind in "iu" and indices.size:
        if int(indices.min()) < start or int(indices.max()) >= stop:
            raise IndexError("an index is out of range")


def _delete(gpu: Device, arr: Any, obj: Any, axis: Any = None) -> Any:
    size = arr.size if axis is None else arr.shape[axis]
    _check_range(obj, -size, size)
    return np.delete(arr, obj, axis)


def _searchsorted(gpu: Device, a: Any, v: Any, side: Any = "left", sorter: Any = None) -> Any:
    np.searchsorted([], [], side)  # CuPy takes any other word for "left".
    _check_range(sorter, 0, len(a))
    return np.searchsorted(a, v, side, sorter)


def _digitize(gpu: Device, x: Any, bins: Any, right: bool = False) -> Any:
    """Check all bins for monotonicity, since CuPy looks only at the first and the last."""
    bins = bins if _is_on_gpu(bins) else gpu.upload(np.asarray(bins))
    if (bins[1:] > bins[:-1]).any() & (bins[1:] < bins[:-1]).any():
        raise ValueError("the bins are not monotonic")
    return np.digitize(x, bins, right)


def _ravel_multi_index(
    gpu: Device, multi_index: Any, dims: Any, mode: Any = "raise", order: Any = "C"
) -> Any:
    """Pass ``mode`` explicitly, since CuPy's default is to wrap."""
    return np.ravel_multi_index(multi_index, dims, mode, order)


def _intersect1d(
    gpu: Device, ar1: Any, ar2: Any, assume_unique: bool = False, return_indices: Any = False
) -> Any:
    """Ignore ``assume_unique``, with which CuPy also assumes that the arrays are sorted."""
    return np.intersect1d(ar1, ar2, False, return_indices)


def _bin_edges(gpu: Device, a: Any, bins: Any, span: Any) -> Any:
    """Compute the bin edges with NumPy, from a number of bins or an array of edges."""
    ends = np.empty(0, a.dtype)
    if a.size and span is None and not np.ndim(bins):
        ends = gpu.download(np.stack([a.min(), a.max()]))
    if span is not None:
        span = [_on_host(gpu, end) for end in span]
    return gpu.upload(np.histogram_bin_edges(ends, _on_host(gpu, bins), span))


def _histogram(
    gpu: Device, a: Any, bins: Any = 10, range: Any = None, *, weights: Any = None
) -> Any:
    """Count with an exact last bin.

    CuPy widens the last bin by 1 for integers, and excludes its right edge for large floats.
    """
    edges = _bin_edges(gpu, a, bins, range)
    if weights is not None:
        return np.histogram(a, edges, weights=weights)
    a = a.reshape(-1)
    cells = np.searchsorted(edges, a, "right") - (a == edges[-1])
    return np.bincount(cells, minlength=len(edges) + 1)[1:-1].copy(), edges


def _matrix_rank(
    gpu: Device, A: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None
) -> Any:
    """Compute the singular values in double precision, but cut them off in the input's precision.

    NumPy does the same.
    """
    if tol is not None and rtol is not None:
        raise ValueError("there are two tolerances")
    if A.ndim < 2:
        return np.linalg.matrix_rank(A)
    find = np.linalg.eigvalsh if hermitian else lambda a: np.linalg.svd(a, compute_uv=False)
    values = abs(in_double(find, [A], 1))
    if tol is None and rtol is None:
        rtol = max(A.shape[-2:]) * np.finfo(values.dtype).eps
    limit = rtol if tol is None else tol
    if not _is_on_gpu(limit):
        limit = gpu.upload(np.asarray(limit))
    if tol is None:
        limit = limit * values.max(-1)
    return (values > limit[..., None]).sum(-1)


COUNTERPARTS: dict[Any, Callable[..., Any]] = {
    np.delete: _delete,
    np.digitize: _digitize,
    np.histogram: _histogram,
    np.intersect1d: _intersect1d,
    np.linalg.matrix_rank: _matrix_rank,
    np.ravel_multi_index: _ravel_multi_index,
    np.searchsorted: _searchsorted,
}
