"""Rules for the Cholesky and QR factorisations."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.autodiff.masked_pass import Masked, warn_if_used
from npgrad.core.operands import as_array
from npgrad.core.structures import Stacked
from npgrad.core.values import raw
from npgrad.dispatch import Op
from npgrad.numpy_api.define import call_untracked, composite
from npgrad.vjp_rules.linalg import lapack, triangular
from npgrad.vjp_rules.linalg.degeneracy import from_completion
from npgrad.vjp_rules.linalg.matrices import adjoint, epsilon, lower_half, plus, require_square
from npgrad.vjp_rules.linalg.solvers import inverse_vjp, solve_cotangent

_DEPENDENT = (
    "cannot be trusted, because the columns of the matrix are linearly dependent, so Q and R are "
    "not unique. Remove the dependent columns, or use np.linalg.lstsq or np.linalg.pinv."
)

_invert_lower = Op(
    "invert_lower",
    triangular.invert_lower,
    inverse_vjp,
    structure=Stacked("(n,n)->(n,n)"),
    label="np.linalg.cholesky",
)


def _hermitian(half: Any) -> Any:
    return half + adjoint(half)


def _cotangent_vjp(g: Any, x: Any, factor: Any, out: Any, wanted: Any, keeps_rest: bool) -> Any:
    """Differentiate the formula in ``cholesky_vjp``, for second derivatives."""
    low = np.tril(factor).conj() if keeps_rest else factor.conj()
    inner = solve_cotangent(low, adjoint(solve_cotangent(low, _hermitian(lower_half(g)))))
    half = lower_half(inner)
    gx = g_factor = None
    if wanted[0]:
        gx = low @ half + np.triu(g, 1) if keeps_rest else low @ half
    if wanted[1]:
        full = _hermitian(np.tril(out) if keeps_rest else out).conj()
        g_factor = np.tril(x.conj() @ adjoint(half) - full @ low @ inner)
    return gx, g_factor


_cholesky_cotangent = Op(
    "cholesky_cotangent",
    triangular.cholesky_cotangent,
    joint=_cotangent_vjp,
    structure=Stacked("(n,n),(n,n)->(n,n)"),
    label="np.linalg.cholesky",
    host_only=True,
)


def cholesky_vjp(g: Any, factor: Any, keeps_rest: bool = False) -> Any:
    """Return the cotangent of A, from dL = L lower_half(L^-1 dA L^-H).

    dA is read from its lower triangle. With ``keeps_rest``, the factor holds the elements of A
    above its diagonal, as the result of ``scipy.linalg.cho_factor`` does.
    """
    # The blocked LAPACK routine cannot take a masked cotangent.
    if factor.shape[-1] >= triangular.LARGE and lapack.takes(raw(factor)):
        if not isinstance(g, Masked):
            return _cholesky_cotangent(g, factor.conj(), keeps_rest=keeps_rest)
    if keeps_rest:
        return cholesky_vjp(np.tril(g), np.tril(factor)) + np.triu(g, 1)
    factor = factor.conj()
    inverse = _invert_lower(factor)
    return lower_half(adjoint(inverse) @ (_hermitian(lower_half(adjoint(factor) @ g)) @ inverse))


_cholesky = Op(
    "np.linalg.cholesky",
    lambda a: np.linalg.cholesky(a),
    lambda g, out: cholesky_vjp(g, out),
    structure=Stacked("(n,n)->(n,n)"),
)


@composite(np.linalg.cholesky)
def cholesky(a: Any, /, *, upper: bool = False) -> Any:
    if not upper:
        return _cholesky(a)
    require_square(a)
    return _cholesky(a.mT).mT.copy()


def _square_qr_vjp(gq: Any, gr: Any, q: Any, r: Any) -> Any:
    """Return the cotangent of ``q @ r`` for a square ``r``, whose diagonal LAPACK keeps real."""
    k = r.shape[-1]
    eye, sizes = np.eye(k, dtype=bool), np.abs(r)
    vanishes = eye & (sizes <= q.shape[-2] * epsilon(r) * np.max(sizes, axis=-2, keepdims=True))
    # The columns before the first dependent one are unaffected by it.
    spoiled = np.cumsum(np.any(vanishes, axis=-2, keepdims=True), axis=-1) > 0
    inner = None
    if gr is not None:
        inner = r @ adjoint(warn_if_used(gr, spoiled, _DEPENDENT))
    if gq is not None:
        gq = warn_if_used(gq, spoiled, _DEPENDENT)
        inner = plus(inner, -(adjoint(gq) @ q))
    total = plus(gq, q @ _hermitian(lower_half(inner)))
    return adjoint(solve_cotangent(np.where(vanishes, 1, r), adjoint(total)))


def qr_vjp(g: Any, out: Any) -> Any:
    (gq, gr), q, r = g, out[0].conj(), out[1].conj()
    m, n = q.shape[-2], r.shape[-1]
    if not m * n or not q.size:
        return np.zeros_like(q, shape=(*q.shape[:-1], n))
    if q.shape[-1] > n:
        if gq is not None:
            gq = gq[..., :n] + from_completion(gq[..., n:], q[..., :n], q[..., n:])
        gr, q, r = None if gr is None else gr[..., :n, :], q[..., :n], r[..., :n, :]
    if m >= n:
        return _square_qr_vjp(gq, gr, q, r)
    # The first m columns decide q, and the others are only multiplied by it.
    if gr is None:
        rest = np.zeros_like(gq, shape=(*q.shape[:-1], n - m))
    else:
        gq = plus(gq, q @ (r[..., m:] @ adjoint(gr[..., m:])))
        gr, rest = gr[..., :m], q @ gr[..., m:]
    return np.concatenate([_square_qr_vjp(gq, gr, q, r[..., :m]), rest], axis=-1)


_qr = Op(
    "np.linalg.qr",
    lambda a, *, mode: np.linalg.qr(a, mode),
    qr_vjp,
    structure=Stacked("(m,n)->(m,k),(k,n)"),
    multiple=True,
)


@composite(np.linalg.qr)
def qr(a: Any, mode: str = "reduced") -> Any:
    if mode in ("raw", "economic", "e"):
        reason = f"mode={mode!r} gives Householder reflectors (use 'reduced', 'complete' or 'r')"
        return call_untracked(np.linalg.qr, reason, a, mode)
    return _qr(as_array(a), mode="reduced")[1] if mode == "r" else _qr(as_array(a), mode=mode)
