"""Time a whole training step (gradient and Adam update), compiled, beside PyTorch's.

The two take turns, with all threads and with one; a time is the lowest median of its slices. They
start from the same weights, and their losses over four steps have to agree.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import npgrad
from npgrad import nn
from run import one_thread, wait_until_idle

RATE = 1e-5  # So small that the batch is never learnt: subnormal gradients are slow.
Build = Callable[[Any, dict[str, Any]], list[Any]]


def mlp(lib: Any, options: dict[str, Any]) -> list[Any]:
    """784-256-256-10."""
    return [lib.Linear(*size, **options) for size in [(784, 256), (256, 256), (256, 10)]]


def convnet(side: int) -> Build:
    """Two 3 x 3 convolutions, each with pooling, and a linear layer."""
    return lambda lib, options: [
        lib.Conv2d(1, 16, 3, padding=1, **options),
        lib.Conv2d(16, 32, 3, padding=1, **options),
        lib.Linear(32 * (side // 4) ** 2, 10, **options),
    ]


MODELS: dict[str, tuple[Build, tuple[int, ...]]] = {
    "mlp": (mlp, (128, 784)),
    "convnet 8 x 8": (convnet(8), (64, 1, 8, 8)),
    "convnet 28 x 28": (convnet(28), (64, 1, 28, 28)),
}


def forward(layers: list[Any], x: Any, relu: Any, pool: Any) -> Any:
    """The same network in either library."""
    for layer in layers[:-1]:
        x = relu(layer(x))
        x = pool(x, 2) if x.ndim == 4 else x
    return layers[-1](x.reshape(len(x), -1))


def steps(build: Build, x: Any, labels: Any) -> dict[str, Callable[[], Any]]:
    """One step in each library, as a function that returns the loss."""
    ours, theirs = build(nn, {"dtype": np.float32, "rng": 0}), build(torch.nn, {})
    for mine, other in zip(ours, theirs, strict=True):
        other.load_state_dict({k: torch.from_numpy(v) for k, v in mine.state_dict().items()})
    optimiser = npgrad.optim.Adam(ours, RATE)
    their_optimiser = torch.optim.Adam([p for layer in theirs for p in layer.parameters()], RATE)

    def step(x: Any, labels: Any) -> Any:
        optimiser.zero_grad()
        loss = nn.cross_entropy(forward(ours, x, lambda x: np.maximum(x, 0), nn.max_pool2d), labels)
        loss.backward()
        optimiser.step()
        return loss.item()

    def their_step() -> Any:
        their_optimiser.zero_grad()
        scores = forward(theirs, torch.from_numpy(x), torch.relu, functional.max_pool2d)
        loss = functional.cross_entropy(scores, torch.from_numpy(labels))
        loss.backward()
        their_optimiser.step()
        return loss.item()

    compiled = npgrad.jit(step, strict=True)
    return {"torch": their_step, "npgrad-jit": lambda: compiled(x, labels)}


def median_time(call: Callable[[], Any], seconds: float = 0.15) -> float:
    """The median time of calls for about so long."""
    times, deadline = [], time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    wait_until_idle()
    return statistics.median(times)


def main() -> None:
    """Print the milliseconds of each, and their ratio."""
    rng = np.random.default_rng(0)
    print(f"{'ms':16}{'torch':>8}{'npgrad-jit':>12}{'ratio':>8}")
    for name, (build, shape) in MODELS.items():
        calls = steps(
            build, rng.standard_normal(shape, np.float32), rng.integers(10, size=shape[0])
        )
        np.testing.assert_allclose(*[[call() for _ in range(4)] for call in calls.values()], 1e-3)
        times: dict[str, list[float]] = {tool: [] for tool in calls}
        for turn in range(8):
            for tool, call in calls.items():
                with one_thread() if turn % 2 else nullcontext():
                    times[tool].append(median_time(call))
        theirs, ours = (1e3 * min(slices) for slices in times.values())
        print(f"{name:16}{theirs:8.2f}{ours:12.2f}{ours / theirs:8.2f}")


if __name__ == "__main__":
    main()
