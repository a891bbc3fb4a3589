"""The directions in which a solver computes derivatives along with its solution."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

PROJECTIONS = 3  # Random ones, whose norm tells how strongly an unknown acts.


@lru_cache(maxsize=8)
def _signs(count: int) -> Any:
    return np.random.default_rng(0).choice([-1.0, 1.0], count)


class Columns:
    """The directions of the unknowns that a solver follows, as rows of a matrix.

    The first ``limit`` unknowns get one each. The rest share a random one, in which all have about
    equal effects. That only serves to control the error, so their derivatives have to come from a
    backward pass.
    """

    def __init__(self, limit: int) -> None:
        self.limit, self.matrix, self.is_complete = limit, np.zeros((0, 0)), True

    def extend(self, count: int, influences: Callable[[], Any], sizes: Callable[[], Any]) -> None:
        """Take in the unknowns up to ``count``.

        Args:
            influences: Gives how strongly each acts on the solution.
            sizes: Gives their own sizes, for those that seem to do nothing.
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
