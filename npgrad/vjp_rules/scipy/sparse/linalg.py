"""Rules for ``scipy.sparse.linalg``."""

from . import functions, iterative, least_squares, solvers  # noqa: F401
