"""The quadratic model of a constrained minimum, and the search for its active set.

Everything here is plain data, except that ``System.solve`` also takes tracked vectors. Bounds and
constraints are numbered together, with the bounds first. The ``side`` of each is -1 at its lower
limit, 1 at its upper limit and 0 if it is inactive. A multiplier has the sign of its side.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, optimize

ROUNDING = 1e-12  # A sum counts as zero if it is below this fraction of the size of its terms.
RANK = 1e-10  # Constraint normals that differ by less than this count as linearly dependent.
FLAT = 1e-12  # A direction with less relative curvature than this counts as flat.
MAX_PIVOTS = 8  # Iterations of the fast search, which changes many constraints at once.
MAX_CHANGES = 100  # Iterations of the safe search, which changes one constraint at a time.


def times(matrix: Any, x: Any) -> Any:
    """Multiply ``x`` by a matrix, which is stored as a vector if it is diagonal."""
    return matrix @ x if matrix.ndim == 2 else matrix * x


def _diagonal(matrix: Any) -> Any:
    return np.diag(matrix) if matrix.ndim == 2 else matrix


def _dense(matrix: Any) -> Any:
    return matrix if matrix.ndim == 2 else np.diag(matrix)


def _positive(sizes: Any) -> Any:
    """Replace each 0 in ``sizes`` with the largest size, so that they can be divided by."""
    return np.where(sizes > 0, sizes, sizes.max(initial=0) or 1.0)


class Model(NamedTuple):
    """A problem near the point ``x``, with a quadratic objective and linear constraints."""

    x: Any
    gradient: Any
    hessian: Any  # The Hessian of the Lagrangian.
    normals: Any  # The Jacobian of the constraints, without the bounds.
    values: Any  # The unknowns, followed by the values of the constraints.
    low: Any
    high: Any
    lengths: Any  # A typical size for each unknown.
    objective_size: float  # The size of the objective.

    @property
    def is_separable(self) -> bool:
        """Whether each unknown can be minimised alone."""
        return self.hessian.ndim == 1 and not len(self.normals)

    def change(self, step: Any) -> Any:
        """Return how much a step in the unknowns changes ``values``."""
        return np.concatenate([step, self.normals @ step])

    def reach(self, sizes: Any) -> Any:
        """Return the most that a step with entries of these sizes can change ``values``."""
        return np.concatenate([sizes, abs(self.normals) @ sizes])

    def directions(self, rows: Any) -> tuple[Any, Any]:
        """Return some constraint normals, scaled by ``lengths`` and normalised, and their norms."""
        scaled = self.normals[rows] * self.lengths
        sizes = _positive(abs(scaled).max(axis=1))
        return scaled / sizes[:, None], sizes


def independent(vectors: Any, priority: Any = 1.0) -> Any:
    """Return the indices of a maximal independent set of rows, which must have norms near 1."""
    if not vectors.size:
        return np.zeros(0, np.intp)
    priority = np.broadcast_to(priority, len(vectors))
    r, order = linalg.qr(vectors.T * priority, mode="r", pivoting=True)
    order = order[: min(r.shape)]
    return np.sort(order[abs(np.diag(r)) > RANK * priority[order]])


def _inverted(matrix: Any, sizes: Any) -> tuple[Any, Any, float]:
    """Return a symmetric matrix's pseudo-inverse, a basis of its null space and its condition."""
    scale = _positive(sizes) ** -0.5
    outer = np.outer(scale, scale)
    with suppress(np.linalg.LinAlgError):
        inverse = np.linalg.inv(matrix * outer)
        if (condition := abs(inverse).sum(axis=1).max(initial=1)) < 1 / FLAT:
            return inverse * outer, np.zeros((len(matrix), 0)), condition
    curvatures, axes = np.linalg.eigh(matrix * outer)
    curved = abs(curvatures) > FLAT
    inverse = (axes[:, curved] / curvatures[curved]) @ axes[:, curved].T
    flat = np.where(abs(axes) > RANK, axes, 0)[:, ~curved]
    return inverse * outer, scale[:, None] * flat, 1 / FLAT


