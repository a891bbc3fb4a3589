"""Rules for SciPy's root finders and for ``fixed_point``."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import optimize

from npgrad.solver_support.callbacks import Solve, solver
from npgrad.vjp_rules.scipy.optimize.implicit import callback, returns_derivative, solved
from npgrad.vjp_rules.scipy.optimize.recorded_roots import regular_root


def _replayed_callbacks(solve: Solve, *names: str) -> dict[str, Any]:
    """Return replays of the callbacks for the solver, if the model solves them again and again.

    Either all are replayed or none is, since only a trace shows whether one changes what another
    reads.
    """
    given = {name: solve[name] for name in names if callable(solve[name])}
    # Use a list and not a generator, so that this solve is counted for every callback.
    if not all([solve.recorded(f).is_worth_tracing for f in given.values()]):
        return {}
    return {name: solve.replayed(f) for name, f in given.items()}


def _root_of(solve: Solve, name: str, root: Any, converged: Any, guess: Any = None) -> Any:
    """Track the root of the callback in the argument ``name``."""
    recorded = solve.recorded(solve[name])
    guess = solve["x0"] if guess is None else guess
    if recorded.branches and (converged is True or np.all(converged)):
        if (found := regular_root(solve, recorded, root, guess)) is not None:
            return found
    return solved(solve, callback(solve, name), root, converged, guess)


@solver(
    "scipy.optimize",
    optimize.brentq,
    optimize.brenth,
    optimize.bisect,
    optimize.ridder,
    optimize.toms748,
)
def bracketed(solve: Solve) -> Any:
    hints = "a", "b", "xtol", "rtol"
    root, info = solve.run(("f",), hints, full_output=True, **_replayed_callbacks(solve, "f"))
    if solve.tapes:
        bracket = solve["a"], solve["b"]
        root = info.root = _root_of(solve, "f", root, info.converged, bracket)
    return (root, info) if solve["full_output"] else root


@solver("scipy.optimize", optimize.newton)
def newton(solve: Solve) -> Any:
    hints = "x0", "x1", "tol", "rtol"
    callbacks = "func", "fprime", "fprime2"
    result = solve.run(callbacks, hints, full_output=True, **_replayed_callbacks(solve, *callbacks))
    root, info = result[:2]
    several = len(result) == 3
    if solve.tapes:
        converged = info if several else info.converged
        root = _root_of(solve, "func", root, converged)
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
    return solved(solve, lambda x: step(x.copy()) - x, root, True, solve["x0"])


@solver("scipy.optimize", optimize.fsolve)
def fsolve(solve: Solve) -> Any:
    callbacks = "func", "fprime"
    result = solve.run(callbacks, ("x0", "xtol", "diag"), **_replayed_callbacks(solve, *callbacks))
    if not solve.tapes:
        return result
    # SciPy has warned if it failed, and the Newton step will also show a failure.
    if not solve["full_output"]:
        return _root_of(solve, "func", result, True)
    root, info, status, message = result
    root = _root_of(solve, "func", root, status == 1)
    solve.refuse_fields(info, root, "fjac", "r")
    return root, info, status, message


@solver("scipy.optimize", optimize.root)
def root(solve: Solve) -> Any:
    has_pair = returns_derivative(solve)
    replayed = {} if has_pair else _replayed_callbacks(solve, "fun", "jac")
    result = solve.run(("fun", "jac", "callback"), ("x0", "tol", "options"), **replayed)
    if solve.tapes:
        if has_pair:
            equation = callback(solve, "fun", first=True)
            result.x = solved(solve, equation, result.x, result.success, solve["x0"])
        else:
            result.x = _root_of(solve, "fun", result.x, result.success)
        solve.refuse_fields(result, result.x, "fjac", "r", "cov_x")
    return result


@solver(
    "scipy.optimize",
    optimize.anderson,
    optimize.broyden1,
    optimize.broyden2,
    optimize.diagbroyden,
    optimize.excitingmixing,
    optimize.linearmixing,
    optimize.newton_krylov,
)
def large_scale_root(solve: Solve) -> Any:
    found = solve.run(("F", "callback", "tol_norm"), ("xin",))
    if not solve.tapes:
        return found
    # These solvers raise unless they converge or are told how many steps to take.
    return solved(solve, callback(solve, "F"), found, True, solve["xin"])
