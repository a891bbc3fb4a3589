"""Rules for determinants. Those of ``det`` need no inverse where the matrix is singular."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from npgrad.core.structures import Stacked
from npgrad.core.values import raw
from npgrad.dispatch import Op
from npgrad.numpy_api.define import composite
from npgrad.vjp_rules.linalg import pivoted, triangular
from npgrad.vjp_rules.linalg.matrices import adjoint, diagonal_matrix, epsilon, plus
from npgrad.vjp_rules.linalg.singular import thin_svd
from npgrad.vjp_rules.linalg.solvers import factors_of, inverse_or_nan, inverse_vjp

_MATRIX = (-2, -1)


def _products_of_others(x: Any) -> Any:
    """Return for each element the product of the rest of its row, without dividing."""

    def before(x: Any) -> Any:
        return np.cumprod(np.concatenate([np.ones_like(x[..., :1]), x[..., :-1]], -1), -1)

    return before(x) * before(x[..., ::-1])[..., ::-1]


def _rotated_back(u: Any, inner: Any, vh: Any) -> Any:
    """Transform a derivative of det at ``diag(s)`` into the derivative at ``u diag(s) vh``."""
    phase = np.linalg.det(u) * np.linalg.det(vh)
    return phase[..., None, None] * (u.conj() @ inner @ vh.conj())


def _det_and_inverse(a: Any) -> tuple[Any, Any]:
    if not triangular.is_large(a):
        return np.linalg.det(a), inverse_or_nan.fn(a)
    factors = pivoted.factorise(a)
    sign, size = pivoted.slogdet(a, factors)
    return sign * np.exp(size), pivoted.inverse(a, factors)


def _find_cofactors(a: Any) -> Any:
    det, inverse = _det_and_inverse(a)
    det, inverse = det[..., None, None], inverse.mT
    quick = det * inverse
    # This is the condition number of det. If it is large, the rounding errors of det and of the
    # inverse need not cancel in their product.
    condition = np.abs(a * inverse).sum(_MATRIX, keepdims=True)
    size, limits = np.abs(det), np.finfo(a.dtype)
    sound = (condition < epsilon(a) ** -0.4) & (size >= limits.tiny) & (size <= limits.max)
    if sound.all():
        return quick
    redo = ~sound & np.isfinite(a).all(_MATRIX, keepdims=True)
    u, s, vh = np.linalg.svd(np.where(redo, a, 0))
    index = np.arange(a.shape[-1], like=a)
    inner = (index[:, None] == index) * _products_of_others(s)[..., None, :]
    return np.where(redo, _rotated_back(u, inner, vh), quick)


def _cofactors_vjp(g: Any, a: Any) -> Any:
    """Apply the Hessian of det. At a diagonal matrix it holds products of all but two entries."""
    if not a.size:
        return g
    finite = np.all(np.isfinite(a), axis=_MATRIX, keepdims=True)
    u, s, vh = thin_svd(np.where(finite, a, 0))
    eye = np.eye(a.shape[-1], dtype=bool)
    minors = np.where(eye, 0, _products_of_others(np.where(eye, 1, s[..., None, :])))
    h = adjoint(u) @ g @ adjoint(vh)
    along = np.sum(minors * np.diagonal(h, 0, -2, -1)[..., None, :], axis=-1)
    result = _rotated_back(u, diagonal_matrix(along) - minors * h.mT, vh)
    return result * np.where(finite, 1, np.nan).astype(s.dtype)


def _slogdet_vjp(g: Any, out: Any, invert: Callable[[], Any]) -> Any:
    of_sign, weight = g
    if of_sign is not None and out[0].dtype.kind == "c":
        weight = plus(weight, (of_sign * out[0]).imag * 1j)
    return None if weight is None else weight[..., None, None] * invert().mT


cofactors = Op(
    "cofactors",
    _find_cofactors,
    _cofactors_vjp,
    structure=Stacked("(n,n)->(n,n)"),
    label="np.linalg.det",
    never_raises=True,
)
determinant = Op(
    "np.linalg.det",
    lambda a: np.linalg.det(a),
    lambda g, a: g[..., None, None] * cofactors(a),
    structure=Stacked("(n,n)->()"),
    never_raises=True,
)
_slogdet = Op(
    "np.linalg.slogdet",
    lambda a: np.linalg.slogdet(a),
    structure=Stacked("(n,n)->(),()"),
    joint=lambda g, a, out: (_slogdet_vjp(g, out, lambda: inverse_or_nan(a)),),
    multiple=True,
    never_raises=True,
)
_inverse_by_factors = Op(
    "inverse_by_factors",
    pivoted.inverse,
    inverse_vjp,
    None,
    label="np.linalg.inv",
    never_raises=True,
    host_only=True,
)
_slogdet_by_factors = Op(
    "slogdet_by_factors",
    pivoted.slogdet,
    joint=lambda g, a, factors, out: (
        _slogdet_vjp(g, out, lambda: _inverse_by_factors(a, factors)),
        None,
    ),
    label="np.linalg.slogdet",
    multiple=True,
    never_raises=True,
    host_only=True,
)


@composite(np.linalg.det)
def det(a: Any) -> Any:
    return determinant(a)


@composite(np.linalg.slogdet)
def slogdet(a: Any) -> Any:
    return _slogdet_by_factors(a, factors_of(a)) if triangular.is_large(raw(a)) else _slogdet(a)
