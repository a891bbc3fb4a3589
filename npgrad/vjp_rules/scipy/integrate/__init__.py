"""``scipy.integrate``."""

from . import ode, quadrature  # noqa: F401
