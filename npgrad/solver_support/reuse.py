"""One trace of a callback for many solves, as in a model that calls ``quad`` for each data point.

The numbers and arrays that the callback is bound to, and that have differed between its solves, are
inputs of the trace. All else that it reads is watched, and has to be as it was.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from npgrad.capture.call_hooks import call
from npgrad.capture.context import context
from npgrad.capture.shadow_buffers import resolve
from npgrad.compiler.mapping.effects import Effects
from npgrad.compiler.tracing.watch import same
from npgrad.core.values import Value, live_nodes, raw, snapshot, wrap
from npgrad.core.wrapper import Wrapper
from npgrad.solver_support.branches import Branch, Outcome, trace_branch
from npgrad.solver_support.closures import Point, rebuilt, taken_apart
from npgrad.solver_support.matrix_free import real_vector

MAX_TEMPLATES = 8
MAX_TRACKED = 32  # Elements of an input. Each is one more direction for the derivative.
FREQUENT = 4  # After so many solves, a trace is worth making for a callback of few calls.


class _Template(NamedTuple):
    """A branch that was given the leaves at some ``positions``. See ``Outcome`` for the rest."""

    branch: Branch
    positions: list[int]
    types: list[Hashable]
    others: dict[int, Any]  # The remaining leaves.
    reads: Effects
    sources: Sequence[int | None]


class _History:
    """What the solves so far have shown of the callbacks of one form."""

    def __init__(self, f: Any, leaves: list[Any]) -> None:
        self.f, self.leaves = f, leaves  # The function keeps the ids in its form valid.
        self.varying: set[int] = set()
        self.templates: list[_Template] = []
        self.solves = self.misses = 0
        self.may_take_inputs: bool | None = None  # Unknown until a trace has been pure.


class _Rebound(Wrapper):
    """A callback that takes some of its leaves as its first arguments."""

    def __init__(self, f: Any, leaves: list[Any], positions: list[int]) -> None:
        self._f, self._leaves, self._positions = f, leaves, positions
        self._others = [x for i, x in enumerate(leaves) if i not in positions]

    def __call__(self, *args: Any) -> Any:
        given = dict(zip(self._positions, args, strict=False))
        before, after = [given.get(i, x) for i, x in enumerate(self._leaves)], list[Any]()
        f = rebuilt(self._f, iter(before))
        result = call(f, *args[len(given) :])
        taken_apart(f, after)
        if len(before) != len(after) or not all(map(same, before, after)):
            raise RuntimeError("the callback assigns to a variable of its closure")
        return result

    def _reachable(self) -> tuple[Any, ...]:
        return tuple(self._others)


def _as_input(x: Any) -> Any:
    """Return a copy of a leaf that later writes do not reach, or ``None`` if it is no data."""
    if type(x) in (float, np.float64, int, np.int64):
        return x
    x = resolve(x) if type(x) is np.ndarray else x
    data, nodes = raw(x), live_nodes(x)
    if type(data) not in (float, np.float64, np.ndarray) or np.result_type(data).kind != "f":
        return None
    if not isinstance(x, Value):
        return snapshot(data)
    return wrap(snapshot(data), tuple(nodes)) if nodes and np.size(data) <= MAX_TRACKED else None


def _type(x: Any) -> Any:
    data = raw(x)
    form = (data.shape, data.dtype, data.strides) if type(data) is np.ndarray else type(data)
    return form, *[node.level for node in live_nodes(x)]


def _memory() -> dict[Hashable, Any]:
    """Return what solves share, which lasts as long as the outermost captured call."""
    # A checkpoint has to record the same operations when it runs again.
    is_shared = context.choices is None and context.compiles and context.trace is None
    return context.capture.solvers if context.capture and is_shared else {}


def joined(values: list[Any]) -> Any:
    """Join tracked values in one real vector. Solves in a row that read the same ones share it."""
    memory, key = _memory(), (*map(live_nodes, values), context.counts.backward_calls)
    if memory.get(joined, (None,))[0] != key:
        memory[joined] = key, real_vector(values)
    return memory[joined][1]


class Reuse:
    """The callback of one solve, beside those of the same form in earlier solves."""

    def __init__(self, f: Callable[..., Any]) -> None:
        self._f, self._leaves, known = f, list[Any](), _memory()
        key = taken_apart(f, self._leaves), context.transforms, context.recording
        self._history = history = known.get(key) or known.setdefault(key, _History(f, self._leaves))
        history.solves += 1
        for i, (x, y) in enumerate(zip(self._leaves, history.leaves, strict=True)):
            if not same(x, y):
                history.varying.add(i)
        found = {i: _as_input(self._leaves[i]) for i in sorted(history.varying)}
        self._inputs = {i: x for i, x in found.items() if x is not None}

    @property
    def is_frequent(self) -> bool:
        """Whether it has had many solves, and not each of them has needed a trace."""
        history = self._history
        return history.solves > FREQUENT and history.misses <= FREQUENT + history.solves // 16

    def _branches(self) -> Iterator[Branch]:
        """Yield those of earlier solves that hold for this one."""
        for branch, positions, types, others, reads, sources in self._history.templates:
            given = [self._inputs.get(i) for i in positions]
            if (
                all([same(self._leaves[i], x) for i, x in others.items()])
                and list(map(_type, given)) == types
                and reads.are_unchanged()
            ):
                pairs = zip(sources, branch.shared, strict=True)
                shared = [x if i is None else given[i] for i, x in pairs]
                yield Branch(branch.body, shared, branch.tree, branch.leaves)

    def outcome(self, point: Point, signature: Hashable) -> Outcome:
        """Replay a branch of an earlier solve at a point, or else trace the callback there."""
        for branch in self._branches():
            try:
                if branch.body.signature == signature:
                    result = branch.result(branch.body.replay(*branch.data, *point))
                    return Outcome(branch, result, is_pure=True, is_void=False)
            except Exception:  # noqa: BLE001 - a real error is raised again by the direct call.
                continue
        self._history.misses += 1
        if self._inputs and self._history.may_take_inputs:
            f = _Rebound(self._f, self._leaves, list(self._inputs))
            outcome = trace_branch(f, point, None, given=list(self._inputs.values()))
            if self._kept(outcome, self._inputs):
                return outcome
        outcome = trace_branch(self._f, point, None)
        self._kept(outcome, {})
        return outcome

    def _kept(self, outcome: Outcome, inputs: dict[int, Any]) -> bool:
        """Keep a branch for later solves, if it can stand in for a call."""
        history, branch, reads = self._history, outcome.branch, outcome.reads
        if not (outcome.is_pure and branch and reads) or branch.body.is_pinned:
            history.may_take_inputs = False
            return False
        if history.may_take_inputs is None:
            history.may_take_inputs = True
        others = {i: x for i, x in enumerate(self._leaves) if i not in inputs}
        types = list(map(_type, inputs.values()))
        new = _Template(branch, list(inputs), types, others, reads, outcome.sources)
        history.templates = [new, *history.templates[: MAX_TEMPLATES - 1]]
        return True
