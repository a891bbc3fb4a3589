"""The standard's ``fft`` extension."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.array_api._results import standard
from npgrad.autodiff import backward_style


@standard
def fft(x: Any, /, *, n: int | None = None, axis: int = -1, norm: Any = "backward") -> Any:
    return np.fft.fft(x, n, axis, norm)


@standard
def ifft(x: Any, /, *, n: int | None = None, axis: int = -1, norm: Any = "backward") -> Any:
    return np.fft.ifft(x, n, axis, norm)


@standard
def rfft(x: Any, /, *, n: int | None = None, axis: int = -1, norm: Any = "backward") -> Any:
    return np.fft.rfft(x, n, axis, norm)


@standard
def irfft(x: Any, /, *, n: int | None = None, axis: int = -1, norm: Any = "backward") -> Any:
    return np.fft.irfft(x, n, axis, norm)


@standard
def hfft(x: Any, /, *, n: int | None = None, axis: int = -1, norm: Any = "backward") -> Any:
    return np.fft.hfft(x, n, axis, norm)


@standard
def ihfft(x: Any, /, *, n: int | None = None, axis: int = -1, norm: Any = "backward") -> Any:
    return np.fft.ihfft(x, n, axis, norm)


@standard
def fftn(x: Any, /, *, s: Any = None, axes: Any = None, norm: Any = "backward") -> Any:
    return np.fft.fftn(x, s, axes, norm)


@standard
def ifftn(x: Any, /, *, s: Any = None, axes: Any = None, norm: Any = "backward") -> Any:
    return np.fft.ifftn(x, s, axes, norm)


@standard
def rfftn(x: Any, /, *, s: Any = None, axes: Any = None, norm: Any = "backward") -> Any:
    return np.fft.rfftn(x, s, axes, norm)


@standard
def irfftn(x: Any, /, *, s: Any = None, axes: Any = None, norm: Any = "backward") -> Any:
    return np.fft.irfftn(x, s, axes, norm)


@standard
def fftshift(x: Any, /, *, axes: Any = None) -> Any:
    return np.fft.fftshift(x, axes)


@standard
def ifftshift(x: Any, /, *, axes: Any = None) -> Any:
    return np.fft.ifftshift(x, axes)


@standard
def fftfreq(n: int, /, *, d: Any = 1.0, dtype: Any = None, device: Any = None) -> Any:
    return backward_style.as_value(np.fft.fftfreq(n) / d, dtype, device=device)


@standard
def rfftfreq(n: int, /, *, d: Any = 1.0, dtype: Any = None, device: Any = None) -> Any:
    return backward_style.as_value(np.fft.rfftfreq(n) / d, dtype, device=device)


__all__ = [name for name, value in globals().items() if getattr(value, "__module__", 0) == __name__]


def __dir__() -> list[str]:
    return __all__
