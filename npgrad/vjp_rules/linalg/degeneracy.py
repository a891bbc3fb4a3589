"""Where a decomposition is not unique: repeated values, phases, and completing a basis."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from npgrad.autodiff.masked_pass import Masked, share, warn_if_used
from npgrad.numpy_api.rule_support import needs_derivative
from npgrad.vjp_rules.linalg.matrices import adjoint, epsilon

_REPEATED = (
    "cannot be trusted, because the result uses the vectors of a repeated {0}, which are not "
    "unique. Use only the {0}s, or only the vectors of those that are distinct."
)
_PHASE = (
    "cannot be trusted, because the result may depend on the phase of a complex vector, which is "
    "arbitrary here. Normalise the phase yourself, or use products such as v * v.conj()."
)
_COMPLETION = (
    "cannot be trusted, because the result uses the extra vectors that complete the basis, which "
    "are not unique. Ask for the reduced decomposition: full_matrices=False for svd, and for qr "
    "mode='reduced' in NumPy or mode='economic' in SciPy."
)


def resolution(values: Any, n: int) -> Any:
    """Return the gap below which eigenvalues or singular values count as equal."""
    return n * epsilon(values) * np.max(np.abs(values), axis=-1, keepdims=True)


def reciprocal(x: Any, skipped: Any) -> Any:
    """Return ``1 / x``, or 0 where ``skipped``."""
    return np.where(skipped, 0, 1 / np.where(skipped, 1, x))


class Spectrum:
    """The eigenvalues or singular values of matrices of size ``n``, and which ones are equal."""

    def __init__(self, values: Any, n: int) -> None:
        self.values = values
        self.floor = resolution(values, n)
        self.gaps = values[..., None, :] - values[..., :, None]
        self.tied = np.abs(self.gaps) <= self.floor[..., None]

    def inverse_gaps(self) -> Any:
        """Return ``1 / (values[j] - values[i])`` at ``[i, j]``, or 0 where the two are equal."""
        return reciprocal(self.gaps, self.tied)

    def shared(self, g: Any) -> Any:
        """Average the values' cotangent over equal values, so no choice of vectors matters."""
        # Tiny values of a graded matrix are exact and distinct, however small their gap.
        close = (
            np.abs(self.gaps) <= math.sqrt(epsilon(self.values)) * np.abs(self.values)[..., None]
        )
        weights = (self.tied & close).astype(np.finfo(g.dtype).dtype)
        return np.sum(share(g[..., None, :], weights), axis=-1) / np.sum(weights, axis=-1)

    def warn_if_repeated(self, g: Any, what: str) -> Any:
        """Return the vectors' cotangent, and warn if a vector of a repeated value is used."""
        # Rounding can split equal values by more than the floor, and 1 / gap then amplifies noise.
        noise = epsilon(self.values) ** 0.8 * np.max(np.abs(self.values), axis=-1, keepdims=True)
        near = self.tied | (np.abs(self.gaps) <= noise[..., None])
        repeated = np.sum(near, axis=-2, keepdims=True) > 1
        return warn_if_used(g, repeated, _REPEATED.format(what))


def _value(g: Any) -> Any:
    return g.value if isinstance(g, Masked) else g


def _depends_on_angle(d_angle: Any, g: Any) -> Any:
    """Return whether the loss depends on an arbitrary rotation, by more than rounding error.

    ``d_angle`` is the derivative of the loss with respect to the angle of that rotation.
    """
    d_angle = _value(d_angle)
    if needs_derivative(d_angle):
        return True  # In forward mode or at a higher order, a value of 0 here proves nothing.
    scale = np.max(np.abs(_value(g)), axis=(-2, -1), keepdims=True)
    return np.abs(d_angle) > 16 * g.shape[-2] * epsilon(g) * scale


def phase_derivative(g: Any, vectors: Any) -> Any:
    """Return the derivative of the loss with respect to the phase of each column."""
    return np.sum(g * vectors.conj(), axis=-2, keepdims=True).imag


def phase_correction(g: Any, vectors: Any, d_angle: Any, pivots: Any, unsure: Any = False) -> Any:
    """Return the term of the cotangent of ``vectors`` for LAPACK's keeping ``pivots`` real.

    Where the pivot entry does not fix the phase, a loss that depends on the phase gives a warning.
    ``g`` is the cotangent that ``d_angle`` came from, and sets the scale of rounding error.
    """
    pivot = np.sum(np.where(pivots, vectors, 0), axis=-2, keepdims=True)
    eps = epsilon(vectors)
    unsure = unsure | (np.abs(pivot.real) < math.sqrt(eps)) | (np.abs(pivot.imag) > 64 * eps)
    if vectors.device != "cpu":
        unsure = unsure | True  # Another library may have another convention.
    matters = _depends_on_angle(d_angle, g)
    turn = warn_if_used(d_angle, unsure & matters, _PHASE) * reciprocal(pivot.real, unsure)
    return np.where(pivots, -1j * turn, 0)


def from_completion(g: Any, basis: Any, completion: Any) -> Any:
    """Return the cotangent of ``basis``, given ``g`` for the columns that make it unitary."""
    if completion.shape[-1] > 1 or completion.dtype.kind == "c":
        inner = adjoint(completion) @ g
        matters = _depends_on_angle(inner - adjoint(inner), g)
        g = warn_if_used(
            g, matters if matters is True else np.any(matters, -2, keepdims=True), _COMPLETION
        )
    return -(completion @ (adjoint(g) @ basis))
