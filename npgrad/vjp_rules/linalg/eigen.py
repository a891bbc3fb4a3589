"""Rules for eigenvalues and eigenvectors.

With ``phased=False``, the derivative of a primitive ignores LAPACK's choice of phase. Other rules
use that when their own results do not depend on the phase.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from npgrad.autodiff.masked_pass import warn_if_used
from npgrad.core.structures import Stacked
from npgrad.dispatch import Op
from npgrad.numpy_api.define import composite
from npgrad.vjp_rules.linalg.degeneracy import Spectrum, phase_correction, phase_derivative
from npgrad.vjp_rules.linalg.matrices import adjoint, diagonal_matrix, epsilon, lower_half, plus
from npgrad.vjp_rules.linalg.solvers import inverse_or_nan

_DEFECTIVE = (
    "cannot be trusted, because the matrix is defective or nearly so: its eigenvectors are not "
    "linearly independent. Compute the result without eigenvalues, for example from traces, "
    "np.linalg.det or scipy.linalg.expm, or start from another matrix."
)


def eigh_vjp(g: Any, out: Any, uplo: str, phased: bool) -> Any:
    (gw, gv), w, v = g, out[0], out[1].conj()
    if not v.size:
        return np.zeros_like(v)
    n = w.shape[-1]
    spectrum = Spectrum(w, n)
    left = None if gw is None else v * spectrum.shared(gw)[..., None, :]
    if gv is not None:
        gv = spectrum.warn_if_repeated(gv, "eigenvalue")
        if phased and v.dtype.kind == "c":
            # LAPACK's reduction to a real tridiagonal matrix leaves one row of the vectors real.
            row = np.arange(n)[:, None] == (0 if uplo == "L" else n - 1)
            gv = gv + phase_correction(gv, v, phase_derivative(gv, v), row)
        left = plus(left, v @ ((adjoint(v) @ gv) * spectrum.inverse_gaps()))
    full = left @ adjoint(v)
    both = full + adjoint(full)
    return lower_half(both) if uplo == "L" else lower_half(both.mT).mT


def _eigvalsh_vjp(g: Any, a: Any, uplo: str) -> Any:
    return eigh_vjp((g, None), _eigh(a, uplo=uplo, phased=False), uplo, False)


_eigh = Op(
    "np.linalg.eigh",
    lambda a, *, uplo, phased: np.linalg.eigh(a, uplo),
    eigh_vjp,
    structure=Stacked("(n,n)->(n),(n,n)"),
    multiple=True,
)
_eigvalsh = Op(
    "np.linalg.eigvalsh",
    lambda a, *, uplo: np.linalg.eigvalsh(a, uplo),
    _eigvalsh_vjp,
    structure=Stacked("(n,n)->(n)"),
)


@composite(np.linalg.eigh)
def eigh(a: Any, UPLO: str = "L") -> Any:
    return _eigh(a, uplo=UPLO.upper(), phased=True)


@composite(np.linalg.eigvalsh)
def eigvalsh(a: Any, UPLO: str = "L") -> Any:
    return _eigvalsh(a, uplo=UPLO.upper())


def _with_real_largest(g: Any, w: Any, v: Any, a_dtype: Any) -> Any:
    """Correct ``g`` for LAPACK's convention that each eigenvector's largest entry is real."""
    sizes = np.abs(v)
    largest = sizes >= np.max(sizes, axis=-2, keepdims=True) * (1 - math.sqrt(epsilon(v)))
    d_angle = phase_derivative(g, v)
    if a_dtype.kind != "c":  # The phase of a real matrix's real eigenvector is fixed.
        d_angle = np.where((w.imag == 0)[..., None, :], 0, d_angle)
    return g + phase_correction(g, v, d_angle, largest, np.sum(largest, axis=-2, keepdims=True) > 1)


def _eig_vjp(g: Any, out: Any, a_dtype: Any, phased: bool) -> Any:
    (gw, gv), w, v = g, out[0].conj(), out[1].conj()
    if not v.size:
        return np.zeros_like(v)
    spectrum = Spectrum(w, w.shape[-1])
    inner = None if gw is None else diagonal_matrix(spectrum.shared(gw))
    if gv is not None:
        gv = spectrum.warn_if_repeated(gv, "eigenvalue")
        if phased and v.dtype.kind == "c":
            gv = _with_real_largest(gv, w, v, a_dtype)
        gv = gv - v * np.sum(gv * v.conj(), axis=-2, keepdims=True).real  # The length stays 1.
        inner = plus(inner, (adjoint(v) @ gv) * spectrum.inverse_gaps().conj())
    inverse = inverse_or_nan(v)
    # Rounding splits a defective eigenvalue by sqrt(eps) or more, so the gaps do not show it.
    sound = np.all(np.abs(inverse) < epsilon(v) ** -0.4, axis=(-2, -1), keepdims=True)
    return adjoint(inverse) @ warn_if_used(inner, ~sound, _DEFECTIVE) @ adjoint(v)


def _eigvals_vjp(g: Any, a: Any, out: Any) -> Any:
    if not a.size:
        return np.zeros_like(a)
    w, v = _eig(a, phased=False)
    # LAPACK may find the values in another order when it computes vectors too.
    nearest = np.argmin(np.abs(w[..., :, None] - out[..., None, :]), axis=-1)
    g = np.take_along_axis(Spectrum(out, out.shape[-1]).shared(g), nearest, axis=-1)
    return _eig_vjp((g, None), (w, v), a.dtype, False)


_eig = Op(
    "np.linalg.eig",
    lambda a, *, phased: np.linalg.eig(a),
    _eig_vjp,
    structure=Stacked("(n,n)->(n),(n,n)"),
    multiple=True,
    dynamic=True,
    host_only=True,
)
_eigvals = Op(
    "np.linalg.eigvals",
    lambda a: np.linalg.eigvals(a),
    _eigvals_vjp,
    structure=Stacked("(n,n)->(n)"),
    dynamic=True,
    host_only=True,
)


@composite(np.linalg.eig)
def eig(a: Any) -> Any:
    return _eig(a, phased=True)


@composite(np.linalg.eigvals)
def eigvals(a: Any) -> Any:
    return _eigvals(a)
