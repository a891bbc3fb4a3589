"""Rules for ``np.linalg``, apart from its products and the functions that only move elements."""

from npgrad.vjp_rules.linalg import (
    determinants,
    eigen,
    factors,
    least_squares,
    norms,
    singular,
    solvers,
)

__all__ = ["determinants", "eigen", "factors", "least_squares", "norms", "singular", "solvers"]
