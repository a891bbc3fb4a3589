"""The common distributions of ``scipy.stats``, as formulas for the translator to read.

The formulas are never run as Python. Each is valid inside the support and for valid parameters.
Elsewhere the native code stops, and SciPy is called.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import special, stats

from npgrad.compiler.loops.stand_ins import undifferentiated, within_support


def _require(holds: Any) -> None:
    within_support(np.all(holds))


def _positive(x: Any) -> Any:
    x = _real(x)
    _require(x > 0)
    return x


def _real(x: Any) -> Any:
    _require(np.isfinite(x))
    return x * np.float64(1)


def _standard(x: Any, loc: Any, scale: Any) -> Any:
    return (_real(x) - _real(loc)) / _positive(scale)


def _count(k: Any, loc: Any = 0) -> Any:
    k = undifferentiated(_real(k) - _real(loc))
    _require((k >= 0) & (np.floor(k) == k))
    return k


def _norm(x: Any, loc: Any = 0, scale: Any = 1) -> Any:
    return -(_standard(x, loc, scale) ** 2 + np.log(2 * np.pi)) / 2 - np.log(_real(scale))


def _lognorm(x: Any, s: Any, loc: Any = 0, scale: Any = 1) -> Any:
    log = np.log(_positive(_standard(x, loc, scale)))
    return _norm(log, 0, s) - log - np.log(_real(scale))


def _expon(x: Any, loc: Any = 0, scale: Any = 1) -> Any:
    return -_positive(_standard(x, loc, scale)) - np.log(_real(scale))


def _gamma(x: Any, a: Any, loc: Any = 0, scale: Any = 1) -> Any:
    z, a = _positive(_standard(x, loc, scale)), _moderate(a)
    return (a - 1) * np.log(z) - z - special.gammaln(a) - np.log(_real(scale))


def _beta(x: Any, a: Any, b: Any, loc: Any = 0, scale: Any = 1) -> Any:
    z, a, b = _positive(_standard(x, loc, scale)), _moderate(a), _moderate(b)
    _require(z < 1)
    shape = (a - 1) * np.log(z) + (b - 1) * np.log1p(-z)
    return shape - _log_beta(a, b) - np.log(_real(scale))


def _student(x: Any, df: Any, loc: Any = 0, scale: Any = 1) -> Any:
    z, df = _standard(x, loc, scale), _moderate(df)
    shape = -(df + 1) / 2 * np.log1p(z * z / df)
    return shape - _log_beta(df / 2, 0.5) - np.log(df) / 2 - np.log(_real(scale))


def _poisson(k: Any, mu: Any, loc: Any = 0) -> Any:
    k, mu = _count(k, loc), _positive(mu)
    return k * np.log(mu) - special.gammaln(k + 1) - mu


def _binom(k: Any, n: Any, p: Any, loc: Any = 0) -> Any:
    k, n, p = _count(k, loc), _moderate(_count(n)), _positive(p)
    _require((k <= n) & (p < 1))
    ways = -np.log1p(n) - _log_beta(k + 1, n - k + 1)
    return ways + k * np.log(p) + (n - k) * np.log1p(-p)


def _nbinom(k: Any, n: Any, p: Any, loc: Any = 0) -> Any:
    k, n, p = _count(k, loc), _moderate(n), _positive(p)
    _require(p < 1)
    return n * np.log(p) + k * np.log1p(-p) - np.log(k + n) - _log_beta(n, k + 1)


def _weibull(x: Any, c: Any, loc: Any = 0, scale: Any = 1) -> Any:
    z, c = _positive(_standard(x, loc, scale)), _positive(c)
    return np.log(c / scale) + (c - 1) * np.log(z) - z**c


def _weibull_logsf(x: Any, c: Any, loc: Any = 0, scale: Any = 1) -> Any:
    return -(_positive(_standard(x, loc, scale)) ** _positive(c))


def _moderate(shape: Any) -> Any:
    """Require a shape parameter below 1000. Above that, SciPy avoids cancellation better."""
    _require(_real(shape) < 1e3)
    return _positive(shape)


def _log_beta(a: Any, b: Any) -> Any:
    return special.gammaln(a) + special.gammaln(b) - special.gammaln(a + b)


def _norm_cdf(x: Any, loc: Any = 0, scale: Any = 1) -> Any:
    return special.ndtr(_standard(x, loc, scale))


def _norm_sf(x: Any, loc: Any = 0, scale: Any = 1) -> Any:
    return special.ndtr(-_standard(x, loc, scale))


def _norm_logcdf(x: Any, loc: Any = 0, scale: Any = 1) -> Any:
    return special.log_ndtr(_standard(x, loc, scale))


def _norm_logsf(x: Any, loc: Any = 0, scale: Any = 1) -> Any:
    return special.log_ndtr(-_standard(x, loc, scale))


def _exponential(function: Any, /, *args: Any, **keywords: Any) -> Any:
    return np.exp(function(*args, **keywords))


_FORMULAS: dict[str, Any] = {
    "norm.logpdf": _norm, "lognorm.logpdf": _lognorm, "expon.logpdf": _expon,
    "gamma.logpdf": _gamma, "beta.logpdf": _beta, "t.logpdf": _student,
    "weibull_min.logpdf": _weibull, "weibull_min.logsf": _weibull_logsf,
    "poisson.logpmf": _poisson, "binom.logpmf": _binom, "nbinom.logpmf": _nbinom,
    "norm.cdf": _norm_cdf, "norm.sf": _norm_sf,
    "norm.logcdf": _norm_logcdf, "norm.logsf": _norm_logsf,
}  # fmt: skip


def formula_for(distribution: Any, method: str) -> tuple[Any, ...]:
    """Return the function that replaces a method, followed by its first arguments, or ``()``."""
    name = getattr(distribution, "name", "")
    if distribution is not getattr(stats, name, None):
        return ()
    if formula := _FORMULAS.get(f"{name}.{method}"):
        return (formula,)
    logarithm = _FORMULAS.get(f"{name}.log{method}")
    return (_exponential, logarithm) if logarithm else ()
