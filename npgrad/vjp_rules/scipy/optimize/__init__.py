"""``scipy.optimize``."""

from . import fits, linear_programs, minima, roots  # noqa: F401
