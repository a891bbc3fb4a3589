"""Calls into chemicals, as its users write them."""

import chemicals

PACKAGE = "chemicals"
FIELD = "chemical thermodynamics"


def vapour_pressure(x=(400.0, 540.2, 0.35)):
    """Vapour pressure by corresponding states."""
    return chemicals.Lee_Kesler(T=x[0], Tc=x[1], Pc=2.74e6, omega=x[2])


def flash_vapour_fraction(x=(2.4, 0.9, 0.35)):
    """Vapour fraction of a three-component flash."""
    fraction, _, _ = chemicals.flash_inner_loop(zs=[0.45, 0.3, 0.25], Ks=list(x))
    return fraction


def water_viscosity(x=(330.0, 2e6)):
    """Viscosity of compressed water from the IAPWS formulations."""
    return 1e3 * chemicals.mu_IAPWS(x[0], chemicals.iapws97_rho(x[0], x[1]))
