"""The rule of ``linprog``, which differentiates the vertex at which the solution lies.

The unknowns that are not on their bounds follow from the active (*tight*) constraints, and the
marginals follow from the costs of those unknowns. A degenerate vertex has more such equations than
unknowns. They are solved by least squares, which gives the derivative as long as they stay
consistent.
"""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from scipy import optimize, sparse
from scipy.sparse import csgraph, linalg

from npgrad.core.values import on_host
from npgrad.solver_support.callbacks import Solve, solver
from npgrad.solver_support.sensitivity import generic_direction
from npgrad.vjp_rules.scipy.optimize.constraints import (
    from_sides,
    matrix_of,
    numbers,
    plain,
    product,
)
from npgrad.vjp_rules.scipy.optimize.degeneracy import (
    DEPENDENT,
    NOT_UNIQUE,
    moves,
    zero_depending_on,
)
from npgrad.vjp_rules.scipy.optimize.implicit import UNCONVERGED
from npgrad.vjp_rules.scipy.sparse.solvers import solve_factored

ROUNDING = 1e-11  # After equilibration, a value counts as zero below this fraction of the largest.
_AMBIGUOUS = (
    "may not exist, since the solution is a degenerate vertex, whose marginals need not be unique. "
    "Remove redundant constraints, or change the data slightly"
)


class _Program:
    """The tracked data of a problem. The rows are the inequalities and then the equalities."""

    def __init__(self, solve: Solve) -> None:
        self.c = np.ravel(numbers(solve["c"]))
        size = len(self.c)
        self._blocks = [
            np.zeros((0, size)) if solve[name] is None else matrix_of(solve[name])
            for name in ("A_ub", "A_eq")
        ]
        sides = [solve[name] for name in ("b_ub", "b_eq") if solve[name] is not None]
        self.b = np.concatenate([np.zeros(0), *[np.ravel(numbers(b)) for b in sides]])
        self.inequalities = self._blocks[0].shape[0]
        self.is_equality = np.arange(len(self.b)) >= self.inequalities
        bounds = numbers(() if solve["bounds"] is None else solve["bounds"]).reshape(-1, 2)
        self.low, self.high = from_sides(bounds.T if len(bounds) else (0, None), size)
        blocks = [sparse.csr_array(solve.constant(a), dtype=float) for a in self._blocks]
        self.matrix = sparse.vstack(blocks, format="csr")

    def slacks(self, x: Any) -> Any:
        return self.b - np.concatenate([product(a, x) for a in self._blocks])

    def reduced_costs(self, y: Any) -> Any:
        (upper, equal), count = self._blocks, self.inequalities
        return self.c - product(y[:count], upper) - product(y[count:], equal)

    def by_highs(self) -> Any:
        """Solve the problem with HiGHS, which returns a vertex and the marginals."""
        b, count = on_host(self.b), self.inequalities
        rows = self.matrix[:count], b[:count], self.matrix[count:], b[count:]
        bounds = np.column_stack([on_host(self.low), on_host(self.high)])
        return optimize.linprog(on_host(self.c), *rows, bounds)


def _equilibrated(matrix: Any) -> tuple[Any, Any, Any]:
    """Return the matrix scaled to entries near 1, and the scale factors of its rows and columns."""
    entries = matrix.tocoo()
    counts = abs(entries.data) > 1e-9  # HiGHS ignores smaller entries.
    places = entries.row[counts], entries.col[counts]
    logs, shifts = np.log2(abs(entries.data[counts])), [np.zeros(n) for n in matrix.shape]
    lengths = [np.bincount(i, minlength=n) for i, n in zip(places, matrix.shape, strict=True)]
    for axis in (0, 1) * 6:
        totals = logs + shifts[1 - axis][places[1 - axis]]
        shifts[axis] = -np.bincount(places[axis], totals, len(shifts[axis])) / lengths[axis].clip(1)
    rows, columns = (2.0 ** np.rint(shift) for shift in shifts)
    data = entries.data * rows[entries.row] * columns[entries.col]
    return sparse.csr_array((data, entries.coords), matrix.shape), rows, columns


