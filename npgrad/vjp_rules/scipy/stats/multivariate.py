"""Rules for ``multivariate_normal``.

SciPy's code uses eigenvectors, which have no derivative where two variances are equal.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import stats

from npgrad.autodiff.masked_pass import warn_if_used
from npgrad.core import registry
from npgrad.core.escape_guards import remember
from npgrad.core.forks import cached_property
from npgrad.core.operands import as_array
from npgrad.core.primitive import Unlisted
from npgrad.core.registry import hiding, register, restrict
from npgrad.dispatch import Op
from npgrad.errors import NonDifferentiableError
from npgrad.numpy_api.define import call_untracked
from npgrad.numpy_api.rule_support import (
    call_library,
    needs_derivative,
    runs_python_on_data,
    tracked_contents,
)
from npgrad.vjp_rules.scipy.stats.normal_boxes import box, box_derivatives

_normal = stats.multivariate_normal


def _parameters(mean: Any, cov: Any) -> tuple[Any, Any]:
    """Expand SciPy's shorter forms of ``mean`` and ``cov``. SciPy checks their sizes later."""
    cov = as_array(1.0 if cov is None else cov).astype(np.float64, copy=False)
    if mean is None:
        mean = np.zeros(cov.shape[0] if cov.ndim > 1 else 1)
    mean = as_array(mean).astype(np.float64, copy=False)
    if mean.size == 1:
        return mean.reshape(1), cov.reshape(1, 1)
    if cov.ndim < 2:
        cov = np.diag(cov) if cov.ndim else cov * np.eye(mean.size)
    return mean, cov


def _precision_fn(cov: Any) -> Any:
    values, vectors = np.linalg.eigh(cov)
    if values[0] <= 1e6 * np.finfo(float).eps * values[-1]:  # SciPy's bound for the rank.
        raise NonDifferentiableError(
            "scipy.stats.multivariate_normal has no derivative where cov is singular "
            "(allow_singular=True). Add a small multiple of the identity to it."
        )
    return (vectors / values) @ vectors.T


def _onto_lower(g: Any) -> Any:
    """Fold a cotangent onto the lower triangle, the only part of ``cov`` that SciPy reads."""
    return np.tril(g) + np.tril(g.T, -1)


_precision = Op(
    "normal_precision",
    _precision_fn,
    lambda g, out: _onto_lower(-out @ g @ out),
    label="scipy.stats.multivariate_normal",
    host_only=True,
)


def _density_vjp(
    g: Any, x: Any, mean: Any, cov: Any, out: Any, wanted: Any, method: str
) -> tuple[Any, ...]:
    precision = _precision(cov)
    scaled = (x - mean) @ precision
    g = (g if method == "logpdf" else g * out).reshape(*scaled.shape[:-1], 1)
    weighted = g * scaled
    in_cov = None
    if wanted[2]:
        spread = weighted.reshape(-1, len(cov)).T @ scaled.reshape(-1, len(cov))
        in_cov = _onto_lower(0.5 * (spread - np.sum(g) * precision))
    return -weighted if wanted[0] else None, weighted if wanted[1] else None, in_cov


_density = Op(
    "normal_density",
    lambda x, mean, cov, *, method, singular: getattr(_normal, method)(x, mean, cov, singular),
    label="scipy.stats.multivariate_normal",
    joint=_density_vjp,
    host_only=True,
)
_entropy = Op(
    "scipy.stats.multivariate_normal.entropy",
    lambda mean, cov: _normal.entropy(mean, cov),
    None,
    lambda g, cov: _onto_lower(0.5 * g * _precision(cov)),
    host_only=True,
)


def _cdf_fn(x: Any, mean: Any, cov: Any, *lower: Any, method: Any, is_log: bool) -> Any:
    return method.value(x, mean, cov, lower_limit=lower[0] if lower else None)


