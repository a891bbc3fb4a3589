"""Time the compiled value and gradient of the corpus against its plain value.

See docs/benchmarks.md.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import npgrad

sys.path.append(str(Path(__file__).resolve().parents[1] / "compat" / "corpus"))
import registry  # noqa: E402

SLICES = 5
SLICE_SECONDS = 0.02


def median_time(f: Callable[[Any], Any], x0: Any) -> float:
    """Time one slice of calls, each on a fresh argument since a program may overwrite it."""
    times: list[float] = []
    deadline = time.perf_counter() + SLICE_SECONDS
    while not times or time.perf_counter() < deadline:
        x = x0.copy()
        start = time.perf_counter()
        f(x)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", metavar="NAME", default="", help="part of a name, or a whole tag")
    pattern = parser.parse_args().k
    cases = [case for case in registry.load() if pattern in case.name or pattern in case.tags]
    warnings.simplefilter("ignore")

    ratios = []
    print(f"{'program':30}{'numpy, us':>12}{'npgrad-jit, us':>16}{'ratio':>8}")
    for case in cases:
        # A copy of its own, since state that the plain calls change would fail the guards.
        compiled = npgrad.jit(npgrad.value_and_grad(case.reloaded().f), strict=True)
        try:
            compiled(case.x0.copy())
            value, gradient = compiled(case.x0.copy())
        except (RuntimeError, TypeError) as error:
            print(f"{case.name:30}left out: {str(error).splitlines()[0][:90]}", flush=True)
            continue
        expected = npgrad.grad(case.f)(case.x0.copy())
        np.testing.assert_allclose(value, case.f(case.x0.copy()), rtol=1e-8, err_msg=case.name)
        np.testing.assert_allclose(
            gradient, expected, atol=case.tol * abs(expected).max(), err_msg=case.name
        )
        slices = [[median_time(f, case.x0) for f in (case.f, compiled)] for _ in range(SLICES)]
        plain, both = 1e6 * np.min(slices, axis=0)
        ratios.append(both / plain)
        print(f"{case.name:30}{plain:12.1f}{both:16.1f}{ratios[-1]:8.2f}", flush=True)
    if not ratios:
        parser.error("no selected program compiles")
    mean = statistics.geometric_mean(ratios)
    print(f"geometric mean {mean:.2f} over the {len(ratios)} of {len(cases)} programs that compile")
    return 0


if __name__ == "__main__":
    sys.exit(main())
