"""Calls into colossus, as its users write them."""

import numpy as np
from colossus.cosmology import cosmology
from colossus.halo import profile_nfw

PACKAGE = "colossus"
FIELD = "dark matter haloes"


def halo_surface_density(x=(3.0, 5.5)):
    """Mean log surface density of an NFW halo by mass and concentration."""
    cosmology.setCosmology("planck18", persistence="")
    profile = profile_nfw.NFWProfile(M=x[0] * 1e14, c=x[1], z=0.3, mdef="200c")
    return np.mean(np.log(profile.surfaceDensity(np.array([50.0, 120.0, 500.0, 1200.0]))))


def growth_factor(x=(0.3, 0.8)):
    """Linear growth factor in a flat cosmology."""
    parameters = {"flat": True, "H0": 68.0, "Om0": x[0], "Ob0": 0.048, "sigma8": 0.81, "ns": 0.96}
    model = cosmology.setCosmology("fitted", persistence="", interpolation=False, **parameters)
    return model.growthFactor(x[1])