class System:
    """The KKT equations of one active set, solved by eliminating the constraints.

    Every equality constraint is active. An active constraint that depends linearly on the others is
    left out. The solution does not move along a direction that has no curvature.
    """

    def __init__(self, model: Model, side: Any) -> None:
        size, is_equality = len(model.x), model.low == model.high
        self.hessian, self.normals = model.hessian, model.normals
        self.side = np.where(is_equality, -1, side)
        self.free = self.side[:size] == 0
        rows = np.flatnonzero(self.side[size:])
        priority = np.where(is_equality[size + rows], 1e3, 1.0)
        self.rows = rows[independent(model.directions(rows)[0][:, self.free], priority)]
        self.side[size + np.setdiff1d(rows, self.rows)] = 0
        # A curvature that is tiny relative to the gradient is only rounding error.
        gradient_sizes = abs(model.gradient) / model.lengths
        if model.is_separable:
            curved = self.free & (abs(self.hessian) > FLAT * gradient_sizes)
            self._inverse = curved / np.where(curved, self.hessian, 1)
            self.flat, self.condition = 1.0 * (self.free & ~curved), 1.0
            return
        block = np.ix_(self.free, self.free)
        hessian, gradient_sizes = _dense(self.hessian)[block], gradient_sizes[self.free]
        if len(self.rows):
            basis = self._eliminate(model)
            sizes = np.sum(abs(basis) * (abs(hessian) @ abs(basis)), axis=0)
            sizes += abs(model.gradient[self.free]) @ abs(basis)
            inverse, flat, self.condition = _inverted(basis.T @ hessian @ basis, sizes)
            inverse, flat = basis @ inverse @ basis.T, basis @ flat
        else:
            inverse, flat, self.condition = _inverted(
                hessian, abs(np.diag(hessian)) + gradient_sizes
            )
        self._inverse = np.zeros((size, size))
        self._inverse[block] = inverse
        self.flat = np.zeros(size)  # ``flat`` maps a gradient to a direction that has no curvature.
        if flat.size:
            self.flat = np.zeros((size, size))
            self.flat[block] = flat @ flat.T

    def _eliminate(self, model: Model) -> Any:
        """Choose a basic unknown for each constraint. Return a basis of the feasible directions."""
        (directions, sizes), lengths = model.directions(self.rows), model.lengths[self.free]
        directions, count = directions[:, self.free], len(self.rows)
        # Avoid basic unknowns of high curvature, which would swamp that of every direction.
        curvatures = abs(_diagonal(self.hessian)[self.free]) * lengths**2
        typical = np.median(curvatures[curvatures > 0]) if curvatures.any() else 1.0
        weights = np.clip(curvatures / typical, 1e-6, 1e6) ** -0.5
        order = linalg.qr(directions * weights, mode="r", pivoting=True)[1]
        basic, others = order[:count], order[count:]
        inverse = np.linalg.inv(directions[:, basic])
        self._restoring = np.zeros((len(self.free), count))
        self._restoring[np.flatnonzero(self.free)[basic]] = lengths[basic, None] * inverse / sizes
        basis = np.zeros((len(lengths), len(others)))
        basis[basic], basis[others] = -inverse @ directions[:, others], np.eye(len(others))
        basis[abs(basis) < 1e-14 * abs(basis).max(axis=0)] = 0
        return lengths[:, None] * basis

    def suits(self, model: Model) -> bool:
        """Return whether ``model`` has the matrices from which this system was built."""
        return model.hessian is self.hessian and np.array_equal(model.normals, self.normals)

    def solve(self, gradient: Any, gaps: Any) -> tuple[Any, Any]:
        """Solve the KKT equations. Return the step and the multipliers of the active ``rows``.

        ``gaps`` holds the distance from each of the model's values to its active limit.
        """
        size = len(self.free)
        step = np.where(self.free, 0.0, gaps[:size])
        if len(self.rows):
            step = step + self._restoring @ (
                gaps[size + self.rows] - self.normals[self.rows] @ step
            )
        step = step - times(self._inverse, gradient + times(self.hessian, step))
        if not len(self.rows):
            return step, np.zeros(0)
        return step, -(gradient + times(self.hessian, step)) @ self._restoring

    def balance(self, gradient: Any, gaps: Any) -> tuple[Any, Any]:
        """Solve the KKT equations. Return the step and all multipliers, bounds first."""
        step, active = self.solve(gradient, gaps)
        multipliers = np.zeros(len(self.normals))
        multipliers[self.rows] = active
        residual = gradient + times(self.hessian, step) + multipliers @ self.normals
        return step, np.concatenate([np.where(self.free, 0, -residual), multipliers])

    def limits(self, low: Any, high: Any) -> Any:
        """Return the limit of each active bound and constraint, and 0 for the inactive ones."""
        return np.where(self.side < 0, low, np.where(self.side > 0, high, 0.0))

    @property
    def undetermined(self) -> Any:
        """A mask of the unknowns that change along a direction without curvature."""
        return _diagonal(self.flat) > 0


