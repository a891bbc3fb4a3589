"""Rules for ``np.fft``, built on four one-axis primitives that are each other's transposes."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from npgrad.autodiff.masked_pass import Masked
from npgrad.core.operands import as_array
from npgrad.core.structures import ALONG_AXIS
from npgrad.dispatch import Op
from npgrad.errors import warn
from npgrad.numpy_api.define import composite
from npgrad.vjp_rules.calculus import along, between

# The norm under which the opposite transform has the same factor. NumPy rejects any other.
_OPPOSITE = {None: "forward", "backward": "forward", "forward": "backward"}


def _unpaired(n: int, axis: int, ndim: int) -> Any:
    """Return a mask of the half spectrum's entries with no conjugate partner: DC and Nyquist."""
    return along(2 * np.arange(n // 2 + 1) % n == 0, axis, ndim)


def _rfft_transposed(g: Any, n: int, axis: int, norm: Any) -> Any:
    halved = np.where(_unpaired(n, axis, g.ndim), np.real(g), np.conjugate(g) / 2)
    return _irfft(halved, n=n, axis=axis, norm=_OPPOSITE.get(norm, norm))


def _irfft_transposed(g: Any, n: int, axis: int, norm: Any) -> Any:
    spectrum = _rfft(g, n=n, axis=axis, norm=_OPPOSITE.get(norm, norm))
    return np.where(_unpaired(n, axis, g.ndim), np.real(spectrum), np.conjugate(spectrum) * 2)


def _primitive(func: Callable[..., Any], transposed: Callable[..., Any] | None = None) -> Op:
    """Define an FFT primitive that pads to ``n`` but never crops.

    ``transposed`` is its transpose. A complex FFT needs none, since it is its own transpose.
    """

    def rule(g: Any, x_shape: Any, n: int, axis: int, norm: Any) -> Any:
        # The 1-D transforms are independent, so an unused one stays unused.
        if isinstance(g, Masked):
            used = np.any(g.used, axis=axis, keepdims=True)
            return g.restricted(rule(g.value, x_shape, n, axis, norm), used)
        padded = (transposed or op)(g, n=n, axis=axis, norm=norm)
        return padded if padded.shape == x_shape else between(padded, axis, None, x_shape[axis])

    op = Op(
        f"np.fft.{func.__name__}",
        lambda x, *, n, axis, norm: func(x, n, axis, norm),
        rule,
        structure=ALONG_AXIS,
        never_raises=True,
    )
    return op


_fft, _ifft = _primitive(np.fft.fft), _primitive(np.fft.ifft)
_rfft = _primitive(np.fft.rfft, _rfft_transposed)
_irfft = _primitive(np.fft.irfft, _irfft_transposed)


def _transform(op: Op, a: Any, n: Any, axis: int, norm: Any) -> Any:
    a = as_array(a)
    axis = normalize_axis_index(axis, a.ndim)
    length = a.shape[axis]
    if n is None:
        n = 2 * (length - 1) if op is _irfft else length
    if (n := operator.index(n)) < 1:
        raise ValueError(f"Invalid number of FFT data points ({n}) specified.")
    needed = n // 2 + 1 if op is _irfft else n
    return op(between(a, axis, None, needed) if length > needed else a, n=n, axis=axis, norm=norm)


def _define_1d(func: Any, op: Op) -> None:
    @composite(func)
    def transform(a: Any, n: Any = None, axis: int = -1, norm: Any = None, out: Any = None) -> Any:
        return _transform(op, a, n, axis, norm)


@composite(np.fft.hfft)
def hfft(a: Any, n: Any = None, axis: int = -1, norm: Any = None, out: Any = None) -> Any:
    return _transform(_irfft, as_array(a).conj(), n, axis, _OPPOSITE.get(norm, norm))


@composite(np.fft.ihfft)
def ihfft(a: Any, n: Any = None, axis: int = -1, norm: Any = None, out: Any = None) -> Any:
    return np.conjugate(_transform(_rfft, a, n, axis, _OPPOSITE.get(norm, norm)))


def _lengths_and_axes(shape: tuple[int, ...], s: Any, axes: Any, op: Op) -> list[tuple[Any, int]]:
    if s is None:
        axes = range(len(shape)) if axes is None else axes
        s = [shape[axis] for axis in axes]
        if op is _irfft:
            s[-1] = 2 * (s[-1] - 1)
    elif axes is None:
        warn("`axes` should not be `None` if `s` is not `None`", DeprecationWarning)
        axes = range(-len(s), 0)
    if len(s) != len(axes):
        raise ValueError("Shape and axes have different lengths.")
    if any(n is None for n in s):
        warn("Passing an array containing `None` values to `s` is deprecated", DeprecationWarning)
    return [(shape[axis] if n == -1 else n, axis) for n, axis in zip(s, axes, strict=True)]


def _define_nd(func: Any, op: Op, default_axes: Any) -> None:
    @composite(func)
    def transform(
        a: Any, s: Any = None, axes: Any = default_axes, norm: Any = None, out: Any = None
    ) -> Any:
        a = as_array(a)
        passes = _lengths_and_axes(a.shape, s, axes, op)
        if not passes and op in (_rfft, _irfft):
            raise IndexError("a real transform needs at least one axis")
        # The real transform is along the last axis. It runs first in rfftn, and last in irfftn.
        ops = [{_rfft: _fft, _irfft: _ifft}.get(op, op)] * (len(passes) - 1) + [op]
        steps = list(zip(ops, passes, strict=False))
        for step, (n, axis) in steps if op is _irfft else steps[::-1]:
            a = _transform(step, a, n, axis, norm)
        return a


for _op, _one, _two, _many in (
    (_fft, np.fft.fft, np.fft.fft2, np.fft.fftn),
    (_ifft, np.fft.ifft, np.fft.ifft2, np.fft.ifftn),
    (_rfft, np.fft.rfft, np.fft.rfft2, np.fft.rfftn),
    (_irfft, np.fft.irfft, np.fft.irfft2, np.fft.irfftn),
):
    _define_1d(_one, _op)
    _define_nd(_two, _op, (-2, -1))
    _define_nd(_many, _op, None)


def _define_shift(func: Any, direction: int) -> None:
    @composite(func)
    def shift(x: Any, axes: Any = None) -> Any:
        x = as_array(x)
        axes = range(x.ndim) if axes is None else axes if np.iterable(axes) else [axes]
        return np.roll(x, [direction * (x.shape[axis] // 2) for axis in axes], tuple(axes))


_define_shift(np.fft.fftshift, 1)
_define_shift(np.fft.ifftshift, -1)
