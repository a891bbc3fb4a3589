"""Memory over 100,000 calls, a tape of a million operations, and what checkpoints save."""

from __future__ import annotations

import gc
import sys
import threading
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import psutil

import npgrad


def fills(x: Any) -> Any:
    """A loss with a plain buffer."""
    out = np.zeros(len(x))
    out[1:] = x[1:] ** 2
    return out @ x


def _with_changing_shapes(f: Any) -> Callable[[int], Any]:
    return lambda i: f(np.ones(2 + i % 50))


# Each makes a function of the number of the call.
CALLS: dict[str, Callable[[], Callable[[int], Any]]] = {
    "eager": lambda: lambda i: npgrad.grad(lambda x: fills(x) * i)(np.ones(2 + i % 50)),
    "one jit": lambda: _with_changing_shapes(npgrad.jit(npgrad.grad(fills))),
    "fresh jits": lambda: lambda i: npgrad.jit(npgrad.grad(lambda x: x @ x * i))(np.ones(i % 50)),
    "fresh code": lambda: lambda i: npgrad.grad(eval(f"lambda x: x * {i}"))(1.0),
}


def objects_left(call: Callable[[int], Any], count: int) -> int:
    """How many more objects there are after so many calls than after as many before them."""
    sizes = []
    for start in 0, count:
        for i in range(start, start + count):
            call(i)
        gc.collect()
        sizes.append(len(gc.get_objects()))
    return sizes[1] - sizes[0]


def chain(x: Any, count: int) -> Any:
    """So many operations, each on the result of the last."""
    for _ in range(count):
        x = x + 1.0
    return x


def _by_backward(count: int) -> Any:
    x = npgrad.asarray(0.0, requires_grad=True)
    chain(x, count)  # Dropped without a backward pass.
    chain(x, count).backward()
    return x.grad.item()


LONG_TAPES = {"grad": lambda count: npgrad.grad(chain)(0.0, count), "backward": _by_backward}


def in_a_small_stack(f: Callable[[int], Any], count: int) -> Any:
    """Call in a thread whose stack any deep recursion overflows, in C as well."""
    before = threading.stack_size(1 << 20)
    try:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(f, count).result()
    finally:
        threading.stack_size(before)


def simulation_peaks(blocks: int, steps: int) -> list[int]:
    """The peak bytes of the gradient of a simulation, without checkpoints and with."""

    def advance(u: Any) -> Any:
        for _ in range(steps):
            u = u + 0.001 * np.sin(u) * np.roll(u, 1)
        return u

    def loss(u: Any, block: Any) -> Any:
        for _ in range(blocks):
            u = block(u)
        return np.sum(u)

    peaks, gradients = [], []
    for block in advance, npgrad.checkpoint(advance):
        tracemalloc.start()
        gradients.append(npgrad.grad(loss)(np.linspace(0, 1, 1000), block))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    np.testing.assert_allclose(*gradients)
    return peaks


def main(calls: int = 100_000) -> None:
    """Print the figures."""
    for name, make in CALLS.items():
        call, sizes = make(), []
        for i in range(1, calls + 1):
            call(i)
            if i in (calls // 10, calls):
                sizes.append(psutil.Process().memory_info().rss / 1e6)
        print(
            f"{name}: {sizes[0]:.1f} MB after a tenth of {calls} calls, {sizes[1]:.1f} MB after all"
        )
    for name, style in LONG_TAPES.items():
        start = time.perf_counter()
        assert in_a_small_stack(style, 10**6) == 1
        print(f"a million operations by {name}: {time.perf_counter() - start:.0f} s")
    plain, saved = (peak / 1e6 for peak in simulation_peaks(100, 100))
    print(f"10,000 steps: {plain:.0f} MB, and {saved:.1f} MB with checkpoints")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
