"""``scipy.sparse.linalg``: linear systems, by the adjoint system."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from npgrad.autodiff.masked_pass import distrust
from npgrad.core.escape_guards import remember
from npgrad.core.operands import as_array
from npgrad.core.registry import register, restrict
from npgrad.core.values import on_host
from npgrad.dispatch import Op
from npgrad.errors import GradientLostError, NonDifferentiableError, warn
from npgrad.numpy_api.define import composite
from npgrad.numpy_api.rule_support import call_library, needs_derivative
from npgrad.vjp_rules.scipy.sparse.arithmetic import compressed, from_compressed, outer_at
from npgrad.vjp_rules.scipy.sparse.entries import (
    Labels,
    converted,
    plain_indices,
    summed,
)

UNSOLVED = "cannot be trusted: the solver did not converge. Raise maxiter, or precondition it."
_ADJOINT_UNSOLVED = (
    "cannot be trusted: the solver did not converge on the adjoint system. Raise maxiter, or "
    "precondition it."
)
_ADJOINT_RTOL = 1e-10  # If the call gave only an absolute tolerance, which suits only its own b.


def as_sparse(a: Any) -> Any:
    if sparse.issparse(a):
        return a
    labels = Labels()
    return labels.fill(sparse.csc_array(labels.of(a)))


def is_matrix(args: tuple[Any, ...]) -> bool:
    """Whether a solver's first argument is a matrix, and not a ``LinearOperator``."""
    return bool(args) and not hasattr(args[0], "matvec")


def _substitute(lu: Any, b: Any, transposed: bool, is_complex: bool) -> Any:
    trans = "T" if transposed else "N"
    if b.dtype.kind == "c" and not is_complex:
        return lu.solve(b.real, trans) + 1j * lu.solve(b.imag, trans)
    return lu.solve(b, trans)


class _Factors:
    """Remembers the last factorisation, which then serves the adjoint system too."""

    def __init__(self, **keywords: Any) -> None:
        self._keywords = keywords
        self._last: tuple[list[Any], Any] | None = None

    def of(self, *parts: Any) -> Any:
        """The factors of the matrix with these compressed columns."""
        last = self._last  # A jit replays with other values, perhaps in another thread.
        if last is None or not all(map(np.array_equal, last[0], parts)):
            values, indices, indptr = copies = [np.array(part) for part in parts]
            matrix = from_compressed(values, indices, indptr, (len(indptr) - 1,) * 2, False)
            last = self._last = copies, linalg.splu(matrix, **self._keywords)
        return last[1]


def _run_direct(
    values: Any, indices: Any, indptr: Any, b: Any, *, factors: Any, by_rows: bool, lenient: bool
) -> Any:
    try:
        lu = factors.of(values, indices, indptr)
    except RuntimeError as error:
        if not lenient or "singular" not in str(error):
            raise
        warn("Matrix is exactly singular", linalg.MatrixRankWarning)
        return np.full(b.shape, np.nan, np.result_type(values, b))
    return _substitute(lu, b, by_rows, values.dtype.kind == "c")


def _direct_vjp(
    g: Any,
    values: Any,
    indices: Any,
    indptr: Any,
    out: Any,
    factors: Any,
    by_rows: Any,
    wanted: Any,
) -> Any:
    gb = _direct(values, indices, indptr, g, factors=factors, by_rows=not by_rows, lenient=True)
    return outer_at(-gb, out, indices, indptr, by_rows) if wanted[0] else None, None, None, gb


_direct: Op = Op(
    "sparse_solve", _run_direct, label="a sparse solve", joint=_direct_vjp, host_only=True
)


def _square(a: Any) -> Any:
    if a.shape != (a.shape[0],) * 2:
        raise ValueError(f"matrix must be square (has shape {a.shape})")
    return summed(a)


@composite(linalg.spsolve)
def spsolve(A: Any, b: Any, permc_spec: str | None = None, use_umfpack: bool = True) -> Any:
    if sparse.issparse(b):
        message = "npgrad differentiates spsolve only for a dense b. Pass b.toarray()."
        raise remember(NonDifferentiableError(message))
    if getattr(A, "format", None) not in ("csc", "csr"):
        warn("spsolve requires A be CSC or CSR matrix format", sparse.SparseEfficiencyWarning)
        A = converted(as_sparse(A), "csc")
    (values, indices, indptr, by_rows), b = compressed(_square(A)), as_array(b)
    if A.shape[0] != b.shape[0]:
        raise ValueError(f"matrix - rhs dimension mismatch ({A.shape} - {b.shape[0]})")
    dtype = np.result_type(values.dtype, b.dtype, np.float32)
    values, b = values.astype(dtype, copy=False), b.astype(dtype, copy=False)
    factors = _Factors(permc_spec=permc_spec)
    x = _direct(values, indices, indptr, b, factors=factors, by_rows=by_rows, lenient=True)
    return x.ravel() if b.shape[1:] == (1,) else x


