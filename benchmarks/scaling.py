"""Check that a loop over n elements costs O(n), in time and in memory.

    python benchmarks/scaling.py [-n 2000] [--repeats 3]

The loop updates one array element per step. A library that copies the array, or its gradient, at
each step takes up to 100 times as much at ten times the length. Exits with 1 if a ratio is above
the target.
"""

from __future__ import annotations

import argparse
import gc
import sys
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import npgrad

FACTOR = 10
TARGET = 12.0

Floats = NDArray[np.float64]
Call = Callable[[], Any]
Prepare = Callable[[Floats], Call]  # Does the set-up, and returns the call to be measured.


def recurrence(x: Floats) -> np.float64:
    """Each element is overwritten by a function of itself and of the one before it."""
    y = x.copy()
    for i in range(1, len(y)):
        y[i] += 0.5 * np.sin(y[i - 1])
    return np.sum(y * y)


def _first_call(x: Floats) -> Call:
    return partial(npgrad.jit(npgrad.grad(recurrence), strict=True), x)


def _replay(x: Floats) -> Call:
    call = _first_call(x)
    call()
    np.testing.assert_allclose(call(), npgrad.grad(recurrence)(x), rtol=1e-9, atol=1e-9)
    return call


MODES: dict[str, Prepare] = {
    "grad": lambda x: partial(npgrad.grad(recurrence), x),
    "hvp": lambda x: partial(npgrad.hvp(recurrence), x, np.ones_like(x)),
    "jit(grad), first call": _first_call,
    "jit(grad), replay": _replay,
}


def seconds(call: Call) -> float:
    """The time of one call, garbage collections during it included."""
    gc.collect()
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def peak_bytes(call: Call) -> int:
    """The most memory that one call holds. Tracing slows it, so it is never timed as well."""
    gc.collect()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def measure(prepare: Prepare, n: int, repeats: int) -> tuple[float, int]:
    """The best time and the peak memory at length ``n``."""
    x = np.random.default_rng(0).normal(size=n)
    call = prepare(x)
    call()  # Imports and kernel compilation do not depend on the length.
    times = []
    for _ in range(repeats):
        call = prepare(x) if prepare is _first_call else call
        times.append(seconds(call))
    return min(times), peak_bytes(prepare(x) if prepare is _first_call else call)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("-n", type=int, default=2000, help="the shorter length")
    parser.add_argument("--repeats", type=int, default=3, help="timed calls at each length")
    args = parser.parse_args()
    if args.n < 2 or args.repeats < 1:
        parser.error("-n must be at least 2, and --repeats at least 1")

    headings = ("ms, n", f"ms, {FACTOR}n", "ratio", "MB, n", f"MB, {FACTOR}n", "ratio")
    print(f"{f'n = {args.n}':22}" + "".join(f"{heading:>10}" for heading in headings))
    worst = 0.0
    for name, prepare in MODES.items():
        time_1, peak_1 = measure(prepare, args.n, args.repeats)
        time_2, peak_2 = measure(prepare, FACTOR * args.n, args.repeats)
        times = 1e3 * time_1, 1e3 * time_2, time_2 / time_1
        peaks = peak_1 / 1e6, peak_2 / 1e6, peak_2 / peak_1
        print(f"{name:22}" + "".join(f"{x:10.2f}" for x in (*times, *peaks)), flush=True)
        worst = max(worst, times[-1], peaks[-1])
    print(f"worst ratio {worst:.1f}; the target is at most {TARGET:g}")
    return int(worst > TARGET)


if __name__ == "__main__":
    sys.exit(main())
