"""Comparisons for the traps: small functions on which differentiation libraries go wrong."""

import numpy as np

import npgrad


def _fresh(x):
    return np.array(x) if isinstance(x, list | np.ndarray) else x


def _tolerance(dtype):
    return 1e-5 if dtype in (np.float32, np.complex64) else 1e-9


def equal(got, want, dtype=None):
    """``got`` is a plain array or scalar, with the shape and values of ``want``."""
    assert type(got) is np.ndarray or np.isscalar(got), f"got a {type(got).__name__}"
    got, want = np.asarray(got), np.asarray(want)
    assert got.dtype != object, "got an object array"
    assert got.shape == want.shape, f"shape {got.shape}, want {want.shape}"
    assert dtype is None or got.dtype == dtype, f"dtype {got.dtype}, want {dtype}"
    tolerance = _tolerance(dtype)
    np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance, equal_nan=False)


def grad(f, x, want):
    """``grad`` and ``value_and_grad`` give ``want``, and the value is what NumPy gives."""
    dtype = np.asarray(x).dtype
    if dtype.kind in "iub":
        dtype = np.dtype(np.float64)
    # Many traps divide by zero or overflow on purpose.
    with np.errstate(all="ignore"):
        plain = f(_fresh(x))
        equal(npgrad.grad(f)(_fresh(x)), want, dtype)
        value, gradient = npgrad.value_and_grad(f)(_fresh(x))
    equal(gradient, want, dtype)
    np.testing.assert_allclose(value, plain, rtol=_tolerance(dtype), atol=1e-12, equal_nan=False)
