"""``scipy.optimize``."""

from . import fits, legacy_minima, linear_programs, minima, roots  # noqa: F401
