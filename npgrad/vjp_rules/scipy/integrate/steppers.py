"""Solving x' = J(t) x + r(t) on the steps of a path, and the transposed problem.

J is the Jacobian of an ODE along the path. For r = df/dp, x is the sensitivity to p. For the
path's defect, x is the correction of Newton's method. The transposed problem is the adjoint, and
it gives exactly the transposed result, so that one control of the error serves both.

Arrays have the axes (column, step, node, entry).
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy import integrate, linalg, sparse
from scipy.linalg import lapack
from scipy.sparse.linalg import splu

from npgrad.vjp_rules.scipy.integrate.fields import Points
from npgrad.vjp_rules.scipy.integrate.paths import Path
from npgrad.vjp_rules.scipy.integrate.patterns import Pattern
from npgrad.vjp_rules.scipy.integrate.schemes import Scheme

SAFETY = 0.2  # Of the highest coefficient of a step's polynomial, as an estimate of its error.
MAX_ITERATIONS = 12


class Jump(NamedTuple):
    """What a break that moves does to a sensitivity.

    Attributes:
        step: The one that follows it.
        leap: The slope before it, less the slope after it.
        by_state, by_unknowns: The derivatives of its time. The second may be shorter than the
            vector of the unknowns, which has grown since.
        rate: How fast the path crosses the level of its switch.
    """

    step: int
    leap: Any
    by_state: Any
    by_unknowns: Any
    rate: float


class Solution(NamedTuple):
    """The values at the nodes, the delay of each jump, and the error of each step."""

    nodes: Any
    delays: Any
    errors: Callable[[], Any]


class Stepper:
    """Goes through the steps in order. A subclass solves for the nodes of one step."""

    def __init__(self, path: Path, jumps: Sequence[Jump]) -> None:
        self.scheme, self.lengths, self.jumps = path.scheme, path.lengths, jumps
        self.nbytes = 0
        self._before: dict[int, list[int]] = defaultdict(list)
        for i, jump in enumerate(jumps):
            self._before[jump.step].append(i)

    def _steps(
        self, forcing: Any
    ) -> tuple[Callable[[int, Any], Any], Callable[[], tuple[Any, Any]]]:
        """Return a function that takes one step from its start to its end, and one for all nodes.

        The second also returns the errors, if they are not those of the polynomials.
        """
        raise NotImplementedError

    def _transposed_steps(self, g: Any) -> tuple[Callable[[int, Any], Any], Callable[[], Any]]:
        """The same for cotangents. The second function returns those of the forcing."""
        raise NotImplementedError

    def solve(self, start: Any, forcing: Any, delays: Any = None, kicks: Any = None) -> Solution:
        """Solve from rows of starting values.

        Args:
            delays: Those of the jumps at a fixed state, as an array of (column, jump).
            kicks: Are added at the start of each step, after its jumps.
        """
        step, finish = self._steps(forcing)
        delays = np.zeros((len(start), len(self.jumps))) if delays is None else delays.copy()
        x, starts = start, []
        for k in range(len(self.lengths)):
            for i in self._before.get(k, ()):
                delays[:, i] += x @ self.jumps[i].by_state
                x = x + delays[:, i, None] * self.jumps[i].leap
            starts.append(x if kicks is None else x + kicks[:, k])
            x = step(k, starts[-1])
        nodes = np.empty(forcing.shape)
        nodes[:, :, 0] = np.array(starts).swapaxes(0, 1)
        nodes[:, :, 1:], errors = finish()

        def estimate() -> Any:
            highest = self.scheme.highest @ (nodes - nodes[:, :, :1])
            return SAFETY * highest if errors is None else errors

        return Solution(nodes, delays, estimate)

    def pull(self, g: Any, at_end: Any) -> tuple[Any, Any, Any, Any]:
        """Return the cotangents of the four arguments of ``solve``, given those of the nodes."""
        step, finish = self._transposed_steps(g[:, :, 1:])
        delays, kicks = np.zeros((len(g), len(self.jumps))), np.empty(g[:, :, 0].shape)
        x = at_end
        for k in reversed(range(len(self.lengths))):
            x = kicks[:, k] = step(k, x) + g[:, k, 0]
            for i in reversed(self._before.get(k, ())):
                delays[:, i] = x @ self.jumps[i].leap
                x = x + delays[:, i, None] * self.jumps[i].by_state
        return x, finish(), delays, kicks


@cache
def _butcher(scheme: Scheme) -> Any:
    """The matrix of the collocation method at the nodes after the first."""
    return np.linalg.inv(scheme.slopes[1:, 1:])


class _Collocation(Stepper):
    """An implicit method. Its work arrays have the axes (step, column, entry, node).

    The states are scaled by their ``units``, so that the pivots do not depend on those.
    """

    def __init__(self, path: Path, jumps: Sequence[Jump], units: Any, order: Any = None) -> None:
        super().__init__(path, jumps)
        self._butcher, self._units = _butcher(path.scheme), units
        self._order = slice(None) if order is None else order
        self._ranks = slice(None) if order is None else np.argsort(order)

    def _solve(self, k: int, work: Any, transposed: bool) -> None:
        """Solve the system of one step, in place."""
        raise NotImplementedError

    def _steps(
        self, forcing: Any
    ) -> tuple[Callable[[int, Any], Any], Callable[[], tuple[Any, Any]]]:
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

    def _transposed_steps(self, g: Any) -> tuple[Callable[[int, Any], Any], Callable[[], Any]]:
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
    """The entries at the nodes of the collocation, in units of the states and of each step."""
    entries = entries.reshape(len(path), path.scheme.degree + 1, -1)[:, 1:]
    return entries * (units[pattern.columns] / units[pattern.rows]) * path.lengths[:, None, None]


class Banded(_Collocation):
    """Solves for all nodes of a step at once, by LAPACK's band solver."""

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
        else:  # One step at a time stays in the cache.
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
    """For a Jacobian that is far from banded.

    With one Jacobian for a whole step, the nodes decouple in the eigenvectors of the method's
    matrix. That cheaper system is the preconditioner of an iteration on the true one.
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
        kept = values.imag >= 0  # The others give the complex conjugates.
        self._values = [x.real if not x.imag else x for x in values[kept]]
        self._into, self._back = np.linalg.inv(vectors)[kept], vectors[:, kept]
        self._back = self._back * np.where(values[kept].imag, 2, 1)
        self._solvers = [self._factored(k) for k in range(len(path))]
        self.nbytes += self._entries.nbytes

    def _factored(self, k: int) -> list[Callable[[Any, bool], Any]]:
        pattern, middle = self._pattern, self._entries[k].mean(axis=0)
        if pattern.is_dense:
            jacobian, identity = middle.reshape(pattern.size, -1), np.eye(pattern.size)
        else:
            jacobian, identity = (
                pattern.matrix(middle).tocsc(),
                sparse.eye_array(pattern.size, format="csc"),
            )
        return [self._inverse(identity - value * jacobian) for value in self._values]

    def _inverse(self, matrix: Any) -> Callable[[Any, bool], Any]:
        """Factor a matrix. The result solves for rows, with the matrix or its transpose."""
        if isinstance(matrix, np.ndarray):
            factor, solve = linalg.get_lapack_funcs(("getrf", "getrs"), (matrix,))
            factors, pivots, _ = factor(matrix.T, overwrite_a=True)
            self.nbytes += factors.nbytes
            return lambda x, transposed: solve(factors, pivots, x.T, not transposed)[0].T
        try:
            lu = splu(matrix, permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0.01)
        except RuntimeError:  # It is singular, so the step is too long.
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
        sides = np.ascontiguousarray(work.transpose(2, 1, 0))  # As (node, entry, column).
        shape, stages = sides.shape, len(sides)
        sides = sides.reshape(stages, -1)

        def times_jacobians(x: Any) -> Any:
            return (jacobians @ x.reshape(shape if is_dense else (-1, shape[2]))).reshape(
                stages, -1
            )

        x, residual = 0.0, sides
        for _ in range(MAX_ITERATIONS):
            parts = (into @ residual).reshape(-1, *shape[1:]).swapaxes(1, 2)
            solved = [
                solve(part if np.iscomplexobj(value) else part.real, transposed)
                for solve, part, value in zip(self._solvers[k], parts, self._values, strict=True)
            ]
            update = (back @ np.array(solved).swapaxes(1, 2).reshape(len(solved), -1)).real
            x = x + update
            sizes = [np.abs(y).reshape(-1, shape[2]).max(axis=0) for y in (update, x)]
            if np.all(sizes[0] <= self._tolerance * sizes[1]):
                break
            product = times_jacobians(butcher.T @ x) if transposed else butcher @ times_jacobians(x)
            residual = sides - x + product
        else:
            x = self._directly(k, sides.reshape(-1, shape[2]), transposed)
        work[...] = np.reshape(x, shape).transpose(2, 1, 0)

    def _directly(self, k: int, sides: Any, transposed: bool) -> Any:
        """Solve for a step in which the Jacobian changes too much for the iteration."""
        blocks = [self._pattern.matrix(entries) for entries in self._entries[k]]
        stacked = sparse.block_array(
            [[a * x for a, x in zip(row, blocks, strict=True)] for row in self._butcher]
        )
        matrix = sparse.eye_array(len(sides)) - stacked
        kept = self.nbytes
        solve = self._inverse(matrix.toarray() if self._pattern.is_dense else matrix.tocsc())
        self.nbytes = kept
        return solve(sides.T, transposed).T


_NODE_OF_STAGE = (0, 1, 2, 3, 4, 5, 5)


@cache
def _explicit_tables() -> tuple[Any, Any, Any]:
    """The weights of the seven stages in each stage, in each later node, and in the error."""
    method = integrate.RK45
    stages = np.zeros((7, 7))
    stages[:6, :5], stages[6, :6] = method.A, method.B
    nodes = method.C[1:, None] ** np.arange(1, 5) @ method.P.T
    nodes[-1] = stages[6]
    return stages, nodes, method.E


class Explicit(Stepper):
    """The method of Dormand and Prince, which needs only products with the Jacobian."""

    def __init__(self, path: Path, jumps: Sequence[Jump], points: Points) -> None:
        super().__init__(path, jumps)
        self._points, self._after_breaks = points, set(path.steps_after_breaks().tolist())

    def _steps(
        self, forcing: Any
    ) -> tuple[Callable[[int, Any], Any], Callable[[], tuple[Any, Any]]]:
        count, steps, _, size = forcing.shape
        product, (stages, nodes, error) = self._points.products(count, False), _explicit_tables()
        slopes = np.ascontiguousarray(forcing[:, :, _NODE_OF_STAGE].transpose(1, 2, 0, 3))
        starts = np.empty((steps, 1, count, size))
        last: list[Any] = [None, None]  # The end of the last step, and its product.

        def step(k: int, x: Any) -> Any:
            own, weights = slopes[k], self.lengths[k] * stages
            flat, starts[k] = own.reshape(7, -1), x
            own[0] += last[1] if x is last[0] and k not in self._after_breaks else product(6 * k, x)
            for i in range(1, 7):
                z = x + (weights[i, :i] @ flat[:i]).reshape(count, size)
                last[:] = z, product(6 * k + _NODE_OF_STAGE[i], z)
                own[i] += last[1]
            return z

        def finish() -> tuple[Any, Any]:
            flat = slopes.reshape(steps, 7, -1) * self.lengths[:, None, None]
            found = starts + (nodes @ flat).reshape(steps, -1, count, size)
            errors = (error @ flat).reshape(steps, count, size)
            return found.transpose(2, 0, 1, 3), errors.swapaxes(0, 1)

        return step, finish

    def _transposed_steps(self, g: Any) -> tuple[Callable[[int, Any], Any], Callable[[], Any]]:
        count, steps, _, size = g.shape
        product, (stages, nodes, _) = self._points.products(count, True), _explicit_tables()
        given = g.transpose(1, 2, 0, 3).reshape(steps, 5, -1)
        slopes = (nodes.T @ given) * self.lengths[:, None, None]
        totals = given.sum(axis=1)

        def step(k: int, x: Any) -> Any:
            own, weights = slopes[k], self.lengths[k] * stages.T
            pulled = np.zeros((7, count * size))
            pulled[6] = x.ravel()  # The end of the step is the argument of the last stage.
            for i in reversed(range(7)):
                own[i] += weights[i, i + 1 :] @ pulled[i + 1 :]
                if i < 6 or own[6].any():
                    vectors = own[i].reshape(count, size)
                    pulled[i] += product(6 * k + _NODE_OF_STAGE[i], vectors).ravel()
            return (totals[k] + pulled.sum(axis=0)).reshape(count, size)

        def finish() -> Any:
            slopes[:, 5] += slopes[:, 6]
            return slopes[:, :6].reshape(steps, 6, count, size).transpose(2, 0, 1, 3)

        return step, finish
