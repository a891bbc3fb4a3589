"""Rules for least squares: linear and nonlinear, with bounds and with robust losses."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import optimize
from scipy.sparse.linalg import LinearOperator

from npgrad.core.operands import as_array
from npgrad.core.values import Value, on_host
from npgrad.numpy_api.define import composite
from npgrad.solver_support.callbacks import Solve, solver
from npgrad.vjp_rules.scipy._modelled import exactly, value_of
from npgrad.vjp_rules.scipy.optimize.by_products import refuse_fields
from npgrad.vjp_rules.scipy.optimize.constraints import (
    from_sides,
    matrix_of,
    numbers,
    plain,
    product,
)
from npgrad.vjp_rules.scipy.optimize.degeneracy import moves
from npgrad.vjp_rules.scipy.optimize.implicit import callback, evaluated
from npgrad.vjp_rules.scipy.optimize.kkt import Minimum, minimum

_AT_THRESHOLD = (
    "may not exist, since a residual is exactly at the threshold of the Huber loss. Change f_scale "
    "slightly, or use loss='soft_l1'"
)


def _huber(r: Any) -> Any:
    """Compute Huber's loss from the residual, not from its square.

    The curvature beyond the threshold is then exactly 0.
    """
    return np.where(abs(on_host(r)) <= 1, r**2, 2 * np.sign(on_host(r)) * r - 1)


# SciPy's loss functions rho, as functions of the residual divided by f_scale.
_LOSSES: dict[str, Callable[[Any], Any]] = {
    "soft_l1": lambda r: 2 * (np.hypot(1, r) - 1),
    "huber": _huber,
    "cauchy": lambda r: np.log1p(r**2),
    "arctan": lambda r: np.arctan(r**2),
}


def _fitted(
    solve: Solve,
    residuals: Callable[[Any], Any],
    x: Any,
    converged: Any,
    guess: Any,
    bounds: Any = (None, None),
    loss: Any = "linear",
    f_scale: Any = 1.0,
) -> Minimum:
    """Differentiate the point ``x`` at which SciPy has minimised its least-squares cost."""
    scale = numbers(f_scale)

    def cost(x: Any) -> Any:
        r = np.ravel(residuals(x))
        if loss == "linear":
            return np.sum(r**2) / 2
        r = r / scale
        rho = solve.evaluate(loss, r**2)[0] if callable(loss) else _LOSSES[loss](r)
        return np.sum(scale**2 * rho) / 2

    fit = minimum(solve, cost, x, converged, guess, from_sides(bounds, len(x)))
    if loss != "huber":
        return fit
    r = np.ravel(residuals(fit.exact.copy())) / scale
    if not moves(r[abs(abs(on_host(r)) - 1) < 1e-10], r):
        return fit
    # The cost has a first derivative here, but its second derivative jumps.
    about_cost = _AT_THRESHOLD if len(solve.tapes) > 1 else ""
    return Minimum(
        solve.attach(on_host(fit.x), fit.x, _AT_THRESHOLD),
        solve.attach(on_host(fit.exact), fit.exact, _AT_THRESHOLD),
        solve.attach(on_host(fit.value), fit.value, about_cost),
    )


def _attach_fit(solve: Solve, result: Any, fit: Minimum, residuals: Callable[[Any], Any]) -> Any:
    result.x, result.cost = fit.x, solve.attach(result.cost, fit.value)
    result.fun = evaluated(solve, result.fun, residuals, fit.exact, fit.x)
    change = np.append(fit.x, fit.value)
    refuse_fields(solve, result, change, "jac", "unbounded_sol")
    if any(np.isfinite(on_host(side)).any() for side in from_sides(solve["bounds"], len(fit.x))):
        # Without bounds, the gradient is 0 for all parameters, so its derivative of 0 is right.
        refuse_fields(solve, result, change, "grad")
    return result


@solver("scipy.optimize", optimize.least_squares)
def least_squares(solve: Solve) -> Any:
    hints, bounds = ("x0", "ftol", "xtol", "gtol", "x_scale"), solve["bounds"]
    result = solve.run(("fun", "jac", "loss", "callback"), hints, bounds=plain(solve, bounds))
    if not solve.tapes:
        return result
    fun = partial(solve["fun"], **solve["kwargs"]) if solve["kwargs"] else solve["fun"]

    def residuals(x: Any) -> Any:
        return solve.evaluate(fun, x, *solve.args)

    loss = solve["loss"], solve["f_scale"]
    fit = _fitted(solve, residuals, result.x, result.success, solve["x0"], bounds, *loss)
    return _attach_fit(solve, result, fit, residuals)


@solver("scipy.optimize", optimize.lsq_linear)
def lsq_linear(solve: Solve) -> Any:
    a, bounds = solve["A"], solve["bounds"]
    result = solve.run((), hints=("tol",), bounds=plain(solve, bounds))
    if not solve.tapes:
        return result
    a, b = a if isinstance(a, LinearOperator) else matrix_of(a), numbers(solve["b"])

    def residuals(x: Any) -> Any:
        return product(a, x) - b

    low, high = map(on_host, from_sides(bounds, len(result.x)))
    is_inside = np.all(np.minimum(result.x - low, high - result.x) > 1e-9 * abs(result.x).max())
    by_lstsq = is_inside and result.status == 3 and len(result.unbounded_sol) == 4
    if by_lstsq and (singular := result.unbounded_sol[3])[-1] > 1e-13 * singular[0]:
        # lstsq gives the solution of least norm for a wide matrix, and needs no normal equations.
        x = solve.attach(result.x, np.linalg.lstsq(a, b, rcond=-1)[0])
        fit = Minimum(x, x, np.sum(residuals(x) ** 2) / 2)
    else:
        fit = _fitted(solve, residuals, result.x, result.success, 0.0, bounds)
    return _attach_fit(solve, result, fit, residuals)


@solver("scipy.optimize", optimize.leastsq)
def leastsq(solve: Solve) -> Any:
    x, *rest = solve.run(("func", "Dfun"), hints=("x0", "ftol", "xtol", "gtol", "diag"))
    if not solve.tapes:
        return x, *rest
    residuals = callback(solve, "func")
    x, exact, _ = _fitted(solve, residuals, x, rest[-1] in (1, 2, 3, 4), solve["x0"])
    if solve["full_output"]:
        info, spread = rest[1], {"cov_x": rest[0]}
        info["fvec"] = evaluated(solve, info["fvec"], residuals, exact, x)
        solve.refuse_fields(info, x, "fjac", "qtf")
        solve.refuse_fields(spread, x, "cov_x")
        rest[0] = spread["cov_x"]
    return x, *rest


@solver("scipy.optimize", optimize.curve_fit)
def curve_fit(solve: Solve) -> Any:
    solve.args, bounds = (), solve["bounds"]
    x, covariance, *rest = solve.run(("f", "jac", "kwargs"), ("p0",), bounds=plain(solve, bounds))
    if not solve.tapes:
        return x, covariance, *rest
    options = solve["kwargs"] if isinstance(solve["kwargs"], dict) else {}
    if solve["nan_policy"] == "omit":
        solve.refuse("nan_policy='omit'", "Remove the points that are NaN before the call.")
    xdata, ydata = solve["xdata"], solve.array("ydata")
    if isinstance(xdata, list | tuple | np.ndarray | Value):
        xdata = solve.array("xdata").astype(np.float64)
    sigma = np.ones(1) if solve["sigma"] is None else solve.array("sigma")

    def residuals(x: Any) -> Any:
        misfit = solve.evaluate(solve["f"], xdata, *x) - ydata
        if sigma.size > 1 and sigma.ndim == 2:
            return np.linalg.solve(np.linalg.cholesky(sigma), misfit)
        return misfit / sigma

    guess = 1.0 if solve["p0"] is None else solve["p0"]
    loss = options.get("loss", "linear"), options.get("f_scale", 1.0)
    x, exact, _ = _fitted(solve, residuals, x, True, guess, bounds, *loss)
    spread = {"pcov": covariance}
    solve.refuse_fields(spread, x, "pcov")
    if rest:
        rest[0]["fvec"] = evaluated(solve, rest[0]["fvec"], residuals, exact, x)
        solve.refuse_fields(rest[0], x, "fjac", "qtf")
    return x, spread["pcov"], *rest


def _nnls(a: Any, b: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    x, norm = optimize.nnls(a, b, *args, **kwargs)
    return x, np.float64(norm)


@composite(optimize.nnls)
def nnls(A: Any, b: Any, *args: Any, **kwargs: Any) -> Any:
    """Differentiate as least squares in the positive unknowns. Extra rows fix the others at 0."""
    a, b = as_array(A), as_array(b)
    x, norm = value_of(_nnls, multiple=True)(a, b, args, kwargs)
    free, b = x > 0, b.ravel()
    # Scale the columns, since lstsq would drop a tiny one.
    sizes = np.where(free, np.max(abs(a), axis=0), 1)
    system = np.concatenate([a * free / sizes, np.diag(~free)])
    x = exactly(x, np.linalg.lstsq(system, np.concatenate([b, np.zeros(len(x))]))[0] / sizes)
    return x, exactly(norm, np.linalg.norm(a @ x - b))
