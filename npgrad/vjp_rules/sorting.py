"""Rules for sorting and searching. Equal elements share the gradient of their positions."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from npgrad.core.operands import as_array
from npgrad.core.structures import ALONG_AXIS
from npgrad.dispatch import Op
from npgrad.memory.indexing import read, scatter_add
from npgrad.numpy_api.define import composite, constant
from npgrad.vjp_rules.basics import as_shape
from npgrad.vjp_rules.reductions import evenly

constant(np.argpartition, np.lexsort, np.searchsorted, np.digitize)


def _flat_order(x: Any) -> Any:
    """Return the positions in the flattened array that sort each row of ``x``."""
    starts = np.arange(0, x.size, max(x.shape[-1], 1), like=x)
    return (x.argsort(-1).reshape(len(starts), x.shape[-1]) + starts[:, None]).reshape(-1)


def _number_ties(x: Any) -> tuple[Any, Any, Any]:
    """Number the groups of equal elements within the rows of ``x``.

    Return three flat arrays: the group of each element, the group of each rank, and the size of
    each rank's group.
    """
    order = _flat_order(x)
    ordered = x.reshape(-1)[order].reshape(x.shape)
    is_first = np.ones_like(ordered, bool)
    is_first[..., 1:] = ordered[..., 1:] != ordered[..., :-1]
    of_rank = is_first.cumsum() - 1
    of_element = np.empty_like(of_rank)
    of_element[order] = of_rank
    return of_element, of_rank, np.bincount(of_rank)[of_rank]


def _flat_ranks(x: Any) -> Any:
    order = _flat_order(x)
    ranks = np.empty_like(order)
    ranks[order] = np.arange(x.size, like=order)
    return ranks


_ties = Op("ties", _number_ties, multiple=True)
_ranks = Op("ranks", _flat_ranks)


def _unsort(g: Any, x: Any, ranks: Any) -> Any:
    """Return the cotangent of ``x``, given ``g`` at flat ``ranks`` of its sorted rows.

    If ``ranks`` is ``None``, ``g`` covers all ranks.
    """
    of_element, of_rank, sizes = _ties(x)
    if ranks is not None:
        of_rank, sizes = read(of_rank, ranks.reshape(-1)), read(sizes, ranks.reshape(-1))
    of_set = scatter_add(evenly(g.reshape(-1), sizes, x), of_rank, (x.size,))
    return read(of_set, of_element).reshape(x.shape)


def _sort_vjp(g: Any, x: Any, axis: int) -> Any:
    return _unsort(g.swapaxes(axis, -1), x.swapaxes(axis, -1), None).swapaxes(axis, -1)


def _partition_vjp(g: Any, x: Any, out: Any, axis: int) -> Any:
    """Take the ranks from ``out``, because ``np.argpartition`` may order the parts differently."""
    g, x, out = (part.swapaxes(axis, -1) for part in (g, x, out))
    return _unsort(g, x, _ranks(out)).swapaxes(axis, -1)


_sort = Op(
    "np.sort",
    lambda x, *, axis, kind: np.sort(x, axis, kind),
    _sort_vjp,
    never_raises=True,
    structure=ALONG_AXIS,
)
_argsort = Op(
    "np.argsort",
    lambda x, *, axis, kind: np.argsort(x, axis, kind),
    never_raises=True,
    structure=ALONG_AXIS,
)
_partition = Op(
    "np.partition",
    lambda x, *, kth, axis: np.partition(x, kth, axis),
    _partition_vjp,
    structure=ALONG_AXIS,
)
order_statistics = Op(
    "order_statistics",
    lambda x, ranks: np.sort(x, -1).reshape(-1)[ranks],
    _unsort,
    None,
    label="np.median or np.quantile",
)


def _with_axis(a: Any, axis: Any) -> tuple[Any, int]:
    a = as_array(a)
    return (a.reshape(-1), 0) if axis is None else (a, normalize_axis_index(axis, a.ndim))


def _algorithm(kind: Any, order: Any, stable: Any) -> Any:
    if kind is not None or order is not None or stable is not None:
        np.sort(np.empty(0), kind=kind, order=order, stable=stable)  # For NumPy's errors.
    return "stable" if stable else kind


def _opposite(a: Any) -> Any:
    """Return values that sort in reverse order, with NaN still last and no integer overflow."""
    return -a if a.dtype.kind in "fc" else ~a


@composite(np.sort)
def sort(
    a: Any,
    axis: Any = -1,
    kind: Any = None,
    order: Any = None,
    *,
    stable: Any = None,
    descending: Any = None,
) -> Any:
    (a, axis), kind = _with_axis(a, axis), _algorithm(kind, order, stable)
    if descending:
        return _opposite(_sort(_opposite(a), axis=axis, kind=kind))
    return _sort(a, axis=axis, kind=kind)


@composite(np.argsort)
def argsort(
    a: Any,
    axis: Any = -1,
    kind: Any = None,
    order: Any = None,
    *,
    stable: Any = None,
    descending: Any = None,
) -> Any:
    a, axis = _with_axis(np.atleast_1d(as_array(a)), axis)
    return _argsort(
        _opposite(a) if descending else a, axis=axis, kind=_algorithm(kind, order, stable)
    )


@composite(np.partition)
def partition(
    a: Any, kth: Any, axis: Any = -1, kind: Any = "introselect", order: Any = None
) -> Any:
    np.partition(np.zeros(1), 0, kind=kind, order=order)  # For NumPy's errors.
    a, axis = _with_axis(a, axis)
    return _partition(a, kth=as_shape(kth), axis=axis)


@composite(np.sort_complex)
def sort_complex(a: Any) -> Any:
    result = sort(a)
    return result.astype(np.sort_complex(np.empty(0, result.dtype)).dtype, copy=False)
