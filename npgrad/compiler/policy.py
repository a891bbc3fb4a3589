"""Decides when tracing and compiling are worth their cost, for ``jit``, optimisers and solvers.

This is the ski-rental strategy: make a trace once the uncompiled calls have cost as much as the
trace will. Costs are counted in calls and in units of work (see ``core/work.py``). No clock is
read, so every run of a program makes the same decisions.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from npgrad.core.context import context

T = TypeVar("T")

TRACE_CALLS = 15  # A trace costs about as much as this many uncompiled calls,
TRACE_WORK = 250  # and this much work besides.
NATIVE_CALLS = 1500  # Native code for an equation costs as much as this many NumPy calls.
REPLAYS_PER_CALL = 4  # This many replays by NumPy calls cost as much as one uncompiled call.
STARTUP_WORK = 75_000  # For loading LLVM and generating code, which take some tenths of a second.
CODE_WORK = 25_000  # For generating code alone.
# The number of traces that do not count against ``OVERHEAD``, if the user asked for compiling and
# if not.
FREE_TRACES_IF_ASKED, FREE_TRACES = 16, 6
# With more work than this outside its compiled loops, a function needs much more code.
REST_WORK = 1000
TRACKING_COST = 60  # A recorded operation costs at most as much as this many plain ones.
OVERHEAD = 0.1  # The share of the uncompiled cost that may go to further traces.


class Policy:
    """Counts what the calls and traces of one function have cost, and decides when to trace.

    Parameters
    ----------
    asked : bool
        Whether the user asked for compiling, so that the first call is traced.
    pays_for_startup : bool
        Whether the first trace also waits until the calls have cost as much as generating code.
    """

    def __init__(self, *, asked: bool = False, pays_for_startup: bool = False) -> None:
        self._asked = asked
        self._startup = STARTUP_WORK if pays_for_startup else 0
        self._free_traces = FREE_TRACES_IF_ASKED if asked else FREE_TRACES
        self.calls = 0  # The caller counts every call here, compiled or not.
        self._work = 0.0  # The work of the calls that were made through ``run``.
        self._loop_work = 0.0  # What their compiled loops would have cost in Python.
        self._spent = 0.0  # The cost of the traces after the free ones, in calls.

    def run(self, work: Callable[..., T], *args: Any) -> T:
        """Call ``work(*args)``, which is uncompiled work of the current call, and count it."""
        counts = context.counts
        before, in_loops = counts.work, counts.loop_work
        result = work(*args)
        self._work += counts.work - before
        self._loop_work += counts.loop_work - in_loops
        if counts.loop_work > in_loops and counts.work - before < REST_WORK:
            self._startup = min(self._startup, CODE_WORK)  # Its loops have loaded LLVM.
        return result

    def note_trace(self, work: Callable[[], float]) -> None:
        """Count the cost of a trace. ``work`` returns the cost of the same call uncompiled."""
        if self._free_traces:
            self._free_traces -= 1
        else:
            self._spent += TRACE_CALLS + TRACE_WORK / max(work(), 1)

    @property
    def has_begun(self) -> bool:
        """Whether the first trace is due."""
        if self._asked:
            return True
        spare = self.calls - TRACE_CALLS
        return spare >= 0 and self._work * spare >= self._startup * self.calls

    @property
    def is_mostly_loops(self) -> bool:
        """Whether a recorded call, with its compiled loops, costs less than a plain call."""
        rest = max(self._work, 0)  # Batched solves count as negative work.
        return self._loop_work > TRACKING_COST * (rest + REST_WORK / 10 * self.calls)

    @property
    def is_over_budget(self) -> bool:
        """Whether traces have cost more than their share, so that none is made for now."""
        return self._spent > OVERHEAD * self.calls

    @property
    def wants_trace(self) -> bool:
        return context.compiles and self.has_begun and not self.is_over_budget


def replays_before_native_code(work: float, equations: int) -> float:
    """Return how many replays by NumPy calls cost as much as generating native code does."""
    return (STARTUP_WORK * REPLAYS_PER_CALL + NATIVE_CALLS * equations) / max(work, 1)
