"""
Hyperparameters of a Gaussian process
=====================================

Fit a Gaussian process's kernel by maximising the marginal likelihood.

The likelihood is written with SciPy's Cholesky routines, as it would be without npgrad.
"""

import numpy as np
import scipy.optimize
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy.linalg import cho_factor, cho_solve

import npgrad

Floats = NDArray[np.float64]

NOISE = 0.1
GUESS = np.log([1.0, 1.0, 0.5])  # The length scale, the amplitude and the noise.


def truth(x: Floats) -> Floats:
    return np.sin(x) + 0.5 * np.sin(2.3 * x)


def make_data(n: int = 80) -> tuple[Floats, Floats]:
    rng = np.random.default_rng(0)
    x = np.sort(rng.uniform(0, 10, n))
    return x, truth(x) + NOISE * rng.standard_normal(n)


def kernel(log_params: Floats, x1: Floats, x2: Floats) -> Floats:
    length, amplitude, _ = np.exp(log_params)
    return amplitude**2 * np.exp(-0.5 * ((x1[:, None] - x2) / length) ** 2)


def factorise(log_params: Floats, x: Floats) -> tuple[Floats, bool]:
    """The Cholesky factor of the observations' covariance."""
    covariance = kernel(log_params, x, x)
    covariance[np.diag_indices_from(covariance)] += np.exp(2 * log_params[2])
    return cho_factor(covariance, lower=True)


def negative_log_likelihood(log_params: Floats, x: Floats, y: Floats) -> np.float64:
    factor = factorise(log_params, x)
    log_determinant = 2 * np.sum(np.log(np.diag(factor[0])))
    return 0.5 * (y @ cho_solve(factor, y) + log_determinant + len(x) * np.log(2 * np.pi))


def predict(log_params: Floats, x: Floats, y: Floats, points: Floats) -> Floats:
    """The posterior mean."""
    return kernel(log_params, points, x) @ cho_solve(factorise(log_params, x), y)


def fit(x: Floats, y: Floats) -> scipy.optimize.OptimizeResult:
    objective = npgrad.value_and_grad(negative_log_likelihood)
    return scipy.optimize.minimize(objective, GUESS, args=(x, y), jac=True, method="L-BFGS-B")


def draw(log_params: Floats, x: Floats, y: Floats, points: Floats) -> None:
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    axes.plot(x, y, "k.", label="observations")
    axes.plot(points, truth(points), "--", label="true function")
    axes.plot(points, predict(log_params, x, y, points), label="posterior mean")
    axes.legend()
    figure.savefig("gaussian_process.png")


def main() -> None:
    x, y = make_data()
    result = fit(x, y)
    if not result.success:
        raise SystemExit(f"the fit did not converge: {result.message}")
    curvature = npgrad.hessian(negative_log_likelihood)(result.x, x, y)
    errors = np.sqrt(np.diag(np.linalg.inv(curvature)))
    print(f"negative log-likelihood {result.fun:.3f} after {result.nfev} gradient evaluations")
    names = ["length scale", "amplitude", "noise"]
    for name, value, error in zip(names, np.exp(result.x), errors, strict=True):
        print(f"  {name:<14}{value:.3f} +- {error:.0%}")
    points = np.linspace(0, 10, 200)
    misses = predict(result.x, x, y, points) - truth(points)
    print(f"rms error of the posterior mean {np.sqrt(np.mean(misses**2)):.3f}")
    draw(result.x, x, y, points)


if __name__ == "__main__":
    main()
