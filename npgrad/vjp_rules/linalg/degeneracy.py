"""What a decomposition leaves open: repeated values, phases, and the completion of a basis."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from npgrad.autodiff.masked_pass import Masked, share, warn_if_used
from npgrad.numpy_api.rule_support import needs_derivative
from npgrad.vjp_rules.linalg.matrices import adjoint, epsilon

_REPEATED = (
    "cannot be trusted: it uses a vector of a repeated {}, which is not unique. Use only the "
    "values, or only the vectors of values that are distinct."
)
_PHASE = (
    "cannot be trusted: the result may depend on the phase of a complex vector, which is "
    "arbitrary here. Fix the phase yourself, or use products such as v * v.conj()."
)
_COMPLETION = (
    "cannot be trusted: it uses the vectors that only complete the basis, which are not unique. "
    "Ask for the reduced decomposition."
)


def resolution(values: Any, n: int) -> Any:
    """The gap below which eigenvalues or singular values count as equal."""
    return n * epsilon(values) * np.max(np.abs(values), axis=-1, keepdims=True)


def reciprocal(x: Any, skipped: Any) -> Any:
    """``1 / x``, and 0 where ``skipped``."""
    return np.where(skipped, 0, 1 / np.where(skipped, 1, x))


class Spectrum:
    """The eigenvalues or singular values of matrices of size ``n``, and which of them are tied."""

    def __init__(self, values: Any, n: int) -> None:
        self.values = values
        self.floor = resolution(values, n)
        self.gaps = values[..., None, :] - values[..., :, None]
        self.tied = np.abs(self.gaps) <= self.floor[..., None]

    def inverse_gaps(self) -> Any:
        """``1 / (values[j] - values[i])`` at ``[i, j]``, and 0 for a tie."""
        return reciprocal(self.gaps, self.tied)

    def shared(self, g: Any) -> Any:
        """The cotangent of the values, averaged over ties so that no choice of vectors matters."""
        # Tiny values of a graded matrix are exact and distinct, however small their gap.
        close = (
            np.abs(self.gaps) <= math.sqrt(epsilon(self.values)) * np.abs(self.values)[..., None]
        )
        weights = (self.tied & close).astype(np.finfo(g.dtype).dtype)
        return np.sum(share(g[..., None, :], weights), axis=-1) / np.sum(weights, axis=-1)

    def distrust_repeated(self, g: Any, what: str) -> Any:
        """The cotangent of the vectors, which warns if one of a repeated value is used."""
        # Rounding can split a tie by more than the floor, and 1 / gap then amplifies pure noise.
        noise = epsilon(self.values) ** 0.8 * np.max(np.abs(self.values), axis=-1, keepdims=True)
        near = self.tied | (np.abs(self.gaps) <= noise[..., None])
        repeated = np.sum(near, axis=-2, keepdims=True) > 1
        return warn_if_used(g, repeated, _REPEATED.format(what))


def _value(g: Any) -> Any:
    return g.value if isinstance(g, Masked) else g


def _is_felt(torque: Any, g: Any) -> Any:
    """Whether the loss changes with a free rotation, given its slope ``torque`` in the angle."""
    torque = _value(torque)
    if needs_derivative(torque):
        return True  # In forward mode or at a higher order, its value here proves nothing.
    scale = np.max(np.abs(_value(g)), axis=(-2, -1), keepdims=True)
    return np.abs(torque) > 16 * g.shape[-2] * epsilon(g) * scale


def phase_torque(g: Any, vectors: Any) -> Any:
    """The slope of the loss in the phase of each column."""
    return np.sum(g * vectors.conj(), axis=-2, keepdims=True).imag


def phase_correction(g: Any, vectors: Any, torque: Any, pivots: Any, unsure: Any = False) -> Any:
    """What to add to the cotangent of ``vectors``, as LAPACK keeps them real at ``pivots``.

    Where that entry does not settle the phase, only a loss that ignores the phase is trusted.
    ``g`` is the cotangent that ``torque`` came from, which tells what is mere rounding.
    """
    pivot = np.sum(np.where(pivots, vectors, 0), axis=-2, keepdims=True)
    eps = epsilon(vectors)
    unsure = unsure | (np.abs(pivot.real) < math.sqrt(eps)) | (np.abs(pivot.imag) > 64 * eps)
    if vectors.device != "cpu":
        unsure = unsure | True  # Another library may have another convention.
    felt = _is_felt(torque, g)
    turn = warn_if_used(torque, unsure & felt, _PHASE) * reciprocal(pivot.real, unsure)
    return np.where(pivots, -1j * turn, 0)


def from_completion(g: Any, basis: Any, completion: Any) -> Any:
    """The cotangent of ``basis``, from that of the columns that complete it to a unitary matrix."""
    if completion.shape[-1] > 1 or completion.dtype.kind == "c":
        inner = adjoint(completion) @ g
        felt = _is_felt(inner - adjoint(inner), g)
        g = warn_if_used(g, felt if felt is True else np.any(felt, -2, keepdims=True), _COMPLETION)
    return -(completion @ (adjoint(g) @ basis))
