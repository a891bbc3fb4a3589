"""Compute derivatives for which no single numerical method works everywhere.

Each method estimates its own error. An element gets the best result, or NaN if that is too poor.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from npgrad.autodiff.masked_pass import warn_if_used

GOOD = 1e-10  # With this relative error, no other method is tried.
TOLERANCE = 1e-7
_UNDERFLOW = 1e-280  # SciPy flushes results to 0 some way above the smallest float.
# Distances from a zero at which to sample, relative to the point.
_DISTANCES = 0.2, 0.03, 4e-3, 5e-4, 1e-5
_REACH = 5  # The number of steps on each side of a central difference.
STEP = 0.12  # The step of a central difference, times the rate at which the function changes.


class Method(NamedTuple):
    """A numerical method, as two functions of the arguments.

    ``applies`` says where to try the method. ``run`` returns a result and its absolute error.
    """

    applies: Callable[..., Any]
    run: Callable[..., tuple[Any, Any]]


def everywhere(*args: Any) -> bool:
    return True


def best_of(methods: Sequence[Method], *args: Any) -> tuple[Any, Any]:
    """Return the result with the least error, and that error, for vectors of the same length."""
    best, least = np.full(len(args[0]), np.nan, complex), np.full(len(args[0]), np.inf)
    is_open = np.isfinite(args).all(axis=0)
    for applies, run in methods:
        [index] = np.nonzero(is_open & applies(*args))
        if index.size:
            result, error = run(*[x[index] for x in args])
            better = np.isfinite(result) & (error < least[index])
            best[index[better]], least[index[better]] = result[better], error[better]
            is_open &= ~(least <= GOOD * np.abs(best))
    return best, least


def _height_around_zero(methods: Sequence[Method], parameters: list[Any], z: Any) -> Any:
    """Return the size of the result on either side of ``z`` if it changes sign there, or else 0.

    No relative accuracy is possible at a zero, so the error is compared with this size instead.
    """
    points = (1 + np.multiply.outer([-1, 1], _DISTANCES))[..., None] * z
    args = [x.ravel() for x in np.broadcast_arrays(*parameters, points)]
    result, error = best_of(methods, *args)
    left, right = np.where(error <= TOLERANCE * np.abs(result), result, 0).reshape(points.shape)
    crosses = np.abs(np.angle(left / right)) > np.pi / 2
    return np.max(np.where(crosses, np.minimum(np.abs(left), np.abs(right)), 0), axis=0)


def accurate(methods: Sequence[Method], *args: Any, is_complex: bool) -> Any:
    """Return the best result of the methods, or NaN where its error exceeds the tolerance.

    The arguments broadcast. The last is the function's variable, and the others are parameters.
    """
    arrays = np.broadcast_arrays(*args)
    *parameters, z = [x.astype(np.result_type(x, np.float64)).ravel() for x in arrays]
    with np.errstate(all="ignore"):
        result, error = best_of(methods, *parameters, z)
        poor = ~(error <= TOLERANCE * np.abs(result) + _UNDERFLOW)
        [index] = np.nonzero(poor & np.isfinite(error))
        if index.size:
            height = _height_around_zero(methods, [x[index] for x in parameters], z[index])
            poor[index] = ~(error[index] <= TOLERANCE * height)
    result[poor] = np.nan
    return (result if is_complex else result.real.copy()).reshape(arrays[0].shape)[()]


def times(g: Any, derivative: Any) -> Any:
    """Return ``g * derivative``, with a warning where ``accurate`` has made ``derivative`` NaN."""
    reason = (
        "does not exist at these arguments, or could not be computed to 7 digits. If the order or "
        "parameter is a constant, pass it through npgrad.stop_gradient; otherwise restrict its "
        "range."
    )
    return warn_if_used(g, np.isnan(derivative), reason) * derivative


@cache
def _weights(order: int) -> Any:
    """Return the weights of a central difference, by differentiating Lagrange's polynomials."""
    nodes, weights = range(-_REACH, _REACH + 1), []
    for node in nodes:
        basis = np.array([Fraction(1)])
        for other in set(nodes) - {node}:
            basis = np.convolve(basis, np.array([Fraction(-other), 1])) / (node - other)
        weights.append(float(basis[order] * math.factorial(order)))
    return np.array(weights)


def differenced(f: Callable[[Any], Any], x: Any, step: Any, order: int) -> tuple[Any, Any]:
    """Differentiate an analytic function by a central difference of order 10, with its error.

    The highest differences of the samples show both their noise and a step that is too long.
    """
    if order >= 2 * _REACH - 1:
        return x * np.nan, x * np.nan
    step = 2.0 ** np.floor(np.log2(step))  # So that the nodes are evenly spaced after rounding.
    samples = f(x + step * np.arange(-_REACH, _REACH + 1)[:, None])
    highest = np.abs(np.diff(samples, 2 * _REACH - 1, axis=0)).max(axis=0)
    noise = highest / math.sqrt(math.comb(4 * _REACH - 2, 2 * _REACH - 1))
    noise = 10 * noise + np.finfo(float).eps * np.abs(samples).max(axis=0)
    weights, unit = _weights(order), step**order
    return weights @ (samples - samples[_REACH]) / unit, np.linalg.norm(weights) * noise / unit
