"""Rules for ``np.convolve`` and ``np.correlate``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from npgrad.core.operands import as_array
from npgrad.core.structures import Contraction
from npgrad.dispatch import Op
from npgrad.numpy_api.define import composite

_MODES = ("valid", "same", "full")


def _convolve_vjp(g: Any, other: Any, length: int, mode: str) -> Any:
    """Transpose a convolution. The transpose of mode "full" is mode "valid", and vice versa."""
    slides = mode == "valid" and length >= other.shape[0]
    return _convolve(g, other[::-1], mode="full" if slides else "valid")


_convolve = Op(
    "np.convolve",
    lambda a, v, *, mode: np.convolve(a, v, mode),
    lambda g, v, a_shape, mode: _convolve_vjp(g, v, a_shape[0], mode),
    lambda g, a, v_shape, mode: _convolve_vjp(g, a, v_shape[0], mode),
    structure=Contraction(),
)


def _checked_mode(func: Callable[..., Any], a: Any, v: Any, mode: Any) -> str:
    """Return the name of a mode. NumPy raises for bad arguments and interprets unusual modes."""
    if a.ndim != 1 or v.ndim != 1 or not a.size or not v.size:
        func(np.zeros(a.shape), np.zeros(v.shape))
    return mode if mode in _MODES else _MODES[len(func(np.zeros(3), np.zeros(2), mode)) - 2]


def _slide(a: Any, v: Any, mode: str, late: bool = False) -> Any:
    """Convolve. If the window of mode "same" cannot be centred, ``late`` starts it one later."""
    if mode != "same":
        return _convolve(a, v, mode=mode)
    short, long = sorted((a.size, v.size))
    start = (short - 1 + late) // 2
    return _convolve(a, v, mode="full")[start : start + long]


@composite(np.convolve)
def convolve(a: Any, v: Any, mode: Any = "full") -> Any:
    a, v = (x if x.ndim else x.reshape(1) for x in map(as_array, (a, v)))
    return _slide(a, v, _checked_mode(np.convolve, a, v, mode))


@composite(np.correlate)
def correlate(a: Any, v: Any, mode: Any = "valid") -> Any:
    a, v = as_array(a), as_array(v)
    mode = _checked_mode(np.correlate, a, v, mode)
    return _slide(a, v[::-1].conj(), mode, late=a.size < v.size)
