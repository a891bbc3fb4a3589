"""``minimize``: which derivatives each of SciPy's methods needs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from npgrad.core.context import context
from npgrad.optim.auto_jit import AutoJit
from npgrad.optim.checking import Check, Outcome
from npgrad.optim.constraints import completed, violation
from npgrad.optim.derivatives import (
    Bound,
    Curvature,
    Function,
    Objective,
    captured,
    scalar_valued,
)
from npgrad.optim.parameters import Layout, layout_of
from npgrad.optim.probing import Limits
from npgrad.optim.progress import Progress
from npgrad.optim.sparsity import SparseChoice
from npgrad.transforms.gradients import grad
from npgrad.transforms.jacobians import jacobian

_DERIVATIVE_FREE = {"nelder-mead", "powell", "cobyla", "cobyqa"}
_NEED_MATRIX = {"dogleg", "trust-exact"}
_NEED_PRODUCTS = {"trust-ncg", "trust-krylov"}
_PREFER_PRODUCTS = {"newton-cg", "trust-constr"}
_BFGS_OPTIONS = {"maxiter", "gtol", "disp", "return_all"}
_NEED_GRADIENT = _NEED_MATRIX | _NEED_PRODUCTS | {"newton-cg"}  # SciPy gives these no differences.


def minimize(
    fun: Function,
    x0: Any,
    args: Any = (),
    method: Any = None,
    jac: Any = None,
    hess: Any = None,
    hessp: Any = None,
    bounds: Any = None,
    constraints: Any = (),
    tol: float | None = None,
    callback: Function | None = None,
    options: dict[str, Any] | None = None,
    *,
    jit: bool | None = None,
    progress: bool = False,
) -> Any:
    """``scipy.optimize.minimize``, with exact derivatives for those that are not given.

    ``x0`` may also be a nest of arrays and numbers. The functions then get that structure, and
    the result has it.

    The derivatives are held against finite differences at the start and at the end. If they
    disagree and differences reach a lower cost, there is a ``GradientWarning``, and the result is
    theirs. ``nfev`` counts these calls too.

    Args:
        jit: Whether to compile the derivatives. By default they are compiled once that pays.
        progress: Whether to print the time, the calls and the lowest cost to stderr each second.
    """
    from scipy import optimize

    if context.capture:  # Inside an objective, SciPy's function has the rule for the minimum.
        given = (fun, x0, args, method, jac, hess, hessp, bounds, constraints, tol, callback)
        return captured(optimize.minimize, *given, options)
    layout = layout_of(x0)
    args = args if isinstance(args, tuple) else (args,)
    constraints = list(constraints) if isinstance(constraints, Iterator) else constraints
    name = method.lower() if isinstance(method, str) else None
    exact = name not in _DERIVATIVE_FREE and not isinstance(jac, str)
    has_own_gradient = jac is True or callable(jac)

    functions = _given(layout, fun, jac, hess, hessp)
    own_hessians = {key: functions[key] for key in ("hess", "hessp")}
    check, objective = Check(), None
    choice = SparseChoice(name, options, layout.start, jit)
    gradient: Callable[..., Any]
    if has_own_gradient:
        gradient = Bound(_own_gradient, fun if jac is True else jac, layout, args, jac is True)
    elif exact:
        f = Bound(scalar_valued, fun, layout, args)
        objective, gradient = check.add(Objective(f, jit), "the objective"), grad(f)
        functions |= {"fun": objective.value, "jac": objective.gradient}
    if exact and hess is None and hessp is None:
        if name in _NEED_MATRIX:
            matrix = AutoJit(jacobian(gradient), jit)
            functions["hess"] = lambda x, *_: matrix(x)
        elif name in _NEED_PRODUCTS | _PREFER_PRODUCTS:
            curvature = Curvature(gradient, jit)
            optional = has_own_gradient and name in _PREFER_PRODUCTS
            if not optional or _can_record(curvature, layout.start):
                if sparse_hessian := choice.hessian(gradient):
                    functions["hess"] = lambda x, *_: sparse_hessian(x)
                else:
                    functions["hessp"] = lambda x, v, *_: curvature.product(v, x)

    def differentiate(f: Function, sparsity: Any) -> Any:
        return check.add(choice.constraint(f, sparsity), "a constraint")

    bounds = layout.pairs(bounds)
    shared = {"args": args, "bounds": bounds, "tol": tol, "callback": layout.callback(callback)}
    second_order = name == "trust-constr" and (hess is None or callable(hess))
    complete = completed(constraints, layout, exact * (1 + second_order), differentiate, choice)
    options = choice.options()
    status = Progress(progress, "value", lambda y: np.sum(y[0] if jac is True else y))
    functions["fun"] = status.watch(functions["fun"])
    result = optimize.minimize(
        **functions, **shared, x0=layout.start, method=method, constraints=complete, options=options
    )
    choice.report(result)
    if not exact or _was_stopped(result, name) or result.get("fun") is None:
        status.finish()
        return layout.result(result)

    def outcome(result: Any, complete: list[Any]) -> Outcome:
        # The other methods ignore constraints.
        kept = complete if name in (None, "slsqp", "trust-constr") else []
        return Outcome(result, result.x, result.fun, partial(violation, kept, result.x))

    def again(x: Any, stand_ins: list[Any]) -> Outcome:
        changed = functions | {"method": method, "options": options}
        if objective:
            first = stand_ins.pop(0)
            changed |= {"fun": status.watch(first.value), "jac": first.gradient, **own_hessians}
            if name in _NEED_GRADIENT:
                kept = {key: item for key, item in (options or {}).items() if key in _BFGS_OPTIONS}
                changed |= {"method": "BFGS", "options": kept, "hess": None, "hessp": None}
        complete = completed(constraints, layout, 1, lambda *_: stand_ins.pop(0), choice)
        other = optimize.minimize(**changed, **shared, x0=x, constraints=complete)
        choice.report(other)
        if not objective:
            result.nfev += other.nfev
        return outcome(other, complete)

    first_cost = None
    if objective and objective.first and objective.last:
        first_cost = float(objective.first.value)
        if not np.array_equal(objective.last.x, result.x):  # A line search has failed.
            objective.sample(result.x)
            _count(result, result, 1)
    step = (options or {}).get("eps", (options or {}).get("finite_diff_rel_step"))
    best = check.best(outcome(result, complete), again, _limits(bounds), step, first_cost).result
    _count(best, result, check.calls(objective))
    status.finish()
    return layout.result(best)


def _count(result: Any, first: Any, calls: int) -> None:
    if "nfev" in first:  # A custom method need not count.
        result.nfev = first.nfev + calls


def _was_stopped(result: Any, name: str | None) -> bool:
    """Whether the callback has ended the run."""
    return result.get("status") == 99 or (name == "trust-constr" and result.status == 3)


def _limits(bounds: Any) -> Limits:
    if bounds is None:
        return Limits()
    if hasattr(bounds, "lb"):
        return Limits(bounds.lb, bounds.ub)
    try:
        low, high = np.array(bounds, np.float64).reshape(-1, 2).T  # None becomes NaN.
    except ValueError:  # Some of them are arrays of one number.
        low, high = np.array([np.hstack(pair) for pair in bounds], np.float64).T
    return Limits(np.where(np.isnan(low), -np.inf, low), np.where(np.isnan(high), np.inf, high))


def _given(layout: Layout, fun: Function, jac: Any, hess: Any, hessp: Any) -> dict[str, Any]:
    """The user's own functions, on vectors."""
    functions = {"fun": layout.plain(fun), "jac": jac, "hess": layout.plain(hess), "hessp": hessp}
    if type(layout) is Layout:
        return functions
    nest, vector = layout.nest, layout.vector

    def both(x: Any, *args: Any) -> tuple[Any, Any]:
        value, gradient = fun(nest(x), *args)
        return value, vector(gradient, "the gradient")

    if jac is True:
        functions["fun"] = both
    elif callable(jac):
        functions["jac"] = lambda x, *args: vector(jac(nest(x), *args), "the gradient")
    if callable(hessp):
        functions["hessp"] = lambda x, v, *args: vector(hessp(nest(x), nest(v), *args), "hessp")
    return functions


def _own_gradient(f: Function, layout: Layout, args: Any, with_value: bool, x: Any) -> Any:
    result = captured(f, layout.nest(x), *args)
    gradient = layout.vector(result[1] if with_value else result, "the gradient")
    return captured(np.asarray, gradient).ravel()


def _can_record(curvature: Curvature, x0: Any) -> bool:
    """A gradient is often written by hand because it calls code that cannot be differentiated."""
    try:
        curvature.prepare(np.atleast_1d(x0))
    except Exception:  # noqa: BLE001 - if it is no refusal, SciPy's own call raises it again.
        return False
    return True
