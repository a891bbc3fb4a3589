"""The quadratic model of a constrained minimum, and the search for its active set.

Everything here is plain data, but ``System.solve`` also takes tracked vectors. Bounds and
constraints are numbered together, the bounds first. The ``side`` of each is -1 at its lower limit,
1 at its upper limit and 0 if it is inactive. A multiplier has the sign of its side.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, optimize

ROUNDING = 1e-12  # The part of a sum's terms below which the sum counts as zero.
RANK = 1e-10  # Normals that differ by less than this are dependent.
FLAT = 1e-12  # A direction with less relative curvature than this has none.
MAX_PIVOTS = 8  # Of the quick search, which changes many constraints at once.
MAX_CHANGES = 100  # Of the safe search, which changes one at a time.


def times(matrix: Any, x: Any) -> Any:
    """The product with a matrix, which is stored as a vector if it is diagonal."""
    return matrix @ x if matrix.ndim == 2 else matrix * x


def _diagonal(matrix: Any) -> Any:
    return np.diag(matrix) if matrix.ndim == 2 else matrix


def _dense(matrix: Any) -> Any:
    return matrix if matrix.ndim == 2 else np.diag(matrix)


def _positive(sizes: Any) -> Any:
    """The sizes with the largest in place of each 0, so that one can divide by them."""
    return np.where(sizes > 0, sizes, sizes.max(initial=0) or 1.0)


class Model(NamedTuple):
    """A problem near the point ``x``, with a quadratic objective and linear constraints."""

    x: Any
    slope: Any
    hessian: Any  # Of the Lagrangian.
    normals: Any  # The Jacobian of the constraints, without the bounds.
    values: Any  # Of the unknowns and the constraints.
    low: Any
    high: Any
    lengths: Any  # A typical size for each unknown.
    level: float  # The size of the objective.

    @property
    def is_separable(self) -> bool:
        """Whether each unknown can be minimised alone."""
        return self.hessian.ndim == 1 and not len(self.normals)

    def change(self, step: Any) -> Any:
        """How much a step changes the ``values``."""
        return np.concatenate([step, self.normals @ step])

    def reach(self, sizes: Any) -> Any:
        """The most that a step of these sizes can change the ``values``."""
        return np.concatenate([sizes, abs(self.normals) @ sizes])

    def directions(self, rows: Any) -> tuple[Any, Any]:
        """Some normals in units of ``lengths`` and of about size 1, and what divided each."""
        scaled = self.normals[rows] * self.lengths
        sizes = _positive(abs(scaled).max(axis=1))
        return scaled / sizes[:, None], sizes


def independent(vectors: Any, priority: Any = 1.0) -> Any:
    """The indices of a largest independent set of rows, which have about size 1."""
    if not vectors.size:
        return np.zeros(0, np.intp)
    priority = np.broadcast_to(priority, len(vectors))
    r, order = linalg.qr(vectors.T * priority, mode="r", pivoting=True)
    order = order[: min(r.shape)]
    return np.sort(order[abs(np.diag(r)) > RANK * priority[order]])


def _inverted(matrix: Any, sizes: Any) -> tuple[Any, Any, float]:
    """A symmetric matrix's pseudo-inverse, a basis of its null space, and its condition number."""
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

    Every equality is active, and a constraint that depends on the others is then left out. Along a
    direction without curvature the solution does not move.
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
        # A curvature that is tiny beside the slope is what rounding left of a zero.
        forces = abs(model.slope) / model.lengths
        if model.is_separable:
            curved = self.free & (abs(self.hessian) > FLAT * forces)
            self._inverse = curved / np.where(curved, self.hessian, 1)
            self.flat, self.condition = 1.0 * (self.free & ~curved), 1.0
            return
        block = np.ix_(self.free, self.free)
        hessian, forces = _dense(self.hessian)[block], forces[self.free]
        if len(self.rows):
            basis = self._eliminate(model)
            sizes = np.sum(abs(basis) * (abs(hessian) @ abs(basis)), axis=0)
            sizes += abs(model.slope[self.free]) @ abs(basis)
            inverse, flat, self.condition = _inverted(basis.T @ hessian @ basis, sizes)
            inverse, flat = basis @ inverse @ basis.T, basis @ flat
        else:
            inverse, flat, self.condition = _inverted(hessian, abs(np.diag(hessian)) + forces)
        self._inverse = np.zeros((size, size))
        self._inverse[block] = inverse
        self.flat = np.zeros(size)  # It maps a slope to a direction without curvature.
        if flat.size:
            self.flat = np.zeros((size, size))
            self.flat[block] = flat @ flat.T

    def _eliminate(self, model: Model) -> Any:
        """Choose an unknown for each constraint to determine. Return a basis of the free moves."""
        (directions, sizes), lengths = model.directions(self.rows), model.lengths[self.free]
        directions, count = directions[:, self.free], len(self.rows)
        # A stiff unknown among those would swamp the curvature of every move.
        stiffness = abs(_diagonal(self.hessian)[self.free]) * lengths**2
        typical = np.median(stiffness[stiffness > 0]) if stiffness.any() else 1.0
        weights = np.clip(stiffness / typical, 1e-6, 1e6) ** -0.5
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
        """Whether a model has the matrices from which this was made."""
        return model.hessian is self.hessian and np.array_equal(model.normals, self.normals)

    def solve(self, slope: Any, gaps: Any) -> tuple[Any, Any]:
        """The step that closes the active ``gaps`` and balances ``slope``, and the multipliers.

        Those are the multipliers of the active ``rows``.
        """
        size = len(self.free)
        step = np.where(self.free, 0.0, gaps[:size])
        if len(self.rows):
            step = step + self._restoring @ (
                gaps[size + self.rows] - self.normals[self.rows] @ step
            )
        step = step - times(self._inverse, slope + times(self.hessian, step))
        if not len(self.rows):
            return step, np.zeros(0)
        return step, -(slope + times(self.hessian, step)) @ self._restoring

    def balance(self, slope: Any, gaps: Any) -> tuple[Any, Any]:
        """The step of ``solve``, and the multipliers of all bounds and constraints."""
        step, active = self.solve(slope, gaps)
        multipliers = np.zeros(len(self.normals))
        multipliers[self.rows] = active
        force = slope + times(self.hessian, step) + multipliers @ self.normals
        return step, np.concatenate([np.where(self.free, 0, -force), multipliers])

    def limits(self, low: Any, high: Any) -> Any:
        """The limit of each active bound and constraint, and 0 for the others."""
        return np.where(self.side < 0, low, np.where(self.side > 0, high, 0.0))

    @property
    def undetermined(self) -> Any:
        """Which unknowns change along a direction without curvature."""
        return _diagonal(self.flat) > 0


