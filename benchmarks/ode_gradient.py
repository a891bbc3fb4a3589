"""The gradient through ``solve_ivp`` with 50 parameters, against forward differences.

Each time is the least of several calls that alternate between the methods. The error is relative
to central differences of much tighter solves.
"""

import time

import numpy as np
from scipy.integrate import solve_ivp
from scipy.optimize import approx_fprime

import npgrad

TIMES = np.linspace(0, 20, 41)
REPEATS = 5
rng = np.random.default_rng(0)


def food_web(p, rtol=1e-6):
    """Five species, with pairwise interactions and a seasonal change in each."""
    mean, seasonal = p.reshape(2, 5, 5)

    def rates(t, y):
        return y * (1 + (mean + seasonal * np.sin(t)) @ y)

    path = solve_ivp(rates, (0, 20), np.full(5, 0.3), t_eval=TIMES, rtol=rtol, atol=rtol / 1e3)
    return np.mean((path.y - 1) ** 2)


def reaction_chain(p, rtol=1e-6):
    """A pulsed feed into 25 species, each with a saturating conversion into the next."""
    speed, saturation = p.reshape(2, 25)

    def rates(t, y):
        flux = speed * y / (saturation + y)
        change = -flux
        change[1:] += flux[:-1]
        change[0] += np.sin(t) ** 2
        return change

    path = solve_ivp(rates, (0, 20), np.full(25, 0.3), t_eval=TIMES, rtol=rtol, atol=rtol / 1e3)
    return np.mean((path.y - 1) ** 2)


PROBLEMS = {
    food_web: (0.15 * rng.normal(size=(2, 5, 5)) - [np.eye(5), np.zeros((5, 5))]).ravel(),
    reaction_chain: rng.uniform(1, 2, 50),
}


def measure(loss, p):
    """The seconds and the error, of npgrad and of forward differences."""
    methods = npgrad.grad(loss), lambda p: approx_fprime(p, loss)
    seconds = np.full(2, np.inf)
    for _ in range(REPEATS):
        for i, method in enumerate(methods):
            start = time.perf_counter()
            method(p)
            seconds[i] = min(seconds[i], time.perf_counter() - start)
    exact = np.array([loss(p + h, 1e-11) - loss(p - h, 1e-11) for h in 1e-5 * np.eye(50)]) / 2e-5
    return seconds, [np.abs(method(p) - exact).max() / np.abs(exact).max() for method in methods]


def main():
    print(f"{'':<16}{'npgrad':>10}{'error':>8}{'differences':>14}{'error':>8}{'ratio':>8}")
    for loss, p in PROBLEMS.items():
        (ours, theirs), errors = measure(loss, p)
        print(
            f"{loss.__name__:<16}{1e3 * ours:>7.1f} ms{errors[0]:>8.0e}"
            f"{1e3 * theirs:>11.1f} ms{errors[1]:>8.0e}{theirs / ours:>8.1f}"
        )


if __name__ == "__main__":
    main()