class _Equations:
    """Some rows of a sparse matrix, solved by least squares for the unknowns in some columns."""

    def __init__(self, matrix: Any, rows: Any, columns: Any) -> None:
        self._rows, self._columns = rows, columns
        block = sparse.csc_array(matrix[rows][:, columns])
        block.eliminate_zeros()
        height, width = block.shape
        self.is_square, self.is_regular = height == width, not width
        if not width or height < width or csgraph.structural_rank(block) < width:
            return
        # A small diagonal in the augmented system keeps its condition number nearer to the block's
        # than to the square of that.
        augmented = [[1e-3 * sparse.eye_array(height), block], [block.T, None]]
        with suppress(RuntimeError):  # The block is singular.
            self._lu = linalg.splu(block if self.is_square else sparse.bmat(augmented, "csc"))
            probe = generic_direction((width,))
            self.is_regular = np.allclose(self._solved(block @ probe), probe, rtol=1e-4)

    def _solved(self, r: Any) -> Any:
        if self.is_square:
            return solve_factored(self._lu, r)
        return solve_factored(self._lu, np.append(r, np.zeros(self._columns.sum())))[len(r) :]

    def solve(self, r: Any) -> Any:
        """Solve the chosen rows for the right-hand side ``r``. Unknowns in other columns are 0."""
        if not (self.is_regular and self._columns.any()):
            return np.zeros(len(self._columns))
        places = np.cumsum(self._columns) * self._columns
        return np.append(0.0, self._solved(r[self._rows]))[places]


class _Vertex:
    """The solution and its marginals as functions of the data, with their caveats."""

    def __init__(self, solve: Solve, program: _Program, found: Any) -> None:
        self._solve, self._program = solve, program
        self._matrix, self._row_scale, self._column_scale = _equilibrated(program.matrix)
        self._point = found.x
        self._duals = np.concatenate([found.ineqlin.marginals, found.eqlin.marginals])
        self._classify(found.lower.marginals + found.upper.marginals)
        self._inside = ~(self._at_low | self._at_high)
        self._primal = _Equations(self._matrix, self._tight, self._inside)
        self._is_vertex = self._primal.is_regular
        if not self._is_vertex:  # HiGHS leaves an unknown that nothing determines at 0.
            self._inside &= found.x != 0
            self._primal = _Equations(self._matrix, self._tight, self._inside)
        self.x = self._followed()

    def _classify(self, reduced_costs: Any) -> None:
        """Find the limits that the solution is on, and the marginals that are zero."""
        program, x, rows, columns = self._program, self._point, self._row_scale, self._column_scale
        low, high, b, c = map(on_host, (program.low, program.high, program.b, program.c))
        sizes = abs(x) / columns
        size = sizes[(x > low) & (x < high)].max(initial=0)
        terms = abs(self._matrix) @ sizes
        self._tight = (b - program.matrix @ x) * rows <= ROUNDING * (size + terms)
        self._tight |= program.is_equality
        margin = ROUNDING * max(size, terms[self._tight].max(initial=0)) * columns
        self._is_fixed = low == high
        self._at_low = (x - low <= np.minimum(margin, high - x)) | self._is_fixed
        self._at_high = (high - x <= margin) & ~self._at_low
        duals = abs(self._duals) / rows
        price = duals.max(initial=0)
        # A row is "priced" if its marginal is not 0. An unknown is "neutral" if its reduced cost is
        # 0.
        self._is_priced = duals > ROUNDING * price
        is_neutral = abs(reduced_costs) <= ROUNDING * (price / columns + abs(c))
        self._is_neutral = is_neutral & ~self._is_fixed
        self._has_neutral_fixed = np.any(is_neutral & self._is_fixed)

    def _followed(self) -> Any:
        program, solve = self._program, self._solve
        x = np.where(self._at_low, program.low, np.where(self._at_high, program.high, self._point))
        for _ in solve.tapes:
            x = solve.attach(self._point, x)
            x = x + self._primal.solve(program.slacks(x) * self._row_scale) * self._column_scale
        return solve.attach(self._point, x)

    @cached_property
    def _dual(self) -> _Equations:
        if self._primal.is_square:
            return _Equations(self._matrix.T.tocsr(), self._inside, self._tight)
        return _Equations(self._matrix.T.tocsr(), self._is_neutral, self._is_priced)

    @cached_property
    def y(self) -> Any:
        """The marginals of the rows."""
        y = self._duals
        for _ in self._solve.tapes:
            costs = self._program.reduced_costs(y) * self._column_scale
            y = self._solve.attach(self._duals, y + self._dual.solve(costs) * self._row_scale)
        return y

    def caveats(self) -> tuple[str, str, str]:
        """Return the caveats for the solution, for the objective's value and for the marginals."""
        program, fixed = self._program, self._is_fixed
        if not self._primal.is_regular:
            return NOT_UNIQUE, NOT_UNIQUE, NOT_UNIQUE
        spare = (program.high[fixed] - program.low[fixed]) / self._column_scale[fixed]
        if not self._primal.is_square:
            spare = np.append(spare, (program.slacks(self.x) * self._row_scale)[self._tight])
        if moves(spare, self.x / self._column_scale):
            return DEPENDENT, DEPENDENT, DEPENDENT
        # At 0, the marginal of a fixed unknown passes from one of its bounds to the other.
        is_clear = self._primal.is_square and not self._has_neutral_fixed
        about_marginals = "" if is_clear else _AMBIGUOUS
        if self._is_unique():
            return "", "", about_marginals
        # The objective is constant on the optimal face, so it is smooth while that face stays
        # optimal.
        y, is_idle = self.y / self._row_scale, ~self._is_priced & ~program.is_equality
        costs = program.reduced_costs(self.y) * self._column_scale
        if not self._dual.is_regular or moves(np.append(costs[self._is_neutral], y[is_idle]), y):
            return NOT_UNIQUE, NOT_UNIQUE, NOT_UNIQUE
        return NOT_UNIQUE, "", about_marginals

    def _is_unique(self) -> bool:
        """Return whether every feasible direction away from the solution increases the cost."""
        binding = self._is_priced | self._program.is_equality
        idle, columns = self._tight & ~binding, self._is_neutral | self._inside
        leaving = (1.0 * self._at_low - self._at_high)[columns]
        if not self._is_vertex or not (idle.any() or leaving.any()) or not columns.any():
            return self._is_vertex
        loose, kept = self._matrix[idle][:, columns], self._matrix[binding][:, columns]
        # The directions form a cone, so the optimum of this program is either 0 or at most -1.
        bounds = np.column_stack([np.minimum(leaving, 0), np.maximum(leaving, 0)])
        bounds[leaving == 0] = -np.inf, np.inf
        found = optimize.linprog(
            loose.sum(axis=0) - leaving,
            sparse.vstack([loose, -loose]),
            np.repeat([0.0, 1.0], loose.shape[0]),
            kept,
            np.zeros(kept.shape[0]),
            bounds,
        )
        return found.success and found.fun > -0.5


