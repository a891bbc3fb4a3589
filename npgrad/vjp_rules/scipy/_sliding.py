"""Convolution along any axes, on which the filters of ``signal`` and ``ndimage`` are built."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from scipy import ndimage

from npgrad.core.operands import as_array
from npgrad.core.structures import Contraction
from npgrad.dispatch import Op
from npgrad.memory.indexing import read

Ints = tuple[int, ...]


def _stretch(x: Any, axes: Ints, starts: Any, lengths: Any) -> Any:
    """Copy a box out of ``x``, with zeros where the box extends beyond the edges."""
    shape, source, target = list(x.shape), [slice(None)] * x.ndim, [slice(None)] * x.ndim
    for axis, start, length in zip(axes, starts, lengths, strict=True):
        low = max(start, 0)
        high = max(min(start + length, x.shape[axis]), low)
        shape[axis] = length
        source[axis], target[axis] = slice(low, high), slice(low - start, high - start)
    box = np.zeros(shape, x.dtype)
    box[tuple(target)] = x[tuple(source)]
    return box


def _box(ndim: int, axes: Ints, starts: Any, lengths: Any) -> tuple[slice, ...]:
    spans = {axis: slice(i, i + n) for axis, i, n in zip(axes, starts, lengths, strict=True)}
    return tuple(spans.get(axis, slice(None)) for axis in range(ndim))


def _correlate(x: Any, kernel: Any, axes: Ints, lengths: Ints) -> Any:
    """Correlate in "valid" mode, looping over the taps or the results, whichever are fewer."""
    taps, ones = [kernel.shape[axis] for axis in axes], [1] * len(axes)
    if x.ndim == 1 and axes:
        return np.convolve(x, kernel[::-1], "valid")
    shape = [lengths[axes.index(i)] if i in axes else n for i, n in enumerate(x.shape)]
    batch = [1 if i in axes else n for i, n in enumerate(kernel.shape)]
    out = np.zeros(np.broadcast_shapes(shape, batch), x.dtype)
    if math.prod(lengths) < math.prod(taps):
        for at in np.ndindex(*lengths):
            terms = x[_box(x.ndim, axes, at, taps)] * kernel
            out[_box(x.ndim, axes, at, ones)] = terms.sum(axes, keepdims=True)
    elif taps == [kernel.size] and x.dtype.char in "fd" and 0 < (top := abs(kernel).max()) < np.inf:
        # Normalise the kernel, since SciPy's test for a symmetric one has an absolute tolerance.
        whole = ndimage.correlate1d(x, kernel.ravel() / top, axes[0])
        np.multiply(whole[_box(x.ndim, axes, [taps[0] // 2], lengths)], top, out=out)
    else:
        for at in np.ndindex(*taps):
            out += x[_box(x.ndim, axes, at, lengths)] * kernel[_box(x.ndim, axes, at, ones)]
    return out


def _window(a: Any, v: Any, *, axes: Ints, starts: Ints, lengths: Ints, fft: bool) -> Any:
    """Return a box of the full convolution along ``axes``. The other axes broadcast."""
    a, v = (x.astype(np.result_type(a, v), copy=False) for x in (a, v))
    if math.prod(a.shape[i] for i in axes) < math.prod(v.shape[i] for i in axes):
        a, v = v, a
    reach = np.array([v.shape[axis] - 1 for axis in axes], int)
    a = _stretch(a, axes, starts - reach, lengths + reach)
    # An FFT is slower for few terms, and spreads one NaN over the whole result.
    few = min(math.prod(lengths), math.prod(reach + 1)) < 32
    if fft and not few and np.isfinite(a).all() and np.isfinite(v).all():
        from scipy.signal import fftconvolve  # Slow to import, and only its rules need it.

        return fftconvolve(a, v, "valid", axes)
    return _correlate(a, np.flip(v, axes), axes, lengths)


def _transposed(g: Any, other: Any, shape: Ints, axes: Ints, starts: Ints, fft: bool) -> Any:
    starts = tuple(other.shape[axis] - 1 - i for axis, i in zip(axes, starts, strict=True))
    lengths = tuple(shape[axis] for axis in axes)
    return window(g, np.flip(other, axes), axes=axes, starts=starts, lengths=lengths, fft=fft)


_RULES = (
    lambda g, v, a_shape, axes, starts, fft: _transposed(g, v, a_shape, axes, starts, fft),
    lambda g, a, v_shape, axes, starts, fft: _transposed(g, a, v_shape, axes, starts, fft),
)
window: Op = Op(
    "convolution_window",
    _window,
    *_RULES,
    structure=Contraction(),
    label="a convolution",
    host_only=True,
)

# A variant of ``window`` for callers that already have SciPy's value of the convolution.
convolved = Op(
    "modelled_convolution",
    lambda a, v, value, *, axes, starts, fft: value,
    *_RULES,
    None,
    label="a convolution",
    host_only=True,
)


def fold(index: Any, n: int, mode: str) -> Any:
    """Map indices beyond an axis of length ``n`` back onto it, in an ``ndimage`` boundary mode."""
    if mode in ("wrap", "grid-wrap"):
        return index % n
    if mode in ("reflect", "grid-mirror"):
        index = index % (2 * n)
        return np.minimum(index, 2 * n - 1 - index)
    if mode == "mirror" and n > 1:
        index = index % (2 * n - 2)
        return np.minimum(index, 2 * n - 2 - index)
    return np.clip(index, 0, n - 1)


def extend(x: Any, axis: int, before: int, after: int, mode: str, fill: Any) -> Any:
    """Pad ``x`` along one axis, in an ``ndimage`` boundary mode."""
    n = x.shape[axis]

    def margin(index: Any) -> Any:
        if mode in ("constant", "grid-constant"):
            shape = (*x.shape[:axis], len(index), *x.shape[axis + 1 :])
            return np.broadcast_to(as_array(fill).reshape(()), shape)
        return read(x, (slice(None),) * axis + (fold(index, n, mode),))

    if not (before or after):
        return x
    return np.concatenate([margin(np.arange(-before, 0)), x, margin(n + np.arange(after))], axis)
