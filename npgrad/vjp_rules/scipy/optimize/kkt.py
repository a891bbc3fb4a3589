"""Differentiating a minimum, with any bounds and constraints, through its KKT conditions.

An interior-point method stops short of a bound, and a derivative-free method is inaccurate, so
SciPy's point does not show which constraints are active. Sequential quadratic programming (SQP)
with exact Hessians first refines the point. The KKT equations of the final active set are then
differentiated by the implicit function theorem, with one recorded Newton step for each order of
derivative.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from npgrad.core.values import on_host
from npgrad.errors import diverted_warnings
from npgrad.solver_support.callbacks import Solve, solves
from npgrad.solver_support.sensitivity import Local, Parameters, generic_direction, gradient_of
from npgrad.vjp_rules.scipy.optimize import active_set
from npgrad.vjp_rules.scipy.optimize.active_set import ROUNDING, Model, Step, System, times
from npgrad.vjp_rules.scipy.optimize.constraints import Constraint, limits
from npgrad.vjp_rules.scipy.optimize.degeneracy import (
    DEPENDENT,
    NOT_UNIQUE,
    WEAK,
    moves,
    zero_depending_on,
)
from npgrad.vjp_rules.scipy.optimize.implicit import FAR, MAX_STEP, STUCK, UNCONVERGED, is_diagonal

# Near the pole of a logarithm, each iteration only doubles the distance from it.
MAX_ITERATIONS = 100
MAX_STALLS = 6
MAX_HALVINGS = 6
CLIMB = 1.2  # A step that multiplies the distance from a bound by this factor counts as progress.
INSIDE = 1e-20  # Derivatives are taken this far inside a bound of 0, relative to the typical size.
ACCURACY = 1e-8  # The error that reusing a matrix may cause in the derivative.
_COMPUTED = "gradient", "hessian", "normals", "values"


class Minimum(NamedTuple):
    """A tracked minimum.

    Attributes
    ----------
    x
        SciPy's point, with the derivatives of ``exact``.
    exact
        The refined point.
    value
        The objective at the refined point.
    """

    x: Any
    exact: Any
    value: Any


def minimum(
    solve: Solve,
    objective: Callable[[Any], Any],
    found: Any,
    converged: Any,
    guess: Any,
    bounds: tuple[Any, Any],
    constraints: Sequence[Constraint] = (),
) -> Minimum:
    """Differentiate the minimum that SciPy has ``found``. ``guess`` sets the scale of ``x``."""
    if np.iscomplexobj(found):
        solve.refuse("a complex unknown", "Solve for its real and imaginary parts as two unknowns.")
    problem = _Problem(solve, objective, found, guess, bounds, constraints)
    result = _differentiated(problem, converged)
    # Call the callbacks at the tracked solution, so that any value they store has the right
    # derivative.
    for function in *[c.function for c in constraints], objective:
        function(result.x.copy())
    return result


class _Jacobian:
    """The Jacobian of one function, which is computed again only if it has changed."""

    def __init__(self, may_be_diagonal: bool = False) -> None:
        self._may_be_diagonal = may_be_diagonal
        self._matrix: Any = None

    def of(self, local: Local, rtol: float) -> Any:
        probe, last = generic_direction(local.value.shape), self._matrix
        if last is not None:
            error = abs(local.pull(probe) - times(last.T, probe))
            if np.all(error <= rtol * times(abs(last.T), probe)):
                return last
        if self._may_be_diagonal and len(probe) > 8 and is_diagonal(local):
            self._matrix = local.pull(np.ones(len(probe)))
        else:
            self._matrix = local.jacobians(in_parameters=False)[0]
        return self._matrix


class _Problem:
    """The user's functions and limits, in terms of a vector of unknowns."""

    def __init__(
        self,
        solve: Solve,
        objective: Callable[[Any], Any],
        found: Any,
        guess: Any,
        bounds: tuple[Any, Any],
        constraints: Sequence[Constraint],
    ) -> None:
        self.solve, self.found = solve, found
        self.objective = lambda x: objective(x.reshape(np.shape(found))[()]).reshape(())
        self.start = np.array(found, float).ravel()
        self.size = size = len(self.start)
        counts = [c.function(self.start.copy()).size for c in constraints]
        self.constraints = [c for c, count in zip(constraints, counts, strict=True) if count]
        counts = list(filter(None, counts))
        pairs = [limits(c.low, c.high, n) for c, n in zip(self.constraints, counts, strict=True)]
        self.low, self.high = map(np.concatenate, zip(bounds, *pairs, strict=True))
        self._low, self._high = on_host(self.low), on_host(self.high)
        low, high = self._low[:size], self._high[:size]
        guess = np.abs(solve.constant(guess, matters=False))
        typical = max(abs(self.start).max(), np.max(guess)) or 1.0
        self.lengths = np.where(high > low, np.minimum(high - low, typical), typical)
        nearest = np.nan_to_num(np.where(abs(low) < abs(high), low, high), posinf=0, neginf=0)
        self.margin = np.maximum(INSIDE * self.lengths, np.spacing(abs(nearest)))
        self._inner = np.nextafter(low, np.inf), np.nextafter(high, -np.inf)
        tape = max(solve.tapes, key=lambda tape: tape.rank)
        self._local = partial(Local, Parameters(solve, tape))
        objective_size = float(abs(on_host(self.objective(self.inside(self.start)))))
        self._objective_size = objective_size if np.isfinite(objective_size) else 0.0
        self._hessian = _Jacobian(may_be_diagonal=True)
        self._jacobians = [_Jacobian() for _ in counts]

    def inside(self, x: Any) -> Any:
        """Return the nearest point that is strictly within the bounds.

        At a bound only the one-sided derivative from the inside counts, and neither abs(x) nor x
        log x has a derivative at exactly 0.
        """
        low, high = self._low[: self.size], self._high[: self.size]
        x = np.minimum(x, np.minimum(self._inner[1], high - INSIDE * self.lengths))
        return np.maximum(x, np.maximum(self._inner[0], low + INSIDE * self.lengths))

    def room(self, x: Any) -> Any:
        """Return the distance of each unknown from its nearer bound."""
        return np.minimum(x - self._low[: self.size], self._high[: self.size] - x)

    def values(self, x: Any) -> Any:
        """Return the unknowns, followed by the values of the constraints."""
        return np.concatenate([x, *[c.function(x) for c in self.constraints]])

    def lagrangian_gradient(self, rows: Any, multipliers: Any, x: Any) -> Any:
        """Return the gradient of the Lagrangian, given multipliers for the constraints ``rows``."""
        if not len(rows):
            return gradient_of(self.objective, x)
        rows = self.size + rows
        return gradient_of(
            lambda x: self.objective(x.copy()) + self.values(x)[rows] @ multipliers, x
        )

    def model(self, x: Any, multipliers: Any, condition: float = 1.0) -> Model:
        """Return the quadratic model at ``x``. If ``multipliers`` is ``None``, estimate them."""
        rtol = max(ACCURACY / condition, 1e-13)
        values, normals = [x], [np.zeros((0, self.size))]
        for constraint, jacobian in zip(self.constraints, self._jacobians, strict=True):
            local = self._local(constraint.function, x)
            values.append(local.value)
            known = constraint.matrix
            normals.append(jacobian.of(local, min(rtol, ROUNDING)) if known is None else known)
        zeros, rest = (
            np.zeros(self.size),
            (self._low, self._high, self.lengths, self._objective_size),
        )
        model = Model(x, zeros, zeros, np.concatenate(normals), np.concatenate(values), *rest)
        if multipliers is None:
            multipliers = np.zeros(len(model.normals))
            if any(constraint.matrix is None for constraint in self.constraints):
                model = model._replace(gradient=self._local(self.objective, x).pull(np.ones(1)))
                if _is_finite(model):
                    multipliers = active_set.convex_solution(model, 1.0)[1][self.size :]
        rows = np.flatnonzero(multipliers)
        local = self._local(partial(self.lagrangian_gradient, rows, multipliers[rows]), x)
        gradient = local.value - multipliers @ model.normals
        return model._replace(gradient=gradient, hessian=self._hessian.of(local, rtol))


