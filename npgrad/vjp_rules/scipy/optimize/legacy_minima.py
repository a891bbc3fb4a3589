"""Rules for the minimisers that predate ``minimize`` and return tuples, such as ``fmin``."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import optimize

from npgrad.solver_support.callbacks import Solve, solver
from npgrad.solver_support.operation import cannot_be_replayed
from npgrad.vjp_rules.scipy.optimize.by_products import refuse_fields
from npgrad.vjp_rules.scipy.optimize.constraints import (
    Constraint,
    from_function,
    from_pairs,
    from_sides,
    plain,
)
from npgrad.vjp_rules.scipy.optimize.implicit import callback
from npgrad.vjp_rules.scipy.optimize.kkt import minimum

_DERIVATIVES = "fprime", "fhess", "fhess_p", "fprime_eqcons", "fprime_ieqcons"
_HINTS = "x0", "brack", "xtol", "ftol", "gtol", "tol", "initial_simplex", "direc"
_PRECISION_LOSS = 2  # SciPy reports this status at good minima too, so the Newton step decides.
# For each solver: the name of its objective argument, the index of the status in its full output,
# and the statuses that count as converged.
_UNCONSTRAINED = {
    optimize.fmin: ("func", 4, {0}),
    optimize.fmin_powell: ("func", 5, {0}),
    optimize.fmin_bfgs: ("f", 6, {0, _PRECISION_LOSS}),
    optimize.fmin_cg: ("f", 4, {0, _PRECISION_LOSS}),
    optimize.fmin_ncg: ("f", 5, {0, _PRECISION_LOSS}),
}


def _run(solve: Solve, *callbacks: str, **changed: Any) -> Any:
    return solve.run((*callbacks, *_DERIVATIVES, "callback"), _HINTS, **changed)


def _tracked(solve: Solve, result: Any, objective: Any, *problem: Any) -> tuple[Any, ...]:
    """Track a full output, which begins with the minimum and the objective's value there."""
    x, _, value = minimum(solve, objective, result[0], *problem)
    value = solve.attach(result[1], value)
    rest = {f"output {i}": each for i, each in enumerate(result[2:], 2)}
    refuse_fields(solve, rest, np.append(x, value), *rest)
    return x, value, *rest.values()


def _selected(solve: Solve, result: Any) -> Any:
    return result if solve["full_output"] else result[0]


@solver("scipy.optimize", *_UNCONSTRAINED)
def unconstrained(solve: Solve) -> Any:
    name, place, good = _UNCONSTRAINED[solve.func]
    result = _run(solve, name, full_output=True)
    if solve.tapes:
        problem = result[place] in good, solve["x0"], from_pairs(None, np.size(result[0]))
        result = _tracked(solve, result, callback(solve, name), *problem)
    if solve["retall"] and not solve["full_output"]:
        return result[0], result[-1]
    return _selected(solve, result)


@solver("scipy.optimize", optimize.brent, optimize.golden)
def from_a_bracket(solve: Solve) -> Any:
    result = _run(solve, "func", full_output=True)
    if solve.tapes:
        guess = 1.0 if solve["brack"] is None else solve["brack"]
        result = _tracked(solve, result, callback(solve, "func"), True, guess, from_pairs(None, 1))
    return _selected(solve, result)


@solver("scipy.optimize", optimize.fminbound)
def fminbound(solve: Solve) -> Any:
    result, sides = _run(solve, "func", full_output=True), (solve["x1"], solve["x2"])
    if solve.tapes:
        problem = result[2] == 0, sides, from_sides(sides, 1)
        result = _tracked(solve, result, callback(solve, "func"), *problem)
    return _selected(solve, result)


def _objective_of_a_pair(solve: Solve) -> Any:
    """Return the objective of ``fmin_l_bfgs_b`` or ``fmin_tnc``, without the gradient.

    By default, the user's function returns both.
    """
    return callback(solve, "func", first=solve["fprime"] is None and not solve["approx_grad"])


@solver("scipy.optimize", optimize.fmin_l_bfgs_b)
def fmin_l_bfgs_b(solve: Solve) -> Any:
    result = _run(solve, "func", bounds=plain(solve, solve["bounds"]))
    if solve.tapes:
        bounds, info = from_pairs(solve["bounds"], len(result[0])), result[2]
        problem = info["warnflag"] == 0, solve["x0"], bounds
        result = _tracked(solve, result, _objective_of_a_pair(solve), *problem)
        refuse_fields(solve, info, result[0], "grad")
    return result


@solver("scipy.optimize", optimize.fmin_tnc)
def fmin_tnc(solve: Solve) -> Any:
    x, calls, status = _run(solve, "func", bounds=plain(solve, solve["bounds"]))
    if solve.tapes:
        bounds = from_pairs(solve["bounds"], len(x))
        x = minimum(solve, _objective_of_a_pair(solve), x, 0 <= status <= 2, solve["x0"], bounds).x
    return x, calls, status


def _constraints(solve: Solve, given: Any, args: Any, high: float) -> list[Constraint]:
    """Convert one function, a list of them or ``None`` to constraints ``0 <= f(x) <= high``."""
    functions = [given] if callable(given) else given or ()
    return [from_function(solve, f, args, 0.0, high) for f in functions]


@solver("scipy.optimize", optimize.fmin_slsqp)
def fmin_slsqp(solve: Solve) -> Any:
    highs = {"eqcons": 0.0, "f_eqcons": 0.0, "ieqcons": np.inf, "f_ieqcons": np.inf}
    result = _run(solve, "func", *highs, bounds=plain(solve, solve["bounds"]), full_output=True)
    if solve.tapes:
        bounds = from_pairs(solve["bounds"] if len(solve["bounds"]) else None, len(result[0]))
        constraints = [
            each
            for name, high in highs.items()
            for each in _constraints(solve, solve[name], solve.args, high)
        ]
        problem = result[3] == 0, solve["x0"], bounds, constraints
        result = _tracked(solve, result, callback(solve, "func"), *problem)
    return _selected(solve, result)


@solver("scipy.optimize", optimize.fmin_cobyla)
def fmin_cobyla(solve: Solve) -> Any:
    if solve["consargs"] is not None:
        cannot_be_replayed("is given consargs=; put those values into the constraint functions")
    x = _run(solve, "func", "cons", consargs=solve["consargs"])
    if not solve.tapes:
        return x
    args = solve.args if solve["consargs"] is None else solve["consargs"]
    problem = from_pairs(None, len(x)), _constraints(solve, solve["cons"], args, np.inf)
    return minimum(solve, callback(solve, "func"), x, True, solve["x0"], *problem).x
