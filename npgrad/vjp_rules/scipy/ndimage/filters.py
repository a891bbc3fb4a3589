"""Rules for the compiled linear filters, which the Gaussian, Sobel and other filters call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import ndimage

from npgrad.core.operands import as_array
from npgrad.numpy_api.define import composite
from npgrad.vjp_rules.scipy._modelled import setting, value_of
from npgrad.vjp_rules.scipy._sliding import convolved, extend
from npgrad.vjp_rules.scipy.ndimage.output import delivered, dtype_of


def _filtered(x: Any, kernel: Any, value: Any, axes: Any, ahead: Any, mode: str, cval: Any) -> Any:
    """Give ``value`` the derivative of the convolution of ``x`` with ``kernel`` along ``axes``.

    ``ahead`` says, for each axis, how many elements beyond its own position a result reads.
    """
    if not x.size:
        return value
    axes = [int(axis) % x.ndim for axis in axes]
    for axis, m, after in zip(axes, kernel.shape, ahead, strict=True):
        x = extend(x, axis, m - 1 - after, after, mode, cval)
    taps = dict(zip(axes, kernel.shape, strict=True))
    kernel = kernel.reshape([taps.get(axis, 1) for axis in range(x.ndim)])
    starts = tuple(m - 1 for m in taps.values())
    return convolved(x, kernel, value, axes=tuple(axes), starts=starts, fft=False)


@composite(ndimage.correlate1d)
def correlate1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Any:
    x, weights = as_array(input), as_array(weights)
    origin = setting("scipy.ndimage.correlate1d", "origin", origin)
    value = value_of(ndimage.correlate1d)(x, weights, axis, dtype_of(output), mode, cval, origin)
    ahead = (weights.size - 1) // 2 - origin
    return delivered(_filtered(x, weights[::-1].conj(), value, [axis], [ahead], mode, cval), output)


@composite(ndimage.uniform_filter1d)
def uniform_filter1d(
    input: Any,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Any:
    x = as_array(input)
    size = setting("scipy.ndimage.uniform_filter1d", "size", size)
    origin = setting("scipy.ndimage.uniform_filter1d", "origin", origin)
    value = value_of(ndimage.uniform_filter1d)(x, size, axis, dtype_of(output), mode, cval, origin)
    kernel, ahead = np.full(size, 1 / size), (size - 1) // 2 - origin
    return delivered(_filtered(x, kernel, value, [axis], [ahead], mode, cval), output)


def _register(func: Callable[..., Any], correlates: bool) -> None:
    @composite(func)
    def handler(
        input: Any,
        weights: Any,
        output: Any = None,
        mode: str = "reflect",
        cval: Any = 0.0,
        origin: Any = 0,
        *,
        axes: Any = None,
    ) -> Any:
        x, kernel = as_array(input), as_array(weights)
        origin = setting(f"scipy.ndimage.{func.__name__}", "origin", origin)
        value = value_of(func)(x, kernel, dtype_of(output), mode, cval, origin, axes=axes)
        axes = np.arange(x.ndim) if axes is None else np.atleast_1d(axes) % x.ndim
        origins = np.broadcast_to(origin, axes.shape)
        if len(axes) < x.ndim:  # SciPy sorts the origins with the axes only in this case.
            origins = origins[np.argsort(axes)]
        taps = np.array(kernel.shape, int)
        ahead = (taps - 1) // 2 - origins if correlates else taps // 2 + origins
        kernel = np.flip(kernel).conj() if correlates else kernel
        result = _filtered(x, kernel, value, np.sort(axes), ahead.tolist(), mode, cval)
        return delivered(result, output)


_register(ndimage.correlate, correlates=True)
_register(ndimage.convolve, correlates=False)
