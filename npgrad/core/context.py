"""The transforms, the trace and the capture that are running in the current thread."""

from __future__ import annotations

import operator
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, Generic, NamedTuple, TypeVar

from npgrad.core.interfaces import Capture, Listener, Tracer

TracerT = TypeVar("TracerT", bound=Tracer)
CaptureT = TypeVar("CaptureT", bound=Capture)


@dataclass
class Counts:
    """Totals that only grow. A difference between two readings tells what a call has done."""

    work: float = 0.0  # The work of uncompiled derivatives, in the units of ``work.py``.
    masked_passes: int = 0
    loop_work: float = 0.0  # What the compiled loops would have cost in Python.
    backward_calls: int = 0  # Calls of ``Array.backward``.
    member_loops: int = 0  # Operations on a batch that went member by member.
    solves: int = 0  # Calls of SciPy's solvers.


@dataclass
class OutermostCall:
    """The outermost transform or trace that is running, as far as devices are concerned."""

    arguments: Any
    moves_arrays: bool = False  # Whether its function has put an array on a device by itself.


class CompiledCall(NamedTuple):
    """A call of a compiled function inside ``checkpoint``."""

    start: int  # The orders of its nodes lie between ``start`` and ``end``.
    end: int
    checksum: int  # A checksum of its arguments that have no gradient.


@dataclass
class Choices:
    """A log of how each compiled function ran, so that a rerun can have the same rounding."""

    made: list[object] = field(default_factory=list)
    position: int = 0  # How far the present run has come in ``made``.
    calls: list[CompiledCall] = field(default_factory=list)  # The outermost calls of all runs.
    # For each loop and each count of its iterations, the native run that began there.
    loops: dict[tuple[object, int], object] = field(default_factory=dict)
    iterations: dict[object, int] = field(default_factory=dict)  # The counts in the present run.
    is_repeating: bool = False


class Context(threading.local, Generic[TracerT, CaptureT]):
    """The state that npgrad's packages share. Each thread sees its own attributes.

    A package that asks more of the trace or of capture than the core does gives ``context`` a
    narrower type.
    """

    def __init__(self) -> None:
        self.transforms = 0  # How many transforms are running their function.
        self.recording = True  # False under no_grad.
        self.trace: TracerT | None = None
        self.capture: CaptureT | None = None
        self.listener: Listener | None = None  # Set in the callback of a solver.
        self.open_solves = 0  # How many of SciPy's solvers are running.
        # Inside a solver that jit treats as one operation: whether this is a replay.
        self.replays_solver: bool | None = None
        self.outermost: OutermostCall | None = None
        self.choices: Choices | None = None  # Set inside ``checkpoint``.
        self.compiles = True  # False under no_compile.
        self.compiles_loops = True  # False under no_compile, and in optim with jit=False.
        self.loop_report: Any = None  # Set by ``explain``.
        self.counts = Counts()

    def count_ties(self) -> int:
        """Return how many ties capture has noted so far. Without capture there are none."""
        return self.capture.count_ties() if self.capture else 0

    def save(self) -> dict[str, object]:
        """Return all of this thread's attributes, for ``restore`` in any thread."""
        return dict(vars(self))

    def restore(self, saved: dict[str, object]) -> None:
        vars(self).update(saved)


context: Context[Tracer, Capture] = Context()


@contextmanager
def untraced() -> Iterator[None]:
    """Hide a block from the running trace, which takes what it computes for constants."""
    trace = context.trace
    if trace is None:
        yield
        return
    was_active, trace.active, context.trace = trace.active, False, None
    try:
        yield
    finally:
        trace.active, context.trace = was_active, trace


def refusal_undoer() -> Callable[[], None]:
    """Return a function that makes the capture session forget any refusal from now on."""
    session = context.capture
    if session is None:
        return lambda: None
    return partial(setattr, session, "refusal", session.refusal)


def mark_as_array(x: Any, as_array: bool) -> None:
    """Tell a trace whether a value would be an ``Array`` if it were not traced."""
    node = context.trace.node_of(x) if context.trace else None
    if node is not None:
        node.in_array = as_array


def note_shape(x: Any) -> None:
    """Tell a trace that the code which called the caller gets the shape of an array as it is."""
    if context.trace is not None:
        context.trace.read_shape(x, sys._getframe(2).f_code, as_it_is=True)


def count_of(lengths: Sequence[Any]) -> Any:
    """Return the product of some lengths, which may be traced ints."""
    return reduce(operator.mul, lengths) if lengths else 1
