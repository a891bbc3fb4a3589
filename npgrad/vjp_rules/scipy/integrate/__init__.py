"""``scipy.integrate``."""

from npgrad.vjp_rules.scipy import special  # noqa: F401 - a batch takes math.erf from there

from . import ode, quadrature  # noqa: F401
