"""Rules for ``scipy.fft``. Each transform is a primitive whose transpose is another transform."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import fft

from npgrad.autodiff.masked_pass import Masked
from npgrad.core.operands import as_array
from npgrad.core.registry import handlers, register
from npgrad.dispatch import Op
from npgrad.numpy_api.define import refusal
from npgrad.vjp_rules.calculus import along, between

# The transpose of a transform takes the cotangent, the shape of the input, the axes, and the
# keywords of the call.
Transpose = Callable[[Any, tuple[int, ...], list[int], dict[str, Any]], Any]


def _axes(keywords: dict[str, Any], ndim: int) -> list[int]:
    axes = keywords.get("axis", keywords.get("axes"))
    if axes is None:
        lengths = keywords["s"]
        axes = range(ndim) if lengths is None else range(-np.size(lengths), 0)
    return [int(axis) % ndim for axis in np.ravel(axes)]


def _resized(g: Any, shape: tuple[int, ...]) -> Any:
    """Undo the padding or cropping of the input."""
    for axis, length in enumerate(shape):
        if g.shape[axis] > length:
            g = between(g, axis, None, length)
    missing = [(0, length - have) for length, have in zip(shape, g.shape, strict=True)]
    return g if g.shape == shape else np.pad(g, missing)


def _call(func: Any, g: Any, axes: list[int], keywords: dict[str, Any], **more: Any) -> Any:
    return handlers[func](g, axes=axes, norm=keywords["norm"], workers=keywords["workers"], **more)


def _complex(same: Any) -> Transpose:
    return lambda g, shape, axes, keywords: _call(same, g, axes, keywords)


def _from_real(full: Any) -> Transpose:
    """Return the transpose of a real-input transform, which computes a slice of ``full``."""

    def transpose(g: Any, shape: tuple[int, ...], axes: list[int], keywords: Any) -> Any:
        given = keywords.get("n", keywords.get("s"))
        last = -1 if given is None else int(np.ravel(given)[-1])
        lengths = [*(g.shape[axis] for axis in axes[:-1]), shape[axes[-1]] if last < 0 else last]
        return np.real(_call(full, g, axes, keywords, s=lengths))

    return transpose


def _to_real(half: Any) -> Transpose:
    """Return the transpose of a transform from a half spectrum to real values.

    Each entry of a half spectrum counts twice, except at frequency 0 and at the Nyquist frequency.
    """

    def transpose(g: Any, shape: tuple[int, ...], axes: list[int], keywords: Any) -> Any:
        n = g.shape[axes[-1]]
        counts = np.where(2 * np.arange(n // 2 + 1) % n == 0, 1, 2).astype(g.dtype)
        return _call(half, g, axes, keywords) * along(counts, axes[-1], g.ndim)

    return transpose


def _weighted(g: Any, axes: list[int], ends: tuple[int, ...], factor: float) -> Any:
    for axis in axes if ends else ():
        weights = np.ones(g.shape[axis], np.finfo(g.dtype).dtype)
        weights[list(ends)] = factor
        g = g * along(weights, axis, g.ndim)
    return g


def _trigonometric(same: Any, cosine: bool, inverse: bool) -> Transpose:
    """Return the transpose of a discrete cosine or sine transform.

    Types 2 and 3 are each other's transposes once orthogonalised, which rescales the end elements.
    """
    ends = {1: (0, -1) if cosine else (), 2: (0,) if cosine else (-1,)}

    def transpose(g: Any, shape: tuple[int, ...], axes: list[int], keywords: Any) -> Any:
        kind, orthogonal = keywords["type"], keywords["orthogonalize"]
        other = {2: 3, 3: 2}.get(kind, kind)
        if keywords["norm"] == "ortho" if orthogonal is None else orthogonal:
            return _call(same, g, axes, keywords, type=other, orthogonalize=True)
        outputs, inputs = (other, kind) if inverse else (kind, other)
        g = _weighted(g, axes, ends.get(outputs, ()), math.sqrt(2))
        g = _call(same, g, axes, keywords, type=other, orthogonalize=True)
        return _weighted(g, axes, ends.get(inputs, ()), math.sqrt(0.5))

    return transpose


def _define(func: Any, transpose: Transpose) -> None:
    def rule(g: Any, x_shape: tuple[int, ...], keywords: Any) -> Any:
        given = dict(keywords)
        axes = _axes(given, len(x_shape))
        # Lines along the axes do not mix, so an unused line stays unused.
        if isinstance(g, Masked):
            used = np.any(g.used, axis=tuple(axes), keepdims=True)
            return g.restricted(rule(g.value, x_shape, keywords), used)
        return _resized(transpose(g, x_shape, axes, given), x_shape)

    name = f"scipy.fft.{func.__name__}"
    op = Op(name, lambda x, *, keywords: func(x, **dict(keywords)), rule, host_only=True)
    defaults = {name: p.default for name, p in inspect.signature(func).parameters.items()}

    def transform(*args: Any, **kwargs: Any) -> Any:
        positional = dict(zip(defaults, args, strict=False))
        if len(args) > len(positional) or not positional.keys().isdisjoint(kwargs):
            inspect.signature(func).bind(*args, **kwargs)  # Raises the TypeError.
        given = {**defaults, **positional, **kwargs, "overwrite_x": False}
        x = as_array(given.pop("x"))
        return op(x, keywords=tuple((key, _frozen(value)) for key, value in given.items()))

    register(func, "primitive", transform)


def _frozen(option: Any) -> Any:
    """Return an option as an immutable value, so that it cannot change before the backward pass."""
    if isinstance(option, str) or not hasattr(option, "__index__") and not np.iterable(option):
        return option
    return tuple(map(_frozen, option)) if np.ndim(option) else option.__index__()


def _define_hankel(func: Any) -> None:
    """Register a Hankel transform. Its matrix is symmetric, with or without a bias."""
    refused = [
        refusal(
            f"scipy.fft.{func.__name__} has no derivative in its argument {argument}. If that is a "
            "constant, pass it through npgrad.stop_gradient."
        )
        for argument in ("dln", "mu", "offset", "bias")
    ]
    op: Op = Op(
        f"scipy.fft.{func.__name__}",
        lambda a, dln, mu, offset, bias: func(a, dln, mu, offset, bias),
        lambda g, dln, mu, offset, bias: op(g, dln, mu, offset, bias),
        *refused,
        host_only=True,
    )

    def transform(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(func).bind(*args, **kwargs)
        given.apply_defaults()
        return op(*given.args)

    register(func, "primitive", transform)


_define_hankel(fft.fht)
_define_hankel(fft.ifht)
for _name, _transpose in {
    "fft": _complex(fft.fftn),
    "ifft": _complex(fft.ifftn),
    "rfft": _from_real(fft.fftn),
    "ihfft": _from_real(fft.ifftn),
    "irfft": _to_real(fft.ihfftn),
    "hfft": _to_real(fft.rfftn),
}.items():
    for _suffix in ("", "2", "n"):
        _define(getattr(fft, _name + _suffix), _transpose)
for _name in ("dct", "idct", "dst", "idst"):
    _transpose = _trigonometric(getattr(fft, f"{_name}n"), "c" in _name, _name.startswith("i"))
    for _suffix in ("", "n"):
        _define(getattr(fft, _name + _suffix), _transpose)
