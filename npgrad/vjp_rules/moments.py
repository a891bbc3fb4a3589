"""Rules for means, variances and covariances."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from npgrad.autodiff.masked_pass import kink
from npgrad.core.operands import as_array, as_operand
from npgrad.core.structures import Elementwise
from npgrad.dispatch import Op
from npgrad.errors import warn
from npgrad.memory.indexing import read
from npgrad.numpy_api.define import composite
from npgrad.numpy_api.rule_support import count_along
from npgrad.vjp_rules.basics import NO_VALUE, as_axes, total
from npgrad.vjp_rules.reductions import Axes, as_mask, is_given, keeps

NO_FREEDOM = "Degrees of freedom <= 0 for slice"


def count_terms(a: Any, axes: Axes, keepdims: bool, mask: Any) -> Any:
    """Return the number of elements in each slice. Without a mask, it is one int for all."""
    if mask is None:
        return count_along(a, axes)
    return total(mask, axis=axes, keepdims=keepdims)


def sum_over(a: Any, divisor: Any, axes: Axes, dtype: Any, keepdims: bool, mask: Any) -> Any:
    """Return the sum of the selected elements over ``divisor``, without promoting the dtype."""
    if dtype is not None:
        a = a.astype(dtype, copy=False)
    if mask is not None:
        a = np.where(mask, a, False)
    result = total(a, axis=axes, keepdims=keepdims) / divisor
    return result if result.dtype == a.dtype else result.astype(a.dtype)


def _has_none(count: Any) -> bool:
    return count <= 0 if type(count) in (int, float) else bool(np.any(count <= 0))


@composite(np.mean)
def mean(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    *,
    where: Any = True,
) -> Any:
    a, keepdims = as_array(a), keeps(keepdims)
    if dtype is None and a.dtype.char == "e":  # A sum in half precision would overflow.
        return mean(a, axis, np.float32, None, keepdims, where=where).astype(a.dtype)
    if dtype is None and a.dtype.kind in "iub":
        dtype = np.float64
    axes, mask = as_axes(axis, a.ndim), as_mask(where, a.shape)
    count = count_terms(a, axes, keepdims, mask)
    if _has_none(count):
        warn("Mean of empty slice", RuntimeWarning)
    return sum_over(a, count, axes, dtype, keepdims, mask)


def choose_ddof(ddof: Any, correction: Any) -> Any:
    """Return ``ddof``, or ``correction``, which is the array API's name for it."""
    if correction is NO_VALUE:
        return ddof
    if ddof != 0:
        raise ValueError("ddof and correction can't be provided simultaneously.")
    return correction


def squared_deviations(a: Any, center: Any, axes: Axes, dtype: Any, mask: Any) -> Any:
    """Return ``|a - center|**2``, where the center is the mean unless it is given."""
    if not is_given(center):
        center = sum_over(a, count_terms(a, axes, True, mask), axes, dtype, True, mask)
    deviations = a - as_operand(center)
    if mask is not None:
        deviations = np.where(mask, deviations, 0)
    if deviations.dtype.kind == "c":
        return np.square(deviations.real) + np.square(deviations.imag)
    return np.square(deviations)


@composite(np.var)
def var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = False,
    *,
    where: Any = True,
    mean: Any = NO_VALUE,
    correction: Any = NO_VALUE,
) -> Any:
    a, keepdims = as_array(a), keeps(keepdims)
    if dtype is None and a.dtype.kind in "iub":
        dtype = np.float64
    axes, mask = as_axes(axis, a.ndim), as_mask(where, a.shape)
    freedom = count_terms(a, axes, keepdims, mask) - choose_ddof(ddof, correction)
    if _has_none(freedom):
        warn(NO_FREEDOM, RuntimeWarning)
        freedom = np.maximum(freedom, 0)
    squares = squared_deviations(a, mean, axes, dtype, mask)
    return sum_over(squares, freedom, axes, dtype, keepdims, None)


def _spread_vjp(g: Any, out: Any) -> Any:
    """Give a standard deviation of 0 the derivative 0, as for ``abs`` and other norms."""
    flat = out == 0
    return g * kink(0.5 / np.where(flat, np.inf, out), lambda: flat, out)


_spread = Op(
    "std_root", np.sqrt, _spread_vjp, structure=Elementwise(np.sqrt, "sqrt(x)"), label="np.std"
)


def root_of_variance(variance: Any) -> Any:
    """Return the standard deviation, in the dtype of the variance."""
    root = _spread(variance)
    return root if root.dtype == variance.dtype else root.astype(variance.dtype)


@composite(np.std)
def std(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, *args: Any, **kwargs: Any
) -> Any:
    return root_of_variance(var(a, axis, dtype, None, *args, **kwargs))


