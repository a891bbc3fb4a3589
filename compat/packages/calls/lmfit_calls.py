"""Calls into lmfit, as its users write them."""

import lmfit
import numpy as np
from lmfit.lineshapes import voigt
from lmfit.models import GaussianModel, LinearModel

PACKAGE = "lmfit"
FIELD = "curve fitting"

_GRID = np.linspace(0.0, 10.0, 41)
_PEAK = 2.0 / (1.0 + (_GRID - 5.0) ** 2) + 0.05 * _GRID
_DECAY = 3.0 * np.exp(-0.4 * _GRID) + 0.05 * np.sin(3.0 * _GRID)


def voigt_misfit(x=(5.0, 4.8, 0.6, 0.5)):
    """Misfit of a Voigt line shape."""
    return np.sum((voigt(_GRID, x[0], x[1], x[2], x[3]) - _PEAK) ** 2)


def composite_model_misfit(x=(4.5, 5.2, 1.1, 0.04)):
    """Misfit of a peak on a sloping background, through Parameters."""
    model = GaussianModel() + LinearModel()
    params = model.make_params(amplitude=x[0], center=x[1], sigma=x[2], slope=x[3], intercept=0.1)
    return np.sum((model.eval(params, x=_GRID) - _PEAK) ** 2)


def constrained_decay_misfit(x=(2.7, 2.0)):
    """Misfit of a decay whose rate is tied to a half-life by an expression."""
    params = lmfit.Parameters()
    params.add("amplitude", value=x[0], min=0.0)
    params.add("half_life", value=x[1])
    params.add("rate", expr="log(2) / half_life")
    values = params.valuesdict()
    return np.sum((values["amplitude"] * np.exp(-values["rate"] * _GRID) - _DECAY) ** 2)
