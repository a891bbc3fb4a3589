"""``scipy.linalg``. Its ``overwrite_*`` keywords only permit overwriting, so the rules never do."""

from npgrad.vjp_rules.scipy.linalg import (
    equations,
    factors,
    functions,
    solvers,
    spectral,
    structured,
)

__all__ = ["equations", "factors", "functions", "solvers", "spectral", "structured"]
