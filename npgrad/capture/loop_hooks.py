"""The hook at the head of each loop, which hands a hot loop to the compiler."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import CodeType, FrameType, GeneratorType
from typing import Any, NamedTuple, Protocol

import numpy as np

from npgrad.capture import python_loops
from npgrad.capture.context import context
from npgrad.capture.control_flow import Flow, Loop
from npgrad.capture.entered_functions import has_hooks, is_called_by_a_library, remember
from npgrad.capture.iterator_state import has_private_parts, parts_of
from npgrad.core.values import raw
from npgrad.errors import LIBRARY_FOLDERS

MIN_ITEMS = 32  # A loop over fewer items is not worth compiling.
EXHAUSTED = -1  # The exit of a ``for`` whose iterator has ended.
_ADDS_TO_THE_STACK = ("LIST_APPEND", "SET_ADD", "MAP_ADD")


class Visit(NamedTuple):
    """A running loop, just before an iteration."""

    site: LoopSite
    frame: FrameType
    # The top of the stack: a comprehension's list, and last the iterator of a ``for``.
    stack: tuple[Any, ...]
    cells: tuple[Any, ...]  # The closure cells that ``site.cells`` names.
    is_private: bool  # Whether nothing but the loop holds its iterator.


class LoopRunner(Protocol):
    """The part of the compiler that runs hot loops."""

    def wants(self, site: LoopSite, iterator: Any) -> bool:
        """Return whether to ``run`` the loop now, and set the site's ``countdown``."""

    def run(self, visit: Visit) -> int | None:
        """Run some iterations. Return the exit that they took, or ``None`` to go on in Python."""


_runner: LoopRunner
_wait_for_a_consumer: dict[int, list[LoopSite]] = {}  # By the id of the generator's code.


def runs_loops_with(runner: LoopRunner) -> None:
    global _runner
    _runner = runner


class LoopSite:
    """One loop of one function.

    Attributes
    ----------
    depth : int
        How many values on the stack the loop uses.
    exits : list of int
        The steps outside the loop to which the hook can jump.
    countdown : int
        How many iterations pass before the runner is asked again.
    is_off : bool
        Whether the runner has given up, so that the hook is skipped.
    """

    def __init__(self, flow: Flow, loop: Loop, code: CodeType, parent: LoopSite | None) -> None:
        self.flow, self.loop, self.parent = flow, loop, parent
        self.countdown, self.is_off = 0, False
        self.account: Any = None  # The runner keeps its records of this loop here.
        steps, head = flow.steps, flow.steps[loop.head]
        self.is_for = head.name == "FOR_ITER"
        heights = flow.stack_heights(loop.head, loop.body)
        adding = (at for at in loop.body if steps[at].name in _ADDS_TO_THE_STACK)
        reaches = [steps[at].arg - heights[at] - steps[at].stack_effects[0] for at in adding]
        self.depth = max([int(self.is_for), *reaches])
        edges = [edge for edge in flow.exits(loop) if edge[0] != loop.head or not self.is_for]
        self.exits = [at for at in dict.fromkeys(at for _, at in edges) if not heights[at]]
        # The cell of an inlined comprehension does not exist outside it.
        hidden = {step.arg for step in steps if step.name == "LOAD_FAST_AND_CLEAR"}
        self.cells = [x for x in (*code.co_cellvars, *code.co_freevars) if x not in hidden]

    def tick(self, iterator: Any) -> bool:
        self.countdown -= 1
        # Inside a checkpoint each iteration is counted, so that its second run can do the same.
        is_due = self.countdown < 0 or context.choices is not None
        return is_due and _runner.wants(self, iterator)

    def enter(self, references: int, stack: tuple[Any, ...], cells: tuple[Any, ...]) -> int | None:
        # The stack and the argument of getrefcount account for two references. A comprehension has
        # a third to the iterator of its first loop, as its argument, which nothing else reads.
        is_argument = self.flow.first_argument == ".0" and self.parent is None
        is_held = references > 2 + is_argument
        is_private = self.is_for and not is_held and has_private_parts(stack[-1])
        return _runner.run(Visit(self, sys._getframe(1), stack, cells, is_private))


def may_compile(code: CodeType) -> bool:
    """Return whether the loops of some code may be compiled.

    Those of npgrad's layers and optimisers may not: they run over a few large arrays, which ``jit``
    fuses better.
    """
    file = code.co_filename
    return (
        not file.startswith(LIBRARY_FOLDERS[0]) or file == python_loops.list_.__code__.co_filename
    )


def turn_off_until_fed(visit: Visit) -> None:
    """Skip the hook of a generator's loop, until ``feeding`` gives that code a consumer."""
    code, visit.site.is_off = visit.frame.f_code, True
    if id(code) not in _wait_for_a_consumer:
        remember(_wait_for_a_consumer, code, [])
    _wait_for_a_consumer[id(code)].append(visit.site)


def is_long_input(iterables: Sequence[Any]) -> bool:
    """Return whether the user's code is about to iterate over many items, and could compile."""
    lengths = list(map(_length, iterables))
    is_long = None not in lengths and sum(filter(None, lengths)) >= MIN_ITEMS
    return is_long and context.compiles_loops and not is_called_by_a_library()


def _length(x: Any) -> int | None:
    """Return a length, or ``None`` if compiled code cannot iterate. An iterator counts as long."""
    kind = type(raw(x))
    if kind in (list, tuple, deque) or (kind is np.ndarray and x.ndim):
        return len(raw(x))
    if kind is range:
        return len(x[:MIN_ITEMS])
    if kind is GeneratorType:
        return MIN_ITEMS if has_hooks(x.gi_code) and may_compile(x.gi_code) else None
    if parts := parts_of(x):
        lengths = list(map(_length, parts))
        return None if None in lengths else MIN_ITEMS
    return MIN_ITEMS if kind.__module__ == "builtins" and hasattr(kind, "__length_hint__") else None


@contextmanager
def feeding(generator: GeneratorType[Any, Any, Any], consumer: Any) -> Iterator[None]:
    """Let a generator's loop, if it is compiled, pass on its items in place of yielding them.

    The consumer is a list that takes each, or a dict whose ``"total"`` they are added to.
    """
    session, frame = context.capture, generator.gi_frame
    if session is None or frame is None:
        yield
        return
    session.consumers[frame] = consumer
    while waiting := _wait_for_a_consumer.get(id(generator.gi_code)):
        waiting.pop().is_off = False
    try:
        yield
    finally:
        session.consumers.pop(frame, None)


def drained(items: Any) -> Any:
    """Collect a generator's items in a list, natively if possible. Return other objects as is."""
    if type(items) is not GeneratorType:
        return items
    found: list[Any] = []
    with feeding(items, found):
        for item in items:
            found.append(item)
    return found
