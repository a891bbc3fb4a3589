"""
The cost of a gradient through a loop with a branch
===================================================

A reservoir fills with rain, leaks, and spills when it is full. The script times the gradient of the
variance of its outflow, by finite differences and by npgrad, and draws how the variance depends on
the capacity.
"""

import time
import timeit

import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import approx_fprime

import npgrad

rain = np.random.default_rng(0).exponential(2.0, 100_000)
PARAMS = np.array([20.0, 0.1])


def flow_variance(params):
    capacity, leak = params
    store, flow = 0.0, np.zeros(len(rain))
    for day in range(len(rain)):
        store += rain[day]
        if store > capacity:
            flow[day] = store - capacity
            store = capacity
        flow[day] += leak * store
        store -= leak * store
    return np.var(flow)


def compare():
    """Print the gradient by each method, and the best time of five calls after the first."""
    methods = {
        "the function itself": flow_variance,
        "finite differences": lambda params: approx_fprime(params, flow_variance),
        "npgrad.grad": npgrad.grad(flow_variance),
    }
    for name, method in methods.items():
        start = time.perf_counter()
        result = method(PARAMS)
        first = time.perf_counter() - start
        best = min(timeit.repeat(lambda method=method: method(PARAMS), number=1, repeat=5))
        print(f"{name:<20}{1000 * best:>7.1f} ms (first call {first:.2f} s)  {np.round(result, 6)}")


def draw(path):
    capacities = np.linspace(10, 30, 41)
    value_and_gradient = npgrad.value_and_grad(flow_variance)
    results = [value_and_gradient(np.array([capacity, PARAMS[1]])) for capacity in capacities]
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    axes.plot(capacities, [value for value, _ in results], label="variance")
    for capacity, (value, gradient) in list(zip(capacities, results, strict=True))[4::8]:
        steps = np.array([-1.5, 0, 1.5])
        (tangent,) = axes.plot(capacity + steps, value + gradient[0] * steps, "C1o-", markevery=[1])
    tangent.set_label("tangents, from the gradient")
    axes.set(xlabel="capacity", ylabel="variance of the outflow")
    axes.legend()
    figure.savefig(path)


if __name__ == "__main__":
    compare()
    draw("reservoir.png")
    print("The plot is in reservoir.png")
