"""``lsqr`` and ``lsmr``, by the normal equations.

The slope of their iterations is wrong where they end early, as for a ``b`` with a symmetry.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from npgrad.autodiff.masked_pass import distrust
from npgrad.core.operands import as_array
from npgrad.core.registry import register, restrict
from npgrad.dispatch import Op
from npgrad.numpy_api.define import refusal
from npgrad.numpy_api.rule_support import call_library
from npgrad.vjp_rules.scipy._modelled import arguments_of, exactly, value_of
from npgrad.vjp_rules.scipy.sparse.arithmetic import compressed, from_compressed
from npgrad.vjp_rules.scipy.sparse.solvers import UNSOLVED, as_sparse, is_matrix

_RTOL = 1e-10
_CONVERGED = (0, 1, 2, 4, 5)  # The values of istop that say so.

_solution = Op(
    "iterative_lstsq",
    lambda x, converged: x,
    lambda g, converged: distrust(g, ~converged, UNSOLVED),
    None,
    label="an iterative least-squares solve",
)
_estimate = Op(
    "lsqr_estimate",
    lambda value, x: value,
    None,
    refusal(
        "of the results of lsqr and lsmr, only the solution, its norm and that of its residual can "
        "be differentiated. Pass the others through npgrad.stop_gradient."
    ),
    label="an estimate of lsqr or lsmr",
)


def _run(solver: Any, parts: Any, shape: Any, by_rows: bool, given: Any) -> tuple[Any, ...]:
    a = from_compressed(parts[0], parts[1], parts[2], shape, by_rows)
    x, stop, steps, *rest = solver(a, **given)
    return x, np.intp(stop), np.intp(steps), *[np.multiply(part, 1.0) for part in rest]


def _product(a: Any, b: Any) -> Any:
    return call_library(operator.matmul, a, b)


def _damped_solution(a: Any, b: Any, damp: Any) -> Any:
    """The shortest ``x`` that minimises ``|a x - b|^2 + damp^2 |x|^2``."""
    adjoint = call_library(call_library(a.transpose).conjugate)
    tall = a.shape[0] >= a.shape[1]
    gram = _product(adjoint, a) if tall else _product(a, adjoint)
    ridge = call_library(sparse.diags_array, damp * damp * np.ones(min(a.shape)), format="csr")
    normal = call_library(operator.add, gram, ridge)
    y, _ = call_library(linalg.cg, normal, _product(adjoint, b) if tall else b, rtol=_RTOL)
    return y if tall else _product(adjoint, y)


def _least_squares(solver: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    given = arguments_of(solver, args, kwargs)
    a = as_sparse(given.pop("A"))
    *parts, by_rows = compressed(a)
    x, stop, steps, *rest = value_of(_run, multiple=True)(solver, parts, a.shape, by_rows, given)
    b, damp = as_array(given["b"]).reshape(-1), given["damp"]
    start = np.zeros(a.shape[1]) if given["x0"] is None else as_array(given["x0"])
    model = start + _damped_solution(a, b - _product(a, start), damp)
    # A small problem often meets the limit on the iterations just as it is solved.
    arrived = np.max(np.abs(x - model)) <= 1e-6 * np.max(np.abs(x))
    x = _solution(exactly(x, model), np.isin(stop, _CONVERGED) | arrived)
    residual, moved = b - _product(a, x), x - start
    damped = np.linalg.norm(np.concatenate([residual, damp * moved]))
    if solver is linalg.lsqr:
        norms = {0: np.linalg.norm(residual), 1: damped, 5: np.linalg.norm(moved)}
    else:
        norms = {0: damped, 4: np.linalg.norm(x)}
    rest = [exactly(y, norms[i]) if i in norms else _estimate(y, x) for i, y in enumerate(rest)]
    return x, int(stop), steps, *rest


for _solver in (linalg.lsqr, linalg.lsmr):
    register(_solver, "composite", functools.partial(_least_squares, _solver))
    restrict(_solver, is_matrix)
