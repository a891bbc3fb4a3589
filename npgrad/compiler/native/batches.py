"""Runs one routine on each member of a batch, on several threads where that pays."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from npgrad.compiler.native.pool import CORES
from npgrad.compiler.native.routine import Routine

MIN_SHARED_WORK = 50_000  # Instructions in one run. With fewer, threads mostly wait for the GIL.


def for_each_run(
    run: Callable[..., list[Any]], stack: tuple[int, ...], operands: Sequence[Any], routine: Routine
) -> list[Any]:
    """Call ``run`` at each index of the batch shape ``stack``, and return the stacked results.

    The leading axes of each operand broadcast to ``stack``.
    """
    operands = [np.broadcast_to(x, stack + x.shape[len(stack) :]) for x in operands]
    waiting = deque(np.ndindex(stack))
    index = waiting.popleft()
    # This call runs alone, since it may have to compile.
    first = run(*[x[index] for x in operands])
    stacks: list[Any] = [np.empty(stack + np.shape(y), np.asarray(y).dtype) for y in first]

    def keep(index: tuple[int, ...], results: list[Any]) -> None:
        for whole, y in zip(stacks, results, strict=True):
            whole[(*index, ...)] = y

    def work() -> None:
        try:
            while index := _next(waiting):
                keep(index, run(*[x[index] for x in operands]))
        finally:
            waiting.clear()  # After an error or Ctrl-C, the other threads stop too.

    keep(index, first)
    is_shared = routine.is_all_native and routine.last_work >= MIN_SHARED_WORK
    helpers = min(CORES, len(waiting)) - 1 if is_shared else 0
    if helpers < 1:
        work()
        return stacks
    with ThreadPoolExecutor(helpers) as threads:
        jobs = [threads.submit(work) for _ in range(helpers)]
        work()
    for job in jobs:
        job.result()
    return stacks


def _next(waiting: deque[tuple[int, ...]]) -> tuple[int, ...] | None:
    try:
        return waiting.popleft()
    except IndexError:
        return None
