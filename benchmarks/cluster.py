"""Time data_parallel on a compute-bound loss, with one worker process and with two.

Each worker is held to one core, so that one worker does not use both by its own threads.
"""

from __future__ import annotations

import os
import time
from typing import Any

import numpy as np
from distributed import Client, LocalCluster

from npgrad.distributed import data_parallel


def loss(w: Any, x: Any, y: Any) -> Any:
    """The error of a deep network whose layers share their weights."""
    for _ in range(16):
        x = np.tanh(x @ w)
    return np.sum((x - y) ** 2)


def keep_to_one_core(dask_worker: Any) -> None:
    """Runs on each worker, before it loads npgrad."""
    cores = sorted(os.sched_getaffinity(0))
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), [cores[dask_worker.name % len(cores)]])


def main() -> None:
    """Print the shortest step of each, and their ratio."""
    rng = np.random.default_rng(0)
    shards = [tuple(rng.normal(size=(2, 2000, 256))) for _ in range(4)]
    w, times = rng.normal(size=(256, 256)) / 16, {}
    for workers in 1, 2:
        options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
        with LocalCluster(n_workers=workers, **options) as cluster, Client(cluster) as client:
            client.run(keep_to_one_core)
            f, steps = data_parallel(loss, shards, client), []
            for _ in range(9):
                start = time.perf_counter()
                f(w)
                steps.append(time.perf_counter() - start)
        times[workers] = min(steps)
    print(f"one worker {times[1]:.2f} s, two {times[2]:.2f} s: ratio {times[1] / times[2]:.2f}")


if __name__ == "__main__":
    main()
