"""
Hares and lynx: a fit through a Runge-Kutta loop
================================================

Fit the Lotka-Volterra equations to the Hudson's Bay Company's lynx and hare counts.

The model is a Runge-Kutta loop that fills ``np.zeros``, with no thought for differentiation.
One line in ``main`` gives its gradient. The script draws the fit into ``lotka_volterra.png``.
"""

import time

import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import minimize

import npgrad

# Thousands of pelts traded by the Hudson's Bay Company in each year.
YEARS = np.arange(1900, 1921)
HARE = [30.0, 47.2, 70.2, 77.4, 36.3, 20.6, 18.1, 21.4, 22.0, 25.4, 27.1,
        40.3, 57.0, 76.6, 52.3, 19.5, 11.2, 7.6, 14.6, 16.2, 24.7]  # fmt: skip
LYNX = [4.0, 6.1, 9.8, 35.2, 59.4, 41.7, 19.0, 13.0, 8.3, 9.1, 7.4,
        8.0, 12.3, 19.5, 45.7, 51.1, 29.7, 15.8, 9.7, 10.1, 8.6]  # fmt: skip
COUNTS = np.column_stack([HARE, LYNX])

NAMES = ["hare birth", "predation", "lynx death", "lynx growth", "hares in 1900", "lynx in 1900"]
GUESS = np.array([0.5, 0.025, 0.8, 0.025, 30.0, 4.0])
STEPS_PER_YEAR = 4


def rates(state, alpha, beta, gamma, delta):
    hare, lynx = state
    return np.array([alpha * hare - beta * hare * lynx, delta * hare * lynx - gamma * lynx])


def simulate(params, steps_per_year=STEPS_PER_YEAR):
    """Both populations at every step from 1900 to 1920."""
    h = 1 / steps_per_year
    *constants, hare, lynx = params
    path = np.zeros(((len(YEARS) - 1) * steps_per_year + 1, 2))
    path[0] = hare, lynx
    for i in range(len(path) - 1):
        k1 = rates(path[i], *constants)
        k2 = rates(path[i] + h / 2 * k1, *constants)
        k3 = rates(path[i] + h / 2 * k2, *constants)
        k4 = rates(path[i] + h * k3, *constants)
        path[i + 1] = path[i] + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
    return path


def loss(log_params):
    """The mean squared error of the log counts. Logarithms keep the parameters positive."""
    yearly = simulate(np.exp(log_params))[::STEPS_PER_YEAR]
    return np.mean(np.log(yearly / COUNTS) ** 2)


def fit(objective, jac):
    """SciPy's result, and the seconds that it took."""
    start = time.perf_counter()
    result = minimize(objective, np.log(GUESS), jac=jac, method="BFGS")
    if not result.success:
        raise SystemExit(f"the fit did not converge: {result.message}")
    return result, time.perf_counter() - start


def row(name, values, style=""):
    print(f"{name:<14}" + "".join(f"{value:>20{style}}" for value in values))


def draw(params):
    path = simulate(params, steps_per_year=20)
    times = np.linspace(YEARS[0], YEARS[-1], len(path))
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    for column, name in enumerate(["hare", "lynx"]):
        axes.plot(times, path[:, column], f"C{column}", label=f"{name}, fitted")
        axes.plot(YEARS, COUNTS[:, column], f"C{column}o", label=f"{name}, counted")
    axes.set(xticks=YEARS[::5], ylabel="thousands of pelts")
    axes.legend()
    figure.savefig("lotka_volterra.png")


def main():
    loss_and_gradient = npgrad.value_and_grad(loss)  # The one added line.

    fits = [
        fit(loss_and_gradient, jac=True),
        fit(npgrad.jit(loss_and_gradient), jac=True),
        fit(loss, jac="2-point"),
    ]
    row("", ["npgrad", "npgrad with jit", "finite differences"])
    for i, name in enumerate(NAMES):
        row(name, [np.exp(result.x[i]) for result, _ in fits], ".4f")
    row("loss", [result.fun for result, _ in fits], ".6f")
    row("evaluations", [result.nfev for result, _ in fits], "d")
    row("seconds", [seconds for _, seconds in fits], ".2f")
    draw(np.exp(fits[0][0].x))


if __name__ == "__main__":
    main()
