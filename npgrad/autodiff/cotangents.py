"""Cotangents and tangents as they cross between the user and the engine."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.core.operands import as_array
from npgrad.core.values import Duck, raw, wrap
from npgrad.device.cpu import CPU
from npgrad.device.registry import device_of
from npgrad.dispatch import move


def conjugate(g: Any) -> Any:
    """Convert between the user's dL/dRe + i dL/dIm and the engine's conjugate of it.

    In the engine's convention the rule of a holomorphic function is ``g * f'(x)``.
    """
    return np.conjugate(g) if g.dtype.kind == "c" else g


def beside(g: Any, like: Any) -> Any:
    """``g`` on the device of ``like``. Off the CPU it is wrapped, so that rules use the funnel."""
    device = device_of(raw(like))
    if device is CPU and device_of(raw(g)) is CPU:
        return g
    return move(g if isinstance(g, Duck) else wrap(g), device.name)


def dtype_of(x: Any) -> np.dtype[Any]:
    """The dtype of the derivative in ``x``: integers count as float64."""
    dtype = np.result_type(raw(x)) if not hasattr(x, "dtype") else x.dtype
    return dtype if dtype.kind in "fc" else np.dtype(np.float64)


def zeros_for(x: Any) -> Any:
    """The derivative in ``x`` of something that does not depend on it."""
    return beside(np.zeros(np.shape(raw(x)), dtype_of(x)), x)


def as_cotangent(g: Any, like: Any, what: str) -> Any:
    """A direction that the user gave, checked against the value that it belongs to."""
    g, shape, dtype = as_array(g), np.shape(raw(like)), dtype_of(like)
    if g.shape != shape:
        raise ValueError(f"{what} has shape {g.shape}, but its value has shape {shape}")
    if g.dtype.kind == "c" and dtype.kind != "c":
        raise TypeError(f"{what} is complex, but its value is real")
    g = beside(g, like).astype(dtype, copy=False)
    return g if shape else g[()]
