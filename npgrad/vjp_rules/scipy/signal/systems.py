"""Rules for linear systems, where SciPy drops leading zeros or skips an input of zeros."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import signal

from npgrad.core.operands import as_array
from npgrad.numpy_api.rule_support import needs_derivative
from npgrad.vjp_rules.scipy._modelled import exactly, value_of
from npgrad.vjp_rules.shortcuts import detour, follow
from npgrad.vjp_rules.trimmed_polynomials import (
    keeping_zeros,
    keeps_zeros,
    leading_zeros,
    shortened,
    whole,
)


def _rows(b: Any) -> Any:
    """Return a numerator as an array, padding the rows of a ragged list with leading zeros."""
    if type(b) not in (list, tuple) or not any(np.ndim(as_array(row)) for row in b):
        return np.atleast_1d(as_array(whole(b, "front")))
    rows = [np.atleast_1d(as_array(row)) for row in b]
    return np.stack([np.pad(row, (max(map(len, rows)) - len(row), 0)) for row in rows])


def _normalize(func: Any, b: Any, a: Any) -> Any:
    num, den = value_of(func, multiple=True)(b, a)
    b, a = _rows(b), np.atleast_1d(as_array(whole(a, "front")))
    first = a[len(a) - len(den)]
    b = b.reshape(-1) / first if num.ndim == 1 else b / first
    b, a = _continued(num, b), _continued(den, a / first)
    return b if keeps_zeros() else shortened(b, num.shape[-1], "front"), shortened(
        a, len(den), "front"
    )


def _continued(value: Any, model: Any) -> Any:
    """Restore the leading zeros that SciPy dropped from ``value``, and attach the derivative."""
    widths = [(0, 0)] * (value.ndim - 1) + [(model.shape[-1] - value.shape[-1], 0)]
    return exactly(np.pad(value, widths), model)


def _freqs(func: Any, b: Any, a: Any, *args: Any, **kwargs: Any) -> Any:
    return follow(func, whole(b, "front"), whole(a, "front"), *args, **kwargs)


def _degree(a: Any) -> int:
    a = np.atleast_1d(as_array(a))
    return len(a) - 1 - leading_zeros(a)


def _tf2ss(func: Any, num: Any, den: Any) -> Any:
    num = _rows(num)
    if num.shape[-1] - 1 > _degree(den):  # An improper transfer function has no state-space form.
        return follow(func, num, den)
    with keeping_zeros():
        return follow(func, num, den)


def _bilinear(func: Any, b: Any, a: Any, fs: Any = 1.0) -> Any:
    """Apply the bilinear transform, in which each power of ``s`` is a fixed polynomial in ``z``."""
    values = value_of(func, multiple=True)(b, a, fs)
    order = len(values[1]) - 1
    binomials = [np.poly([1.0] * k + [-1.0] * (order - k)) for k in range(order, -1, -1)]
    basis = np.reshape(binomials, (order + 1, -1)) * (2.0 * fs) ** np.arange(order, -1, -1)[:, None]

    def transformed(p: Any) -> Any:
        p = np.atleast_1d(as_array(whole(p, "front")))
        p = shortened(p, order + 1, "front")
        return p @ basis[order + 1 - len(p) :]

    b, a = transformed(b), transformed(a)
    num = shortened(_continued(values[0], b / a[0]), len(values[0]), "front")
    return num, exactly(values[1], a / a[0])


def _lfiltic(func: Any, b: Any, a: Any, y: Any, x: Any = None) -> Any:
    """Normalise the filter first, since recent SciPy skips the division if ``a[0]`` is 1."""
    if not _SCALES_BY_FIRST:
        return follow(func, b, a, y, x)
    value = value_of(func)(b, a, y, x)
    b, a = (np.atleast_1d(as_array(p)) for p in (b, a))
    return exactly(value, follow(func, b / a[0], np.append(1.0, a[1:] / a[0]), y, x))


def _lsim(func: Any, system: Any, U: Any, *args: Any, **kwargs: Any) -> Any:
    if U is None or not needs_derivative(U := as_array(U)) or not U.ndim or np.any(U):
        return follow(func, system, U, *args, **kwargs)
    # SciPy skips an input of zeros. The response is linear in the input, so take the derivative
    # about an input of ones instead.
    (times, *free), (_, *moved), (_, *steady) = (
        follow(func, system, u, *args, **kwargs) for u in (None, U + 1, np.ones(U.shape))
    )
    parts = zip(free, moved, steady, strict=True)
    return times, *[exactly(y, y + (a - b)) for y, a, b in parts]


_SCALES_BY_FIRST = signal.lfiltic([0.0, 1.0], [2.0], [0.0], [1.0])[0] != 1

detour(signal.normalize, _normalize)
detour(signal.freqs, _freqs)
detour(signal.tf2ss, _tf2ss)
detour(signal.bilinear, _bilinear)
detour(signal.lfiltic, _lfiltic)
detour(signal.lsim, _lsim)
