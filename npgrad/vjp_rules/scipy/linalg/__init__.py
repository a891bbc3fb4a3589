"""Rules for ``scipy.linalg``. They ignore ``overwrite_*``, which only permits overwriting."""

from npgrad.vjp_rules.scipy.linalg import (
    equations,
    factors,
    functions,
    solvers,
    spectral,
    structured,
)

__all__ = ["equations", "factors", "functions", "solvers", "spectral", "structured"]
