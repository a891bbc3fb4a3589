"""Compiles a function that an optimiser keeps calling, once that is expected to save time."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from npgrad.compiler.hot_loops import loops_in_python
from npgrad.compiler.jit import Compiled
from npgrad.compiler.policy import Policy
from npgrad.core.tape import next_order
from npgrad.errors import warn

MANY_OPERATIONS = 100_000  # Recording and differentiating this many takes about a second.


class AutoJit:
    """A function that runs uncompiled at first, and compiled once the compiler's policy says so.

    ``jit=True`` compiles from the first call. ``jit=False`` compiles nothing, not even hot loops.
    """

    def __init__(self, f: Callable[..., Any], jit: bool | None) -> None:
        self._f, self._decides, self._never_compiles = f, jit is None, jit is False
        self._has_warned = False
        self.policy = Policy(pays_for_startup=True)
        self._compiled = Compiled(f, strict=False) if jit else None

    def __call__(self, *args: Any) -> Any:
        compiled = self.begin_call()
        return compiled(*args) if compiled else self.eagerly(self._f, *args)

    def begin_call(self) -> Callable[..., Any] | None:
        """Return the compiled function, or ``None`` if this call is to run uncompiled."""
        if self._compiled is None and self._decides and self.policy.has_begun:
            self._compiled = Compiled(self._f, strict=False, quiet=True, policy=self.policy)
        if self._compiled is None:
            self.policy.calls += 1
        return self._compiled

    def eagerly(self, work: Callable[..., Any], *args: Any) -> Any:
        """Run part of the current call uncompiled, and count its cost towards compiling."""
        with loops_in_python() if self._never_compiles else nullcontext():
            start = next_order()
            result = self.policy.run(work, *args)
        if (count := start - next_order()) > MANY_OPERATIONS and self._decides:
            self._warn_once(count)
        return result

    def _warn_once(self, count: int) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"this fit is slow, because its function runs about {float(f'{count:.1g}'):,.0f} "
                "operations one at a time. Usually a long loop could not be compiled. To see which "
                "line prevents that, print npgrad.explain(f, x0) for a short run of the function.",
                RuntimeWarning,
            )
