"""
A drug in the blood: a fit through odeint
=========================================

Fit a drug's absorption and saturable elimination to concentrations, through ``odeint``.

The model is plain SciPy. ``npgrad.jacobian`` gives ``curve_fit`` the derivative of the solution,
from which come both its steps and the standard errors. The measurements are simulated.
"""

import numpy as np
from matplotlib.figure import Figure
from scipy.integrate import odeint
from scipy.optimize import curve_fit

import npgrad

DOSE = 300.0  # mg, by mouth
HOURS = np.array([0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 10, 12, 16, 20, 24])
NAMES = ["absorption (1/h)", "volume (L)", "v_max (mg/h)", "k_m (mg/L)"]
TRUE = np.array([1.2, 35.0, 24.0, 3.0])
GUESS = np.array([0.5, 20.0, 10.0, 1.0])
NOISE = 0.05  # mg/L


def rates(amounts, t, absorption, volume, v_max, k_m):
    gut, blood = amounts
    level = blood / volume
    return [-absorption * gut, absorption * gut - v_max * level / (k_m + level)]


def concentration(params, hours):
    amounts = odeint(rates, [DOSE, 0], np.r_[0, hours], args=tuple(params))
    return amounts[1:, 1] / params[1]


def measurements():
    return concentration(TRUE, HOURS) + np.random.default_rng(0).normal(0, NOISE, HOURS.size)


def fit(levels):
    """The parameters and their standard errors."""
    jacobian = npgrad.jacobian(concentration)
    params, covariance = curve_fit(
        lambda hours, *params: concentration(params, hours),
        HOURS,
        levels,
        GUESS,
        sigma=np.full(HOURS.size, NOISE),
        absolute_sigma=True,
        bounds=(0, np.inf),
        jac=lambda hours, *params: jacobian(np.array(params), hours),
    )
    return params, np.sqrt(np.diag(covariance))


def draw(levels, params):
    hours = np.linspace(HOURS[0], HOURS[-1], 200)
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    axes.plot(hours, concentration(params, hours), label="fitted")
    axes.plot(HOURS, levels, "o", label="measured")
    axes.set(xlabel="hours after the dose", ylabel="concentration (mg/L)")
    axes.legend()
    figure.savefig("ode_fit.png")


def main():
    levels = measurements()
    params, errors = fit(levels)
    print(f"{'':<18}{'true':>8}{'fitted':>10}")
    for name, true, value, error in zip(NAMES, TRUE, params, errors, strict=True):
        print(f"{name:<18}{true:>8.2f}{value:>10.2f} +- {error:.2f}")
    draw(levels, params)


if __name__ == "__main__":
    main()
