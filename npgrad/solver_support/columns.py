"""The directions in which a solver computes derivatives along with its solution."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

PROBES = 2


class Columns:
    """The directions of the unknowns that it follows, as rows of a matrix.

    The first unknowns get one each. The rest share a few random ones, which only serve to control
    the error, so that their derivatives have to come from a backward pass.
    """

    def __init__(self, limit: int) -> None:
        self.limit, self.matrix = limit, np.zeros((0, 0))
        self._probes: int | None = None  # The first of their rows.

    @property
    def is_complete(self) -> bool:
        return self._probes is None

    def add(self, sizes: Any, influences: Callable[[], Any]) -> None:
        """Append the next unknowns. ``influences`` tells how strongly each acts on the solution."""
        (rows, known), count = self.matrix.shape, len(sizes)
        if self.is_complete and rows + count <= self.limit:
            self.matrix = np.eye(rows + count)
            return
        if self._probes is None:
            self._probes, rows = rows, rows + PROBES
        matrix = np.zeros((rows, known + count))
        matrix[: len(self.matrix), :known] = self.matrix
        signs = np.random.default_rng(known).choice([-1.0, 1.0], (PROBES, count))
        sizes = np.where(sizes > 0, sizes, sizes.max() or 1.0)
        # One probe moves each unknown by its own size, and one so that all have equal effects.
        with np.errstate(all="ignore"):
            evened = np.nan_to_num(1 / np.abs(influences()), nan=0, posinf=0)
        matrix[self._probes :, known:] = signs * [sizes, np.minimum(evened, 1e30 * sizes)]
        self.matrix = matrix
