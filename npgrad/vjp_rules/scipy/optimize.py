"""Root finders, inner minimisation and fits, by the implicit function theorem.

SciPy finds x with F(x, p) = 0. Then x - J^-1 F(x, p), with J = dF/dx held constant, has one more
correct derivative in p than x has, so one such step is recorded for each level of nesting.
SciPy's tolerances are absolute, so for a small x or F plain steps first bring x to the solution.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize

from npgrad.core.operands import as_array
from npgrad.core.values import Value, raw
from npgrad.numpy_api.define import composite
from npgrad.solver_support.callbacks import Solve, solver, solves
from npgrad.solver_support.sensitivity import Local, Parameters, generic, gradient
from npgrad.vjp_rules.scipy._modelled import exactly, value_of

# A Newton step longer than this part of the unknowns shows that they are no solution.
MAX_STEP = 1e-2
STUCK = 1e-5  # So does one this long from which Newton's method gets no nearer.
MAX_POLISH = 12
SETTLED = 1e-7  # A relative change in the Jacobian that the derivative can ignore.
_FAR = "is unreliable, since the solver stopped at a jump, a kink or far from a solution"


def _is_diagonal(local: Local) -> bool:
    """Whether no equation reads another's unknown. Only exact zeros hold at every scale."""
    index = np.arange(len(local.value))
    probe = generic(index.shape)
    halves = ((index >> bit) % 2 == odd for bit in range(index.size.bit_length()) for odd in (0, 1))
    return not any(np.any(local.pull(probe * half)[~half]) for half in halves)


def _inverse(local: Local) -> Callable[[Any], Any] | None:
    """Multiplication by the inverse of the Jacobian, or ``None`` if it is singular."""
    size = len(local.value)
    if size > 8 and _is_diagonal(local):  # As for newton on an array.
        diagonal = local.pull(np.ones(size))
        return (lambda r: r / diagonal) if np.all(diagonal) else None
    matrix = local.jacobians(in_parameters=False)[0]
    with np.errstate(all="ignore"):  # Pivoting goes by size, so the equations get the same one.
        rows = np.nan_to_num(2.0 ** -np.rint(np.log2(np.abs(matrix).max(axis=1))), posinf=1)
    try:
        inverse = np.linalg.inv(matrix * rows[:, None]) * rows
    except np.linalg.LinAlgError:
        return None
    return lambda r: inverse @ r


def _polished(
    at: Callable[[Any], Local], x: Any, local: Local, inverse: Any
) -> tuple[Any, Any, float]:
    """Newton's steps until the Jacobian settles: the point, its inverse, and a stuck step."""
    probe, step = generic(local.value.shape), inverse(local.value)
    for _ in range(MAX_POLISH):
        if np.all(np.abs(step) <= 1e-14 * np.abs(x).ravel()):
            break
        moved, ahead = x - step.reshape(np.shape(x))[()], None
        with suppress(ArithmeticError, ValueError), np.errstate(all="ignore"):
            ahead = at(moved)  # It may be outside the function's domain.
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


class _Solution(NamedTuple):
    """SciPy's result, and the more exact one whose derivatives it has. Both are tracked."""

    x: Any
    exact: Any


def _solved(
    solve: Solve, residual: Callable[[Any], Any], root: Any, converged: Any, guess: Any
) -> _Solution:
    """The ``root`` of ``residual``. A ``guess`` or a bracket tells what is small beside it."""
    if np.iscomplexobj(root):
        solve.refuse("a complex unknown", "Solve for its real and imaginary parts.")
    point = np.array(root, float)[()]
    tape = max(solve.tapes, key=lambda tape: tape.rank)
    at = partial(Local, Parameters(solve, tape), residual)
    local = at(point)
    if len(local.value) != point.size:
        solve.refuse("more equations than unknowns", "Minimise the sum of squares.")
    inverse, doubt = _inverse(local), ""
    if not np.all(converged):
        doubt = "is unreliable, since the solver did not converge"
    elif inverse is None:
        doubt = "does not exist, since the equations are singular at the solution"
    elif not np.all(np.abs(inverse(local.value)) <= MAX_STEP * (1 + np.abs(point).ravel())):
        doubt = _FAR
    else:
        size = np.abs(point).max() + np.abs(solve.constant(guess, matters=False)).max()
        before = solves()
        point, inverse, stuck = _polished(at, point, local, inverse)
        # A solver inside the equations makes small jumps as its steps change.
        doubt = _FAR if stuck > (STUCK if solves() == before else MAX_STEP) * size else ""
    x = point
    for _ in solve.tapes.copy():
        r = np.ravel(residual(x.copy()))
        step = r * np.nan if inverse is None else inverse(r)
        x = solve.attach(point, np.ravel(x) - step)
    # What the callback stores for later use follows the solution too.
    residual(solve.attach(np.array(root, float)[()], x).copy())
    return _Solution(solve.attach(root, x, doubt), solve.attach(point, x, doubt))


def _implicit(
    solve: Solve, residual: Callable[[Any], Any], root: Any, converged: Any, guess: Any = None
) -> Any:
    return _solved(solve, residual, root, converged, solve["x0"] if guess is None else guess).x


