"""The methods of the distributions in ``families.py``, each as one primitive.

SciPy computes the value. Its own code gathers and scatters by masks, which is slow to follow and
would have a jit trace again whenever a point crosses the edge of the support.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from scipy import stats

from npgrad.careful import share
from npgrad.define import replace_arrays
from npgrad.dispatch import Op
from npgrad.errors import NonDifferentiableError
from npgrad.registry import register, restrict
from npgrad.values import raw
from npgrad.vjp_rules.scipy.stats.families import FAMILIES, Formula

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


def _formulas(dist: Any, method: str, wanted: tuple[bool, ...]) -> list[Formula | None]:
    """The shift or the score for each shape parameter that is differentiated."""
    family = FAMILIES[type(dist)]
    formulas = family.shifts if method in _SIGNS else family.scores
    for name, formula, want in zip(_shape_names(dist.shapes), formulas, wanted, strict=True):
        if want and formula is None:
            raise _refusal(dist, method, name)
    return [formula if want else None for formula, want in zip(formulas, wanted, strict=True)]


def _unless_infinite(g: Any, operand: Any, dist: Any) -> Any:
    """In a normal tail an open end, such as ``(np.inf - mean) / sigma``, counts as unused.

    Not in a heavier one: ``logistic.cdf(np.log(w))`` has slope 1 at ``w = 0``.
    """
    return share(g, ~np.isinf(operand)) if type(dist) in _NORMAL_TAILS else g


def _continuous_vjp(
    g: Any, x: Any, loc: Any, scale: Any, shapes: Any, out: Any, wanted: Any, dist: Any, method: str
) -> list[Any]:
    formulas = _formulas(dist, method, wanted[3:])
    if method in ("ppf", "isf"):
        z = (out - loc) / scale
        grads = [None, g if wanted[1] else None, g * z if wanted[2] else None]
        if wanted[0]:
            density = _continuous(z, 0.0, 1.0, *shapes, dist=dist, method="pdf")
            grads[0] = g * (_SIGNS[method] * scale / density)
        return grads + [
            f and _unless_infinite(g * (-scale * f(z, *shapes)), shape, dist)
            for f, shape in zip(formulas, shapes, strict=True)
        ]

    z = (x - loc) / scale
    if method in _SIGNS:
        log_density = _continuous(z, 0.0, 1.0, *shapes, dist=dist, method="logpdf")
        outside = (log_density == -np.inf) | np.isinf(z)
        exponent = log_density - out if method.startswith("log") else log_density
        factor = _SIGNS[method] * np.exp(exponent)
        # Scale and shapes do not move the end of the support, where the density may be infinite.
        still = outside | (log_density == np.inf)
        in_z, in_scale = 1.0, -z
    else:
        factor = out if method == "pdf" else None
        still = outside = out == (0 if method == "pdf" else -np.inf)
        in_z = FAMILIES[type(dist)].in_point(z, *shapes) if any(wanted[:3]) else 0.0  # type: ignore[misc]
        in_scale = -1 - z * in_z if wanted[2] else 0.0

    def pull(slope: Any, flat: Any) -> Any:
        return g * np.where(flat, 0.0, slope if factor is None else slope * factor)

    return [
        _unless_infinite(pull(in_z / scale, outside), x, dist) if wanted[0] else None,
        pull(-in_z / scale, outside) if wanted[1] else None,
        pull(in_scale / scale, still) if wanted[2] else None,
        *[
            f and _unless_infinite(pull(f(z, *shapes), still), shape, dist)
            for f, shape in zip(formulas, shapes, strict=True)
        ],
    ]


def _discrete_vjp(
    g: Any, k: Any, loc: Any, shapes: Any, out: Any, wanted: Any, dist: Any, method: str
) -> list[Any]:
    if wanted[0] or wanted[1]:
        raise _refusal(dist, method, "k" if wanted[0] else "loc")
    formulas = _formulas(dist, method, wanted[2:])
    k = k * 1.0 - loc
    if method in _SIGNS:
        k = np.floor(k)
        log_mass = _discrete(k, 0, *shapes, dist=dist, method="logpmf")
        factor = _SIGNS[method] * np.exp(log_mass - out if method.startswith("log") else log_mass)
    else:
        factor = out if method == "pmf" else 1.0
    # Not where the mass is 0: at p = 0, say, a point of the support has none but gains some.
    outside = (k < dist.a) | np.isinf(k)
    if isinstance(dist, type(stats.binom)):
        last = 1 if isinstance(dist, type(stats.bernoulli)) else shapes[0]
        outside = outside | (k >= last if method in _SIGNS else k > last)
    if method == "logpmf":
        outside = out == -np.inf
    slopes = [f and np.where(outside, 0.0, factor * f(k, *shapes)) for f in formulas]
    return [None, None, *[None if slope is None else g * slope for slope in slopes]]


_continuous: Op = Op(
    "a distribution of scipy.stats",
    lambda x, loc, scale, *shapes, dist, method: getattr(dist, method)(x, *shapes, loc, scale),
    joint=_continuous_vjp,
    host_only=True,
)
_discrete: Op = Op(
    "a distribution of scipy.stats",
    lambda k, loc, *shapes, dist, method: getattr(dist, method)(k, *shapes, loc),
    joint=_discrete_vjp,
    host_only=True,
)
_discrete_quantile = Op("a quantile of scipy.stats", _discrete.fn, host_only=True)


def _is_known(args: tuple[Any, ...]) -> bool:
    """A subclass may compute something else, so capture descends into it."""
    return bool(args) and type(args[0]) in FAMILIES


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
    restrict(func, _is_known)


for _method in ("pdf", "logpdf", *_SIGNS):
    _point = "q" if _method in ("ppf", "isf") else "x"
    _define(stats.rv_continuous, _method, _continuous, _point, loc=0, scale=1)
for _method in ("pmf", "logpmf", "cdf", "logcdf", "sf", "logsf"):
    _define(stats.rv_discrete, _method, _discrete, "k", loc=0)
for _method in ("ppf", "isf"):
    _define(stats.rv_discrete, _method, _discrete_quantile, "q", loc=0)

# Freezing only stores the parameters, but builds a docstring too, which is slow to follow.
register(stats.rv_continuous.freeze, "composite", stats.rv_continuous.freeze)
# These two compute their support from the shape, in code that needs capture.
_MOVING = type(stats.genpareto), type(stats.genextreme)
restrict(stats.rv_continuous.freeze, lambda args: _is_known(args) and type(args[0]) not in _MOVING)
