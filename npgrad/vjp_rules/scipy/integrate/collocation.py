"""Steppers that use the implicit Radau IIA method, and so factor the Jacobian of the ODE."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from scipy import linalg, sparse
from scipy.linalg import lapack
from scipy.sparse.linalg import splu

from npgrad.vjp_rules.scipy.integrate.paths import Path
from npgrad.vjp_rules.scipy.integrate.patterns import Pattern
from npgrad.vjp_rules.scipy.integrate.schemes import Scheme
from npgrad.vjp_rules.scipy.integrate.steppers import (
    Jump,
    Stepper,
    Steps,
    TransposedSteps,
)

MAX_ITERATIONS = 12
MAX_FULL = 200  # Up to this many states, a dense factorisation beats a sparse one that fills in.


@cache
def _butcher(scheme: Scheme) -> Any:
    """Return the Butcher matrix of the collocation method, for the nodes after the first."""
    return np.linalg.inv(scheme.differentiation[1:, 1:])


class _Collocation(Stepper):
    """Base class of the banded and iterative steppers.

    The work arrays have the axes (step, column, entry, node). The states are scaled by their
    typical sizes, ``units``, so that pivoting does not depend on the user's choice of units.
    """

    def __init__(self, path: Path, jumps: Sequence[Jump], units: Any, order: Any = None) -> None:
        super().__init__(path, jumps)
        self._butcher, self._units = _butcher(path.scheme), units
        self._order = slice(None) if order is None else order
        self._ranks = slice(None) if order is None else np.argsort(order)

    def _solve(self, k: int, work: Any, transposed: bool) -> None:
        """Solve the system of one step, in place."""
        raise NotImplementedError

    def _steps(self, forcing: Any) -> Steps:
        order, ranks, units = self._order, self._ranks, self._units
        scales = self.lengths[:, None, None] / units
        sums = self._butcher @ (forcing[:, :, 1:] * scales)
        work = np.ascontiguousarray(sums[..., order].transpose(1, 0, 3, 2))

        def step(k: int, x: Any) -> Any:
            part = work[k]
            part += (x / units)[:, order, None]
            self._solve(k, part, False)
            return part[:, ranks, -1] * units

        return step, lambda: (work.transpose(1, 0, 3, 2)[..., ranks] * units, None)

    def _transposed_steps(self, g: Any) -> TransposedSteps:
        order, ranks, units = self._order, self._ranks, self._units
        work = np.ascontiguousarray((g * units)[..., order].transpose(1, 0, 3, 2))

        def step(k: int, x: Any) -> Any:
            part = work[k]
            part[..., -1] += (x * units)[:, order]
            self._solve(k, part, True)
            return part.sum(axis=2)[:, ranks] / units

        def finish() -> Any:
            sums = self._butcher.T @ work.transpose(1, 0, 3, 2)[..., ranks]
            forcing = np.zeros((*g.shape[:2], g.shape[2] + 1, g.shape[3]))
            forcing[:, :, 1:] = sums * (self.lengths[:, None, None] / units)
            return forcing

        return step, finish


def _scaled(pattern: Pattern, entries: Any, path: Path, units: Any) -> Any:
    """Return the Jacobian entries at the collocation nodes, scaled by ``units`` and step size."""
    entries = entries.reshape(len(path), path.scheme.degree + 1, -1)[:, 1:]
    return entries * (units[pattern.columns] / units[pattern.rows]) * path.lengths[:, None, None]


class Dense(Stepper):
    """A stepper for a few states, which inverts the linear systems of all steps in one call.

    Each step is then only a matrix product. The work arrays have the axes (step, column, node and
    entry).
    """

    def __init__(self, path: Path, jumps: Sequence[Jump], units: Any, entries: Any) -> None:
        super().__init__(path, jumps)
        steps, nodes, size = path.states.shape
        self._butcher = butcher = _butcher(path.scheme)
        jacobians = entries.reshape(steps, nodes, size, size)[:, 1:] * (units / units[:, None])
        jacobians = (jacobians * -path.lengths[:, None, None, None]).transpose(0, 3, 1, 2)
        # Build the transposed matrices, since each column is stored as a row. Both of their axes
        # run over (node, entry).
        matrices = jacobians.swapaxes(1, 2)[:, :, :, None] * butcher.T[:, None, :, None]
        matrices = matrices.reshape(steps, (nodes - 1) * size, -1) + np.eye((nodes - 1) * size)
        scales = np.tile(units, nodes - 1)
        try:
            self._inverses = np.linalg.inv(matrices) * (scales / scales[:, None])
        except np.linalg.LinAlgError:  # Some step is far too long.
            self._inverses = np.full(matrices.shape, np.nan)
        self._from_start = self._inverses.reshape(steps, nodes - 1, size, -1).sum(axis=1)
        self._to_end, self.nbytes = self._from_start[..., -size:].copy(), self._inverses.nbytes

    def _steps(self, forcing: Any) -> Steps:
        count, steps, _, size = forcing.shape
        sums = self._butcher @ forcing[:, :, 1:].swapaxes(0, 1)
        driven = (sums.reshape(steps, count, -1) @ self._inverses) * self.lengths[:, None, None]
        ends, starts = driven[..., -size:].copy(), np.empty((steps, count, size))

        def step(k: int, x: Any) -> Any:
            starts[k] = x
            return x.dot(self._to_end[k]) + ends[k]

        def finish() -> tuple[Any, None]:
            nodes = driven + starts @ self._from_start
            return nodes.reshape(steps, count, -1, size).swapaxes(0, 1), None

        return step, finish

    def _transposed_steps(self, g: Any) -> TransposedSteps:
        count, steps, stages, size = g.shape
        given = g.swapaxes(0, 1).reshape(steps, count, -1).copy()

        def step(k: int, x: Any) -> Any:
            given[k, :, -size:] += x
            return given[k].dot(self._from_start[k].T)

        def finish() -> Any:
            sums = (given @ self._inverses.swapaxes(1, 2)) * self.lengths[:, None, None]
            forcing = np.zeros((count, steps, stages + 1, size))
            forcing[:, :, 1:] = (self._butcher.T @ sums.reshape(steps, count, -1, size)).swapaxes(
                0, 1
            )
            return forcing

        return step, finish


class Banded(_Collocation):
    """A stepper that solves for all nodes of a step at once, with LAPACK's band solver."""

    def __init__(
        self, path: Path, jumps: Sequence[Jump], units: Any, pattern: Pattern, entries: Any
    ) -> None:
        is_natural = np.array_equal(pattern.ranks, np.arange(pattern.size))
        super().__init__(path, jumps, units, None if is_natural else np.argsort(pattern.ranks))
        stages = path.scheme.degree
        self._band = band = stages * (pattern.bandwidth + 1) - 1
        size, height = stages * pattern.size, 3 * band + 1
        if stages not in pattern.cache:
            nodes = np.arange(stages)
            rows = stages * pattern.ranks[pattern.rows] + nodes[:, None, None]
            columns = stages * pattern.ranks[pattern.columns] + nodes[:, None]
            pattern.cache[stages] = (columns * (height - 1) + rows + 2 * band).ravel()
        terms = -self._butcher[:, :, None] * _scaled(pattern, entries, path, units)[:, None]
        matrices = np.zeros((len(path), size, height))
        flat = matrices.reshape(len(path), -1)
        if flat.shape[1] < 4096:
            flat[:, pattern.cache[stages]] = terms.reshape(len(path), -1)
        else:  # Filling one step at a time keeps the data in the CPU cache.
            for row, found in zip(flat, terms.reshape(len(path), -1), strict=True):
                row[pattern.cache[stages]] = found
        matrices[:, :, 2 * band] += 1
        # The steps are blocks on the diagonal of one matrix, which one call factors.
        whole = matrices.reshape(-1, height).T
        factors, pivots, _ = lapack.dgbtrf(whole, band, band, overwrite_ab=True)
        self._factors = list(factors.T.reshape(matrices.shape).swapaxes(1, 2))
        self._pivots = list((pivots % size).reshape(len(path), size))
        self.nbytes = factors.nbytes

    def _solve(self, k: int, work: Any, transposed: bool) -> None:
        band, sides = self._band, work.reshape(len(work), -1).T
        lapack.dgbtrs(
            self._factors[k], band, band, sides, self._pivots[k], transposed, overwrite_b=True
        )


