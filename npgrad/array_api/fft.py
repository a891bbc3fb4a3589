"""Fourier transforms: the ``fft`` extension of the array API standard."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.array_api._results import standard
from npgrad.autodiff import backward_style


@standard
def fft(x: Any, /, *, n: int | None = None, axis: int = -1, norm: Any = "backward") -> Any:
    """Compute the discrete Fourier transform along one axis.

    Parameters
    ----------
    x : Array or ndarray
        The input array.
    n : int, optional
        The length to which the axis is cut, or padded with zeros, first.
    axis : int, default -1
        The axis to transform.
    norm : {"backward", "ortho", "forward"}, default "backward"
        Which direction is divided by the number of points: the inverse transform for
        ``"backward"``, and the forward one for ``"forward"``. With ``"ortho"``, both are divided by
        its square root.

    Returns
    -------
    Array
        The complex spectrum.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.abs(xp.fft.fft(xp.ones(4)))
    Array([4., 0., 0., 0.])
    """
    return np.fft.fft(x, n, axis, norm)


@standard
def ifft(x: Any, /, *, n: int | None = None, axis: int = -1, norm: Any = "backward") -> Any:
    """Invert `fft` along one axis.

    Parameters
    ----------
    x : Array or ndarray
        The spectrum.
    n : int, optional
        The length to which the axis is cut, or padded with zeros, first.
    axis : int, default -1
        The axis to transform.
    norm : {"backward", "ortho", "forward"}, default "backward"
        Which direction is divided by the number of points: the inverse transform for
        ``"backward"``, and the forward one for ``"forward"``. With ``"ortho"``, both are divided by
        its square root.

    Returns
    -------
    Array
        The complex signal.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.real(xp.fft.ifft(xp.fft.fft(xp.asarray([1.0, 2.0]))))
    Array([1., 2.])
    """
    return np.fft.ifft(x, n, axis, norm)


@standard
def rfft(x: Any, /, *, n: int | None = None, axis: int = -1, norm: Any = "backward") -> Any:
    """Compute the Fourier transform of real data, at the non-negative frequencies only.

    Parameters
    ----------
    x : Array or ndarray
        A real array.
    n : int, optional
        The length to which the axis is cut, or padded with zeros, first.
    axis : int, default -1
        The axis to transform.
    norm : {"backward", "ortho", "forward"}, default "backward"
        Which direction is divided by the number of points: the inverse transform for
        ``"backward"``, and the forward one for ``"forward"``. With ``"ortho"``, both are divided by
        its square root.

    Returns
    -------
    Array
        The complex spectrum, of length ``n // 2 + 1`` along `axis`.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.abs(xp.fft.rfft(xp.ones(4)))
    Array([4., 0., 0.])
    """
    return np.fft.rfft(x, n, axis, norm)


@standard
def irfft(x: Any, /, *, n: int | None = None, axis: int = -1, norm: Any = "backward") -> Any:
    """Invert `rfft` along one axis.

    Parameters
    ----------
    x : Array or ndarray
        The spectrum at the non-negative frequencies.
    n : int, optional
        The length of the result. The default is ``2 * (m - 1)`` for `x` of length ``m``.
    axis : int, default -1
        The axis to transform.
    norm : {"backward", "ortho", "forward"}, default "backward"
        Which direction is divided by the number of points: the inverse transform for
        ``"backward"``, and the forward one for ``"forward"``. With ``"ortho"``, both are divided by
        its square root.

    Returns
    -------
    Array
        The real signal.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.fft.irfft(xp.fft.rfft(xp.asarray([1.0, 2.0, 3.0, 4.0])))
    Array([1., 2., 3., 4.])
    """
    return np.fft.irfft(x, n, axis, norm)


@standard
def hfft(x: Any, /, *, n: int | None = None, axis: int = -1, norm: Any = "backward") -> Any:
    """Compute the real Fourier transform of a conjugate-symmetric signal, given its first half.

    Parameters
    ----------
    x : Array or ndarray
        The first half of the signal.
    n : int, optional
        The length of the result. The default is ``2 * (m - 1)`` for `x` of length ``m``.
    axis : int, default -1
        The axis to transform.
    norm : {"backward", "ortho", "forward"}, default "backward"
        Which direction is divided by the number of points: the inverse transform for
        ``"backward"``, and the forward one for ``"forward"``. With ``"ortho"``, both are divided by
        its square root.

    Returns
    -------
    Array
        The real spectrum.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.fft.hfft(xp.asarray([1.0, 2.0, 4.0]))
    Array([ 9., -3.,  1., -3.])
    """
    return np.fft.hfft(x, n, axis, norm)


@standard
def ihfft(x: Any, /, *, n: int | None = None, axis: int = -1, norm: Any = "backward") -> Any:
    """Invert `hfft` along one axis.

    Parameters
    ----------
    x : Array or ndarray
        The real spectrum.
    n : int, optional
        The length to which the axis is cut, or padded with zeros, first.
    axis : int, default -1
        The axis to transform.
    norm : {"backward", "ortho", "forward"}, default "backward"
        Which direction is divided by the number of points: the inverse transform for
        ``"backward"``, and the forward one for ``"forward"``. With ``"ortho"``, both are divided by
        its square root.

    Returns
    -------
    Array
        The first half of the complex signal, of length ``n // 2 + 1`` along `axis`.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.real(xp.fft.ihfft(xp.asarray([9.0, -3.0, 1.0, -3.0])))
    Array([1., 2., 4.])
    """
    return np.fft.ihfft(x, n, axis, norm)


@standard
def fftn(x: Any, /, *, s: Any = None, axes: Any = None, norm: Any = "backward") -> Any:
    """Compute the discrete Fourier transform along several axes.

    Parameters
    ----------
    x : Array or ndarray
        The input array.
    s : sequence of int, optional
        The lengths to which the `axes` are cut, or padded with zeros, first.
    axes : sequence of int, optional
        The axes to transform. The default is all of them.
    norm : {"backward", "ortho", "forward"}, default "backward"
        Which direction is divided by the number of points: the inverse transform for
        ``"backward"``, and the forward one for ``"forward"``. With ``"ortho"``, both are divided by
        its square root.

    Returns
    -------
    Array
        The complex spectrum.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.abs(xp.fft.fftn(xp.ones((2, 2))))
    Array([[4., 0.],
           [0., 0.]])
    """
    return np.fft.fftn(x, s, axes, norm)


@standard
def ifftn(x: Any, /, *, s: Any = None, axes: Any = None, norm: Any = "backward") -> Any:
    """Invert `fftn` along several axes.

    Parameters
    ----------
    x : Array or ndarray
        The spectrum.
    s : sequence of int, optional
        The lengths to which the `axes` are cut, or padded with zeros, first.
    axes : sequence of int, optional
        The axes to transform. The default is all of them.
    norm : {"backward", "ortho", "forward"}, default "backward"
        Which direction is divided by the number of points: the inverse transform for
        ``"backward"``, and the forward one for ``"forward"``. With ``"ortho"``, both are divided by
        its square root.

    Returns
    -------
    Array
        The complex signal.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> x = xp.asarray([[1.0, 2.0], [3.0, 4.0]])
    >>> xp.real(xp.fft.ifftn(xp.fft.fftn(x)))
    Array([[1., 2.],
           [3., 4.]])
    """
    return np.fft.ifftn(x, s, axes, norm)


@standard
def rfftn(x: Any, /, *, s: Any = None, axes: Any = None, norm: Any = "backward") -> Any:
    """Compute the Fourier transform of real data along several axes.

    Parameters
    ----------
    x : Array or ndarray
        A real array.
    s : sequence of int, optional
        The lengths to which the `axes` are cut, or padded with zeros, first.
    axes : sequence of int, optional
        The axes to transform. The default is all of them.
    norm : {"backward", "ortho", "forward"}, default "backward"
        Which direction is divided by the number of points: the inverse transform for
        ``"backward"``, and the forward one for ``"forward"``. With ``"ortho"``, both are divided by
        its square root.

    Returns
    -------
    Array
        The complex spectrum. The last of the `axes` has only the non-negative frequencies.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.abs(xp.fft.rfftn(xp.ones((2, 4))))
    Array([[8., 0., 0.],
           [0., 0., 0.]])
    """
    return np.fft.rfftn(x, s, axes, norm)


@standard
def irfftn(x: Any, /, *, s: Any = None, axes: Any = None, norm: Any = "backward") -> Any:
    """Invert `rfftn` along several axes.

    Parameters
    ----------
    x : Array or ndarray
        The spectrum.
    s : sequence of int, optional
        The lengths of the result along the `axes`. By default they are those of `x`, except that a
        last length ``m`` becomes ``2 * (m - 1)``.
    axes : sequence of int, optional
        The axes to transform. The default is all of them.
    norm : {"backward", "ortho", "forward"}, default "backward"
        Which direction is divided by the number of points: the inverse transform for
        ``"backward"``, and the forward one for ``"forward"``. With ``"ortho"``, both are divided by
        its square root.

    Returns
    -------
    Array
        The real signal.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> x = xp.asarray([[1.0, 2.0], [3.0, 4.0]])
    >>> xp.fft.irfftn(xp.fft.rfftn(x))
    Array([[1., 2.],
           [3., 4.]])
    """
    return np.fft.irfftn(x, s, axes, norm)


@standard
def fftshift(x: Any, /, *, axes: Any = None) -> Any:
    """Reorder a spectrum so that its frequencies ascend, with 0 in the middle.

    Parameters
    ----------
    x : Array or ndarray
        The spectrum.
    axes : int or sequence of int, optional
        The axes to reorder. The default is all of them.

    Returns
    -------
    Array
        The result, with the shape of `x`.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.fft.fftshift(xp.asarray([0, 1, -2, -1]))
    Array([-2, -1,  0,  1])
    """
    return np.fft.fftshift(x, axes)


@standard
def ifftshift(x: Any, /, *, axes: Any = None) -> Any:
    """Undo `fftshift`, so that frequency 0 comes first.

    Parameters
    ----------
    x : Array or ndarray
        The spectrum.
    axes : int or sequence of int, optional
        The axes to reorder. The default is all of them.

    Returns
    -------
    Array
        The result, with the shape of `x`.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.fft.ifftshift(xp.asarray([-2, -1, 0, 1]))
    Array([ 0,  1, -2, -1])
    """
    return np.fft.ifftshift(x, axes)


@standard
def fftfreq(n: int, /, *, d: Any = 1.0, dtype: Any = None, device: Any = None) -> Any:
    """Return the frequency of each element of the result of `fft`.

    Parameters
    ----------
    n : int
        The length of the signal.
    d : float, default 1.0
        The distance between samples.
    dtype : dtype, optional
        The data type of the result. The default is float64.
    device : str, optional
        Where to place the result, such as ``"cpu"`` or ``"cuda"``.

    Returns
    -------
    Array
        A vector of `n` frequencies, in cycles per unit of `d`.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.fft.fftfreq(4, d=0.5)
    Array([ 0. ,  0.5, -1. , -0.5])
    """
    return backward_style.as_value(np.fft.fftfreq(n) / d, dtype, device=device)


@standard
def rfftfreq(n: int, /, *, d: Any = 1.0, dtype: Any = None, device: Any = None) -> Any:
    """Return the frequency of each element of the result of `rfft`.

    Parameters
    ----------
    n : int
        The length of the signal.
    d : float, default 1.0
        The distance between samples.
    dtype : dtype, optional
        The data type of the result. The default is float64.
    device : str, optional
        Where to place the result, such as ``"cpu"`` or ``"cuda"``.

    Returns
    -------
    Array
        A vector of ``n // 2 + 1`` frequencies, in cycles per unit of `d`.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.fft.rfftfreq(4, d=0.5)
    Array([0. , 0.5, 1. ])
    """
    return backward_style.as_value(np.fft.rfftfreq(n) / d, dtype, device=device)


__all__ = [name for name, value in globals().items() if getattr(value, "__module__", 0) == __name__]


def __dir__() -> list[str]:
    return __all__
