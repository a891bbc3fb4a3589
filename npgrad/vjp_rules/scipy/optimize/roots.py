"""Root finders and fixed points."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from scipy import optimize

from npgrad.solver_support.callbacks import Solve, solver
from npgrad.vjp_rules.scipy.optimize.implicit import callback, returns_derivative, solved


def _implicit(
    solve: Solve, residual: Callable[[Any], Any], root: Any, converged: Any, guess: Any = None
) -> Any:
    return solved(solve, residual, root, converged, solve["x0"] if guess is None else guess).x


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
        root = info.root = _implicit(solve, callback(solve, "f"), root, info.converged, bracket)
    return (root, info) if solve["full_output"] else root


@solver("scipy.optimize", optimize.newton)
def newton(solve: Solve) -> Any:
    hints = "x0", "x1", "tol", "rtol"
    result = solve.run(("func", "fprime", "fprime2"), hints, full_output=True)
    root, info = result[:2]
    several = len(result) == 3
    if solve.tapes:
        converged = info if several else info.converged
        root = _implicit(solve, callback(solve, "func"), root, converged)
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
    step = callback(solve, "func")
    return _implicit(solve, lambda x: step(x.copy()) - x, root, True)


@solver("scipy.optimize", optimize.fsolve)
def fsolve(solve: Solve) -> Any:
    result = solve.run(("func", "fprime"), hints=("x0", "xtol", "diag"))
    if not solve.tapes:
        return result
    if not solve["full_output"]:  # SciPy has warned if it failed, and the Newton step will show it.
        return _implicit(solve, callback(solve, "func"), result, True)
    root, info, status, message = result
    root = _implicit(solve, callback(solve, "func"), root, status == 1)
    solve.withhold(info, root, "fjac", "r")
    return root, info, status, message


@solver("scipy.optimize", optimize.root)
def root(solve: Solve) -> Any:
    result = solve.run(("fun", "jac", "callback"), hints=("x0", "tol", "options"))
    if solve.tapes:
        equation = callback(solve, "fun", returns_derivative(solve))
        result.x = _implicit(solve, equation, result.x, result.success)
        solve.withhold(result, result.x, "fjac", "r", "cov_x")
    return result