class Iterative(_Collocation):
    """A stepper for a Jacobian that is far from banded.

    If the Jacobian is frozen over a step, the equations of the nodes decouple in the eigenbasis of
    the Butcher matrix. That cheaper system preconditions an iteration on the true one.
    """

    def __init__(
        self,
        path: Path,
        jumps: Sequence[Jump],
        units: Any,
        pattern: Pattern,
        entries: Any,
        tolerance: float,
    ) -> None:
        super().__init__(path, jumps, units)
        self._pattern, self._tolerance = pattern, tolerance
        self._entries = _scaled(pattern, entries, path, units)
        values, vectors = np.linalg.eig(self._butcher)
        kept = values.imag >= 0  # The other eigenvalues are complex conjugates of these.
        self._values = [x.real if not x.imag else x for x in values[kept]]
        self._into, self._back = np.linalg.inv(vectors)[kept], vectors[:, kept]
        self._back = self._back * np.where(values[kept].imag, 2, 1)
        self._solvers = [self._factored(k) for k in range(len(path))]
        self.nbytes += self._entries.nbytes

    def _factored(self, k: int) -> list[Callable[[Any, bool], Any]]:
        pattern, middle = self._pattern, self._entries[k].mean(axis=0)
        if pattern.is_dense:
            jacobian, identity = middle.reshape(pattern.size, -1), np.eye(pattern.size)
        elif pattern.bandwidth**2 <= 3 * pattern.size:
            return [self._banded_inverse(-value * middle) for value in self._values]
        elif pattern.size <= MAX_FULL:
            jacobian, identity = pattern.matrix(middle).toarray(), np.eye(pattern.size)
        else:
            jacobian = pattern.matrix(middle).tocsc()
            identity = sparse.eye_array(pattern.size, format="csc")
        return [self._inverse(identity - value * jacobian) for value in self._values]

    def _banded_inverse(self, entries: Any) -> Callable[[Any, bool], Any]:
        """Factor the identity plus a banded matrix, and return ``solve(x, transposed)``."""
        pattern, band = self._pattern, self._pattern.bandwidth
        ranks, order = pattern.ranks, np.argsort(pattern.ranks)
        matrix, columns = (
            np.zeros((pattern.size, 3 * band + 1), entries.dtype),
            ranks[pattern.columns],
        )
        matrix[columns, 2 * band + ranks[pattern.rows] - columns] = entries
        matrix[:, 2 * band] += 1
        factor, solve = linalg.get_lapack_funcs(("gbtrf", "gbtrs"), (matrix,))
        factors, pivots, _ = factor(matrix.T, band, band, overwrite_ab=True)
        self.nbytes += factors.nbytes
        return lambda x, transposed: solve(factors, band, band, x[:, order].T, pivots, transposed)[
            0
        ].T[:, ranks]

    def _inverse(self, matrix: Any) -> Callable[[Any, bool], Any]:
        """Factor a matrix, and return ``solve(x, transposed)``, which solves for the rows of x."""
        if isinstance(matrix, np.ndarray):
            factor, solve = linalg.get_lapack_funcs(("getrf", "getrs"), (matrix,))
            factors, pivots, _ = factor(matrix.T, overwrite_a=True)
            self.nbytes += factors.nbytes
            return lambda x, transposed: solve(factors, pivots, x.T, not transposed)[0].T
        try:
            lu = splu(matrix, permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0.01)
        except RuntimeError:  # The matrix is singular, so the step is too long.
            return lambda x, transposed: x * np.nan
        self.nbytes += 24 * lu.nnz
        return lambda x, transposed: lu.solve(x.T, "T" if transposed else "N").T

    def _jacobians(self, k: int) -> Any:
        pattern = self._pattern
        if pattern.is_dense:
            return self._entries[k].reshape(-1, pattern.size, pattern.size)
        if "blocks" not in pattern.cache:
            ones = pattern.matrix(np.ones(len(pattern.keys)))
            pattern.cache["blocks"] = sparse.block_diag([ones] * len(self._butcher), "csr")
        blocks = pattern.cache["blocks"]
        return sparse.csr_array(
            (self._entries[k].ravel(), blocks.indices, blocks.indptr), blocks.shape
        )

    def _solve(self, k: int, work: Any, transposed: bool) -> None:
        jacobians, butcher = self._jacobians(k), self._butcher
        is_dense = isinstance(jacobians, np.ndarray)
        if transposed:
            jacobians = jacobians.swapaxes(1, 2) if is_dense else jacobians.T
        into, back = (self._back.T, self._into.T) if transposed else (self._into, self._back)
        sides = np.ascontiguousarray(work.transpose(2, 1, 0))  # The axes are (node, entry, column).
        shape, stages = sides.shape, len(sides)
        sides = sides.reshape(stages, -1)

        def times_jacobians(x: Any) -> Any:
            return (jacobians @ x.reshape(shape if is_dense else (-1, shape[2]))).reshape(
                stages, -1
            )

        x, residual, last = 0.0, sides, 0.0
        for _ in range(MAX_ITERATIONS):
            parts = (into @ residual).reshape(-1, *shape[1:]).swapaxes(1, 2)
            solved = [
                solve(part if value.imag else part.real, transposed)
                for solve, part, value in zip(self._solvers[k], parts, self._values, strict=True)
            ]
            update = (back @ np.array(solved).swapaxes(1, 2).reshape(len(solved), -1)).real
            x = x + update
            change, size = (
                np.sqrt(np.ones(y.size // shape[2]) @ y.reshape(-1, shape[2]) ** 2)
                for y in (update, x)
            )
            # The remaining error is about the last update times the rate of convergence.
            if not np.any(
                change * np.minimum(change, last) > self._tolerance * size * last
            ) and np.any(last):
                break
            product = times_jacobians(butcher.T @ x) if transposed else butcher @ times_jacobians(x)
            residual, last = sides - x + product, change + 1e-300
        else:
            x = self._directly(k, sides.reshape(-1, shape[2]), transposed)
        work[...] = np.reshape(x, shape).transpose(2, 1, 0)

    def _directly(self, k: int, sides: Any, transposed: bool) -> Any:
        """Solve a step by a direct method, if its Jacobian varies too much for the iteration."""
        blocks = [self._pattern.matrix(entries) for entries in self._entries[k]]
        stacked = sparse.block_array(
            [[a * x for a, x in zip(row, blocks, strict=True)] for row in self._butcher]
        )
        matrix = sparse.eye_array(len(sides)) - stacked
        kept = self.nbytes
        solve = self._inverse(matrix.toarray() if self._pattern.is_dense else matrix.tocsc())
        self.nbytes = kept
        return solve(sides.T, transposed).T
