"""Rules for ``reduce``, ``accumulate``, ``outer``, ``reduceat`` and ``at`` of any known ufunc."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from npgrad.core.escape_guards import observe
from npgrad.core.operands import as_array
from npgrad.core.values import Duck, is_array, raw
from npgrad.memory import region_primitives
from npgrad.memory.indexing import read, scatter_add, write
from npgrad.numpy_api.define import composite, constant_call, replace_arrays
from npgrad.vjp_rules.basics import NO_VALUE, as_axes, sum_
from npgrad.vjp_rules.cumulative import cumprod, cumsum, prod, running_extremum, scan
from npgrad.vjp_rules.reductions import (
    all_,
    any_,
    as_mask,
    as_reduced,
    extremum,
    is_given,
    keeps,
    merge_axes,
)

_EXTREMA = (np.maximum, np.minimum, np.fmax, np.fmin)
_ASSOCIATIVE = (np.add, np.multiply, *_EXTREMA, np.logaddexp, np.logaddexp2, np.hypot)


def _method(*arrays: Any, ufunc: np.ufunc, method: str, **options: Any) -> Any:
    return getattr(ufunc, method)(*arrays, **options)


def _copy_after_at(a: Any, index: Any, *operands: Any, ufunc: np.ufunc) -> Any:
    a = a.copy()
    ufunc.at(a, index, *operands)
    return a[index]


_ON_INTEGERS = "a method of a ufunc on integers or bools (such as .reduce or .at)"
_constant_method = constant_call(_method, label=_ON_INTEGERS)
_constant_at = constant_call(_copy_after_at, label=_ON_INTEGERS)
_RUNNING = {f: running_extremum.labelled(f"np.{f.__name__}.accumulate") for f in _EXTREMA}


def _any_discrete(*dtypes: np.dtype[Any]) -> bool:
    """Return whether any dtype is an integer or bool, so NumPy's own method loses no gradient."""
    return any(dtype.kind not in "fc" for dtype in dtypes)


def _dry_run(ufunc: np.ufunc, method: str, a: Any, *args: Any, **options: Any) -> np.dtype[Any]:
    """Run a method on a tiny array like ``a``, to raise NumPy's errors and get the result dtype."""
    miniature = np.ones([min(n, 1) for n in a.shape], a.dtype)
    with np.errstate(all="ignore"):
        return np.result_type(getattr(ufunc, method)(miniature, *args, **options))


def _known(x: Any) -> Any:
    """Return indices as host data, because their values decide which operations run."""
    return np.asarray(observe(x, "was used as the indices of a ufunc method"))


def _in_pairs(ufunc: np.ufunc, x: Any) -> Any:
    """Reduce the last axis with an associative ufunc, halving it at each step."""
    while (n := x.shape[-1]) > 1:
        half = n // 2
        paired = ufunc(x[..., :half], x[..., half : 2 * half])
        x = np.concatenate([paired, x[..., -1:]], -1) if n % 2 else paired
    return x[..., 0]


def _fold(ufunc: np.ufunc, x: Any, initial: Any, mask: Any) -> Any:
    """Reduce the last axis of a matrix with any ufunc."""
    if initial is NO_VALUE and (x.shape[-1] < 2 or mask is not None):
        initial = ufunc.identity
    if is_given(initial):
        column = np.broadcast_to(as_array(initial).astype(x.dtype), (len(x), 1))
        if ufunc in _ASSOCIATIVE and mask is not None:
            x = np.where(mask, x, ufunc.identity)
        x = np.concatenate([column, x], -1)
    if ufunc in _ASSOCIATIVE:
        return _in_pairs(ufunc, x).copy()
    result = x[:, 0].copy()
    for i in range(1, x.shape[-1]):
        if mask is None:
            result = ufunc(result, x[:, i])
        else:  # Replace skipped operands with 1, which causes no warning or NaN.
            active = mask[:, i - 1]
            operands = np.where(active, result, 1), np.where(active, x[:, i], 1)
            result = np.where(active, ufunc(*operands), result)
    return result