class Step:
    """The solution of a model on one active set, with scales for its rounding errors.

    ``value_sizes`` and ``multiplier_sizes`` are the sizes of the terms from which each value and
    each multiplier was computed. They have the units of that quantity, so that no test depends on
    the user's choice of units.
    """

    def __init__(self, model: Model, system: System) -> None:
        self.model, self.system, size = model, system, len(model.x)
        gaps = system.limits(model.low, model.high) - model.values
        self.step, self.multipliers = system.balance(model.gradient, gaps)
        self.values = model.values + model.change(self.step)
        sizes = abs(model.x) + abs(self.step)
        self._gradient_terms = abs(model.gradient) + times(abs(model.hessian), sizes)
        # In a sum of squares, terms of this size cancel in the gradient even where x is 0.
        self._gradient_terms += np.sqrt(model.objective_size * abs(_diagonal(model.hessian)))
        self._gradient_terms += abs(self.multipliers[size:]) @ abs(model.normals)
        terms, rng = abs(model.values) + model.reach(sizes), np.random.default_rng(0)
        # Random errors of the size of the terms show how far rounding can move the solution.
        errors = [
            system.balance(
                self._gradient_terms * rng.normal(size=size), terms * rng.normal(size=len(terms))
            )
            for _ in range(3)
        ]
        steps, self.multiplier_sizes = (abs(np.array(x)).max(0) for x in zip(*errors, strict=True))
        self.value_sizes = terms + model.reach(steps)

    def beyond(self) -> Any:
        """Return the side of each inactive limit that the step violates, and 0 for the others."""
        model = self.model
        # A redundant equality need only hold to the tolerance of a typical solver.
        margin = np.where(model.low == model.high, 1e-6, ROUNDING) * self.value_sizes
        passed = 1 * (self.values > model.high + margin) - (self.values < model.low - margin)
        return passed * (self.system.side == 0)

    def wrong_signs(self) -> Any:
        """Return how clearly each active inequality's multiplier has the wrong sign, or 0."""
        wrong = -self.system.side * self.multipliers / _positive(self.multiplier_sizes)
        return np.where((self.model.low < self.model.high) & (wrong > ROUNDING), wrong, 0)

    def ray(self) -> Any:
        """Return a descent direction that has no curvature, or ``None`` if there is none."""
        model, flat = self.model, self.system.flat
        ray = -times(flat, model.gradient + times(model.hessian, self.step))
        return ray if np.any(abs(ray) > RANK * times(abs(flat), self._gradient_terms)) else None


def minimised(model: Model, last: System | None) -> Step | None:
    """Return the minimum of a model, or ``None``. Start from the active set of ``last``, if any."""
    if model.is_separable:
        return _pivoted(model, System(model, _projected(model)))
    found = None
    if last is not None:
        found = _pivoted(model, last if last.suits(model) else System(model, last.side))
    elif not len(model.normals):
        found = _pivoted(model, System(model, _projected(model)))
    return found or _descended(model)


def _pivoted(model: Model, system: System) -> Step | None:
    """Find the active set by block pivoting, which fixes all violations at once.

    This is fast from a good guess, but it may cycle, in which case the result is ``None``.
    """
    for _ in range(MAX_PIVOTS):
        step = Step(model, system)
        side = np.where(step.wrong_signs() > 0, 0, system.side + step.beyond())
        if step.ray() is not None:
            break
        if np.array_equal(side, system.side):
            return step
        system = System(model, side)
    return None