def _equation(solve: Solve, name: str, first: bool = False) -> Callable[[Any], Any]:
    return lambda x: solve.evaluate(solve[name], x, *solve.args, first=first)


@solver(
    "scipy.optimize",
    optimize.brentq,
    optimize.brenth,
    optimize.bisect,
    optimize.ridder,
    optimize.toms748,
)
def bracketed(solve: Solve) -> Any:
    root, info = solve.run(("f",), hints=("a", "b", "xtol", "rtol"), full_output=True)
    if solve.tapes:
        bracket = solve["a"], solve["b"]
        root = info.root = _implicit(solve, _equation(solve, "f"), root, info.converged, bracket)
    return (root, info) if solve["full_output"] else root


@solver("scipy.optimize", optimize.newton)
def newton(solve: Solve) -> Any:
    hints = "x0", "x1", "tol", "rtol"
    result = solve.run(("func", "fprime", "fprime2"), hints, full_output=True)
    root, info = result[:2]
    several = len(result) == 3
    if solve.tapes:
        converged = info if several else info.converged
        root = _implicit(solve, _equation(solve, "func"), root, converged)
    if not solve["full_output"]:
        return root
    if several:
        return result._replace(root=root)
    info.root = root
    return root, info


@solver("scipy.optimize", optimize.fixed_point)
def fixed_point(solve: Solve) -> Any:
    root = solve.run(("func",), hints=("x0", "xtol"))
    if not solve.tapes:
        return root
    step = _equation(solve, "func")
    return _implicit(solve, lambda x: step(x.copy()) - x, root, True)


@solver("scipy.optimize", optimize.fsolve)
def fsolve(solve: Solve) -> Any:
    result = solve.run(("func", "fprime"), hints=("x0", "xtol", "diag"))
    if not solve.tapes:
        return result
    if not solve["full_output"]:  # SciPy has warned if it failed, and the Newton step will show it.
        return _implicit(solve, _equation(solve, "func"), result, True)
    root, info, status, message = result
    root = _implicit(solve, _equation(solve, "func"), root, status == 1)
    solve.withhold(info, root, "fjac", "r")
    return root, info, status, message


def _returns_derivative(solve: Solve) -> bool:
    jac = solve["jac"]
    return isinstance(jac, bool | int | np.bool_) and bool(jac)


@solver("scipy.optimize", optimize.root)
def root(solve: Solve) -> Any:
    result = solve.run(("fun", "jac", "callback"), hints=("x0", "tol", "options"))
    if solve.tapes:
        equation = _equation(solve, "fun", _returns_derivative(solve))
        result.x = _implicit(solve, equation, result.x, result.success)
        solve.withhold(result, result.x, "fjac", "r", "cov_x")
    return result


@solver("scipy.optimize", optimize.minimize)
def minimize(solve: Solve) -> Any:
    callbacks = "fun", "jac", "hess", "hessp", "constraints", "callback"
    result = solve.run(callbacks, hints=("x0", "tol", "options"))
    if not solve.tapes:
        return result
    if solve["bounds"] is not None or solve["constraints"]:
        name = "constraints" if solve["bounds"] is None else "bounds"
        solve.refuse(f"{name}=", "Remove them by a change of variables, or solve with root.")
    objective = _equation(solve, "fun", _returns_derivative(solve))
    # BFGS reports a loss of precision at minima that are good; the Newton step judges those.
    converged = result.success or "precision loss" in str(result.message)
    result.x, exact = _solved(solve, partial(gradient, objective), result.x, converged, solve["x0"])
    result.fun = _evaluated(solve, result.fun, objective, exact, result.x)
    solve.withhold(result, result.x, "hess", "hess_inv", "direc", "allvecs", "final_simplex")
    return result


@solver("scipy.optimize", optimize.minimize_scalar)
def minimize_scalar(solve: Solve) -> Any:
    result = solve.run(("fun",), hints=("bracket", "tol", "options"))
    if not solve.tapes:
        return result
    limits = solve.constant(solve["bounds"])
    if limits is not None:
        options = solve.constant(solve["options"], matters=False) or {}
        margin = 3 * options.get("xatol", solve["tol"] or 1e-5) + 1e-7 * abs(result.x)
        if min(result.x - limits[0], limits[1] - result.x) <= margin:
            solve.refuse("a minimum on its bounds=", "Evaluate the function at the bound.")
    objective = _equation(solve, "fun")
    guess = next((given for given in (limits, solve["bracket"]) if given is not None), 1.0)
    result.x, exact = _solved(solve, partial(gradient, objective), result.x, result.success, guess)
    result.fun = _evaluated(solve, result.fun, objective, exact, result.x)
    return result


def _evaluated(solve: Solve, value: Any, f: Callable[[Any], Any], exact: Any, x: Any) -> Any:
    """SciPy's ``value`` of ``f`` at ``x``, with the derivatives that ``f`` has at ``exact``."""
    value = solve.attach(value, f(exact.copy()))
    if not np.array_equal(raw(exact), raw(x)):
        f(x.copy())  # For what the callback stores.
    return value


