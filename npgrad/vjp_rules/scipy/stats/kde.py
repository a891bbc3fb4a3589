"""Rules for ``gaussian_kde``, whose sum over the kernels is compiled."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import stats

from npgrad.core import registry
from npgrad.core.operands import as_array
from npgrad.numpy_api.define import composite
from npgrad.vjp_rules.scipy.special.logsumexp import logsumexp


def _log_kernels(points: Any, dataset: Any, covariance: Any) -> Any:
    """Return the logarithm of each sample's kernel (columns) at each point (rows)."""
    points, d = np.atleast_2d(as_array(points)), len(dataset)
    if points.shape == (1, d):
        points = points.T
    if len(points) != d:
        raise ValueError(f"points have dimension {len(points)}, dataset has dimension {d}")
    factor = np.linalg.cholesky(covariance)
    here, there = np.linalg.solve(factor, points), np.linalg.solve(factor, dataset)
    squares = sum((here[i][:, None] - there[i]) ** 2 for i in range(d))
    return -0.5 * squares - np.sum(np.log(np.sqrt(2 * np.pi) * np.diagonal(factor)))


@composite(stats.gaussian_kde.evaluate)
def evaluate(self: Any, points: Any, *, attributes: Any) -> Any:
    dataset, covariance, weights = attributes
    return np.exp(_log_kernels(points, dataset, covariance)) @ weights


@composite(stats.gaussian_kde.logpdf)
def logpdf(self: Any, x: Any, *, attributes: Any) -> Any:
    dataset, covariance, weights = attributes
    return logsumexp(_log_kernels(x, dataset, covariance), axis=1, b=weights)


for _method in (stats.gaussian_kde.evaluate, stats.gaussian_kde.logpdf):
    registry.attributes[_method] = ("dataset", "covariance", "weights")
