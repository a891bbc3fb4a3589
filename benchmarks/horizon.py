"""Time each stage of compiling an unrolled GRU's gradient, at horizons of 10, 100 and 1,000.

Linear cost gives 10 from one horizon to the next, and the script fails above 12.
"""

from __future__ import annotations

import gc
import sys
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

import npgrad
from npgrad import nn

HORIZONS = {10: 30, 100: 8, 1000: 3}  # With the number of repeats, of which the best counts.
LIMIT = 12


def loss(cell: nn.GRUCell, xs: Any) -> Any:
    """The size of the last state."""
    h = None
    for x in xs:
        h = cell(x, h)
    return np.sum(h**2)


def seconds(f: Callable[[], Any], repeats: int) -> float:
    """The shortest of some calls."""
    times = []
    for _ in range(repeats):
        gc.collect()
        start = time.perf_counter()
        result = f()
        times.append(time.perf_counter() - start)
        del result
    return min(times)


def stages(horizon: int) -> dict[str, Callable[[], Any]]:
    """Each stage as a call. The last is the whole first call of jit, with its kernels cached."""
    cell, xs = nn.GRUCell(16, 32, rng=0), np.random.default_rng(0).normal(size=(horizon, 8, 16))
    vector, unravel = nn.ravel(cell)

    def f(vector: Any, xs: Any) -> Any:
        return loss(unravel(vector), xs)

    gradient = npgrad.graph(npgrad.grad(f), vector, xs)
    return {
        "trace": lambda: npgrad.graph(f, vector, xs),
        "differentiate": lambda: npgrad.graph(npgrad.grad(f), vector, xs),
        "simplify": gradient.simplify,
        "compile": lambda: npgrad.jit(npgrad.grad(f), strict=True)(vector, xs),
    }


def main() -> int:
    """Print the times and their ratios."""
    times: dict[str, list[float]] = {}
    for horizon, repeats in HORIZONS.items():
        for name, call in stages(horizon).items():
            times.setdefault(name, []).append(seconds(call, repeats))
    print(f"{'ms':14}", *(f"{horizon:9}" for horizon in HORIZONS), "   ratios")
    ratios = {name: [b / a for a, b in pairwise(row)] for name, row in times.items()}
    for name, row in times.items():
        print(f"{name:14}", *(f"{1e3 * t:9.1f}" for t in row), *(f"{r:6.1f}" for r in ratios[name]))
    return int(max(map(max, ratios.values())) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
