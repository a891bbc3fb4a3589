"""Sparse Jacobians, from one pass for each group of columns that share no row."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.errors import GradientWarning, warn
from npgrad.optim.derivatives import Bound, Exact, Function, Residuals


def _groups(pattern: Any) -> Any:
    """A greedy colouring of the columns."""
    columns = pattern.tocsc()
    taken = [0] * pattern.shape[0]  # For each row, a bit for each group that has an entry in it.
    groups = np.empty(pattern.shape[1], np.intp)
    for j in range(len(groups)):
        rows = columns.indices[columns.indptr[j] : columns.indptr[j + 1]].tolist()
        used = 0
        for i in rows:
            used |= taken[i]
        free = ~used & (used + 1)
        for i in rows:
            taken[i] |= free
        groups[j] = free.bit_length() - 1
    return groups


def _displaced(f: Function, groups: Any, probe: Any, steps: Any, x: Any) -> Any:
    """``f`` after a step along each group of columns, and a last one along ``probe``."""
    return f(x + steps[groups] + steps[-1] * probe)


class SparseResiduals(Exact):
    """As ``Residuals``, for a Jacobian that is zero outside a known pattern."""

    def __init__(self, f: Function, sparsity: Any, jit: bool | None) -> None:
        from scipy import sparse

        super().__init__(f)
        given = sparsity if sparse.issparse(sparsity) else np.atleast_2d(sparsity)
        self._pattern = sparse.csr_array(given) != 0
        groups = _groups(self._pattern)
        self._entries = self._pattern.tocoo().row, groups[self._pattern.indices]
        self._probe = np.random.default_rng(0).uniform(1.0, 2.0, len(groups))
        self._steps = np.zeros(groups.max() + 2)
        self._compressed = Residuals(Bound(_displaced, f, groups, self._probe), jit)

    def value(self, x: Any) -> Any:
        self._check_length(len(x), axis=1)
        return self._compressed.value(self._steps, x)

    def jacobian(self, x: Any) -> Any:
        self._check_length(len(x), axis=1)
        columns = self._compressed.jacobian(self._steps, x)
        self._check_length(len(columns), axis=0)
        matrix = self._pattern.astype(np.float64)
        matrix.data = columns[self._entries]
        # An entry outside the pattern is added to a wrong column, which the probe shows.
        scale = abs(matrix) @ self._probe
        wrong = abs(matrix @ self._probe - columns[:, -1]) > 1e-4 * scale + 1e-10 * scale.max()
        if wrong.any():
            warn(
                f"row {wrong.argmax()} of the Jacobian has an entry that the sparsity pattern "
                "leaves out, so the Jacobian is wrong. Add the entry to the pattern.",
                GradientWarning,
            )
        self._note(np.array(x, np.float64), self.value(x), matrix)
        return matrix.copy()

    def _differentiate_anew(self, *args: Any) -> None:
        self._compressed.sample(self._steps, *args)
        self.jacobian(*args)

    def _check_length(self, length: int, axis: int) -> None:
        if self._pattern.shape[axis] != length:
            raise ValueError(
                f"the sparsity pattern has shape {self._pattern.shape}, but the Jacobian has "
                f"{length} {('rows', 'columns')[axis]}"
            )


def residuals_of(f: Function, sparsity: Any, jit: bool | None) -> Residuals | SparseResiduals:
    """The value and the Jacobian of ``f``, which is sparse if there is a pattern."""
    return Residuals(f, jit) if sparsity is None else SparseResiduals(f, sparsity, jit)
