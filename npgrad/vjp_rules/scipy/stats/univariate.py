"""Register each method of the distributions in ``families.py`` and ``counts.py`` as a primitive.

SciPy computes the value. Its own code gathers and scatters by masks, which is slow to follow and
would make jit trace again whenever a point crosses the edge of the support.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from scipy import stats

from npgrad.autodiff.masked_pass import share
from npgrad.core.registry import register, restrict
from npgrad.core.structures import Elementwise
from npgrad.core.values import raw
from npgrad.dispatch import Op
from npgrad.errors import NonDifferentiableError
from npgrad.numpy_api.define import replace_arrays
from npgrad.vjp_rules.scipy.stats.counts import COUNTS, ShapeDerivatives
from npgrad.vjp_rules.scipy.stats.densities import DENSITIES, log_density
from npgrad.vjp_rules.scipy.stats.families import FAMILIES
from npgrad.vjp_rules.scipy.stats.hazards import HAZARDS

_NORMAL_TAILS = type(stats.norm), type(stats.truncnorm)
_SIGNS = {"cdf": 1, "logcdf": 1, "ppf": 1, "sf": -1, "logsf": -1, "isf": -1}


@functools.cache
def _shape_names(shapes: str | None) -> tuple[str, ...]:
    return tuple((shapes or "").replace(",", " ").split())


def _refusal(dist: Any, method: str, argument: str) -> Exception:
    return NonDifferentiableError(
        f"scipy.stats.{dist.name}.{method} has no derivative in its argument {argument}. If that "
        "is a constant, pass it through npgrad.stop_gradient."
    )


def _wanted_of(formulas: Any, wanted: tuple[bool, ...], dist: Any, method: str) -> list[Any]:
    """Return the formula for each shape parameter, or ``None`` if it is not differentiated."""
    for name, formula, want in zip(_shape_names(dist.shapes), formulas, wanted, strict=True):
        if want and formula is None:
            raise _refusal(dist, method, name)
    return [formula if want else None for formula, want in zip(formulas, wanted, strict=True)]


def _unless_infinite(g: Any, operand: Any, dist: Any) -> Any:
    """Mark an infinite operand, such as ``(np.inf - mean) / sigma``, as unused in a normal tail.

    That would be wrong in a heavier tail: ``logistic.cdf(np.log(w))`` has derivative 1 at ``w =
    0``.
    """
    return share(g, ~np.isinf(operand)) if type(dist) in _NORMAL_TAILS else g


def _density(dist: Any, z: Any, shapes: Any) -> Any:
    if type(dist) in DENSITIES:
        return np.exp(_log_density(z, 0.0, 1.0, *shapes, dist=dist, method="logpdf"))
    return _continuous(z, 0.0, 1.0, *shapes, dist=dist, method="pdf")


def _continuous_vjp(
    g: Any, x: Any, loc: Any, scale: Any, shapes: Any, out: Any, wanted: Any, dist: Any, method: str
) -> list[Any]:
    family = FAMILIES[type(dist)]
    available = family.shifts if method in _SIGNS else family.scores
    formulas = _wanted_of(available, wanted[3:], dist, method)
    if method in ("ppf", "isf"):
        z = (out - loc) / scale
        grads = [None, g if wanted[1] else None, g * z if wanted[2] else None]
        if wanted[0]:
            grads[0] = g * (_SIGNS[method] * scale / _density(dist, z, shapes))
        return grads + [
            f and _unless_infinite(g * (-scale * f(z, *shapes)), shape, dist)
            for f, shape in zip(formulas, shapes, strict=True)
        ]

    z = (x - loc) / scale
    if method in _SIGNS:
        level = _log_density(z, 0.0, 1.0, *shapes, dist=dist, method="logpdf")
        outside = (level == -np.inf) | np.isinf(z)
        if (hazard := HAZARDS.get((type(dist), method))) is not None:
            factor = _SIGNS[method] * hazard(z, *shapes)
        else:
            exponent = level - out if method.startswith("log") else level
            factor = _SIGNS[method] * np.exp(exponent)
        # Scale and shapes do not move the end of the support, where the density may be infinite.
        still = outside | (level == np.inf)
        in_z, in_scale = 1.0, -z
    else:
        factor = out if method == "pdf" else None
        if method == "pdf" and type(dist) in DENSITIES:
            factor = _density(dist, z, shapes) / scale
        still = outside = out == (0 if method == "pdf" else -np.inf)
        in_z = family.in_point(z, *shapes) if any(wanted[:3]) else 0.0
        in_scale = -1 - z * in_z if wanted[2] else 0.0

    def pull(derivative: Any, flat: Any) -> Any:
        return g * np.where(flat, 0.0, derivative if factor is None else derivative * factor)

    return [
        _unless_infinite(pull(in_z / scale, outside), x, dist) if wanted[0] else None,
        pull(-in_z / scale, outside) if wanted[1] else None,
        pull(in_scale / scale, still) if wanted[2] else None,
        *[
            f and _unless_infinite(pull(f(z, *shapes), still), shape, dist)
            for f, shape in zip(formulas, shapes, strict=True)
        ],
    ]


def _count_derivative(
    derivatives: ShapeDerivatives, k: Any, shapes: Any, out: Any, dist: Any, method: str
) -> Any:
    if method == "logpmf":
        return derivatives.score(k, *shapes)
    weight, point, *moved = (derivatives.of_mass if method == "pmf" else derivatives.of_cdf)(
        k, *shapes
    )
    mass = _mass(point, 0, *moved, dist=dist, method="pmf")
    if method.startswith("log"):
        # Use logarithms only where the mass underflows, since they have no derivative at a mass of
        # 0.
        far = out < -500
        log_mass = _discrete(point, 0, *moved, dist=dist, method="logpmf")
        mass = np.where(far, np.exp(log_mass - out), mass * np.exp(-np.where(far, 0.0, out)))
    return _SIGNS.get(method, 1) * weight * mass


def _discrete_vjp(
    g: Any, k: Any, loc: Any, shapes: Any, out: Any, wanted: Any, dist: Any, method: str
) -> list[Any]:
    if wanted[0] or wanted[1]:
        raise _refusal(dist, method, "k" if wanted[0] else "loc")
    formulas = _wanted_of(COUNTS[type(dist)], wanted[2:], dist, method)
    point = k * 1.0 - loc
    k = np.floor(point)
    # A mass of 0 does not mean outside: at p = 0, say, a point of the support can still gain mass.
    outside = (k < dist.a) | np.isinf(k)
    if isinstance(dist, type(stats.binom)):
        last = 1 if isinstance(dist, type(stats.bernoulli)) else shapes[0]
        outside = outside | (k >= last if method in _SIGNS else k > last)
    if method not in _SIGNS:
        outside = out == -np.inf if method == "logpmf" else outside | (k < point)
    derivatives = [f and _count_derivative(f, k, shapes, out, dist, method) for f in formulas]
    return [None, None, *[s if s is None else g * np.where(outside, 0.0, s) for s in derivatives]]


_continuous: Op = Op(
    "continuous_distribution",
    lambda x, loc, scale, *shapes, dist, method: getattr(dist, method)(x, *shapes, loc, scale),
    structure=Elementwise(),
    label="a distribution of scipy.stats",
    joint=_continuous_vjp,
    host_only=True,
)
_discrete: Op = Op(
    "discrete_distribution",
    lambda k, loc, *shapes, dist, method: getattr(dist, method)(k, *shapes, loc),
    structure=Elementwise(),
    label="a distribution of scipy.stats",
    joint=_discrete_vjp,
    host_only=True,
)

# Variants with location 0 and scale 1, whose values are accurate enough to serve as derivatives.
_log_density = _continuous.computed_by(
    "standard_log_density",
    lambda x, loc, scale, *shapes, dist, method: log_density(dist, x, *shapes),
)
_mass = _discrete.computed_by(
    "standard_mass",
    lambda k, loc, *shapes, dist, method: (
        np.exp(log_density(dist, k, *shapes)) if type(dist) in DENSITIES else dist.pmf(k, *shapes)
    ),
)
_discrete_quantile = Op(
    "discrete_quantile",
    _discrete.fn,
    structure=Elementwise(),
    label="a quantile of scipy.stats",
    host_only=True,
)


def is_known(args: tuple[Any, ...]) -> bool:
    """Return whether the distribution is exactly of a known class. A subclass may differ."""
    return bool(args) and (type(args[0]) in FAMILIES or type(args[0]) in COUNTS)


def _define(base: type, method: str, op: Op, point: str, **defaults: Any) -> None:
    func = getattr(base, method)

    def handler(dist: Any, /, *args: Any, **kwargs: Any) -> Any:
        shapes = _shape_names(dist.shapes)
        names = (point, *shapes, *defaults)
        given = {**defaults, **dict(zip(names, args, strict=False)), **kwargs}
        repeated = not kwargs.keys().isdisjoint(names[: len(args)])
        if given.keys() != set(names) or len(args) > len(names) or repeated:
            args, kwargs = replace_arrays((args, kwargs), raw)
            func(dist, *args, **kwargs)  # Raises SciPy's TypeError.
        operands = [given[name] for name in (point, *defaults, *shapes)]
        return op(*operands, dist=dist, method=method)

    register(func, "primitive", handler)
    restrict(func, is_known)


for _method in ("pdf", "logpdf", *_SIGNS):
    _point = "q" if _method in ("ppf", "isf") else "x"
    _define(stats.rv_continuous, _method, _continuous, _point, loc=0, scale=1)
for _method in ("pmf", "logpmf", "cdf", "logcdf", "sf", "logsf"):
    _define(stats.rv_discrete, _method, _discrete, "k", loc=0)
for _method in ("ppf", "isf"):
    _define(stats.rv_discrete, _method, _discrete_quantile, "q", loc=0)

# Freezing only stores the parameters, but builds a docstring too, which is slow to follow.
register(stats.rv_continuous.freeze, "composite", stats.rv_continuous.freeze)
# These distributions compute their support from the shape, in code that needs capture.
_MOVING = type(stats.genpareto), type(stats.genextreme), type(stats.kappa4)
restrict(stats.rv_continuous.freeze, lambda args: is_known(args) and type(args[0]) not in _MOVING)
