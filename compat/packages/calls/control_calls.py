"""Calls into control, as its users write them."""

import control as ct
import numpy as np

PACKAGE = "control"
FIELD = "control engineering"


def step_tracking_error(x=(2.0, 0.8)):
    """Integrated squared error of a PI loop's step response."""
    loop = ct.feedback(ct.tf([x[0], x[1]], [1, 0]) * ct.tf([1], [1, 2, 1]), 1)
    time, output = ct.step_response(loop, np.linspace(0.0, 10.0, 101))
    return float(np.trapezoid((1 - output) ** 2, time))


def regulator_cost(x=(3.0, 0.4, 2.0, 0.5)):
    """Optimal cost of a linear-quadratic regulator for a mass on a spring."""
    plant = ct.ss([[0, 1], [-x[0], -x[1]]], [[0], [1]], [[1, 0]], 0)
    _, riccati, _ = ct.lqr(plant, np.diag([x[2], 1.0]), x[3])
    return np.trace(riccati)


def frequency_response_gain(x=(2.5, 0.3)):
    """Mean gain in decibels of a second-order system."""
    s = ct.tf("s")
    system = x[0] ** 2 / (s**2 + 2 * x[1] * x[0] * s + x[0] ** 2)
    response = ct.frequency_response(system, np.logspace(-1, 1, 15))
    return float(np.mean(20 * np.log10(response.magnitude)))