def _is_finite(model: Model) -> bool:
    return all(np.isfinite(getattr(model, name)).all() for name in _COMPUTED)


def _advanced(problem: _Problem, step: Step, x: Any) -> Model | None:
    """Return the model at ``x``, halving the step while it is outside the functions' domain."""
    for _ in range(MAX_HALVINGS):
        with suppress(ArithmeticError, ValueError), np.errstate(all="ignore"), diverted_warnings():
            model = problem.model(x, step.multipliers[problem.size :], step.system.condition)
            if _is_finite(model):
                return model
        x = (x + step.model.x) / 2
    return None


def _polished(problem: _Problem, first: Model) -> tuple[Step | None, Any, Any]:
    """Refine SciPy's point by SQP.

    Return the last step, and the noise in its values and in its multipliers. The step is ``None``
    if the iteration has failed.
    """
    size, before = problem.size, solves()
    step, last, error, stalls = active_set.minimised(first, None), None, np.inf, 0
    for _ in range(MAX_ITERATIONS):
        if step is None:
            return None, 0.0, 0.0
        model, system = step.model, step.system
        at_bounds = system.limits(model.low, model.high)[:size]
        x = problem.inside(np.where(system.free, step.values[:size], at_bounds))
        moved = abs(x - model.x)
        changed = abs(step.multipliers - (last.multipliers if last else 0))
        sizes = np.concatenate([step.value_sizes[:size], step.multiplier_sizes[size:]])
        parts = np.concatenate([moved, changed[size:]]) / np.where(sizes > 0, sizes, np.inf)
        # Near a solution that is not unique, only the Hessian shows that more steps are needed.
        is_settled = last is not None and last.model.hessian is model.hessian
        if parts.max() <= ROUNDING and (is_settled or not moved.any()):
            return step, 0.0, 0.0
        # Steps grow as an unknown climbs back from a bound where the curvature is infinite.
        rooms = [problem.room(point) for point in ((last or step).model.x, model.x, x)]
        is_climbing = np.any((rooms[1] > CLIMB * rooms[0]) & (rooms[2] > CLIMB * rooms[1]))
        stalls += parts.max() > 0.99 * error and not is_climbing
        error = parts.max()
        if stalls > MAX_STALLS:
            break
        ahead = _advanced(problem, step, x)
        step, last = None if ahead is None else active_set.minimised(ahead, system), step
    # A nested solver makes the functions jump slightly whenever its steps change.
    allowed = (STUCK if solves() == before else MAX_STEP) * problem.lengths
    if step is None or np.any(moved > allowed):
        return None, 0.0, 0.0
    return step, 10 * model.reach(moved), 10 * changed


