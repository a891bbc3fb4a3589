"""Calls into tmm, as its users write them."""

import numpy as np
import tmm

PACKAGE = "tmm"
FIELD = "thin-film optics"


def coating_reflectance(x=(95.0, 60.0, 1.38, 2.1)):
    """Mean reflectance of a two-layer coating on glass."""
    indices = [1.0, x[2], x[3], 1.52]
    thicknesses = [np.inf, x[0], x[1], np.inf]
    return np.mean([tmm.coh_tmm("s", indices, thicknesses, 0.2, w)["R"] for w in (450, 550, 650)])


def ellipsometry_angle(x=(80.0, 1.46, 1.2)):
    """Ellipsometric psi of an oxide on silicon."""
    return tmm.ellips([1.0, x[1], 3.87 + 0.02j], [np.inf, x[0], np.inf], x[2], 633.0)["psi"]
