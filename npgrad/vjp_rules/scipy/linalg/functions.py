"""Rules for matrix functions. None needs eigenvectors, so they hold for defective matrices."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import linalg

from npgrad.autodiff.masked_pass import warn_if_used
from npgrad.dispatch import Op
from npgrad.numpy_api.define import composite, reject_keywords
from npgrad.numpy_api.rule_support import needs_derivative
from npgrad.vjp_rules.linalg.matrices import epsilon
from npgrad.vjp_rules.scipy._modelled import exactly, value_of
from npgrad.vjp_rules.scipy.linalg.equations import sylvester
from npgrad.vjp_rules.scipy.linalg.tools import common, stacked
from npgrad.vjp_rules.shortcuts import detour, follow

_SINGULAR = (
    "cannot be trusted: the matrix is singular, and its square root has no finite derivative "
    "there. Add a small multiple of the identity to the matrix."
)
_MAX_ROOTS = 64


def _exp_derivative(a: Any, e: Any) -> Any:
    if not (np.isfinite(a).all() and np.isfinite(e).all()):
        return np.full_like(e, np.nan)
    return linalg.expm_frechet(a, e, compute_expm=False, check_finite=False)


def _log_derivative(a: Any, e: Any, turn: complex = 1) -> Any:
    """Return the Frechet derivative of the matrix logarithm at ``a`` along ``e``.

    Take square roots until the matrix is I + X for a small X, then integrate (I + tX)^-1 E (I +
    tX)^-1 over [0, 1].
    """
    t, z = linalg.schur(a if a.imag.any() else a.real)
    # Converting from the real form keeps a negative eigenvalue on SciPy's side of the branch cut.
    if t.dtype.kind != "c":
        t, z = linalg.rsf2csf(t, z)
    if not t.diagonal().all():
        return np.full_like(e, np.nan)
    eye, t, inner = np.eye(len(a)), turn * t, turn * z.conj().T @ e @ z
    for _ in range(_MAX_ROOTS):
        if np.linalg.norm(t - eye, 1) < 0.25:
            break
        t = linalg.sqrtm(t)
        inner = 2 * linalg.solve_sylvester(t, t, inner)
    nodes, weights = np.polynomial.legendre.leggauss(8)
    inverses = np.linalg.inv(eye + (nodes[:, None, None] + 1) / 2 * (t - eye))
    result = z @ np.tensordot(weights / 2, inverses @ inner @ inverses, 1) @ z.conj().T
    return result if e.dtype.kind == "c" else result.real


def _log_derivative_of_block(a: Any, e: Any) -> Any:
    """Call ``_log_derivative`` on a block matrix, in which every eigenvalue occurs twice.

    Rounding would split a negative pair across the branch cut, so the cut is rotated slightly.
    """
    return _log_derivative(a, e, np.exp(-1j * epsilon(a) ** 0.35))


def _derivative_vjp(g: Any, a: Any, e: Any, kernel: Any, wanted: Any) -> Any:
    """Use that the derivative at A along E is the upper right block of f([[A, E], [0, A]])."""
    ga, n = None, len(a)
    if wanted[0]:
        block = np.block([[a, e], [np.zeros_like(a), a]])
        of_block = _log_derivative_of_block if kernel is _log_derivative else kernel
        whole = _derivative(block.T, np.pad(g, ((0, n), (n, 0))), kernel=of_block)
        ga = whole[:n, :n] + whole[n:, n:]
    return ga, _derivative(a.T, g, kernel=kernel) if wanted[1] else None


_derivative: Op = Op(
    "frechet_derivative",
    lambda a, e, *, kernel: kernel(*common(a, e)) if a.size else e,
    label="the derivative of a matrix function",
    joint=_derivative_vjp,
    host_only=True,
)


def _sqrtm_vjp(g: Any, a: Any, out: Any) -> Any:
    """Solve the transpose of the Sylvester equation X dX + dX X = dA."""
    sizes = np.abs(np.linalg.eigvals(a))
    singular = np.any(sizes <= len(a) * epsilon(out) * np.max(sizes, initial=0))
    return sylvester(out.T, out.T, warn_if_used(g, singular, _SINGULAR))


_expm = Op(
    "scipy.linalg.expm",
    lambda a: linalg.expm(a),
    lambda g, a: _derivative(a.T, g, kernel=_exp_derivative),
    host_only=True,
)
_logm = Op(
    "scipy.linalg.logm",
    lambda a: linalg.logm(a),
    lambda g, a: _derivative(a.T, g, kernel=_log_derivative),
    dynamic=True,
    host_only=True,
)
_sqrtm = Op(
    "scipy.linalg.sqrtm", lambda a: linalg.sqrtm(a), _sqrtm_vjp, dynamic=True, host_only=True
)


@composite(linalg.expm)
@stacked(2)
def expm(A: Any) -> Any:
    return _expm(np.atleast_2d(A) if A.size == 1 else A)


@composite(linalg.logm)
@stacked(2)
def logm(A: Any, disp: bool = True) -> Any:
    reject_keywords("scipy.linalg.logm", disp=None if disp else False)
    return _logm(np.atleast_2d(A))


@composite(linalg.sqrtm)
@stacked(2)
def sqrtm(A: Any, disp: bool = True, blocksize: int | None = None) -> Any:
    reject_keywords("scipy.linalg.sqrtm", disp=None if disp else False)
    if A.ndim != 2:
        raise np.linalg.LinAlgError("The input array must be at least two-dimensional")
    return _sqrtm(A)


@stacked(2)
def _power_by_logarithm(A: Any, t: Any) -> Any:
    value = value_of(linalg.fractional_matrix_power)(A, t)
    model = _expm(t * _logm(A))
    if np.iscomplexobj(model) and not np.iscomplexobj(value):
        # An integer power of a matrix with negative eigenvalues is real, but nearby powers are not.
        model = np.real(model)
    return exactly(value, model)


def _fractional_power(func: Any, A: Any, t: Any) -> Any:
    """Avoid SciPy's shortcuts for a triangular matrix, and for a differentiated integer power."""
    if not needs_derivative(t) and t == int(t):
        return follow(func, A, t)
    return _power_by_logarithm(A, t)


detour(linalg.fractional_matrix_power, _fractional_power)