def _descended(model: Model) -> Step | None:
    """Run the primal active-set method, from the solution of a nearby strictly convex problem."""
    start, multipliers = convex_solution(model, 1e-4)
    values, side, seen = model.values + model.change(start), np.sign(multipliers), set[bytes]()
    while len(seen) < MAX_CHANGES and side.tobytes() not in seen:
        seen.add(side.tobytes())
        step = Step(model, System(model, side))
        side, ray = step.system.side.copy(), step.ray()
        if ray is None:
            rates, ahead = step.values - values, step.beyond()
        else:
            rates = model.change(ray)
            ahead = np.sign(rates) * (side == 0) * (abs(rates) > RANK * model.reach(abs(ray)))
        with np.errstate(all="ignore"):
            room = (np.where(ahead > 0, model.high, model.low) - values) / rates
        room = np.where(ahead == 0, np.inf, np.where(ahead * rates > 0, room, 0))
        if np.isfinite(room[first := np.argmin(room)]):
            values, side[first] = values + max(room[first], 0) * rates, ahead[first]
        elif ray is not None:
            break
        elif (wrong_signs := step.wrong_signs()).any():
            values, side[np.argmax(wrong_signs)] = step.values, 0
        else:
            return step
    return None


def _projected(model: Model) -> Any:
    """Return the side of the bound that each unknown would reach if it were minimised alone."""
    curvature = abs(_diagonal(model.hessian))
    with np.errstate(all="ignore"):
        lower = model.gradient > curvature * (model.x - model.low)
        upper = -model.gradient > curvature * (model.high - model.x)
    return 1 * upper - lower


def convex_solution(model: Model, damping: float) -> tuple[Any, Any]:
    """Return the step and the multipliers of the model, after making it strictly convex.

    Such a problem asks for the nearest point of a polyhedron, which Lawson and Hanson reduce to
    nonnegative least squares. That needs no initial guess, and tolerates dependent constraints.
    """
    size, lengths = len(model.x), model.lengths
    below, above = model.low - model.values, model.high - model.values
    gradient_sizes = abs(model.gradient) * lengths
    # At a bound the gradient may be infinite.
    is_inside = np.minimum(-below, above)[:size] > RANK * lengths
    gradient_sizes = _positive(np.maximum(gradient_sizes, gradient_sizes[is_inside].max(initial=0)))
    added = damping * gradient_sizes / lengths**2
    scale = (abs(_diagonal(model.hessian)) + added) ** -0.5
    scaled = (_dense(model.hessian) + np.diag(added)) * np.outer(scale, scale)
    curvatures, axes = np.linalg.eigh(scaled)
    root = scale[:, None] * axes / np.sqrt(np.maximum(abs(curvatures), RANK))
    images = model.change(root)
    shift = images @ (model.gradient @ root)
    needs = np.concatenate([below + shift, -above - shift])
    limited, multipliers = np.flatnonzero(np.isfinite(needs)), np.zeros(len(needs))
    normals = np.concatenate([images, -images])[limited]
    norms = _positive(np.linalg.norm(normals, axis=1))
    needs = needs[limited] / norms
    if (distance := needs.max(initial=0)) > 0:
        # The margin keeps rounding from making dependent constraints inconsistent.
        needs = needs / distance - ROUNDING
        # Without a row of zeros, nnls in SciPy 1.15 stops early once it uses as many columns as
        # there are rows.
        matrix = np.vstack([normals.T / norms, np.zeros(len(needs)), needs])
        widths = _positive(np.linalg.norm(matrix, axis=0))
        with suppress(RuntimeError):  # If nnls fails, the search starts from the equalities alone.
            target = np.append(np.zeros(size + 1), 1.0)
            weights, misfit = optimize.nnls(matrix / widths, target, maxiter=10 * len(needs))
            multipliers[limited] = weights / widths / norms * distance / max(misfit**2, FLAT)
    lower, upper = np.split(multipliers, 2)
    return -root @ (model.gradient @ root + (upper - lower) @ images), upper - lower
