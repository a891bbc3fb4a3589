"""When the optimisers get sparse matrices: for a pattern that is given, and for a large problem."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.core import forks
from npgrad.core.context import context
from npgrad.errors import GradientWarning, warn
from npgrad.optim.derivatives import Function, Residuals
from npgrad.transforms.linearize import Linearization

# From so many entries on, SciPy's dense factorisations take most of the time.
LARGE_FOR_LEAST_SQUARES, LARGE_FOR_TRUST_CONSTR = 4_000_000, 250_000
MIN_COLUMNS = 500
MAX_DENSITY = 0.1
MAX_DENSE_RESULT = 10_000_000  # Entries. A smaller Jacobian is reported dense, as SciPy's would be.
_TOLERANCE = 1e-4


def _module() -> Any:
    with forks.importing:  # It needs SciPy.
        from npgrad.transforms import sparse_jacobians

    return sparse_jacobians


def with_pattern(f: Function, sparsity: Any, jit: bool | None) -> Residuals:
    """The value of ``f``, and its Jacobian, which the user has said is 0 outside a pattern."""
    from scipy import sparse

    given = sparsity if sparse.issparse(sparsity) else np.atleast_2d(sparsity)
    plan = _module().Plan(sparse.csr_array(given) != 0)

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
        return _module().Entries(plan.pattern, values).whole()

    return Residuals(f, jit, matrix)


def sparse_if_large(
    f: Function, jit: bool | None, large: float, x: Any, *more: Any, symmetric: bool = False
) -> Residuals:
    """The value of ``f``, and its Jacobian: sparse if it has a ``large`` size, and mostly zeros."""
    residuals = Residuals(f, jit)
    if np.ndim(x) != 1 or large and len(x) < MIN_COLUMNS or large == np.inf:
        return residuals
    call = residuals.first_call(x, *more)
    size = np.size(call.outputs[0]) * len(x)
    if size < large:
        return residuals
    from npgrad.sparsity.sets import TooManyEntries

    search = _module().Search
    try:  # The search holds some entries several times.
        found = search(call, symmetric, limit=size if large else np.inf).plan.pattern.nnz
    except TooManyEntries:
        return residuals
    if found <= MAX_DENSITY * size or not large:
        residuals.use(lambda call: search(call, symmetric).jacobian().whole())
    return residuals


def as_reported(matrix: Any) -> Any:
    """A Jacobian that npgrad has chosen to keep sparse, for the result of an optimiser."""
    is_small = np.prod(matrix.shape) <= MAX_DENSE_RESULT
    return matrix.toarray() if is_small and hasattr(matrix, "toarray") else matrix


class SparseChoice:
    """The matrices of one run of ``minimize``. Only trust-constr takes sparse ones."""

    def __init__(self, method: str | None, options: Any, start: Any, jit: bool | None) -> None:
        self._options, self._start, self.jit = options, start, jit
        self._large = LARGE_FOR_TRUST_CONSTR if method == "trust-constr" else np.inf
        given = options or {}
        self._asked = given.get("sparse_jacobian") if method == "trust-constr" else False
        if given.get("factorization_method") in ("QRFactorization", "SVDFactorization"):
            self._asked = False
        self._has_pattern = self._has_chosen = False

    def constraint(self, f: Function, sparsity: Any) -> Residuals:
        """The value and the Jacobian of a constraint, for which a pattern may be given."""
        if sparsity is not None:
            self._has_pattern = True
            return with_pattern(f, sparsity, self.jit)
        large = self._large if self._asked is None else 0 if self._asked else np.inf
        residuals = sparse_if_large(f, self.jit, large, self._start)
        self._has_chosen |= residuals.is_sparse and self._asked is None
        return residuals

    def hessian(self, gradient: Function, *more: Any) -> Function | None:
        """A function that gives the Jacobian of a gradient, if that is large and sparse."""
        found = sparse_if_large(gradient, self.jit, self._large, self._start, *more, symmetric=True)
        return found.jacobian if found.is_sparse else None

    def options(self) -> Any:
        """The method's options. SciPy has to be told to convert the other constraints too."""
        return (
            {**(self._options or {}), "sparse_jacobian": True}
            if self._has_chosen
            else self._options
        )

    def report(self, result: Any) -> None:
        if self._has_chosen and not self._has_pattern:
            result.jac = list(map(as_reported, result.jac))
