"""The probability of a box under a centred normal distribution, on plain arrays.

SciPy's own integration is random, has an absolute tolerance, and takes one point at a time. This
one uses the same separation of variables, due to Genz, with fixed nodes and a relative tolerance.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import special
from scipy.stats import qmc

_MAX_PRODUCT_AXES = 3  # An integral over more axes is taken at Sobol points.
_MAX_NODES = 1 << 19
_REPLICATES = 8
_BLOCK = 1 << 16  # How many values of the integrand are computed at once.
_TOLERANCE = 1e-3  # With a larger relative error, the result is NaN.


def _interval(low: Any, high: Any) -> tuple[Any, Any, Any]:
    """Return a sign, the mass below and the mass inside an interval of the standard normal.

    The sign mirrors the interval to the left, where ``ndtr`` is accurate. The masses are those of
    the mirrored interval.
    """
    if np.all(low == -np.inf):
        return 1.0, 0.0, special.ndtr(high)
    sign = np.where(low > -high, -1.0, 1.0)
    below = special.ndtr(np.minimum(sign * low, sign * high))
    return sign, below, special.ndtr(np.maximum(sign * low, sign * high)) - below


def _ordered(cov: Any, low: Any, high: Any) -> tuple[Any, Any, Any]:
    """Return Cholesky factors and limits, reordered so that the most confined variables lead."""
    count, size = low.shape
    rows, cov, shift = np.arange(count), cov.copy(), np.zeros(low.shape)
    order, factor = np.zeros(low.shape, np.intp), np.zeros(cov.shape)
    for k in range(size):
        spread = np.sqrt(np.diagonal(cov, axis1=1, axis2=2))
        a, b = (low - shift) / spread, (high - shift) / spread
        mass = np.nan_to_num(_interval(a, b)[2])
        np.put_along_axis(mass, order[:, :k], 2.0, axis=1)
        order[:, k] = chosen = np.argmin(mass, axis=1)
        factor[:, :, k] = column = cov[rows, chosen] / spread[rows, chosen, None]
        cov -= column[:, :, None] * column[:, None, :]
        shift += column * _quantile(0.5, *_interval(a[rows, chosen], b[rows, chosen]))[:, None]
    return factor[rows[:, None], order], low[rows[:, None], order], high[rows[:, None], order]


def _quantile(level: Any, sign: Any, below: Any, mass: Any) -> Any:
    return sign * np.clip(special.ndtri(np.minimum(below + level * mass, 1 - 2e-16)), -40, 40)


def _integrand(factor: Any, low: Any, high: Any, levels: list[Any]) -> Any:
    """Evaluate the integrand, with the boxes in the first axis and ``levels`` in the others."""
    wide = (slice(None), *[None] * levels[0].ndim)
    product: Any = 1.0
    draws: list[Any] = []
    for k in range(low.shape[1]):
        shift = sum(factor[:, k, j][wide] * draw for j, draw in enumerate(draws))
        spread = factor[:, k, k][wide]
        bottom = -np.inf if np.all(low[:, k] == -np.inf) else (low[:, k][wide] - shift) / spread
        interval = _interval(bottom, (high[:, k][wide] - shift) / spread)
        product = product * interval[2]
        if k < len(levels):
            draws.append(_quantile(levels[k], *interval))
    return product


def _product_rules(axes: int) -> Iterator[tuple[list[Any], list[Any]]]:
    """Yield ever finer tanh-sinh rules: the nodes, and weights for all and for alternate ones."""
    for half in (12, 24, 40, 80, 160, 320, 1280, 5120):
        if (2 * half) ** axes > _MAX_NODES:
            return
        t = np.linspace(-3, 3, 2 * half + 1)
        nodes = special.expit(np.pi * np.sinh(t))
        fine = np.cosh(t) * nodes * nodes[::-1]
        both = fine, fine * (np.arange(len(t)) % 2 == 0)
        weights = [functools.reduce(np.multiply.outer, [w / w.sum()] * axes) for w in both]
        yield list(np.ix_(*[nodes] * axes)), weights


def _sobol_rules(axes: int) -> Iterator[tuple[list[Any], list[Any]]]:
    """Yield ever more Sobol points, with several scramblings in the first axis and no weights."""
    for power in (9, 11, 13, 15):
        yield list(np.moveaxis(_sobol_points(axes, power), -1, 0)), []


@functools.lru_cache(maxsize=4)
def _sobol_points(axes: int, power: int) -> Any:
    generators = [np.random.default_rng(seed) for seed in range(_REPLICATES)]
    return np.array([qmc.Sobol(axes, seed=each).random_base2(power) for each in generators])


def _estimate(values: Any, weights: list[Any]) -> tuple[Any, Any, float]:
    """Return the integrals, their errors, and the relative error at which to stop."""
    if not weights:
        means = values.mean(axis=-1)
        return means.mean(axis=-1), 2 * means.std(axis=-1, ddof=1) / np.sqrt(_REPLICATES), 1e-4
    fine, coarse = (values.reshape(len(values), -1) @ each.ravel() for each in weights)
    # The difference is the error of the coarse rule, which has about half as many right digits.
    return fine, np.abs(fine - coarse) / 10, 1e-8 if values.ndim < 4 else 1e-6


def _integrated(cov: Any, low: Any, high: Any) -> Any:
    boxes, axes = _ordered(cov, low, high), low.shape[1] - 1
    result, error, index = np.zeros(len(low)), np.zeros(len(low)), np.arange(len(low))
    for levels, weights in (_product_rules if axes <= _MAX_PRODUCT_AXES else _sobol_rules)(axes):
        blocks = min(len(index) * np.broadcast(*levels[:3]).size // _BLOCK + 1, len(index))
        for part in np.array_split(index, blocks):
            values = _integrand(boxes[0][part], boxes[1][part], boxes[2][part], levels)
            result[part], error[part], aim = _estimate(values, weights)
        index = index[error[index] > aim * result[index]]
        if not index.size:
            break
    return np.where(error <= _TOLERANCE * result, result, np.nan)


def probability(cov: Any, *limits: Any) -> Any:
    """Return the probability of each box, given its upper limits and perhaps its lower ones."""
    high, low = limits if len(limits) == 2 else (limits[0], -np.inf)
    shape = np.broadcast_shapes(cov.shape[:-1], high.shape, np.shape(low))
    high, low = np.broadcast_to(high, shape), np.broadcast_to(low, shape)
    sign = np.prod(np.where(high < low, -1.0, 1.0), axis=-1)
    low, high = np.minimum(low, high), np.maximum(low, high)
    with np.errstate(all="ignore"):
        if shape[-1] == 1:
            spread = np.sqrt(cov[..., 0])
            return sign * _interval(low / spread, high / spread)[2][..., 0]
        is_open, result = np.all(low != high, axis=-1), np.zeros(shape[:-1])
        if is_open.any():
            cov = np.broadcast_to(cov, (*shape, shape[-1]))
            result[is_open] = _integrated(cov[is_open], low[is_open], high[is_open])
    return sign * np.where(np.isnan(low).any(axis=-1), np.nan, result)
