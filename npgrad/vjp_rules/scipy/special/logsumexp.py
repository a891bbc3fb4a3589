"""Rules for ``logsumexp`` and the softmax. SciPy's code uses the maximum, which has a kink."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from npgrad.core.operands import as_array
from npgrad.core.structures import ALONG_AXIS
from npgrad.core.summation import for_sum
from npgrad.dispatch import Op
from npgrad.numpy_api.define import composite
from npgrad.vjp_rules.basics import as_axes
from npgrad.vjp_rules.scipy.special import names as special


def _total(x: Any, axis: Any) -> Any:
    terms = math.prod(x.shape[i] for i in as_axes(axis, x.ndim))
    return np.sum(for_sum(x, terms), axis=axis, keepdims=True).astype(x.dtype, copy=False)


def _weights(a: Any, out: Any) -> Any:
    """Return ``exp(a - out)``. A term of -inf has weight 0, even if all the others are -inf too."""
    absent = a == -np.inf
    return np.where(absent, 0, np.exp(np.where(absent, 0, a - out)))


def _logsumexp_vjp(g: Any, a: Any, out: Any, axis: Any) -> Any:
    weights = _weights(a, out)
    # Normalise again, since the rounding of a large result would show in the weights.
    total = _total(weights, axis)
    return g * (weights / (total + (total == 0)))


def _weighted_vjp(g: Any, a: Any, b: Any, out: Any, axis: Any, wanted: Any) -> Any:
    log, sign = out
    if g[0] is None:
        return None, None
    weights = _weights(a, log) * sign
    terms = np.where((b == 0) & np.isinf(weights), 0, b * weights)
    total = _total(terms, axis)
    scaled = g[0] / (total + (total == 0))
    return scaled * terms if wanted[0] else None, scaled * weights if wanted[1] else None


def _weighted_fn(a: Any, b: Any, *, axis: Any, signed: bool) -> Any:
    result = special.logsumexp(a, axis, b, keepdims=True, return_sign=signed)
    return tuple(result) if signed else (result, np.ones_like(result))


def _is_scipys(x: Any) -> bool:
    """Return whether SciPy accepts this array. One on a GPU needs the explicit formulas."""
    return isinstance(x, np.ndarray) or np.isscalar(x)


def _shifted(x: Any, axis: Any) -> tuple[Any, Any]:
    top = x.real.max(axis=axis, keepdims=True)
    top = np.where(np.isfinite(top), top, 0)
    return x - top, top


def _run_logsumexp(a: Any, *, axis: Any) -> Any:
    if _is_scipys(a):
        return special.logsumexp(a, axis, keepdims=True)
    shifted, top = _shifted(a, axis)
    return np.log(np.exp(shifted).sum(axis=axis, keepdims=True)) + top


def _run_log_softmax(x: Any, *, axis: Any) -> Any:
    if _is_scipys(x):
        return special.log_softmax(x, axis)
    shifted = _shifted(x, axis)[0]
    return shifted - np.log(np.exp(shifted).sum(axis=axis, keepdims=True))


def _run_softmax(x: Any, *, axis: Any) -> Any:
    return special.softmax(x, axis) if _is_scipys(x) else np.exp(_run_log_softmax(x, axis=axis))


_logsumexp = Op(
    "scipy.special.logsumexp",
    _run_logsumexp,
    _logsumexp_vjp,
    never_raises=True,
    structure=ALONG_AXIS,
)
_weighted = Op(
    "weighted_logsumexp",
    _weighted_fn,
    label="scipy.special.logsumexp",
    joint=_weighted_vjp,
    multiple=True,
    host_only=True,
    never_raises=True,
)


@composite(special.logsumexp)
def logsumexp(
    a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False
) -> Any:
    a = a if as_array(a).ndim or np.ndim(b) else as_array(a)[None]
    if b is None and not return_sign:
        parts = [_logsumexp(a, axis=axis)]
    else:
        log, sign = _weighted(a, 1 if b is None else b, axis=axis, signed=return_sign)
        if return_sign and np.iscomplexobj(sign):
            whole = _weighted(a, 1 if b is None else b, axis=axis, signed=False)[0]
            log, sign = np.real(whole), np.exp(1j * np.imag(whole))
        parts = [log, sign] if return_sign else [log]
    if not keepdims:
        parts = [np.squeeze(part, axis) for part in parts]
        parts = [part if part.ndim else part[()] for part in parts]
    return tuple(parts) if return_sign else parts[0]


def _softmax_vjp(g: Any, out: Any, axis: Any) -> Any:
    # Adding a constant to g changes nothing. This constant avoids cancellation at a weight near 1.
    weighted = (g - _total(np.where(np.real(out) > 0.75, g, 0), axis)) * out
    return weighted - out * _total(weighted, axis)


def _log_softmax_vjp(g: Any, out: Any, axis: Any) -> Any:
    weights = np.exp(out)
    plain = g - weights * _total(g, axis)
    if np.iscomplexobj(out):  # Several weights can be large.
        return plain
    # The plain formula cancels at a weight near 1. But the gradient sums to 0, so that element is
    # minus the sum of the others.
    dominant = weights > 0.75
    return np.where(dominant, -_total(np.where(dominant, 0, plain), axis), plain)


_softmax = Op(
    "scipy.special.softmax", _run_softmax, _softmax_vjp, never_raises=True, structure=ALONG_AXIS
)
_log_softmax = Op(
    "scipy.special.log_softmax",
    _run_log_softmax,
    _log_softmax_vjp,
    never_raises=True,
    structure=ALONG_AXIS,
)


@composite(special.softmax)
def softmax(x: Any, axis: Any = None) -> Any:
    return _softmax(x, axis=axis)


@composite(special.log_softmax)
def log_softmax(x: Any, axis: Any = None) -> Any:
    return _log_softmax(x, axis=axis)
