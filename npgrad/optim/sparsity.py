"""Decides when SciPy gets sparse matrices: if a pattern is given, or the problem is large."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.core import forks
from npgrad.core.context import context
from npgrad.errors import GradientWarning, warn
from npgrad.optim.derivatives import Function, Residuals
from npgrad.transforms.jacobians import matrix_of
from npgrad.transforms.linearize import Linearization

# With this many entries or more, SciPy's dense factorisations take most of the time.
LARGE_FOR_LEAST_SQUARES, LARGE_FOR_TRUST_CONSTR = 4_000_000, 250_000
MIN_COLUMNS = 500
MAX_DENSITY = 0.1
MAX_DENSE_RESULT = 10_000_000  # Entries. A smaller Jacobian is reported dense, as SciPy's would be.
MAX_DENSE_WORK = 5000**3  # A dense factorisation with more multiplications is too slow.
_TOLERANCE = 1e-4  # For the check that a given pattern leaves out no entry.
_LSMR_FAILURES = 3, 6, 7  # The codes for an ill-conditioned matrix, and for too many iterations.


def _jacobians() -> Any:
    with forks.importing:  # Imported late, since the module needs SciPy.
        from npgrad.transforms import sparse_jacobians

    return sparse_jacobians


def with_pattern(f: Function, sparsity: Any, jit: bool | None) -> Residuals:
    """Return ``f`` with a sparse Jacobian, which the user says is 0 outside ``sparsity``."""
    from scipy import sparse

    given = sparsity if sparse.issparse(sparsity) else np.atleast_2d(sparsity)
    plan = _jacobians().SparsePlan(sparse.csr_array(given) != 0)

    def matrix(call: Linearization) -> Any:
        shape = np.size(call.outputs[0]), np.size(call.inputs[0])
        for length, expected, name in zip(
            shape, plan.pattern.shape, ("rows", "columns"), strict=True
        ):
            if length != expected:
                raise ValueError(
                    f"the sparsity pattern has shape {plan.pattern.shape}, but the Jacobian has "
                    f"{length} {name}"
                )
        values = plan.entries(call)
        wrong, line = plan.misses(call, values, _TOLERANCE)
        if np.any(wrong):
            if context.trace is not None:
                context.trace.discard()
            warn(
                f"{line} {int(np.argmax(wrong))} of the Jacobian has an entry that the sparsity "
                "pattern leaves out, so the Jacobian is wrong. Add the entry to the pattern.",
                GradientWarning,
            )
        return _jacobians().as_matrix(plan.pattern, values)

    return Residuals(f, jit, matrix)


def _sparse_matrix(call: Linearization, symmetric: bool = False, limit: float = np.inf) -> Any:
    return _jacobians().as_matrix(*_jacobians().sparse_jacobian(call, symmetric, limit))


def _sparse_hessian(call: Linearization) -> Any:
    return _sparse_matrix(call, symmetric=True)


def _if_large_and_sparse(
    call: Linearization, min_entries: int, symmetric: bool = False
) -> tuple[Any, str]:
    """Return the Jacobian as a sparse matrix if it is large and mostly zeros, or else ``None``.

    The second result names the operation that makes it dense, if one does.
    """
    from npgrad.sparsity.sets import TooManyEntries

    size = np.size(call.outputs[0]) * np.size(call.inputs[0])
    if size < min_entries:
        return None, ""
    try:  # Intermediate results repeat entries, so the limit exceeds the final count.
        matrix = _sparse_matrix(call, symmetric, limit=2 * MAX_DENSITY * size)
    except TooManyEntries as error:
        return None, error.culprit
    return matrix if matrix.nnz <= MAX_DENSITY * size else None, ""


def _is_slow_if_dense(rows: int, columns: int) -> bool:
    return rows * columns * min(rows, columns) > MAX_DENSE_WORK


def _warn_if_slow(rows: int, columns: int, culprit: str) -> None:
    if _is_slow_if_dense(rows, columns):
        warn(
            f"this Jacobian of {rows:,} x {columns:,} entries is dense"
            f"{culprit and ', because of ' + culprit}. It takes {8e-9 * rows * columns:,.1f} GB, "
            "and each step of least_squares may take minutes. If many residuals use one sum over "
            "the parameters, make that sum a parameter of its own. Otherwise pass the sum of "
            "squares to minimize with method='L-BFGS-B'.",
            RuntimeWarning,
        )


def _has_many_columns(start: Any) -> bool:
    return np.ndim(start) == 1 and len(start) >= MIN_COLUMNS


def for_least_squares(f: Function, options: dict[str, Any], jit: bool | None) -> Residuals:
    """Return ``f`` with the dense or sparse Jacobian that suits the options of ``least_squares``.

    This may set ``options["tr_options"]``.
    """
    if options.get("jac_sparsity") is not None:
        return with_pattern(f, options["jac_sparsity"], jit)
    solver = options.get("tr_solver")
    if options.get("method") == "lm" or solver == "exact" or not _has_many_columns(options["x0"]):
        return Residuals(f, jit)
    # SciPy solves for each step of a sparse problem by LSMR, by default far less exactly.
    settings = {"atol": 1e-10, "btol": 1e-10, "maxiter": min(3 * len(options["x0"]), 20_000)}
    if solver is None:
        options["tr_options"] = settings | (options.get("tr_options") or {})

    def choose(call: Linearization, value: Any) -> Function | None:
        if not np.isfinite(value).all():  # SciPy is about to raise.
            return None
        matrix, culprit = _if_large_and_sparse(call, LARGE_FOR_LEAST_SQUARES)
        if matrix is None:
            _warn_if_slow(np.size(value), len(options["x0"]), culprit)
            return None
        if solver is None and not _lsmr_converges(matrix, value, options.get("x_scale"), settings):
            if not _is_slow_if_dense(*matrix.shape):
                return None
            warn(
                "this Jacobian is too large to be dense, and so ill-conditioned that SciPy's "
                "sparse solver does not converge on it. The fit may be slow, or stop early. Scale "
                "the residuals and the parameters, or take Newton steps with "
                "npgrad.jacobian(f, sparse=True) and spsolve.",
                RuntimeWarning,
            )
        return _sparse_matrix

    return Residuals(f, jit, choose=choose)


def _lsmr_converges(matrix: Any, value: Any, x_scale: Any, settings: dict[str, Any]) -> bool:
    """Return whether LSMR finds the first Gauss-Newton step, in SciPy's scaled variables."""
    from scipy.sparse import linalg

    matrix.data[~np.isfinite(matrix.data)] = 0
    if isinstance(x_scale, str):
        norms = linalg.norm(matrix, axis=0)
        x_scale = 1 / np.where(norms > 0, norms, 1)
    scaled = matrix if x_scale is None else (matrix * np.asarray(x_scale)).tocsr()
    return linalg.lsmr(scaled, np.ravel(value), **settings)[1] not in _LSMR_FAILURES


