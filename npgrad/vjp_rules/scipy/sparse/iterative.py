"""Rules for the iterative solvers of ``scipy.sparse.linalg``. They solve the adjoint system."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from npgrad.autodiff.masked_pass import warn_if_used
from npgrad.core.operands import as_array
from npgrad.core.registry import intercept
from npgrad.core.values import Value
from npgrad.dispatch import Op
from npgrad.numpy_api.rule_support import call_library, needs_derivative, tracked_contents
from npgrad.vjp_rules.scipy.sparse import implicit  # noqa: F401 - it is intercepted here
from npgrad.vjp_rules.scipy.sparse.adjoint import (
    ADJOINT_UNSOLVED,
    HERMITIAN,
    SOLVERS,
    UNSOLVED,
    solve_adjoint,
)
from npgrad.vjp_rules.scipy.sparse.arithmetic import compressed, from_compressed, outer_at
from npgrad.vjp_rules.scipy.sparse.entries import plain_indices
from npgrad.vjp_rules.scipy.sparse.operators import Operator, has_operator
from npgrad.vjp_rules.scipy.sparse.solvers import as_sparse


class _Constant:
    """A ``LinearOperator`` that reads only constants.

    ``given`` serves the user's own call and is then cleared. Later solves use what ``get`` returns,
    which is the operator as it was at that call.
    """

    def __init__(self, given: Any, get: Callable[[], Any]) -> None:
        self.given, self._get = given, get

    def operator(self, parts: Any, transposed: bool) -> Any:
        a = self._get() if self.given is None else self.given
        return a.T if transposed else a


class _Layout(NamedTuple):
    """The shape and the format of a compressed matrix, which are not operands."""

    shape: tuple[int, int]
    by_rows: bool

    def operator(self, parts: Any, transposed: bool) -> Any:
        return from_compressed(parts[0], parts[1], parts[2], self.shape, self.by_rows != transposed)


def _run_iterative(
    values: Any,
    indices: Any,
    indptr: Any,
    b: Any,
    *hints: Any,
    func: Any,
    fixed: Any,
    transposes: int,
    keywords: Any,
) -> tuple[Any, Any]:
    """Run a solver. ``hints`` has the preconditioner's three arrays, then the initial guess."""
    a = fixed[0].operator((values, indices, indptr), transposes % 2)
    keywords = keywords | ({"M": fixed[1].operator(hints, transposes % 2)} if fixed[1] else {})
    if transposes or not np.isfinite(b).all():
        return solve_adjoint(func, a, b, keywords)
    x, info = func(a, b, *hints[3:], **keywords)
    return x, np.intp(info)


def _iterative_vjp(
    g: Any,
    values: Any,
    indices: Any,
    indptr: Any,
    hints: Any,
    out: Any,
    func: Any,
    fixed: Any,
    transposes: int,
    keywords: Any,
    wanted: Any,
) -> Any:
    options = {"func": func, "fixed": fixed, "transposes": transposes + 1, "keywords": keywords}
    gb, info = _iterative(values, indices, indptr, g[0], *hints[:3], **options)
    gb = warn_if_used(gb, out[1] != 0, UNSOLVED)
    gb = warn_if_used(gb, (info != 0) & (out[1] == 0), ADJOINT_UNSOLVED)
    ga = None
    if wanted[0]:
        ga = outer_at(-gb, out[0], indices, indptr, fixed[0].by_rows != transposes % 2)
    return ga, None, None, gb, *[None] * len(hints)


_iterative: Op = Op(
    "iterative_solve",
    _run_iterative,
    label="an iterative solve",
    joint=_iterative_vjp,
    multiple=True,
    host_only=True,
)


def _operands(a: Any) -> tuple[Any, Any]:
    """Return the layout and the three arrays of a matrix, or placeholders for anything else."""
    if a is None or has_operator((a,)):
        return None, (0, 0, 0)
    a = as_sparse(tracked_contents(a))
    *parts, by_rows = compressed(a)
    return _Layout(a.shape, by_rows), parts


def _iterate(
    func: Any, otherwise: Any, /, A: Any, b: Any, x0: Any = None, *, M: Any = None, **keywords: Any
) -> Any:
    """Record a solve with matrices or constant operators as one primitive, which jit can replay.

    Any other solve goes to ``otherwise``, the rule in ``implicit.py``.
    """
    keywords, given = tracked_contents(keywords), {} if M is None else {"M": M}
    system, preconditioner = (Operator(x) if has_operator((x,)) else None for x in (A, M))
    moves = any(x and not x.is_constant() for x in (system, preconditioner))
    has_shift = needs_derivative(keywords.get("shift"))
    if moves or (system and has_shift) or has_operator(tuple(keywords.values())):
        return otherwise(A, b, x0, **given, **keywords)
    if has_shift:
        shift = keywords.pop("shift") * np.ones(len(b))
        A = call_library(
            operator.sub, as_sparse(A), call_library(sparse.diags_array, shift, format="csr")
        )
    (a, parts), (m, hints), b = _operands(A), _operands(M), as_array(tracked_contents(b))
    guess = () if x0 is None or isinstance(x0, str) else (as_array(tracked_contents(x0)),)
    keywords = {name: plain_indices(value) for name, value in keywords.items()}
    if not any(isinstance(x, Value) for x in (*parts, b, *hints, *guess)):
        return func(A, b, x0, **given, **keywords)
    if isinstance(x0, str):
        keywords["x0"] = x0
    dtype = np.result_type((system.plain if system else parts[0]).dtype, b.dtype, np.float32)
    if system:
        a = _Constant(A, system.as_system(dtype, func in HERMITIAN))
    if preconditioner:
        kept = preconditioner.as_preconditioner(dtype)
        m = _Constant(M, lambda: kept)
    options = {"func": func, "fixed": (a, m), "transposes": 0, "keywords": keywords}
    x, info = _iterative(*parts, b.ravel() if b.shape[1:] == (1,) else b, *hints, *guess, **options)
    for each in (a, m):
        if isinstance(each, _Constant):
            each.given = None
    return x, int(info)


for _func in SOLVERS:
    intercept(_func, functools.partial(_iterate, _func), has_operator)