def _cdf_vjp(g: Any, x: Any, mean: Any, cov: Any, lower: Any, wanted: Any, is_log: bool) -> Any:
    _precision(cov)  # This raises if cov is singular.
    # In two dimensions, some versions of SciPy read the upper triangle.
    is_skew = len(cov) == 2 and abs(cov[0, 1] - cov[1, 0]) > 1e-6 * np.sqrt(cov[0, 0] * cov[1, 1])
    limits = np.broadcast_arrays(x - mean, *[limit - mean for limit in lower])
    cov = np.tril(cov) + np.tril(cov, -1).T
    g = warn_if_used(np.real(g).reshape(limits[0].shape[:-1]), is_skew, _ASYMMETRIC)
    if is_log:  # SciPy's value has an absolute error, which is too large in a tail.
        g = g / box(cov, *limits)
    in_cov, *in_limits = box_derivatives(g, cov, limits, wanted[2])
    if wanted[2]:
        in_cov = _onto_lower(np.sum(in_cov.reshape(-1, *cov.shape), axis=0))
        in_cov = warn_if_used(in_cov, is_skew, _ASYMMETRIC)
    return in_limits[0], -sum(in_limits), in_cov, *in_limits[1:]


_ASYMMETRIC = (
    "is unreliable, since cov is not symmetric and SciPy may read either triangle. Pass "
    "(cov + cov.T) / 2 instead."
)
_cdf = Op(
    "normal_cdf",
    _cdf_fn,
    label="scipy.stats.multivariate_normal.cdf",
    joint=_cdf_vjp,
    dynamic=True,  # The logarithm is complex if reversed limits make a probability negative.
    host_only=True,
)


def _probability(
    dist: Any,
    name: str,
    x: Any,
    mean: Any,
    cov: Any,
    *args: Any,
    lower_limit: Any = None,
    **kw: Any,
) -> Any:
    """Compute ``cdf`` or ``logcdf`` of the unfrozen ``dist``, given that method's arguments."""
    if isinstance(cov, stats.Covariance):
        cov, args = call_library(getattr, cov, "covariance"), args[1:]
        args, kw = (True, *args), {key: kw[key] for key in kw.keys() - {"allow_singular"}}
    x, mean, cov, lower_limit = tracked_contents((x, mean, cov, lower_limit))
    mean, cov = _parameters(mean, cov)
    x = as_array(x).astype(np.float64, copy=False)
    if x.ndim < 2:
        x = x.reshape((-1, 1) if mean.size == 1 else (1, -1))
    if mean.size > 2 and not isinstance(kw.get("rng"), int):
        runs_python_on_data(f"it calls multivariate_normal.{name}, which draws random numbers")

    def method(*operands: Any, lower_limit: Any) -> Any:
        return getattr(dist, name)(*operands, *args, lower_limit=lower_limit, **kw)

    lower = () if lower_limit is None else (as_array(lower_limit),)
    return _cdf(x, mean, cov, *lower, method=Unlisted(method), is_log=name == "logcdf")


def _frozen_probability(name: str, plain: Any, x: Any, mean: Any, cov: Any, **kwargs: Any) -> Any:
    """Compute ``cdf`` or ``logcdf`` with the tolerances and generator of the frozen ``plain``."""
    settings = True, plain.maxpts, plain.abseps, plain.releps
    return _probability(plain._dist, name, x, mean, cov, *settings, **kwargs)


