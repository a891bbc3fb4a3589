"""Rules for ``linspace``, ``logspace`` and ``geomspace``, with respect to their end points."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from npgrad.core.operands import as_array, as_operand
from npgrad.core.values import raw
from npgrad.dispatch import move
from npgrad.numpy_api.define import composite


def _with_ends(samples: Any, first: Any, last: Any) -> Any:
    """Return ``samples`` with each given end point put in exactly, free of rounding error."""
    shape = (1, *samples.shape[1:])
    head, tail = ([] if end is None else [np.broadcast_to(end, shape)] for end in (first, last))
    return np.concatenate([*head, samples[len(head) : len(samples) - len(tail)], *tail])


@composite(np.linspace)
def linspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Any:
    num = operator.index(num)
    if num < 0:
        raise ValueError(f"Number of samples, {num}, must be non-negative.")
    start, stop = as_operand(start), as_operand(stop)
    working = np.result_type(*[getattr(end, "dtype", end) for end in map(raw, (start, stop))], 1.0)
    start, stop = (as_array(end).astype(working, copy=False) for end in (start, stop))
    span, intervals = stop - start, num - 1 if endpoint else num
    step = span / intervals if intervals > 0 else np.nan
    counts = np.arange(num, dtype=working).reshape((num,) + (1,) * span.ndim)
    samples = counts * (step if intervals > 0 else span) + start
    if endpoint and num > 1:
        samples = _with_ends(samples, None, stop)
    if axis != 0:
        samples = np.moveaxis(samples, 0, axis)
    if dtype is not None:
        whole = np.dtype(dtype).kind in "iu"
        samples = (np.floor(samples) if whole else samples).astype(dtype, copy=False)
    if device is not None:
        samples = move(samples, device)
    return (samples, step) if retstep else samples


@composite(np.logspace)
def logspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    base: Any = 10.0,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    if np.ndim(base := as_operand(base)):
        arrays = [as_array(x) for x in (start, stop, base)]
        ndim = max(x.ndim for x in arrays)
        start, stop, base = (x.reshape((1,) * (ndim - x.ndim) + x.shape) for x in arrays)
        base = np.expand_dims(base, axis)
    samples = np.power(base, linspace(start, stop, num, endpoint, axis=axis))
    return samples if dtype is None else samples.astype(dtype, copy=False)


@composite(np.geomspace)
def geomspace(
    start: Any, stop: Any, num: Any = 50, endpoint: bool = True, dtype: Any = None, axis: int = 0
) -> Any:
    start, stop = as_array(start), as_array(stop)
    if np.any(start == 0) or np.any(stop == 0):
        raise ValueError("Geometric sequence cannot include zero")
    working = np.result_type(start.dtype, stop.dtype, np.dtype(dtype), 1.0)
    start, stop = start.astype(working), stop.astype(working)
    # Rotate start onto the positive real axis, so that the logarithm crosses no branch cut.
    direction = np.sign(start)
    start, stop = start / direction, stop / direction
    samples = logspace(np.log10(start), np.log10(stop), num, endpoint)
    if num > 0:
        samples = _with_ends(samples, start, stop if endpoint and num > 1 else None)
    samples = samples * direction
    if axis != 0:
        samples = np.moveaxis(samples, 0, axis)
    return samples if dtype is None else samples.astype(dtype, copy=False)
