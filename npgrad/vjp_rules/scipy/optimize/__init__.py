"""Derivative rules for ``scipy.optimize``: roots, minima, fits and linear programs.

The *unknowns* are the variables that a solver searches for. The *parameters* are the tracked values
in which its solution is differentiated. ``npgrad.solver_support`` defines the other terms.
"""

from . import fits, legacy_minima, linear_programs, minima, roots  # noqa: F401
