"""``scipy.sparse.linalg``."""

from . import functions, least_squares, solvers  # noqa: F401
