"""Rules for ``minimize``, ``minimize_scalar`` and the global optimisers."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import optimize

from npgrad.solver_support.callbacks import Solve, solver
from npgrad.solver_support.operation import cannot_be_replayed
from npgrad.vjp_rules.scipy.optimize.by_products import refuse_fields
from npgrad.vjp_rules.scipy.optimize.constraints import (
    constraint_of,
    each_constraint,
    from_pairs,
    from_sides,
    listed,
    plain,
    plain_constraints,
)
from npgrad.vjp_rules.scipy.optimize.implicit import callback, returns_derivative
from npgrad.vjp_rules.scipy.optimize.kkt import minimum

# These methods ignore bounds or constraints, and SciPy only warns if they are given.
_IGNORE_BOUNDS = {"cg", "bfgs", "newton-cg", "dogleg", "trust-ncg", "trust-krylov", "trust-exact"}
_IGNORE_CONSTRAINTS = _IGNORE_BOUNDS | {"nelder-mead", "powell", "l-bfgs-b", "tnc"}


@solver("scipy.optimize", optimize.minimize)
def minimize(solve: Solve) -> Any:
    bounds, constraints = listed(solve["bounds"]), listed(solve["constraints"])
    result = solve.run(
        ("fun", "jac", "hess", "hessp", "callback"),
        hints=("x0", "tol", "options"),
        bounds=plain(solve, bounds),
        constraints=plain_constraints(solve, constraints),
    )
    if not solve.tapes:
        return result
    method = solve["method"].lower() if isinstance(solve["method"], str) else None
    bounds = None if method in _IGNORE_BOUNDS else bounds
    constraints = [] if method in _IGNORE_CONSTRAINTS else each_constraint(constraints)
    result.x, _, value = minimum(
        solve,
        callback(solve, "fun", returns_derivative(solve)),
        result.x,
        # BFGS reports a loss of precision at good minima too, so the Newton step decides.
        result.success or "precision loss" in str(result.message),
        solve["x0"],
        from_pairs(bounds, np.size(result.x)),
        [constraint_of(solve, each) for each in constraints],
    )
    result.fun = solve.attach(result.fun, value)
    change = np.append(result.x, result.fun)
    refuse_fields(solve, result, change, "hess", "hess_inv", "direc", "allvecs", "final_simplex")
    # Without either, the gradient is 0 for all parameters, so its derivative of 0 is right.
    if bounds is not None or constraints:
        refuse_fields(solve, result, change, "jac", "grad", "multipliers", "v", "constr")
    return result


@solver("scipy.optimize", optimize.minimize_scalar)
def minimize_scalar(solve: Solve) -> Any:
    result = solve.run(("fun",), hints=("bracket", "tol", "options"))
    if not solve.tapes:
        return result
    bounds, objective = solve["bounds"], callback(solve, "fun")
    guess = next((given for given in (bounds, solve["bracket"]) if given is not None), 1.0)
    sides = from_sides((None, None) if bounds is None else bounds, 1)
    result.x, _, value = minimum(solve, objective, result.x, result.success, guess, sides)
    result.fun = solve.attach(result.fun, value)
    return result


@solver(
    "scipy.optimize",
    optimize.differential_evolution,
    optimize.direct,
    optimize.dual_annealing,
    optimize.shgo,
)
def global_minimum(solve: Solve) -> Any:
    """Differentiate the local minimum beside the best point that the search has found."""
    cannot_be_replayed("is a global search that may end at a different minimum on each call")
    bounds, given = listed(solve["bounds"]), listed(solve.get("constraints"))
    changed = {"bounds": plain(solve, bounds)}
    if given is not None:
        changed["constraints"] = plain_constraints(solve, given)
    if not callable(workers := solve.get("workers", 1)) and workers != 1:
        # Pass the function unwrapped, since other processes have to unpickle it.
        changed["func"] = solve["func"]
    result = solve.run(("func", "callback", "minimizer_kwargs"), ("x0", "init"), **changed)
    if not solve.tapes:
        return result
    if solve.get("vectorized") or np.any(solve.get("integrality")):
        solve.refuse(
            "vectorized= or integrality=",
            "Run it with the parameters passed through npgrad.stop_gradient, and then pass its "
            "result to scipy.optimize.minimize as the initial guess.",
        )
    constraints = [constraint_of(solve, each) for each in each_constraint(given)]
    sides = from_pairs(bounds, np.size(result.x))
    # A search may use up its budget and still end at a good point, so the Newton step decides.
    result.x, _, value = minimum(
        solve, callback(solve, "func"), result.x, True, result.x, sides, constraints
    )
    result.fun = solve.attach(result.fun, value)
    others = "population", "population_energies", "xl", "funl", "jac", "constr"
    refuse_fields(solve, result, np.append(result.x, result.fun), *others)
    return result
