"""Rules for the pseudo-inverse and least squares, at the rank that NumPy found.

The formulas of Golub and Pereyra need no singular vectors, so repeated singular values do no harm.
They hold if the singular values below the cutoff are only rounding error. If larger ones are cut
off, the derivative goes through the SVD.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.core.escape_guards import observe
from npgrad.core.operands import as_array
from npgrad.core.structures import Stacked
from npgrad.core.values import Duck
from npgrad.dispatch import Op
from npgrad.numpy_api.define import composite
from npgrad.vjp_rules.basics import NO_VALUE
from npgrad.vjp_rules.linalg.degeneracy import reciprocal, resolution
from npgrad.vjp_rules.linalg.matrices import adjoint, chain, epsilon, hermitian_from_lower, plus
from npgrad.vjp_rules.linalg.singular import singular_values_vjp, thin_svd

_DEFAULT_CUTOFF = 1e-15


def _pinv_vjp(g: Any, a: Any, out: Any) -> Any:
    a, x = a.conj(), out.conj()
    xh, gh = adjoint(x), adjoint(g)
    left, right = chain(gh, x, xh), chain(xh, x, gh)
    return left - chain(a, x, left) + right - chain(right, x, a) - chain(xh, g, xh)


def _inverse_of_part(svd: Any, kept: Any) -> Any:
    """Return the pseudo-inverse from the ``kept`` singular values, using no other vectors."""
    (u, s, vh), columns = svd, kept[..., None, :]
    scaled = np.where(columns, adjoint(vh) * reciprocal(s, ~kept)[..., None, :], 0)
    return scaled @ adjoint(np.where(columns, u, 0))


def _truncates(s: Any, kept: Any, a: Any) -> bool:
    """Return whether a singular value larger than rounding error was cut off."""
    return bool(a.size and np.any(~kept & (s > resolution(s, max(a.shape[-2:])))))


def _run_pinv(a: Any, cutoff: Any, *, hermitian: bool) -> Any:
    if hermitian and type(a) is not np.ndarray:  # Only NumPy has the keyword.
        return np.linalg.pinv(np.tril(a) + np.tril(a, -1).conj().mT, cutoff)
    return np.linalg.pinv(a, cutoff, True) if hermitian else np.linalg.pinv(a, cutoff)


_pinv = Op("np.linalg.pinv", _run_pinv, _pinv_vjp, None, structure=Stacked("(m,n),()->(n,m)"))
_pinv_keeping = Op(
    "truncated_pinv",
    lambda a, kept: _inverse_of_part(np.linalg.svd(a, False), kept),
    _pinv_vjp,
    None,
    label="np.linalg.lstsq",
)


@composite(np.linalg.pinv)
def pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = NO_VALUE) -> Any:
    a = as_array(a)
    if rcond is not None and rtol is not NO_VALUE:
        raise ValueError("`rtol` and `rcond` can't be both set.")
    cutoff = rcond if rtol is NO_VALUE else rtol
    if hermitian:
        np.linalg.eigh(np.empty((0, *a.shape[-2:])) if a.ndim > 1 else 0)  # For NumPy's error.
        a = hermitian_from_lower(a)
    if cutoff is None:
        cutoff = max(a.shape[-2:]) * epsilon(a) if rtol is None else _DEFAULT_CUTOFF
    elif a.size:
        cutoff = as_array(cutoff)
        s = np.linalg.svdvals(a)
        kept = s > cutoff[..., None] * s[..., :1]
        if _truncates(s, kept, a):
            return _inverse_of_part(thin_svd(a), kept)
    return _pinv(a, cutoff, hermitian=bool(hermitian))


def _lstsq_vjp(g: Any, a: Any, b: Any, out: Any, wanted: Any) -> tuple[Any, Any]:
    (gx, g_squares, _, gs), (x, squares, rank, s) = g, out
    if not a.size:
        return None, None if g_squares is None or not squares.size else 2 * g_squares * b.conj()
    ga = singular_values_vjp(gs, a) if gs is not None and wanted[0] else None
    is_vector = b.ndim == 1
    if is_vector:
        b, x, gx = b[:, None], x[:, None], None if gx is None else gx[:, None]
    a, x = a.conj(), x.conj()
    residual = b.conj() - a @ x
    gb = 2 * g_squares * residual if g_squares is not None and squares.size else None
    if gx is not None:
        inverse = _pinv_keeping(a, np.arange(s.size) < rank)
        pulled = adjoint(inverse) @ gx
        gb = plus(gb, pulled)
        if wanted[0]:
            ga = plus(ga, residual @ adjoint(inverse @ pulled))
            ga = ga + (adjoint(inverse) @ x) @ adjoint(gx - adjoint(a) @ pulled)
    if gb is None:
        return ga, None
    return plus(ga, -gb @ adjoint(x)) if wanted[0] else None, gb[:, 0] if is_vector else gb


_lstsq = Op(
    "np.linalg.lstsq",
    lambda a, b, *, rcond: np.linalg.lstsq(a, b, rcond),
    joint=_lstsq_vjp,
    multiple=True,
    dynamic=True,
)


@composite(np.linalg.lstsq)
def lstsq(a: Any, b: Any, rcond: Any = None) -> Any:
    a, b = as_array(a), as_array(b)
    if isinstance(rcond, Duck):
        rcond = float(observe(rcond, "was used as a cutoff"))
    x, squares, rank, s = _lstsq(a, b, rcond=rcond)
    if rcond is not None and _truncates(s, kept := np.arange(s.size) < rank, a):
        x = (_inverse_of_part(thin_svd(a), kept) @ b).astype(x.dtype, copy=False)
    return x, squares, rank, s
