"""Calls into astropy, as its users write them."""

import astropy.units as u
import numpy as np
from astropy import constants as const
from astropy.coordinates import SkyCoord
from astropy.cosmology import FlatLambdaCDM, w0waCDM
from astropy.modeling import models

PACKAGE = "astropy"
FIELD = "astronomy and cosmology"

_WAVELENGTH = np.linspace(6550.0, 6576.0, 40)
_FLUX = 1.0 + 3.0 * np.exp(-0.5 * ((_WAVELENGTH - 6563.0) / 2.5) ** 2)
_REDSHIFT = np.array([0.05, 0.2, 0.45, 0.8, 1.2])
_MODULUS = np.array([36.8, 40.0, 42.1, 43.4, 44.7])


def orbital_period(x=(1.5, 0.9)):
    """Kepler's third law with units and constants."""
    axis = x[0] * u.au
    mass = x[1] * u.M_sun
    return (2 * np.pi * np.sqrt(axis**3 / (const.G * mass))).to(u.day).value


def stellar_magnitude(x=(1.2, 6100.0, 25.0)):
    """Apparent bolometric magnitude from radius, temperature and distance."""
    luminosity = 4 * np.pi * (x[0] * u.R_sun) ** 2 * const.sigma_sb * (x[1] * u.K) ** 4
    absolute = -2.5 * np.log10((luminosity / const.L_bol0).decompose())
    return absolute.value + 5 * np.log10(u.Quantity(x[2], u.pc) / (10 * u.pc)).value


def flux_density_conversion(x=(3.2, 5500.0)):
    """Flux per wavelength converted to flux per frequency with an equivalency."""
    flux = x[0] * 1e-15 * u.erg / u.s / u.cm**2 / u.AA
    return flux.to(u.mJy, equivalencies=u.spectral_density(x[1] * u.AA)).value


def supernova_chi_square(x=(70.0, 0.3)):
    """Misfit of supernova distance moduli in a flat cosmology."""
    cosmology = FlatLambdaCDM(H0=x[0], Om0=x[1])
    return np.sum(((cosmology.distmod(_REDSHIFT).value - _MODULUS) / 0.15) ** 2)


def dark_energy_expansion_rate(x=(68.0, 0.31, -0.9, 0.2)):
    """Mean Hubble rate with an evolving dark energy."""
    cosmology = w0waCDM(H0=x[0], Om0=x[1], Ode0=1 - x[1], w0=x[2], wa=x[3])
    return cosmology.H(_REDSHIFT).mean().value


def emission_line_misfit(x=(2.6, 2.0, 3.0, 1.1)):
    """Misfit of a compound model: a Gaussian line on a flat continuum."""
    model = models.Gaussian1D(x[0], 6560.0 + x[1], x[2]) + models.Const1D(x[3])
    return np.sum((model(_WAVELENGTH) - _FLUX) ** 2)


def blackbody_colour(x=(5800.0, 440.0)):
    """Colour index of a black body."""
    body = models.BlackBody(temperature=x[0] * u.K)
    return -2.5 * np.log10((body(x[1] * u.nm) / body(550 * u.nm)).value)


def galaxy_flux(x=(1.5, 6.0, 2.5, 0.35, 0.6)):
    """Flux of a Sersic galaxy in a postage stamp."""
    rows, columns = np.mgrid[:24, :24]
    galaxy = models.Sersic2D(
        amplitude=x[0], r_eff=x[1], n=x[2], x_0=10.4, y_0=12.7, ellip=x[3], theta=x[4]
    )
    return galaxy(columns, rows).sum()


def sky_separation(x=(10.7, 41.3)):
    """Angle on the sky between a position and a reference source."""
    position = SkyCoord(ra=x[0] * u.deg, dec=x[1] * u.deg)
    return position.separation(SkyCoord(ra=23.46 * u.deg, dec=30.66 * u.deg)).deg
