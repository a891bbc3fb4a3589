"""Rules for eigenvalues, singular values and what uses them, built on those of ``np.linalg``."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import linalg

from npgrad.autodiff.masked_pass import warn_if_used
from npgrad.core.escape_guards import remember
from npgrad.core.operands import as_array
from npgrad.core.structures import Elementwise
from npgrad.dispatch import Op
from npgrad.errors import NonDifferentiableError
from npgrad.memory.indexing import read
from npgrad.numpy_api.define import composite, constant_call, reject_keywords
from npgrad.vjp_rules.linalg.degeneracy import resolution
from npgrad.vjp_rules.linalg.eigen import eigh_vjp
from npgrad.vjp_rules.linalg.matrices import adjoint, epsilon
from npgrad.vjp_rules.linalg.singular import singular_values_vjp, svd_vjp
from npgrad.vjp_rules.scipy._modelled import refused
from npgrad.vjp_rules.scipy.linalg.factors import cholesky
from npgrad.vjp_rules.scipy.linalg.solvers import substitute
from npgrad.vjp_rules.scipy.linalg.tools import hermitian, stacked, with_value

_eigh = Op(
    "scipy.linalg.eigh",
    lambda a, *, lower, keywords: linalg.eigh(a, lower=lower, **keywords),
    lambda g, out, lower: eigh_vjp(g, out, "L" if lower else "U", True),
    multiple=True,
    host_only=True,
)
_eigh_value = constant_call(linalg.eigh, multiple=lambda *a, eigvals_only, **k: not eigvals_only)


def _all_pairs(a: Any, b: Any, lower: bool, kind: int, values_only: bool) -> tuple[Any, Any]:
    """Return all Hermitian eigenpairs, reducing a generalised problem as LAPACK does."""
    if b is not None:
        a, factor = hermitian(a, lower), cholesky(hermitian(b, lower), True, check_finite=False)
        if kind == 1:
            a = substitute(factor, adjoint(substitute(factor, a, True)), True)
        else:
            a = adjoint(factor) @ a @ factor
    if values_only:
        return np.linalg.eigvalsh(a, "L" if lower else "U"), None
    w, v = np.linalg.eigh(a, "L" if lower else "U")
    if b is None:
        return w, v
    return w, factor @ v if kind == 3 else substitute(factor.conj(), v, True, transposed=True)


def _part_of(whole: tuple[Any, Any], value: Any, start: int | None) -> Any:
    """Give SciPy's eigenpairs ``value`` the derivatives of the matching pairs in ``whole``."""
    all_w, all_v = whole
    w, v = (value, None) if all_v is None else value
    if start is None:
        start = int(np.sum(all_w < w[0] - 8 * resolution(all_w, len(all_w)))) if len(w) else 0
    part = slice(start, start + len(w))
    w = with_value(all_w[part], w)
    if v is None:
        return w
    flipped = np.sum(all_v[:, part].conj() * v, axis=0).real < 0
    return w, with_value(np.where(flipped, -all_v[:, part], all_v[:, part]), v)


@composite(linalg.eigh)
@stacked(2, 2)
def eigh(
    a: Any,
    b: Any = None,
    *,
    lower: bool = True,
    eigvals_only: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    subset_by_index: Any = None,
    subset_by_value: Any = None,
    **keywords: Any,
) -> Any:
    if b is None and subset_by_index is None and subset_by_value is None and not eigvals_only:
        return _eigh(a, lower=bool(lower), keywords=keywords)
    keywords |= {"subset_by_index": subset_by_index, "subset_by_value": subset_by_value}
    value = _eigh_value(a, b, lower=lower, eigvals_only=eigvals_only, **keywords)
    start = 0 if subset_by_index is None else int(subset_by_index[0])
    whole = _all_pairs(a, b, lower, keywords.get("type", 1), eigvals_only)
    return _part_of(whole, value, start if subset_by_value is None else None)


@composite(linalg.eigvalsh)
def eigvalsh(a: Any, b: Any = None, **keywords: Any) -> Any:
    return eigh(a, b, eigvals_only=True, **keywords)


_tridiagonal_value = constant_call(
    linalg.eigh_tridiagonal, multiple=lambda d, e, eigvals_only, *a, **k: not eigvals_only
)


