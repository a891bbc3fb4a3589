"""``minimize``: which derivatives each of SciPy's methods needs."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.jacobians import jacobian
from npgrad.optim.constraints import completed
from npgrad.optim.derivatives import (
    Bound,
    Curvature,
    Function,
    Objective,
    captured,
    scalar_valued,
)
from npgrad.optim.parameters import Layout, layout_of
from npgrad.optim.tiers import Tiers
from npgrad.tape import state
from npgrad.transforms import grad

_DERIVATIVE_FREE = {"nelder-mead", "powell", "cobyla", "cobyqa"}
_NEED_MATRIX = {"dogleg", "trust-exact"}
_NEED_PRODUCTS = {"trust-ncg", "trust-krylov"}
_PREFER_PRODUCTS = {"newton-cg", "trust-constr"}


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
) -> Any:
    """``scipy.optimize.minimize``, with exact derivatives for those that are not given.

    ``x0`` may also be a nest of arrays and numbers. The functions then get that structure, and
    the result has it.

    Args:
        jit: Whether to compile the derivatives. By default they are compiled once that pays.
    """
    from scipy import optimize

    if state.capture:  # Inside an objective, SciPy's function has the rule for the minimum.
        given = (fun, x0, args, method, jac, hess, hessp, bounds, constraints, tol, callback)
        return captured(optimize.minimize, *given, options)
    layout = layout_of(x0)
    args = args if isinstance(args, tuple) else (args,)
    name = method.lower() if isinstance(method, str) else None
    exact = name not in _DERIVATIVE_FREE and not isinstance(jac, str)
    has_own_gradient = jac is True or callable(jac)

    functions = _given(layout, fun, jac, hess, hessp)
    if has_own_gradient:
        gradient = Bound(_own_gradient, fun if jac is True else jac, layout, args, jac is True)
    elif exact:
        f = Bound(scalar_valued, fun, layout, args)
        objective, gradient = Objective(f, jit), grad(f)
        functions |= {"fun": objective.value, "jac": objective.gradient}
    if exact and hess is None and hessp is None:
        if name in _NEED_MATRIX:
            matrix = Tiers(jacobian(gradient), jit)
            functions["hess"] = lambda x, *_: matrix(x)
        elif name in _NEED_PRODUCTS | _PREFER_PRODUCTS:
            curvature = Curvature(gradient, jit)
            optional = has_own_gradient and name in _PREFER_PRODUCTS
            if not optional or _can_record(curvature, layout.start):
                functions["hessp"] = lambda x, v, *_: curvature.product(v, x)

    second_order = name == "trust-constr" and (hess is None or callable(hess))
    result = optimize.minimize(
        **functions,
        x0=layout.start,
        args=args,
        method=method,
        bounds=layout.pairs(bounds),
        constraints=completed(constraints, layout, exact * (1 + second_order), jit),
        tol=tol,
        callback=layout.callback(callback),
        options=options,
    )
    return layout.result(result)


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
