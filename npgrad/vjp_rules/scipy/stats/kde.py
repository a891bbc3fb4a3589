"""``gaussian_kde``, whose sum over the kernels is compiled."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import stats

from npgrad.define import composite
from npgrad.dispatch import as_array
from npgrad.registry import restrict
from npgrad.vjp_rules.scipy.special.logsumexp import logsumexp


def _log_kernels(kde: Any, points: Any) -> Any:
    """A row for each point, with a column for each sample."""
    points = np.atleast_2d(as_array(points))
    if points.shape == (1, kde.d):
        points = points.T
    if len(points) != kde.d:
        raise ValueError(f"points have dimension {len(points)}, dataset has dimension {kde.d}")
    factor = np.linalg.cholesky(kde.covariance)
    here, there = np.linalg.solve(factor, points), np.linalg.solve(factor, kde.dataset)
    squares = sum((here[i][:, None] - there[i]) ** 2 for i in range(kde.d))
    return -0.5 * squares - np.sum(np.log(np.sqrt(2 * np.pi) * np.diagonal(factor)))


@composite(stats.gaussian_kde.evaluate)
def evaluate(self: Any, points: Any) -> Any:
    return np.exp(_log_kernels(self, points)) @ self.weights


@composite(stats.gaussian_kde.logpdf)
def logpdf(self: Any, x: Any) -> Any:
    return logsumexp(_log_kernels(self, x), axis=1, b=self.weights)


for _method in (stats.gaussian_kde.evaluate, stats.gaussian_kde.logpdf):
    restrict(_method, lambda args: bool(args) and isinstance(args[0], stats.gaussian_kde))
