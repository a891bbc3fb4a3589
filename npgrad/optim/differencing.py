"""Computes a Jacobian by finite differences, for a function whose exact Jacobian is suspect."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.optim.probing import Prober, Suspicion


class Differences:
    """A substitute for an ``Objective`` or ``Residuals`` that uses finite differences.

    Only the suspected columns of the Jacobian are differenced. The other columns are exact.
    """

    def __init__(self, prober: Prober, suspicion: Suspicion) -> None:
        self._prober, self._suspicion = prober, suspicion
        self._x: Any = None

    def value(self, x: Any, *_: Any) -> Any:
        if not np.array_equal(x, self._x):
            self._value = self._prober.evaluate(np.asarray(x))
            self._x = np.array(x)
        return self._value.copy()[()]

    def gradient(self, x: Any, *_: Any) -> Any:
        return self.jacobian(x)[0]

    def jacobian(self, x: Any) -> Any:
        from scipy import sparse

        x, exact, columns = np.array(x), self._prober.exact, self._suspicion.columns
        assert exact.first is not None
        if len(columns) == x.size:
            matrix = np.zeros(exact.first.matrix.shape)
        else:
            self._prober.calls += 1
            matrix = exact.sample(x).matrix
            matrix = matrix.tolil() if sparse.issparse(matrix) else matrix.copy()
        down, up = self._prober.limits.room(x)
        scales = np.maximum(np.abs(x), self._suspicion.scales)
        for j in columns:
            if down[j] + up[j]:
                matrix[:, [j]] = self._column(x, j, scales[j], down[j], up[j])[:, None]
        return sparse.csr_array(matrix) if sparse.issparse(exact.first.matrix) else matrix

    def _column(self, x: Any, j: int, scale: float, down: float, up: float) -> Any:
        """Return column ``j`` by a central difference that moves at most ``down`` and ``up``."""
        step = max(self._suspicion.step, np.sqrt(np.finfo(x.dtype).eps)) * scale
        ends = []
        for move in -min(step, down), min(step, up):
            moved = x.copy()
            moved[j] += move
            moved[j] = np.clip(moved[j], x[j] - down, x[j] + up)
            value = self._prober.try_evaluate(moved) if move else np.nan
            if not np.isfinite(value).all():  # The point is on the edge of the domain.
                moved, value = x, np.ravel(self.value(x))
            ends.append((moved[j], value))
        (a, below), (b, above) = ends
        if scale < 1 and np.all(np.abs(above - below) <= 1e-13 * np.abs(above)):
            # The change is lost in rounding error, so try a longer step.
            return self._column(x, j, min(1.0, 1e3 * scale), down, up)
        return (above - below) / (b - a or np.nan)