@composite(linalg.eigh_tridiagonal)
@stacked(1, 1)
def eigh_tridiagonal(d: Any, e: Any, eigvals_only: bool = False, *args: Any, **kwargs: Any) -> Any:
    value = _tridiagonal_value(d, e, eigvals_only, *args, **kwargs)
    whole = _all_pairs(np.diag(d) + np.diag(e, -1), None, True, 1, eigvals_only)
    return _part_of(whole, value, None)


def _assignment(some: Any, every: Any) -> Any:
    from scipy.optimize import linear_sum_assignment  # Slow to import, and seldom needed.

    return linear_sum_assignment(abs(some[:, None] - every))[1]


# Finds the index of each of some eigenvalues among all of them. Equal ones get distinct indices.
matching = constant_call(_assignment)
_phases = constant_call(lambda value, model: np.sign(np.sum(model.conj() * value, axis=0)))


def aligned(value: Any, model: Any) -> Any:
    """Give SciPy's eigenvectors the derivatives of ``model``, which may differ in sign or phase."""
    model = model * _phases(value, model)
    return with_value(model if np.iscomplexobj(value) else model.real, value)


_ANY_PHASE = (
    "is unreliable: a complex eigenvector of a generalised problem has no fixed phase. "
    "Write eig(solve(b, a)) instead of eig(a, b)."
)
_unfixed = Op(
    "unfixed_eigenvectors",
    lambda v, where: v.copy(),
    lambda g, where: warn_if_used(g, where, _ANY_PHASE),
    None,
    structure=Elementwise(),
    label="scipy.linalg.eig",
    linear=True,
    host_only=True,
)


def _run_eig(*args: Any) -> tuple[Any, ...]:
    found = linalg.eig(*args)
    return found if isinstance(found, tuple) else (found,)


_eig_value = constant_call(_run_eig, multiple=True)


def _general_eig(a: Any, b: Any, left: bool, right: bool) -> Any:
    """Differentiate ``eig`` with ``b`` or with left eigenvectors, by way of standard problems.

    The left eigenvectors are the right eigenvectors of the conjugate transpose.
    """
    w, *vectors = _eig_value(a, b, left, right)
    if not np.all(np.isfinite(w)):
        raise refused(
            "scipy.linalg.eig cannot be differentiated with a singular b, which gives eigenvalues "
            "that are not finite. If a is invertible, use the reciprocals of the eigenvalues of "
            "eig(b, a)."
        )

    def standard(side: Any) -> Any:
        return side(a) if b is None else np.linalg.solve(side(b), side(a))

    every = np.linalg.eigvals(standard(as_array))
    results = [with_value(read(every, matching(w, every)).astype(w.dtype), w)]
    sides = [(adjoint, w.conj())] * bool(left) + [(as_array, w)] * bool(right)
    for value, (side, wanted) in zip(vectors, sides, strict=True):
        every, model = np.linalg.eig(standard(side))
        v = aligned(value, read(model, (slice(None), matching(wanted, every))))
        if b is not None and np.iscomplexobj(v):
            free = (w.imag != 0) | np.iscomplexobj(a) | np.iscomplexobj(b)
            v = _unfixed(v, np.broadcast_to(free, v.shape))
        results.append(v)
    return tuple(results) if vectors else results[0]


@composite(linalg.eig)
@stacked(2, 2)
def eig(
    a: Any,
    b: Any = None,
    left: bool = False,
    right: bool = True,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    homogeneous_eigvals: bool = False,
) -> Any:
    reject_keywords("scipy.linalg.eig", homogeneous_eigvals=homogeneous_eigvals or None)
    if b is not None or left:
        return _general_eig(a, b, left, right)
    w, v = np.linalg.eig(a) if right else (np.linalg.eigvals(a), None)
    if v is not None and np.iscomplexobj(v) and not np.iscomplexobj(a) and not np.any(w.imag):
        v = v.real  # From version 2.5, NumPy's eigenvectors are always complex.
    w = w.astype(np.result_type(w.dtype, np.complex64))
    return (w, v) if right else w


@composite(linalg.eigvals)
def eigvals(
    a: Any,
    b: Any = None,
    overwrite_a: bool = False,
    check_finite: bool = True,
    homogeneous_eigvals: bool = False,
) -> Any:
    return eig(a, b, right=False, homogeneous_eigvals=homogeneous_eigvals)