def align_weights(weights: Any, a: Any, axis: Any) -> Any:
    """Reshape weights for all of ``a``, or along its ``axis``, to broadcast against ``a``."""
    weights = as_array(weights)
    if weights.shape == a.shape:
        return weights
    if axis is None:
        raise TypeError("Axis must be specified when shapes of a and weights differ.")
    axes = normalize_axis_tuple(axis, a.ndim, "axis")
    if weights.shape != tuple(a.shape[i] for i in axes):
        raise ValueError(
            "Shape of weights must be consistent with shape of a along specified axis."
        )
    shape = [n if i in axes else 1 for i, n in enumerate(a.shape)]
    return weights.transpose(np.argsort(axes).tolist()).reshape(shape)


@composite(np.average)
def average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: Any = False
) -> Any:
    a = as_array(a)
    if axis is not None:
        axis = normalize_axis_tuple(axis, a.ndim, "axis")
    if weights is None:
        result = mean(a, axis, keepdims=keepdims)
        mass = result.dtype.type(a.size / result.size)
    else:
        weights = align_weights(weights, a, axis)
        at_least = [np.float64] if a.dtype.kind in "iub" else []
        weights = weights.astype(np.result_type(a.dtype, weights.dtype, *at_least), copy=False)
        mass = np.sum(weights, axis, keepdims=keeps(keepdims))
        if np.any(mass == 0):
            raise ZeroDivisionError("Weights sum to zero, can't be normalized")
        result = np.sum(a * weights, axis, keepdims=keeps(keepdims)) / mass
    if not returned:
        return result
    if mass.shape != result.shape:
        mass = np.broadcast_to(mass, result.shape).copy()
    return result, mass


def _sample_weights(weights: Any, name: str, samples: int) -> Any:
    weights = as_array(weights).astype(np.float64, copy=False)
    if name == "fweights" and np.any(weights != np.rint(weights)):
        raise TypeError("fweights must be integer")
    if weights.ndim > 1:
        raise RuntimeError(f"cannot handle multidimensional {name}")
    if weights.shape[0] != samples:
        raise RuntimeError(f"incompatible numbers of samples and {name}")
    if np.any(weights < 0):
        raise ValueError(f"{name} cannot be negative")
    return weights


def _variables(m: Any, y: Any, rowvar: bool, dtype: Any) -> Any:
    """Return the data of ``cov`` as one matrix, with a variable in each row."""
    given = [as_array(m)] if y is None else [as_array(m), as_array(y)]
    for name, x in zip("my", given, strict=False):
        if x.ndim > 2:
            raise ValueError(f"{name} has more than 2 dimensions")
    if dtype is None:
        dtype = np.result_type(*[x.dtype for x in given], np.float64)
    rows, *more = [x.astype(dtype, copy=False)[(None,) * (2 - x.ndim)] for x in given]
    if not rowvar and given[0].ndim != 1:
        rows = rows.T
    if not more or not rows.shape[0]:
        return rows
    return np.concatenate([rows, more[0] if rowvar or more[0].shape[0] == 1 else more[0].T])


@composite(np.cov)
def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Any:
    if ddof is not None and ddof != int(ddof):
        raise ValueError("ddof must be integer")
    ddof = int(not bias) if ddof is None else int(ddof)
    rows = _variables(m, y, rowvar, dtype)
    if not rows.shape[0]:
        return np.zeros_like(rows, np.float64, shape=(0, 0))
    samples = rows.shape[1]
    weights = None if fweights is None else _sample_weights(fweights, "fweights", samples)
    if aweights is not None:
        aweights = _sample_weights(aweights, "aweights", samples)
        weights = aweights if weights is None else weights * aweights
    mass = count_along(rows, (1,)) if weights is None else np.sum(weights)
    freedom = mass - (ddof if aweights is None else ddof * np.sum(weights * aweights) / mass)
    if _has_none(freedom):
        warn(NO_FREEDOM, RuntimeWarning)
        freedom = 0.0
    centered = (rows - average(rows, 1, weights, keepdims=True)).astype(rows.dtype, copy=False)
    weighted = centered if weights is None else centered * weights
    products = centered @ weighted.conj().T
    result = (products * np.divide(1, freedom)).astype(products.dtype, copy=False)
    return result.reshape(()) if result.size == 1 else result


def _within_one(x: Any) -> Any:
    if x.dtype.kind == "c":
        return x.real.clip(-1, 1) + 1j * x.imag.clip(-1, 1)
    return x.clip(-1, 1)


# The clipping only corrects rounding errors, so the derivative passes through it.
_correlation = Op(
    "clipped_correlation",
    _within_one,
    lambda g: g,
    structure=Elementwise(),
    label="np.corrcoef",
    linear=True,
)


@composite(np.corrcoef)
def corrcoef(
    x: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: Any = None,  # Older NumPy accepts bias and ddof, which have no effect.
    ddof: Any = None,
    *,
    dtype: Any = None,
) -> Any:
    covariance = cov(x, y, rowvar, dtype=dtype)
    if not covariance.ndim:
        return covariance / covariance
    diagonal = np.arange(len(covariance))
    spread = np.sqrt(read(covariance, (diagonal, diagonal)).real)
    return _correlation(covariance / spread[:, None] / spread)
