"""Rules for statistics of ``(x ** p - 1) / p``, for which SciPy takes ``log(x)`` at ``p = 0``.

The logarithm does not depend on ``p``, and near 0 the derivative of the quotient cancels. The rules
of ``scipy.special.boxcox`` hold there, so the models here call it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import stats

from npgrad.core.operands import as_array
from npgrad.numpy_api.rule_support import needs_derivative
from npgrad.vjp_rules.scipy._modelled import exactly, value_of
from npgrad.vjp_rules.scipy.special.names import boxcox, boxcox1p, chdtrc, exprel
from npgrad.vjp_rules.scipy.stats.scores import warp
from npgrad.vjp_rules.shortcuts import detour, fixed, follow

_NEAR = 0.01  # Farther from the special exponent, SciPy's own formula is accurate.


def _sample(nan_policy: str, *arrays: Any) -> list[Any]:
    """Return a mask of the observations that count, and the arrays with the others set to 1."""
    arrays = tuple(np.broadcast_arrays(*[np.atleast_1d(as_array(x)) * 1.0 for x in arrays]))
    if nan_policy != "omit":
        return [np.ones(arrays[0].shape, bool), *arrays]
    counts = ~np.any(np.isnan(np.stack(arrays)), axis=0)
    return [counts, *[np.where(counts, x, 1.0) for x in arrays]]


def _mean(x: Any, weights: Any, axis: Any) -> Any:
    return np.sum(x * weights, axis, keepdims=True) / np.sum(weights, axis, keepdims=True)


def _log_likelihood(log_variance: Any, log_derivatives: Any, counts: Any, axis: Any) -> Any:
    return np.sum(counts * (log_derivatives - log_variance / 2), axis)


def _log_variance(y: Any, counts: Any, axis: Any) -> Any:
    return np.log(_mean((y - _mean(y, counts, axis)) ** 2, counts, axis))


def _boxcox_llf(
    lmb: Any, data: Any, axis: Any = 0, nan_policy: str = "propagate", keepdims: bool = False
) -> Any:
    counts, data = _sample(nan_policy, data)
    logs, sign = np.log(data), np.where(lmb > 0, 1.0, -1.0)
    # Relative to the observation with the largest power, nothing overflows.
    top = fixed(sign * np.max(np.where(counts, sign * logs, -np.inf), axis, keepdims=True))
    logs = np.where(counts, logs - top, 0.0)
    log_variance = _log_variance(logs * exprel(lmb * logs), counts, axis)
    return _log_likelihood(log_variance, (lmb - 1) * logs - top, counts, axis)


def _yeojohnson_parts(x: Any, lmbda: Any) -> tuple[Any, Any, Any]:
    sign = np.where(x < 0, -1.0, 1.0)
    return sign, sign * x, np.where(x < 0, 2 - lmbda, lmbda)


def _yeojohnson(func: Any, x: Any, lmbda: Any = None) -> Any:
    if lmbda is None:
        return follow(func, x)
    value = value_of(func)(x, lmbda)
    sign, size, power = _yeojohnson_parts(as_array(x), lmbda)
    return exactly(value, sign * boxcox1p(size, power))


def _yeojohnson_llf(
    lmb: Any, data: Any, axis: Any = 0, nan_policy: str = "propagate", keepdims: bool = False
) -> Any:
    counts, data = _sample(nan_policy, data)
    sign, size, power = _yeojohnson_parts(data, lmb)
    log_variance = _log_variance(sign * boxcox1p(size, power), counts, axis)
    return _log_likelihood(log_variance, (power - 1) * np.log1p(size), counts, axis)


def _modelled_by(model: Callable[..., Any]) -> Callable[..., Any]:
    def handler(func: Any, /, *args: Any, **kwargs: Any) -> Any:
        return exactly(value_of(func)(*args, **kwargs), model(*args, **kwargs))

    return handler


def _pmean(func: Any, a: Any, p: Any, **options: Any) -> Any:
    if not (needs_derivative(p) and abs(p) < _NEAR):
        return follow(func, a, p, **options)
    value = value_of(func)(fixed(a), fixed(p), **{key: fixed(x) for key, x in options.items()})
    weights, axis = options.get("weights"), options.get("axis", 0)
    policy = options.get("nan_policy", "propagate")
    counts, x, weights = _sample(policy, a, 1.0 if weights is None else weights)
    if np.any(x <= 0):  # Then every derivative of the mean in p is 0, or NaN.
        return follow(func, a, p, **options)
    return exactly(value, np.exp(warp(_mean(boxcox(x, p), counts * weights, axis), p)))


def _power_divergence(
    func: Any,
    f_obs: Any,
    f_exp: Any = None,
    ddof: Any = 0,
    axis: Any = 0,
    lambda_: Any = None,
    **options: Any,
) -> Any:
    result = follow(func, f_obs, f_exp, ddof, axis, fixed(lambda_), **options)
    policy = options.get("nan_policy", "propagate")
    counts, seen, expected = _sample(policy, f_obs, 1.0 if f_exp is None else f_exp)
    if f_exp is None:
        expected = _mean(seen, counts, axis)
    # The totals are equal, so swapping the counts and using -1 - lambda_ gives the same statistic.
    if lambda_ < -0.5:
        seen, expected, lambda_ = expected, seen, -1 - lambda_
    terms = seen * boxcox(np.where(seen > 0, seen / expected, 1.0), lambda_) - (seen - expected)
    statistic = np.sum(counts * terms, axis) * 2 / (lambda_ + 1)
    statistic = exactly(result[0], statistic)
    df = np.reshape(np.sum(counts, axis), np.shape(statistic)) - 1 - as_array(ddof)
    return type(result)(statistic, exactly(result[1], chdtrc(df, statistic)))


def _divergence(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    exponent = args[4] if len(args) > 4 else kwargs.get("lambda_")
    return (_power_divergence if needs_derivative(exponent) else follow)(func, *args, **kwargs)


detour(stats.boxcox_llf, _modelled_by(_boxcox_llf))
detour(stats.yeojohnson_llf, _modelled_by(_yeojohnson_llf))
detour(stats.yeojohnson, _yeojohnson)
detour(stats.pmean, _pmean)
detour(stats.power_divergence, _divergence)
