"""Sharing one trace of a callback between solves, as when ``quad`` is called for each data point.

The numbers and arrays that the callback is bound to become inputs of the trace, once they have
differed between solves. Everything else that the callback reads is watched, and must not change.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from types import CellType
from typing import Any, NamedTuple

import numpy as np

from npgrad.capture.call_hooks import call
from npgrad.capture.context import context
from npgrad.capture.session import Session
from npgrad.capture.shadow_buffers import resolve
from npgrad.compiler.mapping.effects import Effects
from npgrad.compiler.tracing.watch import same
from npgrad.core.values import Value, live_nodes, raw, snapshot, wrap
from npgrad.core.wrapper import Wrapper
from npgrad.solver_support.arguments import Point
from npgrad.solver_support.bodies import is_guarded_by_value
from npgrad.solver_support.branches import Branch, Outcome, trace_branch
from npgrad.solver_support.closure_conversion import Prologue
from npgrad.solver_support.closures import rebuilt, taken_apart

MAX_TEMPLATES = 8
# A callback that each solve calls only a few times is traced after this many solves.
SOLVES_BEFORE_TRACING = 4


class _Template(NamedTuple):
    """A branch from an earlier solve, with the conditions under which another solve can use it.

    Attributes
    ----------
    input_types
        The type of each bound value that the prologue takes, by its index.
    fixed_values
        All other bound values, by their indices.
    """

    branch: Branch
    prologue: Prologue | None
    input_types: dict[int, Hashable]
    fixed_values: dict[int, Any]
    reads: Effects


class _History:
    """What earlier solves have shown about the callbacks that have one structure."""

    def __init__(self, f: Any, bound: list[Any]) -> None:
        # Keeping ``f`` alive keeps the ids in its key from being reused.
        self.f, self.bound = f, bound
        self.varying: set[int] = set()
        self.templates: list[_Template] = []
        self.solves = self.misses = 0
        # This is ``None`` before the first trace. Once it is false, it stays false.
        self.may_take_inputs: bool | None = None


class _Rebound(Wrapper):
    """A callback that takes some of its bound values as its first arguments."""

    def __init__(self, f: Any, bound: list[Any], positions: list[int]) -> None:
        self._f, self._bound, self._positions = f, bound, positions
        self._others = [x for i, x in enumerate(bound) if i not in positions]
        self._new_cells: dict[int, CellType] = {}

    def __call__(self, *args: Any) -> Any:
        given = dict(zip(self._positions, args, strict=False))
        before, after = [given.get(i, x) for i, x in enumerate(self._bound)], list[Any]()
        f = rebuilt(self._f, iter(before), self._new_cells)
        result = call(f, *args[len(given) :])
        taken_apart(f, after)
        if len(before) != len(after) or not all(map(same, before, after)):
            raise RuntimeError("the callback assigns to a variable of its closure")
        return result

    def missed_a_reader(self, reads: Effects | None) -> bool:
        """Return whether another function has read the original of a replaced closure cell."""
        return reads is not None and any((cell, None) in reads.watch for cell in self._new_cells)

    def _reachable(self) -> tuple[Any, ...]:
        return tuple(self._others)


def _as_input(x: Any) -> Any:
    """Return a private copy of a bound value, or ``None`` if it cannot be an input."""
    if type(x) in (float, np.float64, int, np.int64):
        # A copy of NaN is not equivalent, since ``x in container`` finds NaN by identity.
        return x if x == x else None
    x = resolve(x) if type(x) is np.ndarray else x
    data, nodes = raw(x), live_nodes(x)
    if type(data) not in (float, np.float64, np.ndarray) or np.result_type(data).kind != "f":
        return None
    if not isinstance(x, Value):
        return snapshot(data)
    return wrap(snapshot(data), tuple(nodes)) if nodes else None


def _type(x: Any) -> Any:
    data = raw(x)
    form = (data.shape, data.dtype, data.strides) if type(data) is np.ndarray else type(data)
    return form, *[node.level for node in live_nodes(x)]


def sharing_session() -> Session | None:
    """Return the outermost captured call, if the solves in it may share their work."""
    # A checkpoint has to record the same operations when it runs again, so it shares nothing.
    may_share = context.choices is None and context.compiles and context.trace is None
    return context.capture if may_share else None


class Reuse:
    """Provides the traces for one solve's callback, reusing those of earlier solves if it can."""

    def __init__(self, f: Callable[..., Any]) -> None:
        self._f, self._bound, session = f, list[Any](), sharing_session()
        known = session.solver_callbacks if session else {}
        key = taken_apart(f, self._bound), context.transforms, context.recording
        self._history = history = known.get(key) or known.setdefault(key, _History(f, self._bound))
        history.solves += 1
        for i, (x, y) in enumerate(zip(self._bound, history.bound, strict=True)):
            if not same(x, y):
                history.varying.add(i)
        found = {i: _as_input(self._bound[i]) for i in sorted(history.varying)}
        self._inputs = {i: x for i, x in found.items() if x is not None}

    @property
    def is_frequent(self) -> bool:
        """Whether the callback has been in many solves, few of which needed a new trace."""
        solves, misses = self._history.solves, self._history.misses
        return solves > SOLVES_BEFORE_TRACING and misses <= SOLVES_BEFORE_TRACING + solves // 16

    def _branch_from(self, template: _Template) -> Branch | None:
        """Adapt an earlier branch to this solve, or return ``None`` if it does not apply.

        Raise if this solve's inputs fail a guard of the prologue.
        """
        branch, prologue, types, fixed, reads = template
        inputs = [self._inputs.get(i) for i in types]
        if not all([same(self._bound[i], x) for i, x in fixed.items()]):
            return None
        if list(map(_type, inputs)) != list(types.values()):
            return None
        if not reads.reads_are_current():
            self._history.templates = [x for x in self._history.templates if x is not template]
            return None
        if prologue is None:
            return branch
        shared = prologue.updated(branch.shared, inputs)
        return Branch(branch.body, shared, branch.tree, branch.leaves)

    def outcome(self, point: Point, signature: Hashable) -> Outcome:
        """Replay a branch of an earlier solve at a point, or else trace the callback there."""
        history = self._history
        for template in [x for x in history.templates if x.branch.body.signature == signature]:
            try:
                if branch := self._branch_from(template):
                    result = branch.result(branch.body.replay(*branch.data, *point))
                    return Outcome(branch, result, is_pure=True, needs_plain_call=False)
            except Exception:  # noqa: BLE001 - a real error is raised again by the direct call.
                continue
        history.misses += 1
        ties = context.count_ties()
        if self._inputs and history.may_take_inputs:
            f = _Rebound(self._f, self._bound, list(self._inputs))
            outcome = trace_branch(f, point, None, inputs=list(self._inputs.values()))
            if _is_reusable(outcome) and not f.missed_a_reader(outcome.reads):
                self._add_template(outcome, self._inputs, ties)
                return outcome
            # Trace again below, with the callback's original values.
            history.may_take_inputs = False
        outcome = trace_branch(self._f, point, None)
        if is_reusable := _is_reusable(outcome):
            self._add_template(outcome, {}, ties)
        history.may_take_inputs = is_reusable and history.may_take_inputs is not False
        return outcome

    def _add_template(self, outcome: Outcome, inputs: dict[int, Any], ties_before: int) -> None:
        assert outcome.branch is not None and outcome.reads is not None
        if context.count_ties() != ties_before:
            return  # Each solve has to record its own tie, which a replay would not do.
        fixed = {i: x for i, x in enumerate(self._bound) if i not in inputs}
        types = {i: _type(x) for i, x in inputs.items()}
        new = _Template(outcome.branch, outcome.prologue, types, fixed, outcome.reads)
        self._history.templates = [new, *self._history.templates[: MAX_TEMPLATES - 1]]


def _is_reusable(outcome: Outcome) -> bool:
    """Return whether a traced branch can replace calls at other points and with other inputs."""
    branch, prologue = outcome.branch, outcome.prologue
    if (
        not outcome.is_pure
        or outcome.reads is None
        or branch is None
        or branch.body.is_guarded_by_value
    ):
        return False
    return prologue is None or not is_guarded_by_value(prologue.graph)