def _fitted(
    solve: Solve, residuals: Callable[[Any], Any], x: Any, converged: Any, guess: Any
) -> _Solution:
    """The ``x`` that minimises the sum of squares."""
    slope = partial(gradient, lambda x: np.sum(residuals(x) ** 2))
    return _solved(solve, slope, x, converged, guess)


def _check_plain_fit(solve: Solve, x: Any, loss: Any = "linear") -> None:
    if loss != "linear":
        solve.refuse("loss=", "Transform the residuals yourself.")
    bounds = solve.constant(solve["bounds"])
    low, high = (bounds.lb, bounds.ub) if isinstance(bounds, optimize.Bounds) else bounds
    # An interior method stops a little short of a bound.
    if np.any(np.minimum(x - low, high - x) <= 1e-5 * (1e-2 + np.abs(x))):
        solve.refuse("a minimum on its bounds=", "Hold that parameter at the bound.")


@solver("scipy.optimize", optimize.least_squares)
def least_squares(solve: Solve) -> Any:
    hints = "x0", "ftol", "xtol", "gtol", "x_scale"
    result = solve.run(("fun", "jac", "loss", "callback"), hints)
    if not solve.tapes:
        return result
    _check_plain_fit(solve, result.x, solve["loss"])
    fun = partial(solve["fun"], **solve["kwargs"] or {})

    def residuals(x: Any) -> Any:
        return solve.evaluate(fun, x, *solve.args)

    result.x, exact = _fitted(solve, residuals, result.x, result.success, solve["x0"])
    _check_plain_fit(solve, raw(exact))
    misfit = np.ravel(residuals(exact.copy()))
    result.cost = solve.attach(result.cost, np.sum(misfit**2) / 2)
    result.fun = solve.attach(result.fun, misfit)
    residuals(result.x.copy())  # For what the callback stores.
    solve.withhold(result, result.x, "jac")
    return result


@solver("scipy.optimize", optimize.leastsq)
def leastsq(solve: Solve) -> Any:
    x, *rest = solve.run(("func", "Dfun"), hints=("x0", "ftol", "xtol", "gtol", "diag"))
    if not solve.tapes:
        return x, *rest
    residuals = _equation(solve, "func")
    x, exact = _fitted(solve, residuals, x, rest[-1] in (1, 2, 3, 4), solve["x0"])
    if solve["full_output"]:
        info, spread = rest[1], {"cov_x": rest[0]}
        info["fvec"] = _evaluated(solve, info["fvec"], residuals, exact, x)
        solve.withhold(info, x, "fjac", "qtf")
        solve.withhold(spread, x, "cov_x")
        rest[0] = spread["cov_x"]
    return x, *rest


@solver("scipy.optimize", optimize.curve_fit)
def curve_fit(solve: Solve) -> Any:
    solve.args = ()
    x, covariance, *rest = solve.run(("f", "jac"), hints=("p0",))
    if not solve.tapes:
        return x, covariance, *rest
    options = solve["kwargs"] if isinstance(solve["kwargs"], dict) else {}
    _check_plain_fit(solve, x, options.get("loss", "linear"))
    if solve["nan_policy"] == "omit":
        solve.refuse("nan_policy='omit'", "Leave those points out first.")
    xdata, ydata = solve["xdata"], solve.array("ydata")
    if isinstance(xdata, list | tuple | np.ndarray | Value):
        xdata = solve.array("xdata").astype(np.float64)
    sigma = np.ones(1) if solve["sigma"] is None else solve.array("sigma")

    def residuals(x: Any) -> Any:
        misfit = solve.evaluate(solve["f"], xdata, *x) - ydata
        if sigma.size > 1 and sigma.ndim == 2:
            return np.linalg.solve(np.linalg.cholesky(sigma), misfit)
        return misfit / sigma

    x, exact = _fitted(solve, residuals, x, True, 1.0 if solve["p0"] is None else solve["p0"])
    _check_plain_fit(solve, raw(exact))
    spread = {"pcov": covariance}
    solve.withhold(spread, x, "pcov")
    if rest:
        rest[0]["fvec"] = _evaluated(solve, rest[0]["fvec"], residuals, exact, x)
        solve.withhold(rest[0], x, "fjac", "qtf")
    return x, spread["pcov"], *rest


def _nnls(a: Any, b: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    x, norm = optimize.nnls(a, b, *args, **kwargs)
    return x, np.float64(norm)


@composite(optimize.nnls)
def nnls(A: Any, b: Any, *args: Any, **kwargs: Any) -> Any:
    """Plain least squares in the unknowns that are positive; added rows hold the rest at 0."""
    a, b = as_array(A), as_array(b)
    x, norm = value_of(_nnls, multiple=True)(a, b, args, kwargs)
    free, b = x > 0, b.ravel()
    system = np.concatenate([a * free, np.max(abs(a)) * np.diag(~free)])
    x = exactly(x, np.linalg.lstsq(system, np.concatenate([b, np.zeros(len(x))]))[0])
    return x, exactly(norm, np.linalg.norm(a @ x - b))