@composite((np.ufunc, "reduce"))
def reduce(
    ufunc: np.ufunc,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = NO_VALUE,
    where: Any = True,
) -> Any:
    a = as_array(array)
    # NumPy starts from the declared identity, even though many of SciPy's ufuncs declare a wrong
    # one.
    if initial is NO_VALUE and ufunc.identity is not None and not hasattr(np, ufunc.__name__):
        initial = ufunc.identity
    if initial is not None:  # initial=None disables the identity, so an empty reduction raises.
        if ufunc is np.add or ufunc is np.multiply:
            return (sum_ if ufunc is np.add else prod)(
                a, axis, dtype, None, keepdims, initial, where
            )
    if ufunc in _EXTREMA:
        a = a if dtype is None else a.astype(dtype, copy=False)
        return extremum(ufunc, a, axis, keepdims, initial, where)
    if ufunc in (np.logical_and, np.logical_or) and dtype is None and initial is NO_VALUE:
        return (all_ if ufunc is np.logical_and else any_)(a, axis, None, keepdims, where=where)

    axes, mask = as_axes(axis, a.ndim), as_mask(where, a.shape)
    options = {"axis": axis, "dtype": dtype, "keepdims": keeps(keepdims)}
    if initial is not NO_VALUE:
        options["initial"] = None if initial is None else 1
    trial_mask = True if mask is None else np.ones((), bool)
    dtype = _dry_run(ufunc, "reduce", a, where=trial_mask, **options)
    if _any_discrete(dtype) or (_any_discrete(a.dtype) and not isinstance(initial, Duck)):
        options |= {"initial": initial} if is_given(initial) else {}
        options |= {} if mask is None else {"where": mask}
        return _constant_method(a, ufunc=ufunc, method="reduce", **options)
    rows = merge_axes(a.astype(dtype, copy=False), axes)
    matrix = math.prod(rows.shape[:-1]), rows.shape[-1]
    mask = None if mask is None else merge_axes(mask, axes).reshape(matrix)
    result = _fold(ufunc, rows.reshape(matrix), initial, mask)
    return as_reduced(result, a.shape, axes, keepdims)


@composite((np.ufunc, "accumulate"))
def accumulate(
    ufunc: np.ufunc, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None
) -> Any:
    a = as_array(array)
    result_dtype = _dry_run(ufunc, "accumulate", a, axis=axis, dtype=dtype)
    (axis,) = as_axes(axis, a.ndim)
    if ufunc is np.add or ufunc is np.multiply:
        return (cumsum if ufunc is np.add else cumprod)(a, axis, dtype)
    if _any_discrete(a.dtype, result_dtype) and ufunc not in _EXTREMA:
        return _constant_method(a, ufunc=ufunc, method="accumulate", axis=axis, dtype=dtype)
    x = a.astype(result_dtype).swapaxes(axis, -1)
    if ufunc in _EXTREMA:
        x = _RUNNING[ufunc](x, ufunc=ufunc)
    elif ufunc in _ASSOCIATIVE:
        x = scan(ufunc, x)
    elif x.shape[-1] > 1:
        steps = [x[..., 0]]
        for i in range(1, x.shape[-1]):
            steps.append(ufunc(steps[-1], x[..., i]))
        x = np.stack(steps, -1)
    return x.swapaxes(axis, -1)


@composite((np.ufunc, "outer"))
def outer(ufunc: np.ufunc, a: Any, b: Any, /, **options: Any) -> Any:
    if ufunc.nin != 2:
        raise ValueError("outer product only supported for binary functions")
    a, b = as_array(a), as_array(b)
    return ufunc(a.reshape(a.shape + (1,) * b.ndim), b, **options)


def _by_length(starts: Any, lengths: Any) -> Iterator[tuple[Any, Any]]:
    """Yield for each length the numbers of the runs that have it, and their positions as rows."""
    for length in np.unique(lengths):
        (runs,) = np.nonzero(lengths == length)
        yield runs, starts[runs, None] + np.arange(length)


