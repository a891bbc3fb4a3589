"""Waits for a cluster's first worker."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from npgrad.errors import warn

QUIET_SECONDS = 10.0  # After this long, a warning tells the user what the wait is for.
# How long to wait for a cluster that asks for no worker. Someone may still scale it by hand.
HOPELESS_SECONDS = 20.0
_POLL_SECONDS = 0.05


@contextmanager
def at_least_one_worker(client: Any) -> Iterator[dict[str, int]]:
    """Wait until the cluster has a worker, and yield the number of threads of each worker."""
    if threads := client.nthreads():
        yield threads
        return
    # An adaptive cluster starts a worker only for a task, and keeps one that holds a result.
    demand = client.submit(bytes, 8, pure=False)
    try:
        yield _first_workers(client, demand)
    finally:
        demand.release()


def _first_workers(client: Any, demand: Any) -> dict[str, int]:
    start = expected = time.monotonic()
    has_warned = False
    while not (threads := client.nthreads()):
        now = time.monotonic()
        if demand.status == "error":
            demand.result()  # Raise the error from the scheduler's own timeout for this wait.
        if _may_get_workers(client.cluster):
            expected = now
            if not has_warned and now - start > QUIET_SECONDS:
                has_warned = True
                warn("data_parallel is waiting, as the cluster has no worker yet", RuntimeWarning)
        elif now - expected > HOPELESS_SECONDS:
            raise RuntimeError(
                "data_parallel needs a worker, but the cluster has none and has asked for none. "
                "Call cluster.scale(n) or cluster.adapt(). If the workers are started in another "
                "way, call client.wait_for_workers(1) first."
            )
        time.sleep(_POLL_SECONDS)
    return threads


def _may_get_workers(cluster: Any) -> bool:
    """Return whether a cluster may start workers. Assume so if only its address is known."""
    adaptive = getattr(cluster, "_adaptive", None)
    adapts = adaptive is not None and adaptive.periodic_callback and adaptive.maximum > 0
    return bool(adapts or getattr(cluster, "plan", True))
