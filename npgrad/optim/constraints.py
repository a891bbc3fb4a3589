"""Adds the missing derivatives to the constraints of ``minimize``."""

from __future__ import annotations

import copy
from functools import cache
from typing import Any

import numpy as np

from npgrad.optim.derivatives import Bound, Curvature, Function, array_valued
from npgrad.optim.parameters import Layout
from npgrad.optim.sparsity import SparseChoice
from npgrad.transforms.gradients import grad

_UPPER_LIMITS = {"eq": 0.0, "ineq": np.inf}


def completed(
    constraints: Any, layout: Layout, order: int, differentiate: Function, choice: SparseChoice
) -> list[Any]:
    """Return the constraints as functions of the flat vector, with derivatives up to ``order``.

    The user's objects are not changed. ``differentiate`` takes a function and its sparsity pattern,
    and returns an object with the methods ``value`` and ``jacobian``.
    """
    from scipy.optimize import LinearConstraint, NonlinearConstraint

    if isinstance(constraints, dict | LinearConstraint | NonlinearConstraint):
        constraints = [constraints]
    result = []
    for constraint in () if constraints is None else constraints:
        if isinstance(constraint, NonlinearConstraint):
            constraint = _from_object(constraint, (), layout, order, differentiate, choice)
        elif isinstance(constraint, dict) and "fun" in constraint:
            constraint = _from_dict(constraint, layout, order, differentiate, choice)
        result.append(constraint)  # SciPy reports what is malformed.
    return result


def violation(constraints: list[Any], x: Any) -> float:
    """Return the largest amount by which ``x`` violates the constraints from ``completed``."""
    from scipy.optimize import LinearConstraint

    worst = 0.0
    for each in constraints:
        if isinstance(each, dict):
            value = np.asarray(each["fun"](x.copy(), *each.get("args", ())))
            low, high = 0.0, _UPPER_LIMITS[each["type"].lower()]
        else:
            value = each.A @ x if isinstance(each, LinearConstraint) else each.fun(x.copy())
            value, low, high = np.ravel(value), each.lb, each.ub
        worst = max(worst, np.max(np.maximum(low - value, value - high), initial=0))
    return worst


def _from_dict(
    given: dict[str, Any], layout: Layout, order: int, differentiate: Function, choice: SparseChoice
) -> Any:
    from scipy.optimize import NonlinearConstraint

    upper = _UPPER_LIMITS.get(str(given.get("type")).lower())
    if not order or upper is None or given.get("jac") is not None:
        return given | {key: layout.plain(given[key]) for key in ("fun", "jac") if key in given}
    args = given.get("args", ())
    if order == 2:  # A dict has no place for a Hessian.
        as_object = NonlinearConstraint(given["fun"], 0, upper)
        return _from_object(as_object, args, layout, order, differentiate, choice)
    exact = differentiate(Bound(array_valued, given["fun"], layout, args, {}), None)
    return {"type": given["type"], "fun": exact.value, "jac": exact.jacobian}


def _from_object(
    given: Any, args: Any, layout: Layout, order: int, differentiate: Function, choice: SparseChoice
) -> Any:
    from scipy.optimize import BFGS

    result = copy.copy(given)
    result.fun, result.jac, result.hess = map(layout.plain, (given.fun, given.jac, given.hess))
    # "2-point" and BFGS() are SciPy's defaults, so they count as not given.
    if order and given.jac == "2-point":
        f = Bound(array_valued, given.fun, layout, args, {})
        exact = differentiate(f, given.finite_diff_jac_sparsity)
        result.fun, result.jac = exact.value, exact.jacobian
        if order == 2 and type(given.hess) is BFGS:
            result.hess = _hessian(f, choice)
    return result


def _weighted(f: Function, x: Any, multipliers: Any) -> Any:
    return np.sum(multipliers * f(x).ravel())


def _hessian(f: Function, choice: SparseChoice) -> Function:
    """Return SciPy's ``hess(x, multipliers)``, the Hessian of a weighted sum of constraints."""
    from scipy.sparse.linalg import LinearOperator

    gradient = grad(Bound(_weighted, f))
    curvature = Curvature(gradient, choice.jit)
    sparse_hessian = cache(lambda count: choice.hessian(gradient, np.ones(count)))

    def hess(x: Any, multipliers: Any) -> Any:
        if matrix := sparse_hessian(len(multipliers)):
            return matrix(x, multipliers)
        at = np.copy(x), np.copy(multipliers)
        return LinearOperator((len(x),) * 2, lambda v: curvature.product(v, *at), dtype=np.float64)

    return hess
