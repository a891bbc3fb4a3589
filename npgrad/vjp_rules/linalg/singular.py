"""Rules for the singular value decomposition."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.autodiff.masked_pass import kink, warn_if_used
from npgrad.core.structures import Stacked
from npgrad.dispatch import Op
from npgrad.numpy_api.define import composite, constant
from npgrad.vjp_rules.linalg.degeneracy import (
    Spectrum,
    from_completion,
    phase_correction,
    phase_derivative,
    reciprocal,
)
from npgrad.vjp_rules.linalg.matrices import adjoint, plus

_VANISHING = (
    "cannot be trusted, because a singular value is 0 and the result uses its vector, which is "
    "not unique. Use only the vectors of the nonzero singular values."
)
_SVDResult: Any = type(np.linalg.svd(np.empty((0, 1, 1))))

constant(np.linalg.matrix_rank)


def _skew(vectors: Any, g: Any) -> Any:
    inner = adjoint(vectors) @ g
    return inner - adjoint(inner)


def _tall_vjp(gu: Any, gs: Any, gv: Any, u: Any, s: Any, v: Any, phased: bool) -> Any:
    """Return the cotangent of ``u diag(s) v^H``, which has no more columns than rows."""
    m, n = u.shape[-2], v.shape[-1]
    u, completion = u[..., :n], u[..., n:]
    spectrum = Spectrum(s, m)
    if gu is None and gv is None:
        # A singular value is like an absolute value, whose derivative at 0 is taken as 0.
        slope = kink((s != 0).astype(s.dtype), lambda: s == 0, s)
        return (u * (spectrum.shared(gs) * slope)[..., None, :]) @ adjoint(v)

    is_complex, vanishes = u.dtype.kind == "c", (s <= spectrum.floor)[..., None, :]
    if gv is not None:
        gv = spectrum.warn_if_repeated(gv, "singular value")
    if gu is not None:
        gu, extra = spectrum.warn_if_repeated(gu[..., :n], "singular value"), gu[..., n:]
        if completion.size:
            gu = gu + from_completion(extra, u, completion)
        if m > n or is_complex:
            gu = warn_if_used(gu, vanishes, _VANISHING)
    if phased and is_complex:
        # The columns of u and v share one phase for each pair. LAPACK's reduction to a real
        # bidiagonal matrix leaves v[0] real.
        d_angle = plus(*[g if g is None else phase_derivative(g, x) for g, x in ((gu, u), (gv, v))])
        scale = gv if gu is None else gu if gv is None else np.concatenate([gu, gv], axis=-2)
        gv = plus(gv, phase_correction(scale, v, d_angle, np.arange(n)[:, None] == 0))

    by_gap = spectrum.inverse_gaps() / 2
    by_sum = reciprocal(s[..., None, :] + s[..., :, None], vanishes & vanishes.mT) / 2
    inner = None if gu is None else _skew(u, gu) * (by_gap + by_sum)
    if gv is not None:
        inner = plus(inner, _skew(v, gv) * (by_gap - by_sum))
    left = u @ inner
    if gs is not None:
        left = left + u * spectrum.shared(gs)[..., None, :]
    if gu is not None and m > n:
        left = left + (gu - u @ (adjoint(u) @ gu)) * reciprocal(s[..., None, :], vanishes)
    return left @ adjoint(v)


def svd_vjp(g: Any, out: Any, phased: bool) -> Any:
    gu, gs, gv = g[0], g[1], None if g[2] is None else adjoint(g[2])
    u, s, v = out[0].conj(), out[1], out[2].mT
    if not s.size:
        return np.zeros_like(u, shape=(*u.shape[:-1], v.shape[-2]))
    if u.shape[-2] >= v.shape[-2]:
        return _tall_vjp(gu, gs, gv, u, s, v, phased)
    return adjoint(_tall_vjp(gv, gs, gu, v, s, u, phased))


def singular_values_vjp(g: Any, a: Any) -> Any:
    """Return the cotangent of a matrix, given the cotangent of its singular values."""
    return svd_vjp((None, g, None), thin_svd(a), False)


_svd = Op(
    "np.linalg.svd",
    lambda a, *, full, phased: np.linalg.svd(a, full),
    svd_vjp,
    structure=Stacked("(m,n)->(m,j),(k),(l,n)"),
    multiple=True,
)
_values = Op(
    "singular_values",
    lambda a: np.linalg.svd(a, compute_uv=False),
    singular_values_vjp,
    structure=Stacked("(m,n)->(k)"),
    label="np.linalg.svd",
)


def thin_svd(a: Any) -> Any:
    """Return the reduced SVD, for a use that does not depend on the phases of its vectors."""
    return _svd(a, full=False, phased=False)


def _hermitian_svd(a: Any) -> Any:
    w, v = np.linalg.eigh(a)
    order = np.argsort(np.abs(w))[..., ::-1]
    w, u = np.take_along_axis(w, order, -1), np.take_along_axis(v, order[..., None, :], -1)
    signs = 1 - 2 * np.signbit(w).astype(w.dtype)
    # Use w * signs, because the derivative 0 of abs(w) at 0 would be wrong for u @ diag(s) @ vh.
    return _SVDResult(u, w * signs, adjoint(u * signs[..., None, :]))


@composite(np.linalg.svd)
def svd(
    a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    if hermitian:
        return _hermitian_svd(a) if compute_uv else np.sort(abs(np.linalg.eigvalsh(a)))[..., ::-1]
    return _svd(a, full=bool(full_matrices), phased=True) if compute_uv else _values(a)


@composite(np.linalg.svdvals)
def svdvals(x: Any, /) -> Any:
    return _values(x)
