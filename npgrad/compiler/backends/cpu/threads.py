"""A pool for kernels, which release the GIL.

numba's own ``parallel=True`` is avoided: its OpenMP layer kills a forked child, and its workqueue
layer aborts when two threads call it. A ``SimpleQueue`` hands over faster than an executor.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any

from npgrad.core import forks

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.jobs: SimpleQueue[Any] = SimpleQueue()
        self.workers = 0

    def run(self, kernel: Callable[..., None], calls: Sequence[Any], keep_alive: Any) -> None:
        """Make all the calls, the first of them in this thread."""
        if len(calls) == 1:
            kernel(*calls[0])
            return
        while self.workers < len(calls) - 1:
            self.workers += 1
            threading.Thread(target=_work, args=(self.jobs,), name="npgrad", daemon=True).start()
        done: SimpleQueue[None] = SimpleQueue()
        for arguments in calls[1:]:
            # The job holds the arrays, since Ctrl-C may end the wait below before it is done.
            self.jobs.put((kernel, arguments, done, keep_alive))
        kernel(*calls[0])
        for _ in calls[1:]:
            done.get()


def _work(jobs: SimpleQueue[Any]) -> None:
    while True:
        kernel, arguments, done, keep_alive = jobs.get()
        kernel(*arguments)
        del arguments, keep_alive
        done.put(None)


pool = _Pool()
forks.in_child(pool.reset)