def as_reported(matrix: Any) -> Any:
    """Return a Jacobian for an optimiser's result: dense, as SciPy's would be, unless huge."""
    is_small = np.prod(matrix.shape) <= MAX_DENSE_RESULT
    return matrix.toarray() if is_small and hasattr(matrix, "toarray") else matrix


class SparseChoice:
    """The choice of dense or sparse matrices for ``minimize``. Only trust-constr takes sparse."""

    def __init__(self, method: str | None, options: Any, start: Any, jit: bool | None) -> None:
        self._options, self._start, self.jit = options, start, jit
        self._may_choose = method == "trust-constr" and _has_many_columns(start)
        given = options or {}
        self._asked = given.get("sparse_jacobian") if method == "trust-constr" else False
        if given.get("factorization_method") in ("QRFactorization", "SVDFactorization"):
            self._asked = False
        self._has_pattern = self._has_chosen = False

    def constraint(self, f: Function, sparsity: Any) -> Residuals:
        """Return a constraint with its Jacobian. ``sparsity`` is the user's pattern, or None."""
        if sparsity is not None:
            self._has_pattern = True
            return with_pattern(f, sparsity, self.jit)
        if self._asked is not None or not self._may_choose:
            return Residuals(f, self.jit, _sparse_matrix if self._asked else matrix_of)
        residuals = self._sparse_if_large(f, symmetric=False)
        self._has_chosen |= residuals.is_sparse
        return residuals

    def hessian(self, gradient: Function, *more: Any) -> Function | None:
        """Return a function that gives the Jacobian of a gradient, if that is large and sparse."""
        if not self._may_choose:
            return None
        found = self._sparse_if_large(gradient, *more, symmetric=True)
        return found.jacobian if found.is_sparse else None

    def _sparse_if_large(self, f: Function, *more: Any, symmetric: bool) -> Residuals:
        def choose(call: Linearization, value: Any) -> Function | None:
            if _if_large_and_sparse(call, LARGE_FOR_TRUST_CONSTR, symmetric)[0] is None:
                return None
            return _sparse_hessian if symmetric else _sparse_matrix

        residuals = Residuals(f, self.jit, choose=choose)
        residuals.value(self._start, *more)  # SciPy has to be told the choice before it starts.
        return residuals

    def options(self) -> Any:
        """Return the method's options, which make all Jacobians sparse if one of them is."""
        return (
            {**(self._options or {}), "sparse_jacobian": True}
            if self._has_chosen
            else self._options
        )

    def report(self, result: Any) -> None:
        """Make small Jacobians in the result dense, if only npgrad chose to keep them sparse."""
        if self._has_chosen and not self._has_pattern:
            result.jac = list(map(as_reported, result.jac))
