"""Calls into uncertainties, as its users write them."""

import numpy as np
from uncertainties import ufloat, umath, unumpy

PACKAGE = "uncertainties"
FIELD = "error propagation"


def pendulum_uncertainty(x=(1.2, 0.005, 9.8)):
    """Propagated standard deviation of a pendulum's period."""
    return (2 * np.pi * umath.sqrt(ufloat(x[0], x[1]) / ufloat(x[2], 0.02))).std_dev


def decay_upper_bound(x=(0.35, 0.04)):
    """Mean plus two standard deviations of a sum over uncertain times."""
    times = unumpy.uarray([1.0, 2.0, 3.5, 5.0], x[1] * np.ones(4))
    total = unumpy.exp(-x[0] * times).sum()
    return total.nominal_value + 2 * total.std_dev
