"""The directions in parameter space along which a rule computes forward sensitivities."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

PROJECTIONS = 3  # The number of random cotangents from which a parameter's influence is estimated.


@lru_cache(maxsize=8)
def _signs(count: int) -> Any:
    return np.random.default_rng(0).choice([-1.0, 1.0], count)


class Columns:
    """The directions of the forward sensitivities, which are the rows of ``matrix``.

    Each direction gives one *column* of the sensitivity matrix. While there are at most ``limit``
    parameters, each has its own unit direction, and ``is_complete`` is true. Any further parameters
    share one random direction, which is scaled so that all have about the same effect. That
    direction serves only for error control, so their derivatives have to come from a backward pass.
    """

    def __init__(self, limit: int) -> None:
        self.limit, self.matrix, self.is_complete = limit, np.zeros((0, 0)), True

    def extend(self, count: int, influences: Callable[[], Any], sizes: Callable[[], Any]) -> None:
        """Add directions for the new parameters, now that there are ``count`` in all.

        Parameters
        ----------
        influences
            Returns how strongly each parameter acts on the solution.
        sizes
            Returns the magnitude of each parameter, which scales those that seem to have no effect.
        """
        rows, known = self.matrix.shape
        if count == known:
            return
        if self.is_complete and count <= self.limit:
            self.matrix = np.eye(count)
            return
        matrix = np.zeros((rows + self.is_complete, count))
        matrix[:rows, :known], self.is_complete = self.matrix, False
        strengths, own = np.abs(influences()[known:]), sizes()[known:]
        own = np.where(own > 0, own, own.max() or 1.0)
        is_felt = (strengths > 1e-200) & np.isfinite(strengths)
        typical = np.median(strengths[is_felt] * own[is_felt]) if is_felt.any() else 1.0
        matrix[-1, known:] = _signs(count)[known:] / np.where(is_felt, strengths, typical / own)
        self.matrix = matrix