def _with_trans(solve: Callable[[Any, bool], Any], rhs: Any, trans: str) -> Any:
    if trans not in ("N", "T", "H"):
        raise ValueError("trans must be N, T, or H")
    rhs = as_array(rhs)
    return solve(rhs.conj(), True).conj() if trans == "H" else solve(rhs, trans == "T")


class TrackedLU:
    """Stands for the ``SuperLU`` of a matrix with tracked entries."""

    def __init__(self, a: Any, factors: _Factors) -> None:
        self._parts = [part.copy() for part in compressed(a)[:3]]
        self._factors, self.shape = factors, a.shape
        factors.of(*map(on_host, self._parts))  # A singular matrix raises here.

    def solve(self, rhs: Any, trans: str = "N") -> Any:
        return _with_trans(self._solve, rhs, trans)

    def _solve(self, b: Any, transposed: bool) -> Any:
        return _direct(*self._parts, b, factors=self._factors, by_rows=transposed, lenient=False)

    def __getattr__(self, name: str) -> NoReturn:
        if name not in ("L", "U", "perm_r", "perm_c", "nnz"):
            raise AttributeError(name)
        message = f"npgrad differentiates only the .solve of splu's result, and not its .{name}"
        raise remember(NonDifferentiableError(message))


@composite(linalg.splu)
def splu(
    A: Any,
    permc_spec: str | None = None,
    diag_pivot_thresh: float | None = None,
    relax: int | None = None,
    panel_size: int | None = None,
    options: Any = None,
) -> TrackedLU:
    if getattr(A, "format", None) != "csc":
        warn("splu converted its input to CSC format", sparse.SparseEfficiencyWarning)
    factors = _Factors(
        permc_spec=permc_spec,
        diag_pivot_thresh=diag_pivot_thresh,
        relax=relax,
        panel_size=panel_size,
        options=options,
    )
    return TrackedLU(_square(converted(as_sparse(A), "csc")), factors)


def _run_factored(b: Any, *, lu: Any, transposed: bool) -> Any:
    is_complex = b.dtype.kind == "c" and lu.solve(np.zeros(len(b), np.float32)).dtype.kind == "c"
    return _substitute(lu, b, transposed, is_complex)


_factored: Op = Op(
    "SuperLU.solve",
    _run_factored,
    lambda g, lu, transposed: _factored(g, lu=lu, transposed=not transposed),
    host_only=True,
)


@composite(linalg.SuperLU.solve)
def solve_factored(lu: Any, rhs: Any, trans: str = "N") -> Any:
    return _with_trans(lambda b, transposed: _factored(b, lu=lu, transposed=transposed), rhs, trans)


def _watched(operator: Any) -> Callable[[], Any]:
    """A getter for a ``LinearOperator``, whose closure may change before the adjoint needs it."""
    a = linalg.aslinearoperator(operator)
    probe = np.cos(np.arange(a.shape[1], dtype=np.result_type(a.dtype, np.float32)))
    try:
        before = np.array(a.matvec(probe.copy()))
    except GradientLostError as error:
        error.add_note("Only a matrix can hold tracked values here, and not a LinearOperator.")
        raise

    def get() -> Any:
        change = np.linalg.norm(a.matvec(probe.copy()) - before)
        if not change <= 1e3 * np.finfo(probe.dtype).eps * np.linalg.norm(before):
            raise NonDifferentiableError(
                "a LinearOperator changed after a system was solved with it, and the adjoint "
                "system needs it as it was. Bind what its matvec reads, as in lambda v, k=k: ..."
            )
        return a

    return get


def _operands(a: Any) -> tuple[Any, tuple[Any, Any, Any]]:
    """An operator as what is fixed about it and its arrays, which a ``LinearOperator`` lacks."""
    if a is None or hasattr(a, "matvec"):
        return a, (0, 0, 0)
    a = as_sparse(a)
    *parts, by_rows = compressed(a)
    return (a.shape, by_rows), (parts[0], parts[1], parts[2])


def _operator(fixed: Any, parts: Any, transposed: bool, is_hermitian: bool) -> Any:
    if type(fixed) is tuple:
        shape, by_rows = fixed
        return from_compressed(parts[0], parts[1], parts[2], shape, by_rows != transposed)
    if fixed is None or not transposed:
        return fixed
    a = linalg.aslinearoperator(fixed)
    if is_hermitian:  # Such an operator need not have an rmatvec.
        return linalg.LinearOperator(a.shape, lambda x: a.matvec(x.conj()).conj(), dtype=a.dtype)
    return a.T


