"""``minimize``, which gives each of SciPy's methods the exact derivatives that it can use."""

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
# SciPy does not approximate the gradient for these methods, so BFGS makes their second run.
_NEED_GRADIENT = _NEED_MATRIX | _NEED_PRODUCTS | {"newton-cg"}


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
    """Minimise a scalar function with SciPy, using exact derivatives.

    This function takes the arguments of ``scipy.optimize.minimize``, runs SciPy's algorithm and
    returns SciPy's result. npgrad computes every derivative that the method uses and that you do
    not pass: the gradient, the Hessian or its products with vectors, and the derivatives of the
    constraints.

    Parameters
    ----------
    fun : callable
        The objective, ``fun(x, *args)``, which returns one real number.
    x0 : array_like, nested containers of arrays, or npgrad.nn.Module
        The initial guess. Besides a vector, it may be an array of several dimensions, a module, or
        nested tuples, lists, dicts and dataclasses of arrays and numbers. The objective, the
        constraints and the callback then receive ``x`` in that structure.
    args : tuple, default ()
        Further arguments for `fun`, `jac`, `hess` and `hessp`.
    method : str or callable, optional
        Any of SciPy's methods. The default is ``'SLSQP'`` with constraints, otherwise
        ``'L-BFGS-B'`` with bounds, and otherwise ``'BFGS'``.
    jac : callable, bool or {'2-point', '3-point', 'cs'}, optional
        Your own gradient, ``jac(x, *args)``, or True if `fun` returns the value and the gradient.
        A string leaves all derivatives to SciPy's numerical scheme of that name, which is the way
        to minimise a function that npgrad cannot differentiate. By default the gradient is exact.
    hess : callable, str or scipy.optimize.HessianUpdateStrategy, optional
        Your own Hessian, ``hess(x, *args)``, or one of SciPy's approximations. By default a method
        that uses the Hessian gets the exact one.
    hessp : callable, optional
        Your own product of the Hessian with a vector, ``hessp(x, v, *args)``.
    bounds : sequence of pairs, scipy.optimize.Bounds or nested containers of pairs, optional
        A pair ``(low, high)`` for each parameter, with None for no bound. The pairs may be
        arranged in the structure of `x0`. One pair then applies to everything below it, and a
        dict may leave entries out.
    constraints : constraint or sequence of constraints, default ()
        SciPy's dicts, ``LinearConstraint`` or ``NonlinearConstraint`` objects. A constraint without
        a Jacobian of its own gets the exact one. So does a ``NonlinearConstraint`` with
        ``jac='2-point'``, since that is its default.
    tol : float, optional
        The tolerance for termination, whose meaning depends on the method.
    callback : callable, optional
        Called after each iteration, as ``callback(x)`` or ``callback(intermediate_result)``.
    options : dict, optional
        The options of the method, such as ``maxiter``.
    jit : bool or None, default None
        Whether to compile the derivatives with `npgrad.jit`. None starts uncompiled and compiles
        once that is expected to save time. True compiles from the first call, and warns if that
        is not possible. False never compiles.
    progress : bool, default False
        Whether to print the elapsed time, the number of calls and the lowest value so far
        to stderr, about once a second and at the end.

    Returns
    -------
    scipy.optimize.OptimizeResult
        SciPy's result, with the solution in ``x`` and the minimum in ``fun``. The solution and the
        gradients have the structure of `x0`. Matrices such as ``hess_inv`` are flat, with one
        column for each number in `x0`.

    Warns
    -----
    GradientWarning
        If finite differences contradict a derivative and lead to a better point, or if an entry of
        a derivative is not finite where the value is.

    See Also
    --------
    least_squares : Minimise a sum of squared residuals.
    npgrad.value_and_grad : Compute the value and the gradient for any other optimiser.

    Notes
    -----
    After the run, npgrad compares its derivatives with finite differences at the first and the
    last point. If they disagree, it repeats the run with finite differences, and if that reaches
    a better point, it warns and returns that result. ``nfev`` counts these calls too.

    Inside a function that is itself being differentiated or compiled, this is exactly SciPy's
    function, with SciPy's finite differences and a flat `x0`.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> def rosenbrock(x):
    ...     return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)
    >>> result = npgrad.optim.minimize(rosenbrock, np.zeros(3))
    >>> print(result.x.round(3))
    [1. 1. 1.]

    The parameters can have names, and the bounds can use those names:

    >>> def cost(p):
    ...     return (p["a"] - 1) ** 2 + (p["b"] - p["a"]) ** 2
    >>> result = npgrad.optim.minimize(cost, {"a": 0.0, "b": 4.0}, bounds={"b": (3, None)})
    >>> print(result.x["a"].round(3), result.x["b"])
    2.0 3.0
    """
    from scipy import optimize

    if context.capture:  # Under a transform, SciPy's own function has the derivative rule.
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
        # Only these methods enforce constraints. The others ignore them.
        kept = complete if name in (None, "slsqp", "trust-constr") else []
        return Outcome(result, result.x, result.fun, partial(violation, kept, result.x))

    def rerun(x: Any, substitutes: list[Any]) -> Outcome:
        changed = functions | {"method": method, "options": options}
        if objective:
            first = substitutes.pop(0)
            changed |= {"fun": status.watch(first.value), "jac": first.gradient, **own_hessians}
            if name in _NEED_GRADIENT:
                kept = {key: item for key, item in (options or {}).items() if key in _BFGS_OPTIONS}
                changed |= {"method": "BFGS", "options": kept, "hess": None, "hessp": None}
        complete = completed(constraints, layout, 1, lambda *_: substitutes.pop(0), choice)
        other = optimize.minimize(**changed, **shared, x0=x, constraints=complete)
        choice.report(other)
        if not objective:
            result.nfev += other.nfev
        return outcome(other, complete)

    first_cost = None
    if objective and objective.first and objective.last:
        first_cost = float(objective.first.value)
        if not np.array_equal(objective.last.x, result.x):  # The last line search has failed.
            objective.sample(result.x)
            _count(result, result, 1)
    step = (options or {}).get("eps", (options or {}).get("finite_diff_rel_step"))
    best = check.best(outcome(result, complete), rerun, _limits(bounds), step, first_cost).result
    _count(best, result, check.calls(objective))
    status.finish()
    return layout.result(best)