def _differentiated(problem: _Problem, converged: Any) -> Minimum:
    solve, size = problem.solve, problem.size
    first = problem.model(problem.inside(problem.start), None)
    step, noise, multiplier_noise = _polished(problem, first) if _is_finite(first) else (None, 0, 0)
    caveat = "" if converged else UNCONVERGED
    if step is None:
        caveat = caveat or FAR
        first = first._replace(**{name: np.nan_to_num(getattr(first, name)) for name in _COMPUTED})
        step = Step(first, System(first, np.zeros(len(first.values), int)))
        tight = np.zeros((2, len(first.values)), bool)
    else:
        model, distance = step.model, abs(step.model.x - problem.start)
        if np.all(distance <= STUCK * problem.lengths):
            caveat = ""  # A line search often reports failure only because no better point is left.
        elif np.any(distance > MAX_STEP * (1 + abs(problem.start))):
            caveat = caveat or FAR
        margin = ROUNDING * step.value_sizes + noise + 2 * model.reach(problem.margin)
        tight = np.array([step.values - model.low, model.high - step.values]) <= margin
        tight |= model.low == model.high
        weak = abs(step.multipliers) <= ROUNDING * step.multiplier_sizes + multiplier_noise
        if np.any(weak & (step.system.side != 0) & (model.low < model.high)):
            step = Step(model, System(model, np.where(weak, 0, step.system.side)))
    path = _Path(problem, step)
    elements, value_caveat = ({}, caveat) if caveat else path.caveats(tight)
    # The objective's gradient may be infinite at a bound. Using the bound itself leaves that
    # gradient out if the bound is constant.
    exact = np.where(step.system.free, path.x, path.limits[:size])
    point = np.array(on_host(exact))
    value = problem.objective(exact.copy())
    change = exact
    if caveat or elements:
        zero = zero_depending_on(
            value, problem.values(exact), problem.low, problem.high, path.gradients[0]
        )
        change, value = exact + zero, solve.attach(on_host(value), value + zero, value_caveat)
    for reason, where in ({caveat: True} if caveat else elements).items():
        change = np.where(where, solve.attach(point, change, reason), change)
    point = point.reshape(np.shape(problem.found))[()]
    return Minimum(solve.attach(problem.found, change), solve.attach(point, change), value)


