"""
A stiff reaction network, with error bars
=========================================

Fit the rate constants of a stiff reaction network, with error bars from the Hessian.

The network is Robertson's, whose rates span nine orders of magnitude::

    A -> B,    B + B -> C + B,    B + C -> A + C

The model is plain SciPy, and the measurements are simulated. The covariance is the inverse of the
Hessian of the negative log-likelihood (Laplace's approximation), taken through ``solve_ivp``.
"""

import numpy as np
from matplotlib.figure import Figure
from scipy.integrate import solve_ivp

import npgrad
from npgrad.optim import least_squares

SECONDS = np.geomspace(1e-4, 1e5, 28)
TRUE = np.log([0.04, 3e7, 1e4])
GUESS = np.log([0.1, 1e7, 3e3])
SCALES = np.array([[1], [3e4], [1]])  # B is a trace species, measured with a finer instrument.
NOISE = 0.02


def signals(log_rates, seconds):
    k = np.exp(log_rates)

    def rates(t, y):
        a, b, c = y
        first, second, third = k[0] * a, k[1] * b * b, k[2] * b * c
        return [third - first, first - second - third, second]

    span = 0, seconds[-1]
    return SCALES * solve_ivp(rates, span, [1, 0, 0], "LSODA", seconds, rtol=1e-7, atol=1e-12).y


def measurements():
    exact = signals(TRUE, SECONDS)
    return exact + np.random.default_rng(0).normal(0, NOISE, exact.shape)


def fit(seen):
    """The logarithms of the rate constants, and their covariance."""

    def residuals(log_rates):
        return np.ravel(signals(log_rates, SECONDS) - seen) / NOISE

    best = least_squares(residuals, GUESS).x
    curvature = npgrad.hessian(lambda x: np.sum(residuals(x) ** 2) / 2)(best)
    return best, np.linalg.inv(curvature)


def draw(seen, best, covariance, path):
    seconds = np.geomspace(SECONDS[0], SECONDS[-1], 200)
    slopes = npgrad.jacobian(signals)(best, seconds)
    bands = 2 * np.sqrt(np.einsum("sti,ij,stj->st", slopes, covariance, slopes))
    figure = Figure()
    axes = figure.subplots()
    names = "A", "B x 30,000", "C"
    for name, points, curve, band in zip(names, seen, signals(best, seconds), bands, strict=True):
        (line,) = axes.semilogx(seconds, curve, label=name)
        axes.fill_between(seconds, curve - band, curve + band, color=line.get_color(), alpha=0.3)
        axes.errorbar(SECONDS, points, NOISE, fmt=".", color=line.get_color())
    axes.set(xlabel="time (s)", ylabel="concentration", title="The fit, with two standard errors")
    axes.legend()
    figure.savefig(path)


def main(path="reaction_network.png"):
    seen = measurements()
    best, covariance = fit(seen)
    print(f"{'':<4}{'true':>10}{'fitted':>10}")
    for i, error in enumerate(np.sqrt(np.diag(covariance))):
        print(f"k{i + 1:<3}{np.exp(TRUE[i]):>10.3g}{np.exp(best[i]):>10.3g} +- {error:.1%}")
    draw(seen, best, covariance, path)
    print(f"The plot is in {path}")


if __name__ == "__main__":
    main()