@composite((np.ufunc, "reduceat"))
def reduceat(
    ufunc: np.ufunc, array: Any, indices: Any, axis: Any = 0, dtype: Any = None, out: Any = None
) -> Any:
    a = as_array(array)
    result_dtype = _dry_run(ufunc, "reduceat", a, [], axis=axis, dtype=dtype)
    (axis,) = as_axes(axis, a.ndim)
    starts = _known(as_array(indices))
    if starts.ndim != 1:
        raise ValueError(f"the indices of reduceat have to be 1-D, but have shape {starts.shape}")
    starts = starts.astype(np.intp, casting="safe" if hasattr(indices, "dtype") else "unsafe")
    size = a.shape[axis]
    for start in starts[(starts < 0) | (starts >= size)]:
        raise IndexError(f"index {start} out-of-bounds in {ufunc.__name__}.reduceat [0, {size})")
    if _any_discrete(a.dtype, result_dtype):
        return _constant_method(a, starts, ufunc=ufunc, method="reduceat", axis=axis, dtype=dtype)

    x = a.astype(result_dtype, copy=False).swapaxes(axis, 0)
    lengths = np.maximum(np.diff(starts, append=size), 1)
    if ufunc is np.add or not len(starts):
        runs = np.repeat(np.arange(len(starts)), lengths)
        members = np.arange(len(runs)) + (starts - np.cumsum(lengths) + lengths)[runs]
        return scatter_add(read(x, members), runs, (len(starts), *x.shape[1:])).swapaxes(axis, 0)
    batches, results = [], []
    no_start = NO_VALUE if hasattr(np, ufunc.__name__) else None
    for runs, members in _by_length(starts, lengths):
        block = read(x, members)
        batches.append(runs)
        alone = members.shape[1] == 1
        results.append(block[:, 0] if alone else reduce(ufunc, block, 1, initial=no_start))
    return read(np.concatenate(results), np.argsort(np.concatenate(batches))).swapaxes(axis, 0)


def _flat_positions(shape: tuple[int, ...], index: Any) -> Any:
    """Return the flat positions of the indexed elements, at the cost of only the selection."""
    index = replace_arrays(index, lambda x: _known(x) if isinstance(x, Duck) else x)
    positions = np.broadcast_to(np.intp(0), shape)[index]
    for size, along in zip(shape, np.indices(shape, sparse=True), strict=True):
        positions = positions * size + np.broadcast_to(along, shape)[index]
    return np.asarray(positions)


@composite((np.ufunc, "at"))
def at(ufunc: np.ufunc, a: Any, indices: Any, /, *operands: Any) -> None:
    if not is_array(raw(a)):
        raise TypeError("first operand must be array")
    values = [as_array(b) for b in operands]
    if ufunc.nout != 1 or len(values) != ufunc.nin - 1:
        ufunc.at(np.ones(1), [0], *[1] * len(values))  # For NumPy's error.
    if ufunc is np.add and np.can_cast(values[0].dtype, a.dtype, "same_kind"):
        write(a, indices, values[0], region_primitives.add)
    elif _any_discrete(a.dtype):
        write(a, indices, _constant_at(a, indices, *values, ufunc=ufunc))
    elif ufunc is np.subtract and values[0].dtype.kind == "f":
        write(a, indices, -values[0], region_primitives.add)
    else:
        _apply_in_turn(ufunc, a, _flat_positions(a.shape, indices), values)


def _apply_in_turn(ufunc: np.ufunc, a: Any, positions: Any, values: list[Any]) -> None:
    """Do ``ufunc.at``, in one batch for all the elements that are indexed equally often."""
    a = a if a.ndim else a[None]
    # Copies, since the values may be views of ``a``.
    values = [np.broadcast_to(b, positions.shape).flatten() for b in values]
    order = np.argsort(positions, axis=None, kind="stable")
    targets, starts, hits = np.unique(positions.ravel()[order], True, return_counts=True)
    for runs, members in _by_length(starts, hits):
        index = np.unravel_index(targets[runs], a.shape)
        current, blocks = read(a, index), [read(b, order[members]) for b in values]
        if ufunc in _ASSOCIATIVE:
            current = reduce(ufunc, np.concatenate([current[:, None], *blocks], 1), 1)
        else:
            for i in range(members.shape[1]):
                current = ufunc(current, *[block[:, i] for block in blocks])
        write(a, index, current)