class Step:
    """The solution of a model on one active set, with the size of the terms behind each part.

    Those sizes are in the units of what they belong to, so no test depends on a choice of units.
    """

    def __init__(self, model: Model, system: System) -> None:
        self.model, self.system, size = model, system, len(model.x)
        gaps = system.limits(model.low, model.high) - model.values
        self.step, self.multipliers = system.balance(model.slope, gaps)
        self.values = model.values + model.change(self.step)
        sizes = abs(model.x) + abs(self.step)
        self._forces = abs(model.slope) + times(abs(model.hessian), sizes)
        # In a sum of squares, these are the terms that cancel in the slope even where x is 0.
        self._forces += np.sqrt(model.level * abs(_diagonal(model.hessian)))
        self._forces += abs(self.multipliers[size:]) @ abs(model.normals)
        terms, rng = abs(model.values) + model.reach(sizes), np.random.default_rng(0)
        # Random errors of the size of the terms show how far rounding can move the solution.
        errors = [
            system.balance(
                self._forces * rng.normal(size=size), terms * rng.normal(size=len(terms))
            )
            for _ in range(3)
        ]
        steps, self.multiplier_sizes = (abs(np.array(x)).max(0) for x in zip(*errors, strict=True))
        self.value_sizes = terms + model.reach(steps)

    def beyond(self) -> Any:
        """The side of each inactive limit that the step passes, and 0 for the others."""
        model = self.model
        # A repeated equality need only be as consistent as a solver demands.
        margin = np.where(model.low == model.high, 1e-6, ROUNDING) * self.value_sizes
        passed = 1 * (self.values > model.high + margin) - (self.values < model.low - margin)
        return passed * (self.system.side == 0)

    def pulls(self) -> Any:
        """How clearly the multiplier of each active inequality has the wrong sign, or 0."""
        wrong = -self.system.side * self.multipliers / _positive(self.multiplier_sizes)
        return np.where((self.model.low < self.model.high) & (wrong > ROUNDING), wrong, 0)

    def ray(self) -> Any:
        """A direction without curvature in which the objective falls, or ``None``."""
        model, flat = self.model, self.system.flat
        ray = -times(flat, model.slope + times(model.hessian, self.step))
        return ray if np.any(abs(ray) > RANK * times(abs(flat), self._forces)) else None


