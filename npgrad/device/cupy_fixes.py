"""GPU replacements for functions that CuPy lacks, or computes differently from NumPy."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from npgrad.device.base import Device

_WINDOWS_AT_ONCE = 1 << 24  # Elements.


def _is_float(*operands: Any) -> bool:
    return np.result_type(*[getattr(x, "dtype", x) for x in operands]).kind == "f"


def _divided(x: Any, y: Any) -> tuple[Any, Any]:
    """Return the exact ``divmod`` of floats.

    CuPy floors ``x / y``, which has already been rounded, so ``1.0 % 0.1`` would be 0.
    """
    rest = np.fmod(x, y)
    wrong_sign = (rest != 0) & ((rest < 0) != (y < 0))
    quotient = np.where(np.isnan(rest) & (y == 0), x / y, np.rint((x - rest) / y) - wrong_sign)
    return quotient, np.where(wrong_sign, rest + y, rest)


def _power(x: Any, y: Any) -> Any:
    """Compute small powers by products and roots as NumPy does, not by ``exp(y * log(x))``."""
    if type(y) is int and y < 0 and x.dtype.kind in "biu":
        raise ValueError("Integers to negative integer powers are not allowed.")
    if type(y) in (int, float) and x.dtype.kind in "fc":
        if y == 0.5:
            return np.sqrt(x)
        if y == 2 or (x.dtype.kind == "c" and y in range(3, 9)):
            return functools.reduce(operator.mul, [x] * int(y))
    return np.power(x, y)


UFUNCS: dict[Any, Callable[..., Any]] = {
    np.floor_divide: lambda x, y: _divided(x, y)[0] if _is_float(x, y) else np.floor_divide(x, y),
    np.remainder: lambda x, y: _divided(x, y)[1] if _is_float(x, y) else np.remainder(x, y),
    np.power: _power,
    np.logical_not: lambda x: x == 0,
    np.spacing: lambda x: np.nextafter(x, np.copysign(np.inf, x + 0.0)) - x,
}


def _windows(gpu: Device, x: Any, *, width: int, axis: int, writeable: bool = False) -> Any:
    """Return a sliding-window view. CuPy's own function would wait for the GPU."""
    shape = [*x.shape, width]
    shape[axis] -= width - 1
    return gpu.strided(x, 0, tuple(shape), (*x.strides, x.strides[axis]))


def _convolve(gpu: Device, a: Any, v: Any, *, mode: Any) -> Any:
    """Convolve directly. CuPy uses an FFT, which loses small terms and spreads a NaN everywhere."""
    np.convolve(np.empty(min(a.size, 1)), np.empty(min(v.size, 1)), mode)  # For NumPy's errors.
    a, v = (v, a) if len(v) > len(a) else (a, v)
    spare = len(v) - 1
    before, after = {
        "full": (spare, spare),
        "same": (spare - spare // 2, spare // 2),
        "valid": (0, 0),
    }[mode]
    padded = np.zeros_like(a, shape=before + len(a) + after)
    padded[before : before + len(a)] = a
    windows, rows = _windows(gpu, padded, width=len(v), axis=0), _WINDOWS_AT_ONCE // len(v) + 1
    return np.concatenate([windows[i : i + rows] @ v[::-1] for i in range(0, len(windows), rows)])


def _partition(gpu: Device, x: Any, *, kth: Any, axis: int) -> Any:
    """Partition by sorting, since CuPy's ``partition`` misplaces NaN in long rows."""
    np.partition(np.empty(x.shape[axis], bool), kth)  # For NumPy's errors.
    return np.sort(x, axis)


def _irfft(gpu: Device, x: Any, *, n: int, axis: int, norm: Any) -> Any:
    """Zero the imaginary parts of the zero-frequency and Nyquist terms before the transform.

    NumPy ignores them, but cuFFT needs them to be 0.
    """
    if x.dtype.kind == "c" and x.size:
        x = x.copy()
        for unpaired in (0,) if n % 2 else (0, n // 2):
            x.imag[(slice(None),) * axis + (slice(unpaired, unpaired + 1),)] = 0
    return np.fft.irfft(x, n, axis, norm)


def _rfft(gpu: Device, x: Any, *, n: int, axis: int, norm: Any) -> Any:
    if x.dtype.kind == "c":
        raise TypeError("the input is complex, and CuPy would drop its imaginary part")
    return np.fft.rfft(x, n, axis, norm)


def _round(gpu: Device, x: Any, *, decimals: int) -> Any:
    """Round in the array's own precision.

    CuPy scales a float32 in double precision, so that 0.35 would become 0.3 and not 0.4.
    """
    if x.dtype.char not in "ef" or not decimals:
        return np.round(x, decimals)
    scale = 10.0 ** abs(decimals)
    return np.rint(x * scale) / scale if decimals > 0 else np.rint(x / scale) * scale


def _real_angle(gpu: Device, x: Any) -> Any:
    """Compute the angle of real numbers by ``arctan2``. CuPy gives pi for NaN, and 0 for -0.0."""
    return np.arctan2(np.zeros_like(x), x) if x.dtype.kind == "f" else np.angle(x)


def _sinc(gpu: Device, x: Any) -> Any:
    """Keep NaN, for which CuPy's ``sinc`` gives 1."""
    return np.where(np.isnan(x), x, np.sinc(x))


def _named_results(name: str) -> Any:
    return type(getattr(np.linalg, name)(np.eye(0)))


# The keys are the names of primitives.
REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "np.angle": _real_angle,
    "np.convolve": _convolve,
    "np.fft.irfft": _irfft,
    "np.fft.rfft": _rfft,
    "np.lib.stride_tricks.sliding_window_view": _windows,
    "np.partition": _partition,
    "np.round": _round,
    "np.sinc": _sinc,
}
NAMED_RESULTS = {f"np.linalg.{n}": _named_results(n) for n in ("eigh", "qr", "slogdet", "svd")}
