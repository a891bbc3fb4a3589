"""Imitations, on host arrays, of the functions in which CuPy's source differs from NumPy."""

import functools

import numpy as np

_SINGLE = np.finfo(np.float32).eps


def _as_if_in_single(a):
    """Perturb a single-precision matrix by one rounding error.

    A backward-stable factorisation is the exact factorisation of such a matrix.
    """
    if a.dtype.char not in "fF":
        return a
    noise = np.sign(np.random.default_rng(0).normal(size=a.shape)).astype(np.float32)
    return a * (1 + _SINGLE * noise)


def _factorised(func, a, *args, **kwargs):
    return func(_as_if_in_single(a), *args, **kwargs)


def _lstsq(a, b, rcond=None):
    if rcond is None and a.dtype.char in "fF":
        rcond = _SINGLE * max(a.shape)
    return np.linalg.lstsq(_as_if_in_single(a), b, rcond)


def _matrix_rank(a, tol=None):
    if tol is None or a.ndim < 2:
        return np.linalg.matrix_rank(_as_if_in_single(a))
    return np.sum(np.linalg.svdvals(_as_if_in_single(a)) > tol, -1)  # tol gets no new axis.


def _irfft(a, n, axis, norm):
    """cuFFT's result is undefined unless the mean and Nyquist's term are real."""
    unpaired = [k for k in range(min(a.shape[axis], n // 2 + 1)) if 2 * k % n == 0]
    stray = np.take(a.imag, unpaired, axis).sum(axis, keepdims=True)
    return np.fft.irfft(a, n, axis, norm) + stray


def _intersect1d(a, b, assume_unique=False, return_indices=False):
    if not assume_unique:
        return np.intersect1d(a, b, False, return_indices)
    a, b = a.ravel(), b.ravel()
    places = np.array([np.searchsorted(b, x) for x in a], np.intp)  # As if b were sorted.
    found = np.append(b, np.nan)[places] == a
    return (a[found], np.flatnonzero(found), places[found]) if return_indices else a[found]


def _histogram(a, bins=10, range=None, density=False, weights=None):
    """CUB's last bin is open, so CuPy moves its edge: too far, or for large floats not at all."""
    counts, edges = np.histogram(a, bins, range, weights=weights)
    if weights is None:
        last = edges[-1]
        end = last + 1 if a.dtype.kind in "iu" else np.nextafter(last, last + 1)
        counts[-1] = np.sum((edges[-2] <= a) & (a < end))
    return counts / np.diff(edges) / counts.sum() if density else counts, edges


def _delete(a, indices, axis=None):
    if isinstance(indices, np.ndarray) and indices.dtype.kind in "iu":
        indices = indices % (a.size if axis is None else a.shape[axis])
    return np.delete(a, indices, axis)


def _digitize(x, bins, right=False):
    """Look only at the first and the last bin, as CuPy does."""
    rising = not bins.size or bins[0] <= bins[-1]
    return np.digitize(x, np.sort(bins)[:: 1 if rising else -1], right)


def _searchsorted(a, v, side="left", sorter=None):
    return np.searchsorted(a if sorter is None else a.take(sorter, mode="wrap"), v, side)


def _round(a, decimals=0):
    wide = a.astype(np.float64) if a.dtype.kind == "f" else a
    return np.round(wide, decimals).astype(np.round(a, decimals).dtype)


def _angle(z):
    angle = np.angle(z)
    return angle if z.dtype.kind == "c" else np.where(z >= 0, 0, np.pi).astype(angle.dtype)


_FACTORISATIONS = "cholesky det eigh eigvalsh inv pinv qr slogdet solve svd".split()
_IMITATIONS = {
    **{
        func: functools.partial(_factorised, func)
        for func in (getattr(np.linalg, name) for name in _FACTORISATIONS)
    },
    np.linalg.lstsq: _lstsq,
    np.linalg.matrix_rank: _matrix_rank,
    np.fft.irfft: _irfft,
    np.fft.rfft: lambda a, *args: np.fft.rfft(a.real, *args),
    np.intersect1d: _intersect1d,
    np.histogram: _histogram,
    np.delete: _delete,
    np.digitize: _digitize,
    np.searchsorted: _searchsorted,
    np.ravel_multi_index: lambda index, dims, mode="wrap", order="C": np.ravel_multi_index(
        index, dims, mode, order
    ),
    np.round: _round,
    np.angle: _angle,
    np.sinc: lambda x: np.sinc(np.where(np.isnan(x), 0, x)),
}


def imitation(func):
    """Return a function that does what CuPy does for one of NumPy's functions."""
    return _IMITATIONS.get(func, func)
