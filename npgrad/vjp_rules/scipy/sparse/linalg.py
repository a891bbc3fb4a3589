"""``scipy.sparse.linalg``."""

from . import functions, solvers  # noqa: F401