def _can_transpose(m: Any) -> bool:
    try:
        m @ np.zeros(m.shape[1], m.dtype)
    except NotImplementedError:
        return False
    return True


def _run_iterative(
    values: Any,
    indices: Any,
    indptr: Any,
    b: Any,
    *hints: Any,
    solver: Any,
    fixed: Any,
    transposed: bool,
    keywords: Any,
) -> tuple[Any, Any]:
    """``hints`` are the preconditioner's three arrays, and then the first guess if there is one."""
    system = fixed[0] if type(fixed[0]) is tuple else fixed[0]()
    a = _operator(system, (values, indices, indptr), transposed, solver is linalg.cg)
    m = _operator(fixed[1], hints[:3], transposed, solver is linalg.cg)
    if transposed and m is not None and not _can_transpose(m):
        m = fixed[1]  # Any preconditioner leads to the same solution.
    if not np.isfinite(b).all():
        return np.full(b.shape, np.nan, np.result_type(a.dtype, b)), np.intp(-1)
    # Some solvers test for a breakdown on an absolute scale, and a cotangent may be tiny.
    is_adjoint = keywords.get("atol") is None
    size = (np.linalg.norm(b) or 1) if is_adjoint else 1
    keywords = {**keywords, "atol": keywords["atol"] or 0.0} | ({} if m is None else {"M": m})
    if solver is linalg.minres:  # It has no absolute tolerance.
        del keywords["atol"]
    x, info = solver(a, b / size, *hints[3:], **keywords)
    if info < 0 and is_adjoint:
        # BiCG and its kin often break down on a unit vector, which is how a Jacobian's row starts.
        x, info = linalg.gmres(a, b / size, rtol=keywords["rtol"], M=m)
    return x * size, np.intp(info)


def _iterative_vjp(
    g: Any,
    values: Any,
    indices: Any,
    indptr: Any,
    hints: Any,
    out: Any,
    solver: Any,
    fixed: Any,
    transposed: bool,
    keywords: Any,
    wanted: Any,
) -> Any:
    keywords = {**keywords, "atol": None, "callback": None}
    for name in ("x0", "outer_v", "CU"):  # These are about the solution of the original system.
        keywords.pop(name, None)
    keywords["rtol"] = keywords.get("rtol", 1e-5) or _ADJOINT_RTOL
    options = {"solver": solver, "fixed": fixed, "transposed": not transposed, "keywords": keywords}
    gb, info = _iterative(values, indices, indptr, g[0], *hints[:3], **options)
    gb = distrust(gb, out[1] != 0, UNSOLVED)
    gb = distrust(gb, (info != 0) & (out[1] == 0), _ADJOINT_UNSOLVED)
    ga = outer_at(-gb, out[0], indices, indptr, fixed[0][1] != transposed) if wanted[0] else None
    return ga, None, None, gb, *[None] * len(hints)


_iterative: Op = Op(
    "iterative_solve",
    _run_iterative,
    label="an iterative solve",
    joint=_iterative_vjp,
    multiple=True,
    host_only=True,
)


def _iterate(
    solver: Any, A: Any, b: Any, x0: Any = None, *, M: Any = None, atol: Any = 0.0, **keywords: Any
) -> tuple[Any, int]:
    if needs_derivative(keywords.get("shift")):
        shift = call_library(
            sparse.diags_array, keywords.pop("shift") * np.ones(len(b)), format="csr"
        )
        A = call_library(operator.sub, as_sparse(A), shift)
    (a, parts), (m, hints), b = _operands(A), _operands(M), as_array(b)
    a = a if type(a) is tuple else _watched(a)
    guess = () if x0 is None or isinstance(x0, str) else (as_array(x0),)
    if isinstance(x0, str):
        keywords["x0"] = x0
    b = b.ravel() if b.shape[1:] == (1,) else b
    keywords = {name: plain_indices(value) for name, value in {**keywords, "atol": atol}.items()}
    options = {"solver": solver, "fixed": (a, m), "transposed": False, "keywords": keywords}
    x, info = _iterative(*parts, b, *hints, *guess, **options)
    return x, int(info)


for _solver in (linalg.cg, linalg.bicgstab, linalg.gmres):
    register(_solver, "composite", functools.partial(_iterate, _solver))
# The slope of the iterations is wrong where they end early, as for a b with a symmetry. They are
# followed only for a LinearOperator, which may hold tracked values.
for _name in ("bicg", "cgs", "qmr", "tfqmr", "minres", "lgmres", "gcrotmk"):
    _solver = getattr(linalg, _name)
    register(_solver, "composite", functools.partial(_iterate, _solver))
    restrict(_solver, is_matrix)
