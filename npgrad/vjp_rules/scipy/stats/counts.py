"""The derivatives of the common discrete distributions, with location 0.

A *score* is a derivative of the log-mass. The mass times the score is 0 times infinity at a
probability or a rate of 0, and cancels near it. So the derivatives of the mass and of the
distribution function are each written as a weight times the mass at other arguments. Their formulas
return the tuple ``(weight, point, *shapes)``.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from npgrad.core.registry import handlers
from npgrad.vjp_rules.scipy.special.common import ratio
from npgrad.vjp_rules.scipy.special.shape_derivatives import beta_shift
from npgrad.vjp_rules.scipy.stats.families import Formula
from npgrad.vjp_rules.scipy.stats.scores import beta_score


class ShapeDerivatives(NamedTuple):
    """The derivatives of the log-mass, mass and distribution function in one shape parameter."""

    score: Formula
    of_mass: Formula
    of_cdf: Formula


def _poisson_mass(k: Any, mu: Any) -> tuple[Any, ...]:
    return np.where(k > 0, (k - mu) / np.maximum(k, 1), -1.0), np.maximum(k - 1, 0), mu


def _binomial_mass(k: Any, n: Any, p: Any) -> tuple[Any, ...]:
    """Use the mass with one success and one failure fewer, as far as there are any."""
    some, not_all = k > 0, k < n
    between = (k - n * p) * (n - 1) / np.maximum(k * (n - k), 1)
    weight = n * np.where(some & not_all, between, np.where(some, 1.0, -1.0))
    return weight, k - some, n - 1.0 * some - not_all, p


def _negative_binomial_mass(k: Any, n: Any, p: Any) -> tuple[Any, ...]:
    later = (n + k - 1) / np.maximum(k, 1) * (n * (1 - p) / p - k)
    return np.where(k > 0, later, n / p), np.maximum(k - 1, 0), n, p


def _geometric_mass(k: Any, p: Any) -> tuple[Any, ...]:
    weight, failures, *_ = _negative_binomial_mass(k - 1, 1, p)
    return weight, failures + 1, p


def _size_score(k: Any, n: Any, p: Any) -> Any:
    return beta_score(p, 1 - p, n, k)


def _skellam(step: int) -> ShapeDerivatives:
    """Return the formulas for the rate of the events that move the count by ``step``."""

    def score(k: Any, *rates: Any) -> Any:
        mass = handlers[stats.rv_discrete.pmf]
        return mass(stats.skellam, k - step, *rates) / mass(stats.skellam, k, *rates) - 1

    def of_mass(k: Any, *rates: Any) -> tuple[Any, ...]:
        mass = handlers[stats.rv_discrete.pmf]
        here, before = (mass(stats.skellam, each, *rates) for each in (k, k - step))
        larger = np.where(here > before, here, before)  # In a tail, one or both may underflow.
        return (before - here) / (larger + (larger == 0)), k - step * (here <= before), *rates

    return ShapeDerivatives(score, of_mass, lambda k, *rates: (-1.0 * step, k + (step < 0), *rates))


COUNTS: dict[type, tuple[ShapeDerivatives | None, ...]] = {
    type(stats.poisson): (
        ShapeDerivatives(
            lambda k, mu: ratio(k, mu) - 1, _poisson_mass, lambda k, mu: (-1.0, k, mu)
        ),
    ),
    type(stats.bernoulli): (
        ShapeDerivatives(
            lambda k, p: ratio(k, p) - ratio(1 - k, 1 - p),
            lambda k, p: (2 * k - 1, 0, 0.0),
            lambda k, p: (-1.0, 0, 0.0),
        ),
    ),
    type(stats.binom): (
        None,
        ShapeDerivatives(
            lambda k, n, p: ratio(k, p) - ratio(n - k, 1 - p),
            _binomial_mass,
            lambda k, n, p: (-1.0 * n, k, n - 1, p),
        ),
    ),
    type(stats.skellam): (_skellam(1), _skellam(-1)),
    type(stats.geom): (
        ShapeDerivatives(
            lambda k, p: 1 / p - ratio(k - 1, 1 - p), _geometric_mass, lambda k, p: (k / p, k, p)
        ),
    ),
    type(stats.nbinom): (
        ShapeDerivatives(
            _size_score,
            lambda k, n, p: (_size_score(k, n, p), k, n, p),
            lambda k, n, p: ((n + k) / p * beta_shift(n, k + 1, p, 1 - p), k, n, p),
        ),
        ShapeDerivatives(
            lambda k, n, p: n / p - ratio(k, 1 - p),
            _negative_binomial_mass,
            lambda k, n, p: ((n + k) / p, k, n, p),
        ),
    ),
}
