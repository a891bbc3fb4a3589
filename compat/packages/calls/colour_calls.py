"""Calls into colour-science, as its users write them."""

import colour
import numpy as np

PACKAGE = "colour-science"
FIELD = "colour science"


def colour_difference(x=(0.7, 0.35, 0.2)):
    """CIEDE2000 distance of an sRGB colour from a target."""
    lab = colour.XYZ_to_Lab(colour.sRGB_to_XYZ(x))
    return float(colour.delta_E(lab, np.array([55.0, 25.0, 28.0]), method="CIE 2000"))


def reflectance_luminance(x=(0.6, 560.0, 45.0)):
    """Luminance of a bell-shaped reflectance under daylight."""
    wavelengths = np.arange(400.0, 701.0, 10.0)
    reflectance = 0.1 + x[0] * np.exp(-0.5 * ((wavelengths - x[1]) / x[2]) ** 2)
    spectrum = colour.SpectralDistribution(reflectance, wavelengths)
    observer = colour.MSDS_CMFS["CIE 1931 2 Degree Standard Observer"]
    return colour.sd_to_XYZ(spectrum, observer, colour.SDS_ILLUMINANTS["D65"])[1]


def appearance_chroma(x=(30.0, 22.0, 12.0, 200.0)):
    """Chroma in the CIECAM02 appearance model."""
    return colour.XYZ_to_CIECAM02(x[:3], np.array([95.05, 100.0, 108.88]), x[3], 20.0).C
