"""Rules for ``lsqr`` and ``lsmr``, which differentiate the normal equations.

Differentiating the iterations themselves is wrong where they end early, as for a symmetric ``b``.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from npgrad.autodiff.masked_pass import warn_if_used
from npgrad.core.operands import as_array
from npgrad.core.registry import intercept
from npgrad.dispatch import Op
from npgrad.numpy_api.define import refusal
from npgrad.numpy_api.rule_support import call_library, tracked_contents
from npgrad.solver_support.callbacks import Solve, solver
from npgrad.vjp_rules.scipy._modelled import arguments_of, exactly, value_of
from npgrad.vjp_rules.scipy.sparse.adjoint import UNSOLVED
from npgrad.vjp_rules.scipy.sparse.arithmetic import compressed, from_compressed
from npgrad.vjp_rules.scipy.sparse.operators import Operator, has_operator
from npgrad.vjp_rules.scipy.sparse.solvers import as_sparse

_RTOL = 1e-10
_CONVERGED = (0, 1, 2, 4, 5)  # The values of istop that mean convergence.

_solution = Op(
    "iterative_lstsq",
    lambda x, converged: x,
    lambda g, converged: warn_if_used(g, ~converged, UNSOLVED),
    None,
    label="an iterative least-squares solve",
)
_estimate = Op(
    "lsqr_estimate",
    lambda value, x: value,
    None,
    refusal(
        "among the results of scipy.sparse.linalg.lsqr and lsmr, only the solution and the norms "
        "of the solution and the residual can be differentiated. Pass the other results through "
        "npgrad.stop_gradient."
    ),
    label="an estimate of lsqr or lsmr",
)


def _as_arrays(results: tuple[Any, ...]) -> tuple[Any, ...]:
    x, stop, steps, *rest = results
    return x, np.intp(stop), np.intp(steps), *[np.multiply(part, 1.0) for part in rest]


def _run(func: Any, parts: Any, shape: Any, by_rows: bool, given: Any) -> tuple[Any, ...]:
    return _as_arrays(func(from_compressed(parts[0], parts[1], parts[2], shape, by_rows), **given))


def _product(a: Any, b: Any) -> Any:
    return tracked_contents(call_library(operator.matmul, a, b))


def _normal_matrix(left: Any, right: Any, damp: Any, dtype: Any) -> Any:
    """Return ``left @ right``, with ``damp**2`` added to its diagonal."""
    size = left.shape[0]
    if sparse.issparse(left):
        ridge = call_library(sparse.diags_array, damp * damp * np.ones(size), format="csr")
        return call_library(operator.add, _product(left, right), ridge)

    def matvec(v: Any) -> Any:
        return _product(left, _product(right, v)) + damp * damp * v

    return linalg.LinearOperator((size, size), matvec, dtype=dtype)


def _damped_solution(a: Any, b: Any, damp: Any) -> Any:
    """Return the ``x`` of least norm that minimises ``|a x - b|^2 + damp^2 |x|^2``."""
    if sparse.issparse(a):
        adjoint = call_library(call_library(a.transpose).conjugate)
    else:
        adjoint = call_library(a.adjoint)
    tall = a.shape[0] >= a.shape[1]
    left, right = (adjoint, a) if tall else (a, adjoint)
    normal = _normal_matrix(left, right, damp, b.dtype)
    y, _ = call_library(linalg.cg, normal, _product(adjoint, b) if tall else b, rtol=_RTOL)
    return y if tall else _product(adjoint, y)


def _tracked(func: Any, results: Any, a: Any, b: Any, damp: Any, x0: Any) -> tuple[Any, ...]:
    """Attach derivatives to SciPy's ``results``."""
    x, stop, steps, *rest = results
    b, start = as_array(b).reshape(-1), np.zeros(a.shape[1]) if x0 is None else as_array(x0)
    model = start + _damped_solution(a, b - _product(a, start), damp)
    # A small problem often reaches the iteration limit just as it is solved.
    arrived = np.max(np.abs(x - model)) <= 1e-6 * np.max(np.abs(x))
    x = _solution(exactly(x, model), np.isin(stop, _CONVERGED) | arrived)
    residual, moved = b - _product(a, x), x - start
    damped = np.linalg.norm(np.concatenate([residual, damp * moved]))
    if func is linalg.lsqr:
        norms = {0: np.linalg.norm(residual), 1: damped, 5: np.linalg.norm(moved)}
    else:
        norms = {0: damped, 4: np.linalg.norm(x)}
    rest = [exactly(y, norms[i]) if i in norms else _estimate(y, x) for i, y in enumerate(rest)]
    return x, int(stop), steps, *rest


def _least_squares(func: Any, with_operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = arguments_of(func, args, kwargs)
    if has_operator((given["A"],)):
        return with_operator(*args, **kwargs)
    a = as_sparse(given.pop("A"))
    *parts, by_rows = compressed(a)
    results = value_of(_run, multiple=True)(func, parts, a.shape, by_rows, given)
    return _tracked(func, results, a, given["b"], given["damp"], given["x0"])


@solver("scipy.sparse.linalg", linalg.lsqr, linalg.lsmr)
def _with_operator(solve: Solve) -> tuple[Any, ...]:
    a = Operator(solve["A"])
    results = solve.run((), A=a.plain)
    solve.constant(a(results[0]))  # The solver may have ended before its first product.
    if not solve.tapes:
        return results
    rest = tracked_contents((solve["b"], solve["damp"], solve["x0"]))
    return _tracked(solve.func, _as_arrays(results), a.given, *rest)


for _func in (linalg.lsqr, linalg.lsmr):
    intercept(_func, functools.partial(_least_squares, _func), has_operator)
