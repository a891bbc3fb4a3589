"""Rules for convolutions, recursive filters and resampling. SciPy's other filters call these."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import signal

from npgrad.core.operands import as_array
from npgrad.core.values import on_host
from npgrad.dispatch import Op
from npgrad.memory.indexing import read
from npgrad.numpy_api.define import composite
from npgrad.vjp_rules.scipy._modelled import exactly, refused, setting, value_of
from npgrad.vjp_rules.scipy._sliding import convolved, extend, window
from npgrad.vjp_rules.scipy.ndimage.ranks import picked, windows

_BOUNDARIES = {"fill": "constant", "pad": "constant", "wrap": "wrap", "circular": "wrap"}
_EXTENSIONS = {"symmetric": "reflect", "reflect": "mirror", "edge": "nearest"}
_EXTENSIONS |= {"constant": "constant", "wrap": "wrap"}


def _centred(a: Any, v: Any, value: Any, fft: bool, axes: Any = None) -> Any:
    """Give ``value`` the derivative of the middle of the full convolution of ``a`` and ``v``."""
    if not a.size or not v.size:
        return value
    if not a.ndim:
        return exactly(value, a * v)
    named = range(a.ndim) if axes is None else np.atleast_1d(axes) % a.ndim
    # Broadcasting an axis of length 1 is the same as convolving along it.
    axes = tuple(i for i in range(a.ndim) if i in named or a.shape[i] != v.shape[i])
    starts = tuple((a.shape[i] + v.shape[i] - 1 - value.shape[i]) // 2 for i in axes)
    return convolved(a, v, value, axes=axes, starts=starts, fft=fft)


def _by_fft(a: Any, v: Any, mode: str, method: str) -> bool:
    if method == "auto" and a.ndim and a.size and v.size:
        method = signal.choose_conv_method(on_host(a), on_host(v), mode)
    return method == "fft"


def _reversed(v: Any) -> Any:
    return np.flip(v).conj()


@composite(signal.convolve)
def convolve(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Any:
    a, v = as_array(in1), as_array(in2)
    value = value_of(signal.convolve)(a, v, mode, method)
    return _centred(a, v, value, _by_fft(a, v, mode, method))


@composite(signal.correlate)
def correlate(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Any:
    a, v = as_array(in1), as_array(in2)
    value = value_of(signal.correlate)(a, v, mode, method)
    return _centred(a, _reversed(v), value, _by_fft(a, v, mode, method))


@composite(signal.fftconvolve)
def fftconvolve(in1: Any, in2: Any, mode: str = "full", axes: Any = None) -> Any:
    a, v = as_array(in1), as_array(in2)
    return _centred(a, v, value_of(signal.fftconvolve)(a, v, mode, axes), True, axes)


@composite(signal.oaconvolve)
def oaconvolve(in1: Any, in2: Any, mode: str = "full", axes: Any = None) -> Any:
    a, v = as_array(in1), as_array(in2)
    return _centred(a, v, value_of(signal.oaconvolve)(a, v, mode, axes), True, axes)


def _bounded(a: Any, v: Any, value: Any, mode: str, boundary: str, fill: Any, late: bool) -> Any:
    """Give ``value`` the derivative of a 2-D convolution with a boundary condition.

    Where the window of mode "same" cannot be centred, ``late`` moves it one element later.
    """
    if mode == "valid":
        return _centred(a, v, value, False)
    for axis, m in enumerate(v.shape):
        start = (m - 1 + late) // 2 if mode == "same" else 0
        after = start + value.shape[axis] - a.shape[axis]
        a = extend(a, axis, m - 1 - start, after, _BOUNDARIES.get(boundary, "reflect"), fill)
    return _centred(a, v, value, False)


@composite(signal.convolve2d)
def convolve2d(
    in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0
) -> Any:
    a, v = as_array(in1), as_array(in2)
    value = value_of(signal.convolve2d)(a, v, mode, boundary, fillvalue)
    return _bounded(a, v, value, mode, boundary, fillvalue, late=False)


@composite(signal.correlate2d)
def correlate2d(
    in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0
) -> Any:
    a, v = as_array(in1), as_array(in2)
    value = value_of(signal.correlate2d)(a, v, mode, boundary, fillvalue)
    if mode == "valid" and a.size < v.size:  # SciPy swaps them, and so conjugates the other one.
        a, v = a.conj(), v.conj()
    return _bounded(a, _reversed(v), value, mode, boundary, fillvalue, late=True)


def _backwards(b: Any, a: Any, g: Any, axis: int) -> Any:
    """Apply the transpose of a filter, which is the same filter with time reversed."""
    return np.flip(_lfilter(b, a, np.flip(g, axis), axis=axis), axis)


def _lags(g: Any, x: Any, count: int, axis: int) -> Any:
    """Sum ``g[t] * x[t - k]`` over all indices except the lag ``k``, for ``count`` lags."""
    start = x.shape[axis] - 1
    sums = window(g, np.flip(x, axis), axes=(axis,), starts=(start,), lengths=(count,), fft=False)
    return np.sum(sums, tuple(i for i in range(x.ndim) if i != axis))


def _lfilter_vjp(
    g: Any, b: Any, a: Any, x: Any, out: Any, axis: int, wanted: tuple[bool, ...]
) -> tuple[Any, ...]:
    """Transpose the differential of a * y = b * x, where * is convolution."""
    driven = _backwards(np.ones(1, out.dtype), a, g, axis) if any(wanted[:2]) else None
    return (
        _lags(driven, x, b.size, axis) if wanted[0] else None,
        -_lags(driven, out, a.size, axis) if wanted[1] else None,
        _backwards(b, a, g, axis) if wanted[2] else None,
    )


_lfilter: Op = Op(
    "scipy.signal.lfilter",
    lambda b, a, x, *, axis: signal.lfilter(b, a, x, axis),
    joint=_lfilter_vjp,
    host_only=True,
)


def _with_state(b: Any, a: Any, x: Any, axis: int, zi: Any) -> tuple[Any, Any]:
    """Return the output and the final state. The initial state is an input to the recursion."""
    n, order = x.shape[axis], zi.shape[axis]
    y = _lfilter(b, a, x, axis=axis)
    if not order:
        return y, zi
    before = (slice(None),) * axis
    zi = extend(zi, axis, 0, n, "constant", np.zeros((), zi.dtype))
    y = y + _lfilter(a[:1], a, zi[(*before, slice(n))], axis=axis)

    def overhang(taps: Any, z: Any) -> Any:
        taps = taps.reshape([-1 if i == axis else 1 for i in range(x.ndim)])
        return window(z, taps, axes=(axis,), starts=(n,), lengths=(order,), fft=False)

    return y, (overhang(b, x) - overhang(a, y)) / a[0] + zi[(*before, slice(n, None))]


@composite(signal.lfilter)
def lfilter(b: Any, a: Any, x: Any, axis: int = -1, zi: Any = None) -> Any:
    b, a, x = np.atleast_1d(as_array(b)), np.atleast_1d(as_array(a)), as_array(x)
    axis = axis + x.ndim if -x.ndim <= axis < 0 else axis
    if zi is None:
        return _lfilter(b, a, x, axis=axis)
    zi = as_array(zi)
    values = value_of(signal.lfilter, multiple=True)(b, a, x, axis, zi)
    return tuple(map(exactly, values, _with_state(b, a, x, axis, zi)))


@composite(signal.lfilter_zi)
def lfilter_zi(b: Any, a: Any) -> Any:
    """Return the state at which a unit input gives a steady output."""
    b, a = np.atleast_1d(as_array(b)), np.atleast_1d(as_array(a))
    value = value_of(signal.lfilter_zi)(b, a)
    while a[0] == 0:  # SciPy drops leading zeros.
        a = a[1:]
    b, a = (extend(x, 0, 0, value.size + 1 - x.size, "constant", 0) / a[0] for x in (b, a))
    return exactly(value, np.cumsum((b - np.sum(b) / np.sum(a) * a)[:0:-1])[::-1])


@composite(signal.sosfilt)
def sosfilt(sos: Any, x: Any, axis: int = -1, zi: Any = None) -> Any:
    sos, x = np.atleast_2d(as_array(sos)), as_array(x)
    zi = None if zi is None else as_array(zi)
    value = value_of(signal.sosfilt, multiple=zi is not None)(sos, x, axis, zi)
    axis, states = axis % x.ndim, []
    for i in range(sos.shape[0]):
        if zi is None:
            x = _lfilter(sos[i, :3], sos[i, 3:], x, axis=axis)
        else:
            x, state = _with_state(sos[i, :3], sos[i, 3:], x, axis, zi[i])
            states.append(state)
    return exactly(value, x) if zi is None else tuple(map(exactly, value, (x, np.stack(states))))


@composite(signal.upfirdn)
def upfirdn(
    h: Any,
    x: Any,
    up: int = 1,
    down: int = 1,
    axis: int = -1,
    mode: str = "constant",
    cval: Any = 0,
) -> Any:
    """Use the polyphase form, which reads one tap in ``up`` and never inserts the zeros."""
    h, x = as_array(h), as_array(x)
    up, down = (int(rate) for rate in setting("scipy.signal.upfirdn", "up or down", (up, down)))
    value = value_of(signal.upfirdn)(h, x, up, down, axis, mode, cval)
    if mode.lower() not in _EXTENSIONS:
        raise refused(
            f"scipy.signal.upfirdn cannot be differentiated with mode={mode!r}. "
            f"Use one of these modes: {', '.join(_EXTENSIONS)}."
        )
    taps = -(-len(h) // up)
    latest, phase = np.divmod(np.arange(value.shape[axis]) * down, up)
    h = extend(h, 0, 0, taps * up - len(h), "constant", 0).reshape(taps, up).T
    x = extend(np.moveaxis(x, axis, -1), x.ndim - 1, taps, taps, _EXTENSIONS[mode.lower()], cval)
    terms = read(x, (..., taps + latest[:, None] - np.arange(taps))) * read(h, phase)
    return exactly(value, np.moveaxis(np.sum(terms, -1), -1, axis))


@composite(signal.medfilt2d)
def medfilt2d(input: Any, kernel_size: Any = 3) -> Any:
    x, size = as_array(input), setting("scipy.signal.medfilt2d", "kernel_size", kernel_size)
    value = value_of(signal.medfilt2d)(x, size)
    footprint = np.ones(np.broadcast_to(3 if size is None else size, 2), bool)
    return picked(value, windows(x, (0, 1), footprint, (0, 0), ("constant",) * 2, 0))
