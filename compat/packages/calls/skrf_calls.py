"""Calls into scikit-rf, as its users write them."""

import numpy as np
import skrf as rf
from skrf.media import DefinedGammaZ0, MLine

PACKAGE = "scikit-rf"
FIELD = "microwave engineering"

_BAND = rf.Frequency(0.8, 1.2, 9, unit="GHz")


def matching_network(x=(9.0, 1.3)):
    """Mean reflected power of an LC match to a resistive load."""
    line = DefinedGammaZ0(frequency=_BAND, z0=50.0)
    network = line.inductor(x[0] * 1e-9) ** line.shunt_capacitor(x[1] * 1e-12) ** line.load(0.5)
    return np.mean(network.s_mag[:, 0, 0] ** 2)


def microstrip_loss(x=(2.2, 4.4, 60.0)):
    """Mean transmission in decibels of a microstrip line."""
    medium = MLine(
        frequency=_BAND, w=x[0] * 1e-3, h=1.6e-3, t=35e-6, ep_r=x[1], tand=0.02, z0_port=50.0
    )
    return medium.line(x[2], unit="mm").s_db[:, 1, 0].mean()


def one_port_impedance(x=(0.4, 0.7)):
    """Mean input resistance of a Network built from S-parameters."""
    reflection = x[0] * np.exp(-1j * x[1] * _BAND.f / 1e9)
    return rf.Network(frequency=_BAND, s=reflection, z0=50.0).z[:, 0, 0].real.mean()