def minimised(model: Model, last: System | None) -> Step | None:
    """The minimum of a model, starting from the active set of the ``last`` one if there is one."""
    if model.is_separable:
        return _pivoted(model, System(model, _projected(model)))
    found = None
    if last is not None:
        found = _pivoted(model, last if last.suits(model) else System(model, last.side))
    elif not len(model.normals):
        found = _pivoted(model, System(model, _projected(model)))
    return found or _descended(model)


def _pivoted(model: Model, system: System) -> Step | None:
    """Change all that is wrong at once. From a good guess that is quick, but it may cycle."""
    for _ in range(MAX_PIVOTS):
        step = Step(model, system)
        side = np.where(step.pulls() > 0, 0, system.side + step.beyond())
        if step.ray() is not None:
            break
        if np.array_equal(side, system.side):
            return step
        system = System(model, side)
    return None


def _descended(model: Model) -> Step | None:
    """The primal active-set method, from the solution of a problem that is nearly the same."""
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
        elif (pulls := step.pulls()).any():
            values, side[np.argmax(pulls)] = step.values, 0
        else:
            return step
    return None


def _projected(model: Model) -> Any:
    """The bounds that each unknown would reach if it were minimised alone."""
    curvature = abs(_diagonal(model.hessian))
    with np.errstate(all="ignore"):
        lower = model.slope > curvature * (model.x - model.low)
        upper = -model.slope > curvature * (model.high - model.x)
    return 1 * upper - lower


def convex_solution(model: Model, damping: float) -> tuple[Any, Any]:
    """The step and the multipliers of the model, after it is made strictly convex.

    Such a problem asks for the nearest point of a polyhedron, which Lawson and Hanson reduce to
    nonnegative least squares. That needs no first guess, and dependent constraints do it no harm.
    """
    size, lengths = len(model.x), model.lengths
    below, above = model.low - model.values, model.high - model.values
    forces = abs(model.slope) * lengths
    is_inside = np.minimum(-below, above)[:size] > RANK * lengths  # At a bound it may be infinite.
    forces = _positive(np.maximum(forces, forces[is_inside].max(initial=0)))
    added = damping * forces / lengths**2
    scale = (abs(_diagonal(model.hessian)) + added) ** -0.5
    scaled = (_dense(model.hessian) + np.diag(added)) * np.outer(scale, scale)
    curvatures, axes = np.linalg.eigh(scaled)
    root = scale[:, None] * axes / np.sqrt(np.maximum(abs(curvatures), RANK))
    images = model.change(root)
    shift = images @ (model.slope @ root)
    needs = np.concatenate([below + shift, -above - shift])
    limited, multipliers = np.flatnonzero(np.isfinite(needs)), np.zeros(len(needs))
    normals = np.concatenate([images, -images])[limited]
    norms = _positive(np.linalg.norm(normals, axis=1))
    needs = needs[limited] / norms
    if (distance := needs.max(initial=0)) > 0:
        # The margin keeps rounding from making dependent constraints inconsistent.
        needs = needs / distance - ROUNDING
        # Without a row of zeros, nnls in SciPy 1.15 stops early once it uses a column for each row.
        matrix = np.vstack([normals.T / norms, np.zeros(len(needs)), needs])
        widths = _positive(np.linalg.norm(matrix, axis=0))
        with suppress(RuntimeError):  # The search then starts from the equalities alone.
            target = np.append(np.zeros(size + 1), 1.0)
            weights, misfit = optimize.nnls(matrix / widths, target, maxiter=10 * len(needs))
            multipliers[limited] = weights / widths / norms * distance / max(misfit**2, FLAT)
    lower, upper = np.split(multipliers, 2)
    return -root @ (model.slope @ root + (upper - lower) @ images), upper - lower
