"""Keeps each shard on one Dask worker, and moves it only if that worker is lost."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any

import cloudpickle
import dask
from distributed import KilledWorker

from npgrad.core.pytree import flatten, skeleton
from npgrad.core.values import as_plain
from npgrad.distributed._evaluator import Part, Resident
from npgrad.distributed._workers import at_least_one_worker

# How often one shard may lose its worker in one step. Without a limit, a loss function that crashes
# its worker would go on to crash them all.
MAX_LOST_WORKERS = 3
_LOST = (CancelledError, KilledWorker)


class Cluster:
    """Evaluates a loss on shards that are stored on Dask's workers.

    A shard's home is the worker that stores it. Its tasks are restricted to that worker, since Dask
    would otherwise move the shard between workers.
    """

    def __init__(self, loss: Callable[..., Any], shards: Sequence[Any], client: Any) -> None:
        self._loss, self._sources, self._client = loss, shards, client
        self._pickled_loss = cloudpickle.dumps(loss)
        self._residents: dict[str, Any] = {}
        self._homes: list[str | None] = [None] * len(shards)
        self._placed: list[Any] = [None] * len(shards)
        self._place_shards()

    def _place_shards(self) -> list[int]:
        """Give each shard a home, and return the indices of the shards that have moved."""
        before = list(self._placed)
        for _ in range(MAX_LOST_WORKERS):
            with suppress(OSError, KeyError):  # A worker was lost during a transfer to it.
                self._send_homeless()
                break
        else:
            self._send_homeless()
        return [i for i, old in enumerate(before) if old is not self._placed[i]]

    def _send_homeless(self) -> None:
        with at_least_one_worker(self._client) as threads:
            self._spread(threads)

    def _spread(self, threads: dict[str, int]) -> None:
        """Send each shard without a home to the worker with the fewest shards per thread."""
        self._residents = {w: r for w, r in self._residents.items() if w in threads}
        homeless = [i for i, home in enumerate(self._homes) if home not in self._residents]
        for i in homeless:
            self._homes[i] = None
        load = Counter(self._homes)
        for i in homeless:
            home = min(sorted(threads), key=lambda worker: load[worker] / threads[worker])
            load[home] += 1
            if home not in self._residents:
                self._residents[home] = self._send(Resident(self._pickled_loss), home)
            self._homes[i], self._placed[i] = home, self._send(self._sources[i], home)

    def _send(self, data: Any, home: str) -> Any:
        if dask.is_dask_collection(data):
            # Restrict only the last task, since the others may have to rerun if the home is lost.
            anywhere = self._client.compute(data)
            return self._client.submit(tuple, anywhere, workers=[home], pure=False)
        return self._client.scatter([data], workers=[home], hash=False)[0]

    def _submit(self, i: int, message: tuple[bytes, bytes]) -> Any:
        resident = self._residents[str(self._homes[i])]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")  # It holds the parameters.
            return self._client.submit(
                Resident.evaluate, resident, self._placed[i], *message,
                workers=[self._homes[i]], pure=False,
            )  # fmt: skip

    def __call__(self, params: Any, args: tuple[Any, ...]) -> list[Part]:
        leaves, tree = flatten(params)
        arguments = list(map(as_plain, leaves)), args
        message = cloudpickle.dumps(skeleton(tree)), cloudpickle.dumps(arguments)
        self._place_shards()
        if (loss := cloudpickle.dumps(self._loss)) != self._pickled_loss:
            self._pickled_loss = loss  # A value that the loss closes over has changed.
            self._residents = {home: self._send(Resident(loss), home) for home in self._residents}
        futures = [self._submit(i, message) for i in range(len(self._homes))]
        return [self._result(i, futures, message) for i in range(len(futures))]

    def _result(self, i: int, futures: list[Any], message: tuple[bytes, bytes]) -> Part:
        lost, timeout = 0, 1.0
        while True:
            try:
                return futures[i].result(timeout=timeout)
            except TimeoutError:
                if futures[i].status == "error":
                    raise  # The loss function itself raised this TimeoutError.
                timeout *= 1.5  # The timeout also aborts a slow transfer, so it has to grow.
            except _LOST as error:
                self._residents.pop(str(self._homes[i]), None)
                if lost == MAX_LOST_WORKERS:
                    raise RuntimeError(
                        f"shard {i} lost its worker {lost + 1} times in one step. The loss "
                        "function may be crashing the worker, or running out of memory. If it is "
                        "memory, use smaller shards."
                    ) from error
                lost += 1
            for moved in self._place_shards():
                if moved >= i:
                    futures[moved] = self._submit(moved, message)
