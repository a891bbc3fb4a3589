"""The status line that an optimiser prints with ``progress=True``."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import wraps
from time import monotonic
from typing import Any

import numpy as np

INTERVAL = 1.0  # Seconds between two lines.


class Progress:
    """A counter of a function's calls, which reports the lowest cost so far on stderr.

    ``cost`` computes the cost from the function's result, or gives NaN if it is not known.
    ``measure`` is the name of the cost in the printed lines.
    """

    def __init__(self, is_on: bool, measure: str, cost: Callable[[Any], Any]) -> None:
        self._is_on, self._measure, self._cost = is_on, measure, cost
        self._calls, self._lowest = 0, np.nan
        self._start = self._printed = monotonic()

    def watch(self, f: Callable[..., Any]) -> Callable[..., Any]:
        """Return ``f`` with its calls counted."""
        if not self._is_on:
            return f

        @wraps(f, updated=())  # Without p0, curve_fit counts the parameters in the signature.
        def watched(*args: Any, **kwargs: Any) -> Any:
            result = f(*args, **kwargs)
            self._calls += 1
            with np.errstate(all="ignore"):
                self._lowest = np.fmin(self._lowest, self._cost(result))
            if monotonic() - self._printed >= INTERVAL:
                self._print("running")
            return result

        return watched

    def finish(self) -> None:
        if self._is_on:
            self._print("done")

    def _print(self, state: str) -> None:
        self._printed = monotonic()
        line = f"npgrad.optim: {state}, {self._printed - self._start:.1f} s, {self._calls} calls"
        if not np.isnan(self._lowest):
            line += f", lowest {self._measure} {self._lowest:.6g}"
        print(line, file=sys.stderr, flush=True)
