"""Root finders, inner minimisation and fits, by the implicit function theorem.

SciPy finds x with F(x, p) = 0. Then x - J^-1 F(x, p), with J = dF/dx held constant, has one more
correct derivative in p than x has, so one such step is recorded for each level of nesting.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import optimize

from npgrad.callbacks import Solve, solver
from npgrad.define import composite
from npgrad.operands import as_array
from npgrad.sensitivity import Local, Parameters, generic, gradient
from npgrad.values import Value
from npgrad.vjp_rules.scipy._modelled import exactly, value_of

# A Newton step longer than this, in units of 1 + |x|, shows that x is no solution.
MAX_STEP = 1e-2


def _inverse(local: Local) -> Callable[[Any], Any] | None:
    """Multiplication by the inverse of the Jacobian, or ``None`` if it is singular."""
    size = len(local.value)
    if size > 2:  # Many independent equations, as for newton on an array, take two passes.
        diagonal, probe = local.pull(np.ones(size)), generic((size,))
        if np.allclose(local.pull(probe), diagonal * probe, rtol=1e-13, atol=0):
            return (lambda r: r / diagonal) if np.all(diagonal) else None
    try:
        inverse = np.linalg.inv(local.jacobians(in_parameters=False)[0])
    except np.linalg.LinAlgError:
        return None
    return lambda r: inverse @ r


def _implicit(solve: Solve, residual: Callable[[Any], Any], root: Any, converged: Any) -> Any:
    """The ``root`` of ``residual``, tracked."""
    if np.iscomplexobj(root):
        solve.refuse("a complex unknown", "Solve for its real and imaginary parts.")
    point = np.array(root, float)[()]
    tape = max(solve.tapes, key=lambda tape: tape.rank)
    local = Local(Parameters(solve, tape), residual, point)
    if len(local.value) != point.size:
        solve.refuse("more equations than unknowns", "Minimise the sum of squares.")
    inverse, doubt = _inverse(local), ""
    if not np.all(converged):
        doubt = "is unreliable, since the solver did not converge"
    elif inverse is None:
        doubt = "does not exist, since the equations are singular at the solution"
    elif not np.all(np.abs(inverse(local.value)) <= MAX_STEP * (1 + np.abs(point).ravel())):
        doubt = "is unreliable, since the solver stopped at a jump, a kink or far from a solution"
    x = point
    for _ in solve.tapes.copy():
        r = np.ravel(residual(x.copy()))
        step = r * np.nan if inverse is None else inverse(r)
        x = solve.attach(point, np.ravel(x) - step)
    residual(x.copy())  # What the callback stores for later use follows the solution too.
    return solve.attach(root, x, doubt)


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
        root = info.root = _implicit(solve, _equation(solve, "f"), root, info.converged)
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
    result.x = _implicit(solve, lambda x: gradient(objective, x), result.x, converged)
    result.fun = solve.attach(result.fun, objective(result.x.copy()))
    solve.withhold(result, result.x, "hess", "hess_inv")
    return result


@solver("scipy.optimize", optimize.minimize_scalar)
def minimize_scalar(solve: Solve) -> Any:
    result = solve.run(("fun",), hints=("bracket", "tol", "options"))
    if not solve.tapes:
        return result
    if solve["bounds"] is not None:
        low, high = solve.constant(solve["bounds"])
        options = solve.constant(solve["options"], matters=False) or {}
        margin = 3 * options.get("xatol", solve["tol"] or 1e-5) + 1e-7 * abs(result.x)
        if min(result.x - low, high - result.x) <= margin:
            solve.refuse("a minimum on its bounds=", "Evaluate the function at the bound.")
    objective = _equation(solve, "fun")
    result.x = _implicit(solve, lambda x: gradient(objective, x), result.x, result.success)
    result.fun = solve.attach(result.fun, objective(result.x))
    return result


def _fitted(solve: Solve, residuals: Callable[[Any], Any], x: Any, converged: Any) -> Any:
    """The ``x`` that minimises the sum of squares, tracked."""
    return _implicit(solve, partial(gradient, lambda x: np.sum(residuals(x) ** 2)), x, converged)


def _check_plain_fit(solve: Solve, x: Any, loss: Any) -> None:
    if loss != "linear":
        solve.refuse("loss=", "Transform the residuals yourself.")
    bounds = solve.constant(solve["bounds"])
    limits = (bounds.lb, bounds.ub) if isinstance(bounds, optimize.Bounds) else bounds
    # An interior method stops a little short of a bound.
    if any(np.any(np.abs(x - limit) <= 1e-5 * (1e-2 + np.abs(x))) for limit in limits):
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

    result.x = _fitted(solve, residuals, result.x, result.success)
    result.fun = solve.attach(result.fun, residuals(result.x.copy()))
    result.cost = solve.attach(result.cost, np.sum(result.fun**2) / 2)
    solve.withhold(result, result.x, "jac")
    return result


@solver("scipy.optimize", optimize.leastsq)
def leastsq(solve: Solve) -> Any:
    x, *rest = solve.run(("func", "Dfun"), hints=("x0", "ftol", "xtol", "gtol", "diag"))
    if not solve.tapes:
        return x, *rest
    residuals = _equation(solve, "func")
    x = _fitted(solve, residuals, x, rest[-1] in (1, 2, 3, 4))
    if solve["full_output"]:
        info, spread = rest[1], {"cov_x": rest[0]}
        info["fvec"] = solve.attach(info["fvec"], residuals(x.copy()))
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

    x, spread = _fitted(solve, residuals, x, True), {"pcov": covariance}
    solve.withhold(spread, x, "pcov")
    if rest:
        rest[0]["fvec"] = solve.attach(rest[0]["fvec"], residuals(x))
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
