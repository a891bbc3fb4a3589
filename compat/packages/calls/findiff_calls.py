"""Calls into findiff, as its users write them."""

import numpy as np
from findiff import PDE, BoundaryConditions, Coefficient, Diff, Identity

PACKAGE = "findiff"
FIELD = "finite differences"

_GRID = np.linspace(0.0, 2.0, 31)
_STEP = _GRID[1] - _GRID[0]


def oscillator_residual(x=(2.7, 0.4)):
    """Residual of a trial solution in a damped oscillator's equation."""
    trial = np.exp(-x[1] * _GRID) * np.cos(x[0] * _GRID)
    derivative = Diff(0, _STEP, acc=4)
    return np.mean(((derivative**2)(trial) + 0.5 * derivative(trial) + 9.0 * trial) ** 2)


def fin_temperature(x=(1.8, 80.0)):
    """Mean temperature of a cooling fin, from a boundary value problem."""
    operator = Diff(0, _STEP) ** 2 + Coefficient(-x[0] * np.ones(_GRID.shape)) * Identity()
    boundary = BoundaryConditions(_GRID.shape)
    boundary[0] = x[1]
    boundary[-1] = 20.0
    return PDE(operator, np.zeros(_GRID.shape), boundary).solve().mean()
