"""Compiling a function that an optimiser keeps calling, once that pays."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Any

from npgrad.compiler import jit as compiler

# What compiling costs: loading numba, and tracing.
STARTUP_SECONDS = 1.0
TRACE_CALLS = 15


class Tiers:
    """Says whether to run eagerly or compiled, from the time that calls have taken.

    It compiles when the eager calls have cost as much as compiling would, so a run that ends
    just then takes about twice as long as it had to, and a long one loses next to nothing.
    """

    def __init__(self, f: Callable[..., Any], jit: bool | None) -> None:
        self.compiled = compiler.jit(f) if jit else None
        self._f = f
        self._deciding = jit is None
        self._calls = -1  # The first call rewrites bytecode and loads rules, so it does not count.
        self._seconds = self._eager_call = 0.0

    def __call__(self, *args: Any) -> Any:
        self.advance()
        return self.timed(self.compiled or self._f, *args)

    def advance(self) -> None:
        """Begin a new call, and set ``compiled`` to what should serve it."""
        if self._deciding and self._calls > 0:
            if self.compiled is None:
                self._eager_call = self._seconds / self._calls
                if self._seconds >= self._price():
                    self.compiled = compiler.quiet_jit(self._f)
                    self._calls, self._seconds = -1, 0.0
            elif self._seconds - self._calls * self._eager_call > self._price():
                # It keeps tracing, or does work that the eager calls could leave out.
                self.compiled, self._deciding = None, False
        self._calls += 1

    def timed(self, work: Callable[..., Any], *args: Any) -> Any:
        """Do some of the present call's work."""
        start = perf_counter()
        result = work(*args)
        if self._calls > 0:
            self._seconds += perf_counter() - start
        return result

    def _price(self) -> float:
        return STARTUP_SECONDS + TRACE_CALLS * self._eager_call
