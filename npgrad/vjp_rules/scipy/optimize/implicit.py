"""Differentiating the solution of equations by the implicit function theorem.

SciPy finds x with F(x, p) = 0. The Newton step x - J^-1 F(x, p), with J = dF/dx held constant, has
one more correct derivative in p than x has. So one such step is recorded for each order of
derivative. SciPy's tolerances are absolute, so its x can be inaccurate if x or F is small. Newton
steps on plain data therefore refine x first.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from npgrad.core.values import raw
from npgrad.solver_support.callbacks import Solve, solves
from npgrad.solver_support.sensitivity import Local, Parameters, generic_direction

# A Newton step that is longer than this, relative to the unknowns, shows that they are not a
# solution.
MAX_STEP = 1e-2
STUCK = 1e-5  # A step of this relative length shows that too, if Newton's method gets no closer.
EXACT = 1e-14  # A relative step that is only rounding error.
MAX_POLISH = 12
SETTLED = 1e-7  # A relative change in the Jacobian that the derivative can ignore.
SINGULAR = 1e13  # A condition number at which the inverse is all rounding error.
UNCONVERGED = (
    "is unreliable, since the solver did not converge. Give it a better initial guess or more "
    "iterations"
)
FAR = (
    "is unreliable, since the solver stopped at a jump, at a kink (a corner, as in abs) or far "
    "from a solution. Tighten its tolerance, or make your function smooth there"
)
NOT_INVERTIBLE = (
    "does not exist, since the Jacobian of the equations is singular at the solution. Check for a "
    "multiple root, or for equations that are not independent"
)


def is_diagonal(local: Local) -> bool:
    """Return whether the Jacobian is diagonal. Only exact zeros count, so scaling has no effect."""
    index = np.arange(len(local.value))
    probe = generic_direction(index.shape)
    halves = ((index >> bit) % 2 == odd for bit in range(index.size.bit_length()) for odd in (0, 1))
    return not any(np.any(local.pull(probe * half)[~half]) for half in halves)


def condition(matrix: Any, inverse: Any) -> Any:
    """Return a condition number that does not depend on the units of equations and unknowns."""
    return np.abs(matrix * inverse.mT).sum(axis=-2).max(axis=-1, initial=0)


def _inverse(local: Local) -> Callable[[Any], Any] | None:
    """Return a function that multiplies by the inverse Jacobian, or ``None`` if it is singular."""
    size = len(local.value)
    if size > 8 and is_diagonal(local):  # For example, newton on an array of independent equations.
        diagonal = local.pull(np.ones(size))
        return (lambda r: r / diagonal) if np.all(diagonal) else None
    matrix = local.jacobians(in_parameters=False)[0]
    with np.errstate(all="ignore"):  # Equilibrate the rows, since pivoting compares their sizes.
        rows = np.nan_to_num(2.0 ** -np.rint(np.log2(np.abs(matrix).max(axis=1))), posinf=1)
    try:
        inverse = np.linalg.inv(matrix * rows[:, None]) * rows
    except np.linalg.LinAlgError:
        return None
    return None if condition(matrix, inverse) > SINGULAR else lambda r: inverse @ r


def _polished(
    at: Callable[[Any], Local], x: Any, local: Local, inverse: Any
) -> tuple[Any, Any, float]:
    """Refine a root by Newton's method, until the Jacobian stops changing.

    Return the point, the function that applies the inverse Jacobian there, and the length of the
    step at which the iteration got stuck, or 0 if it did not.
    """
    probe, step = generic_direction(local.value.shape), inverse(local.value)
    for _ in range(MAX_POLISH):
        if np.all(np.abs(step) <= EXACT * np.abs(x).ravel()):
            break
        moved, ahead = x - step.reshape(np.shape(x))[()], None
        with suppress(ArithmeticError, ValueError), np.errstate(all="ignore"):
            ahead = at(moved)  # The point may be outside the function's domain.
        if ahead is None or not np.isfinite(ahead.value).all():
            return x, inverse, np.abs(step).max()
        if np.array_equal(ahead.value, local.value):  # The step is lost in rounding.
            break
        is_same = np.allclose(ahead.pull(probe), local.pull(probe), rtol=SETTLED, atol=0)
        better = inverse if is_same else _inverse(ahead)
        if better is None or not np.abs(better(ahead.value)).max() < 0.9 * np.abs(step).max():
            return x, inverse, np.abs(step).max()
        x, local, inverse, step = moved, ahead, better, better(ahead.value)
        if is_same:
            break
    return x, inverse, 0.0


def solved(
    solve: Solve, residual: Callable[[Any], Any], root: Any, converged: Any, guess: Any
) -> Any:
    """Return the ``root`` of ``residual``, tracked by the implicit function theorem.

    ``guess`` is the initial guess or the bracket, which sets the scale of the unknowns.
    """
    x, caveat = root_change(solve, residual, root, converged, guess)
    # Call the callback at the tracked solution, so that any value it stores has the right
    # derivative.
    residual(solve.attach(np.array(root, float)[()], x).copy())
    return solve.attach(root, x, caveat)


def root_change(
    solve: Solve, residual: Callable[[Any], Any], root: Any, converged: Any, guess: Any
) -> tuple[Any, str]:
    """Return a value that has the derivatives of the root, and a caveat."""
    if np.iscomplexobj(root):
        solve.refuse("a complex unknown", "Solve for its real and imaginary parts as two unknowns.")
    point = np.array(root, float)[()]
    tape = max(solve.tapes, key=lambda tape: tape.rank)
    at = partial(Local, Parameters(solve, tape), residual)
    local = at(point)
    if len(local.value) != point.size:
        solve.refuse("more equations than unknowns", "Use scipy.optimize.least_squares instead.")
    inverse, caveat = _inverse(local), ""
    if not np.all(converged):
        caveat = UNCONVERGED
    elif inverse is None:
        caveat = NOT_INVERTIBLE
    elif not np.all(np.abs(inverse(local.value)) <= MAX_STEP * (1 + np.abs(point).ravel())):
        caveat = FAR
    else:
        size = np.abs(point).max() + np.abs(solve.constant(guess, matters=False)).max()
        before = solves()
        point, inverse, stuck = _polished(at, point, local, inverse)
        # A nested solver makes the equations jump slightly whenever its steps change.
        caveat = FAR if stuck > (STUCK if solves() == before else MAX_STEP) * size else ""
    x = point
    for _ in solve.tapes.copy():
        r = np.ravel(residual(x.copy()))
        step = r * np.nan if inverse is None else inverse(r)
        x = solve.attach(point, np.ravel(x) - step)
    return x, caveat


def callback(solve: Solve, name: str, first: bool = False) -> Callable[[Any], Any]:
    """Return the user's function in the argument ``name``, as a function of the unknowns alone."""
    return lambda x: solve.evaluate(solve[name], x, *solve.args, first=first)


def returns_derivative(solve: Solve) -> bool:
    """Return whether ``jac=True`` says that the user's function returns its derivative too."""
    jac = solve["jac"]
    return isinstance(jac, bool | int | np.bool_) and bool(jac)


def evaluated(solve: Solve, value: Any, f: Callable[[Any], Any], exact: Any, x: Any) -> Any:
    """Return SciPy's ``value`` of ``f`` at ``x``, with the derivatives of ``f`` at ``exact``."""
    value = solve.attach(value, f(exact.copy()))
    if not np.array_equal(raw(exact), raw(x)):
        f(x.copy())  # Any value that the callback stores should be that at SciPy's point.
    return value
