"""Finding the sparsity pattern of an ODE's Jacobian, and computing its entries by colouring."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee

from npgrad.core import forks
from npgrad.solver_support.branches import Branch
from npgrad.solver_support.derivatives import jacobian_positions
from npgrad.sparsity.colouring import colour_columns

MAX_DENSE = 8  # A system with at most this many states gains nothing from sparsity.
DENSITY = 0.25  # A Jacobian with a larger fraction of nonzeros counts as dense.


class Pattern:
    """The sparsity pattern of a square matrix. ``keys`` are its sorted flat indices."""

    def __init__(self, size: int, keys: Any = None) -> None:
        self.is_dense = keys is None or len(keys) > DENSITY * size * size
        self.size, self.keys = size, np.arange(size * size) if self.is_dense else keys
        self.rows, self.columns = np.divmod(self.keys, size)
        # For the index arrays that steppers derive from the pattern.
        self.cache: dict[Any, Any] = {}

    def matrix(self, entries: Any) -> Any:
        starts = np.searchsorted(self.rows, np.arange(self.size + 1))
        return sparse.csr_array((entries, self.columns, starts), (self.size, self.size))

    def union(self, other: Pattern) -> Pattern:
        if other is self or self.is_dense:
            return self
        keys = np.union1d(self.keys, other.keys)
        return self if len(keys) == len(self.keys) else Pattern(self.size, keys)

    @forks.cached_property
    def ranks(self) -> Any:
        """The position of each state in an order that keeps the entries near the diagonal."""
        natural = np.arange(self.size)
        if self.is_dense:
            return natural
        order = reverse_cuthill_mckee(sparse.csr_matrix(self.matrix(np.ones(len(self.keys)))))
        return min(natural, np.argsort(order), key=self._bandwidth)

    def _bandwidth(self, ranks: Any) -> int:
        return int(np.abs(ranks[self.rows] - ranks[self.columns]).max(initial=0))

    @forks.cached_property
    def bandwidth(self) -> int:
        return self._bandwidth(self.ranks)

    @forks.cached_property
    def colours(self) -> Any:
        """A group for each column, such that the columns of a group have no row in common."""
        if self.is_dense:
            return np.arange(self.size)
        return colour_columns(self.matrix(np.ones(len(self.keys))))

    @forks.cached_property
    def seeds(self) -> Any:
        """One direction for each colour."""
        return (self.colours == np.arange(self.colours.max() + 1)[:, None]) * 1.0


@lru_cache(maxsize=2)
def _dense(size: int) -> Pattern:
    return Pattern(size)


def pattern_of(branch: Branch, point: Sequence[Any], renew: bool = False) -> Pattern:
    """Return the cached pattern of a branch's body. With ``renew``, add this point's nonzeros."""
    known, size = branch.body.patterns, len(point[-1])
    if not known or renew:
        most = 4 * DENSITY * size * size
        found = Pattern(size, jacobian_positions(branch, point, most) if size > MAX_DENSE else None)
        found = (known[0] or _dense(size)).union(found) if known else found
        # A dense pattern is too large to cache, so ``None`` stands for it.
        known[:] = [None if found.is_dense else found]
    return known[0] or _dense(size)


def _probes(states: Any) -> Any:
    """Return random directions for checking a pattern: two if the states differ widely in size."""
    sizes = np.nan_to_num(np.abs(states).max(axis=0), posinf=0)
    probe = np.random.default_rng(0).uniform(1, 2, len(sizes))
    is_spread = sizes.max() > 1e3 * sizes[sizes > 0].min(initial=np.inf)
    return np.array([probe, probe * sizes] if is_spread else [probe])


def _mismatches(pattern: Pattern, entries: Any, probes: Any, derivatives: Any) -> Any:
    """Return the points where ``entries`` disagree with the derivatives along ``probes``.

    The points with the largest disagreement come first.
    """
    gaps, count = np.zeros(len(entries)), len(pattern.keys)
    for probe, rhs in zip(probes, derivatives.swapaxes(0, 1), strict=True):
        terms = probe[pattern.columns], (pattern.rows, np.arange(count))
        summing = sparse.csr_array(terms, (pattern.size, count))
        errors, sizes = np.abs(summing @ entries.T - rhs.T), summing @ np.abs(entries.T)
        if (is_wrong := errors > 1e-9 * sizes + 1e-300).any():
            shares = errors / np.fmax.reduce(sizes + errors, axis=1, keepdims=True)
            gaps = np.maximum(gaps, np.where(is_wrong, shares, 0).max(axis=0))
    return np.argsort(-gaps)[: np.count_nonzero(gaps)]


def entries_of(branch: Branch, points: Sequence[Any]) -> tuple[Pattern, Any]:
    """Compute the Jacobian at some points, as a pattern and an array with axes (point, entry)."""
    size = points[-1].shape[1]
    pattern = pattern_of(branch, [x[0] for x in points])
    while True:
        probes = np.zeros((0, size)) if pattern.is_dense else _probes(points[-1])
        tangents = {len(branch.data) + 1: np.vstack([pattern.seeds, probes])}
        derivatives = branch.body.push(branch.data, points, tangents)[1].real
        derivatives = np.broadcast_to(
            derivatives.reshape(*derivatives.shape[:2], -1), (*derivatives.shape[:2], size)
        )
        entries = derivatives[:, pattern.colours[pattern.columns], pattern.rows]
        # An index, or a zero in a constant, may have changed since the pattern was found.
        wrong = _mismatches(pattern, entries, probes, derivatives[:, len(pattern.seeds) :])
        if not wrong.size:
            return pattern, entries
        before = pattern
        for i in wrong[np.linspace(0, len(wrong) - 1, min(len(wrong), 3)).astype(int)]:
            pattern = pattern_of(branch, [x[i] for x in points], renew=True)
        # The pattern is complete, so the mismatch is rounding error from terms that cancel.
        if pattern is before:
            return pattern, entries
