"""Time ``npgrad.optim.minimize`` against SciPy's finite differences; see docs/benchmarks.md."""

from __future__ import annotations

import argparse
import sys
import time
from typing import Any

import numpy as np
import scipy.optimize

import npgrad.optim

TARGET = 20.0


def denoising(x: Any, observed: Any) -> Any:
    """Score a signal by a robust misfit and its smoothed total variation."""
    misfit = np.sum(np.log(np.cosh(x - observed)))
    return misfit + 2.0 * np.sum(np.sqrt(np.diff(x) ** 2 + 1e-2))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", type=int, default=1000, help="the number of parameters")
    n = parser.parse_args().n
    steps = np.sign(np.sin(np.linspace(0.0, 20.0, n)))
    observed = steps + 0.3 * np.random.default_rng(0).normal(size=n)
    # By default, SciPy's differences would use up the allowed calls in 15 iterations.
    shared = {"args": (observed,), "method": "L-BFGS-B", "options": {"maxfun": 10**8}}

    seconds, minima = [], []
    for module in scipy.optimize, npgrad.optim:
        start = time.perf_counter()
        result = module.minimize(denoising, np.zeros(n), **shared)
        seconds.append(time.perf_counter() - start)
        minima.append(result.fun if result.success else np.nan)
        print(
            f"{module.__name__:15}{seconds[-1]:8.3f} s{result.nit:6} iterations"
            f"{result.nfev:9} calls   minimum {result.fun:.6f}"
        )
    if not np.isclose(*minima, rtol=1e-6):
        print("the two did not converge to the same minimum")
        return 1
    ratio = seconds[0] / seconds[1]
    print(f"{ratio:.0f} times faster on {n} parameters (target {TARGET:.0f})")
    return 0 if ratio >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