_svd = Op(
    "scipy.linalg.svd",
    lambda a, *, keywords: linalg.svd(a, **keywords),
    lambda g, out: svd_vjp(g, out, True),
    multiple=True,
    host_only=True,
)
_singular_values = Op(
    "scipy.linalg.svdvals",
    lambda a, *, keywords: linalg.svd(a, compute_uv=False, **keywords),
    singular_values_vjp,
    label="scipy.linalg.svd",
    host_only=True,
)


@composite(linalg.svd)
@stacked(2)
def svd(
    a: Any,
    full_matrices: bool = True,
    compute_uv: bool = True,
    overwrite_a: bool = False,
    check_finite: bool = True,
    lapack_driver: str = "gesdd",
) -> Any:
    keywords = {"check_finite": check_finite, "lapack_driver": lapack_driver}
    op = _svd if compute_uv else _singular_values
    return op(a, keywords={"full_matrices": full_matrices, **keywords})


@composite(linalg.svdvals)
def svdvals(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    return svd(a, compute_uv=False, check_finite=check_finite)


def _run_lstsq(a: Any, b: Any, cond: Any, check: bool, driver: Any) -> tuple[Any, ...]:
    x, squares, rank, s = linalg.lstsq(a, b, cond, check_finite=check, lapack_driver=driver)
    return x, squares, rank, np.empty(0) if s is None else s


_lstsq_value = constant_call(_run_lstsq, multiple=True)


@composite(linalg.lstsq)
@stacked(2, 2)
def lstsq(
    a: Any,
    b: Any,
    cond: Any = None,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    lapack_driver: str | None = None,
) -> Any:
    x, squares, rank, s = _lstsq_value(a, b, cond, check_finite, lapack_driver)
    model = np.linalg.lstsq(a, b, epsilon(x) if cond is None else cond)
    if model[2] != rank:
        message = (
            "scipy.linalg.lstsq has no derivative here: a singular value of a is so close to the "
            "cutoff that rounding decides the rank. Pass a cond= that is clear of the singular "
            "values."
        )
        raise remember(NonDifferentiableError(message))
    if squares.size and model[1].size:
        squares = with_value(model[1].reshape(squares.shape), squares)
    s = None if lapack_driver == "gelsy" else with_value(model[3], s)
    return with_value(model[0], x), squares, rank, s


_pinv_value = constant_call(linalg.pinv, multiple=True)
_pinvh_value = constant_call(linalg.pinvh, multiple=True)


def _pseudo_inverse(a: Any, value: Any, atol: Any, rtol: Any) -> Any:
    cutoff = max(a.shape) * epsilon(value) if rtol is None else rtol
    if atol is not None:
        cutoff = cutoff + atol / np.maximum(np.linalg.norm(a, 2), np.finfo(value.dtype).tiny)
    return with_value(np.linalg.pinv(a, rtol=cutoff), value)


@composite(linalg.pinv)
@stacked(2)
def pinv(
    a: Any,
    *,
    atol: Any = None,
    rtol: Any = None,
    return_rank: bool = False,
    check_finite: bool = True,
) -> Any:
    value, rank = _pinv_value(a, atol=atol, rtol=rtol, return_rank=True, check_finite=check_finite)
    inverse = _pseudo_inverse(a, value, atol, rtol)
    return (inverse, rank) if return_rank else inverse


@composite(linalg.pinvh)
@stacked(2)
def pinvh(
    a: Any,
    atol: Any = None,
    rtol: Any = None,
    lower: bool = True,
    return_rank: bool = False,
    check_finite: bool = True,
) -> Any:
    value, rank = _pinvh_value(a, atol, rtol, lower, True, check_finite)
    inverse = _pseudo_inverse(hermitian(a, lower), value, atol, rtol)
    return (inverse, rank) if return_rank else inverse


_norm_value = constant_call(linalg.norm)


@composite(linalg.norm)
def norm(
    a: Any, ord: Any = None, axis: Any = None, keepdims: bool = False, check_finite: bool = True
) -> Any:
    a = as_array(a)
    value = _norm_value(a, ord, axis, keepdims, check_finite)
    return with_value(np.linalg.norm(a, ord, axis, keepdims), value)