class _Path:
    """The solution of one active set's equations, as a function of the parameters."""

    def __init__(self, problem: _Problem, step: Step) -> None:
        self._problem, self._model, self._system = problem, step.model, step.system
        solve, system = problem.solve, step.system
        self.limits = system.limits(problem.low, problem.high)
        self.x = point = step.model.x
        self._multipliers = multipliers = step.multipliers[problem.size + system.rows]
        self.gradients = []
        for _ in solve.tapes.copy():
            self.gradients.append(self._free_gradient())
            move, added = system.solve(self.gradients[-1], self.limits - problem.values(self.x))
            self.x = solve.attach(point, self.x + move)
            self._multipliers = solve.attach(multipliers, self._multipliers + added)

    def _free_gradient(self) -> Any:
        gradient = self._problem.lagrangian_gradient(
            self._system.rows, self._multipliers, self.x.copy()
        )
        return np.where(self._system.free, gradient, 0.0)

    def caveats(self, tight: Any) -> tuple[dict[str, Any], str]:
        """Return a mask of the affected unknowns for each caveat, and the objective's caveat.

        The two rows of ``tight`` say which lower and which upper limits the solution is on.
        """
        problem, model, system = self._problem, self._model, self._system
        elements, about_value = {}, ""
        if system.undetermined.any():
            elements[NOT_UNIQUE] = system.undetermined
            if moves(self._free_gradient() * model.lengths, self.gradients[0] * model.lengths):
                return {NOT_UNIQUE: True}, NOT_UNIQUE
        spare = tight & (system.side != np.array([[-1], [1]]))
        if not spare.any():
            return elements, ""
        values, units = problem.values(self.x), model.reach(model.lengths)
        slacks = np.stack([values - problem.low, problem.high - values]) / np.where(units, units, 1)
        dependent = spare & self._dependent(spare.any(axis=0) & (model.low < model.high))
        if moves(slacks[dependent], self.x / model.lengths):
            return {DEPENDENT: True}, DEPENDENT
        if moves(slacks[spare & ~dependent], self.x / model.lengths):
            weights = np.any(spare & ~dependent, axis=0) * generic_direction(units.shape)
            weights /= np.where(units, units, 1)
            normal = weights[: problem.size] + weights[problem.size :] @ model.normals
            response = abs(system.solve(normal, np.zeros(len(units)))[0]) / model.lengths
            elements[WEAK] = (response > ROUNDING * response.max()) | (weights[: problem.size] > 0)
            # The objective has a first derivative here, but its second derivative jumps.
            about_value = WEAK if len(problem.solve.tapes) > 1 else ""
        return elements, about_value

    def _dependent(self, loose: Any) -> Any:
        """Mark the limits that may make the multipliers ambiguous if ``loose`` were active too."""
        model, system, size = self._model, self._system, self._problem.size
        rows = np.union1d(system.rows, np.flatnonzero(loose[size:] & (system.side[size:] == 0)))
        directions = model.directions(rows)[0][:, system.free & ~loose[:size]]
        if len(active_set.independent(directions)) < len(rows):
            return np.ones(len(loose), bool)
        return ~loose | (system.side != 0)