@solver("scipy.optimize", optimize.linprog)
def linprog(solve: Solve) -> Any:
    result = solve.run(("callback",), hints=("x0", "options"), bounds=plain(solve, solve["bounds"]))
    if not solve.tapes or result.x is None:  # An infeasible or unbounded problem has no solution.
        return result
    if solve["method"].lower() == "highs" and np.any(solve.constant(solve["integrality"])):
        remedy = (
            "First solve it with the data passed through npgrad.stop_gradient. Then solve it again "
            "without integrality=, with bounds that fix the integer unknowns at the values found."
        )
        solve.refuse("integrality=", remedy)
    program = _Program(solve)
    found = result if result.success and "eqlin" in result else program.by_highs()
    if not found.success:
        solve.refuse("a problem that has no optimum", "Check that it is feasible and bounded.")
    vertex = _Vertex(solve, program, found)
    about_x, about_value, about_marginals = (
        vertex.caveats() if result.success else [UNCONVERGED] * 3
    )
    x, count = vertex.x, program.inequalities
    value, slacks = program.c @ x, program.slacks(x)
    zero = zero_depending_on(value, slacks, program.low, program.high)

    def attach(owner: Any, name: str, change: Any, caveat: str) -> None:
        owner[name] = solve.attach(owner[name], change + zero, caveat)

    attach(result, "fun", value, about_value)
    attach(result, "x", x, about_x)
    attach(result, "slack", slacks[:count], about_x)
    attach(result, "con", slacks[count:], about_value)
    if "eqlin" in result:
        result.ineqlin.residual, result.eqlin.residual = result.slack, result.con
        attach(result.ineqlin, "marginals", vertex.y[:count], about_marginals)
        attach(result.eqlin, "marginals", vertex.y[count:], about_marginals)
        costs = program.reduced_costs(vertex.y)
        for side, residual in (result.lower, x - program.low), (result.upper, program.high - x):
            attach(side, "residual", residual, about_x)
            attach(side, "marginals", np.where(side.marginals != 0, costs, 0.0), about_marginals)
    return result