def _count(result: Any, first: Any, calls: int) -> None:
    if "nfev" in first:  # A custom method need not count.
        result.nfev = first.nfev + calls


def _was_stopped(result: Any, name: str | None) -> bool:
    """Return whether the callback has ended the run."""
    return result.get("status") == 99 or (name == "trust-constr" and result.status == 3)


def _limits(bounds: Any) -> Limits:
    if bounds is None:
        return Limits()
    if hasattr(bounds, "lb"):
        return Limits(bounds.lb, bounds.ub)
    try:
        low, high = np.array(bounds, np.float64).reshape(-1, 2).T  # None becomes NaN.
    except ValueError:  # Some of the bounds are arrays of one element.
        low, high = np.array([np.hstack(pair) for pair in bounds], np.float64).T
    return Limits(np.where(np.isnan(low), -np.inf, low), np.where(np.isnan(high), np.inf, high))


def _given(layout: Layout, fun: Function, jac: Any, hess: Any, hessp: Any) -> dict[str, Any]:
    """Return the functions that the user has passed, as functions of the flat vector."""
    functions = {"fun": layout.plain(fun), "jac": jac, "hess": layout.plain(hess), "hessp": hessp}
    if type(layout) is Layout:
        return functions
    nested, vector = layout.nested, layout.vector

    def both(x: Any, *args: Any) -> tuple[Any, Any]:
        value, gradient = fun(nested(x), *args)
        return value, vector(gradient, "the gradient")

    if jac is True:
        functions["fun"] = both
    elif callable(jac):
        functions["jac"] = lambda x, *args: vector(jac(nested(x), *args), "the gradient")
    if callable(hessp):
        functions["hessp"] = lambda x, v, *args: vector(hessp(nested(x), nested(v), *args), "hessp")
    return functions


def _own_gradient(f: Function, layout: Layout, args: Any, with_value: bool, x: Any) -> Any:
    result = captured(f, layout.nested(x), *args)
    gradient = layout.vector(result[1] if with_value else result, "the gradient")
    return captured(np.asarray, gradient).ravel()


def _can_record(curvature: Curvature, x0: Any) -> bool:
    """Return whether the user's own gradient can be differentiated at ``x0``.

    A gradient is often written by hand because it calls code that cannot be differentiated.
    """
    try:
        curvature.prepare(np.atleast_1d(x0))
    except Exception:  # noqa: BLE001 - SciPy's own call raises any other error again.
        return False
    return True