class FrozenNormal:
    """A stand-in for the frozen ``multivariate_normal(mean, cov)`` with tracked parameters."""

    def __init__(
        self, mean: Any = None, cov: Any = 1, allow_singular: bool = False, *rest: Any, **more: Any
    ) -> None:
        self.mean, self.cov = _parameters(mean, cov)
        self.dim, self.allow_singular = self.mean.size, allow_singular
        self._options = rest, more
        self._plain: Any = None

    def _evaluate(self, method: str, x: Any) -> Any:
        x = as_array(x)
        if x.ndim == 1 and self.dim == 1:
            x = x[:, None]
        return _density(x, self.mean, self.cov, method=method, singular=self.allow_singular)

    def logpdf(self, x: Any) -> Any:
        return self._evaluate("logpdf", x)

    def pdf(self, x: Any) -> Any:
        return self._evaluate("pdf", x)

    def entropy(self) -> Any:
        return _entropy(self.mean, self.cov)

    @cached_property
    def _standard(self) -> Any:
        """A frozen standard normal, which holds the options and the random generator."""
        rest, more = self._options
        return _normal(np.zeros(self.dim), 1, False, *rest, **more)

    def cdf(self, x: Any, **kwargs: Any) -> Any:
        return _frozen_probability("cdf", self._standard, x, self.mean, self.cov, **kwargs)

    def logcdf(self, x: Any, **kwargs: Any) -> Any:
        return _frozen_probability("logcdf", self._standard, x, self.mean, self.cov, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Delegate to SciPy's object, provided that the parameters are no longer differentiated."""
        if name.startswith("_") or not hasattr(_normal(), name):
            raise AttributeError(f"a frozen multivariate_normal has no attribute {name!r}")
        if needs_derivative(self.mean) or needs_derivative(self.cov):
            raise remember(
                NonDifferentiableError(
                    f"scipy.stats.multivariate_normal.{name} has no derivative in mean or cov. If "
                    "they are constants, pass them through npgrad.stop_gradient."
                )
            )
        if self._plain is None:
            rest, more = self._options
            parameters = self.mean, self.cov, self.allow_singular
            self._plain = call_untracked(_normal, "it is frozen", *parameters, *rest, **more)
            self._plain.random_state = self._standard.random_state
        return getattr(self._plain, name)


def _freeze(self: Any, /, *args: Any, **kwargs: Any) -> FrozenNormal:
    frozen = FrozenNormal(*args, **kwargs)
    _checked(frozen.mean, frozen.cov, singular=frozen.allow_singular)
    return frozen


# This freezes the distribution only so that SciPy raises its errors for bad parameters.
_checked = Op(
    "normal_dimension",
    lambda mean, cov, *, singular: np.int64(_normal(mean, cov, singular).dim),
    label="scipy.stats.multivariate_normal",
    host_only=True,
)


def _logpdf(self: Any, x: Any, mean: Any = None, cov: Any = 1, allow_singular: bool = False) -> Any:
    return FrozenNormal(mean, cov, allow_singular).logpdf(x)


def _pdf(self: Any, x: Any, mean: Any = None, cov: Any = 1, allow_singular: bool = False) -> Any:
    return FrozenNormal(mean, cov, allow_singular).pdf(x)


def _has_plain_covariance(args: tuple[Any, ...]) -> bool:
    """Return whether the rule applies. A ``Covariance`` has factors that capture can follow."""
    ours = bool(args) and type(args[0]) is type(_normal)
    return ours and not any(isinstance(arg, stats.Covariance) for arg in args)


_HANDLERS: dict[str, Any] = {
    "__call__": _freeze,
    "logpdf": _logpdf,
    "pdf": _pdf,
    "entropy": lambda self, mean=None, cov=1: FrozenNormal(mean, cov).entropy(),
}
for _name, _handler in _HANDLERS.items():
    register(getattr(type(_normal), _name), "composite", _handler)
    restrict(getattr(type(_normal), _name), _has_plain_covariance)


def _define_probability(name: str) -> None:
    def of_parameters(
        self: Any, x: Any, mean: Any = None, cov: Any = 1, *args: Any, **kwargs: Any
    ) -> Any:
        return _probability(self, name, x, mean, cov, *args, **kwargs)

    def of_frozen(self: Any, x: Any, *, attributes: Any = None, **kwargs: Any) -> Any:
        mean, cov = attributes or (self.mean, self.cov)
        return _frozen_probability(name, self, x, mean, cov, **kwargs)

    general, frozen = getattr(type(_normal), name), getattr(type(_normal()), name)
    register(general, "composite", of_parameters)
    restrict(general, lambda args: bool(args) and type(args[0]) is type(_normal))
    hiding[general] = lambda args: any(isinstance(arg, stats.Covariance) for arg in args)
    register(frozen, "composite", of_frozen)
    registry.attributes[frozen] = "mean", "cov"


_define_probability("cdf")
_define_probability("logcdf")
