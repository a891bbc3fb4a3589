"""Traces the call of a function on one member of a batch, to run its equations on the others."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from npgrad.capture import session
from npgrad.capture.call_hooks import call
from npgrad.compiler.ir.graph import Equation, Var
from npgrad.compiler.ir.guards import equality_test, same_bits
from npgrad.compiler.mapping.axes import Arguments, is_data
from npgrad.compiler.mapping.effects import Effects, looking_on
from npgrad.compiler.tracing.sections import Section
from npgrad.compiler.tracing.trace import Trace
from npgrad.core import gc_pause
from npgrad.core.context import context, refusal_undoer
from npgrad.core.pytree import flatten
from npgrad.core.storage import link_of
from npgrad.core.values import Value, is_array, live_nodes, raw, wrap
from npgrad.errors import GradientLostError, NonDifferentiableError, warn
from npgrad.transforms.linearize import Form, form_of


class MemberTrace:
    """One real call, with its side effects. It is part of the running trace, if there is one.

    Attributes
    ----------
    result : object
        What the function returned.
    is_pure : bool
        Whether the call is known to have had no side effects.
    must_rerun : bool
        Whether the call has to be made again without a trace, because it wrote to its copy of a
        member or met code that rejects traced values. It had no side effect that would be repeated.
    can_batch : bool
        Whether its equations give the result of each member that passes their guards.
    outputs : list
        For each leaf of the result, its variable and the section's description of it.
    """

    def __init__(self, f: Callable[..., Any], arguments: Arguments, member: int) -> None:
        outer = context.trace
        self.is_nested = isinstance(outer, Trace) and outer.active
        self.trace = outer if self.is_nested and isinstance(outer, Trace) else Trace()
        self.is_pure = self.must_rerun = self.can_batch = False
        self.equations: list[Equation] = []
        self.outputs: list[tuple[Var, Any] | None] = []
        self._copies: list[tuple[Any, Value]] = []  # Each mapped array, with its member's copy.
        try:
            context.trace = self.trace
            self.result = gc_pause.paused(session.run)(self._run, (f, arguments, member), {})
        finally:
            context.trace = outer
            if not self.is_nested:
                self.trace.release()
            for batch, contents in () if self.must_rerun else self._written():
                session.run(_write_back, (batch, member, contents), {})

    def _written(self) -> list[tuple[Any, Value]]:
        return [(x, y) for x, y in self._copies if is_array(y._raw) and link_of(y).storage.version]

    def _run(self, f: Callable[..., Any], arguments: Arguments, member: int) -> Any:
        trace, capture = self.trace, context.capture
        assert capture is not None
        handles = [self._handle(batch, member) for batch in arguments.batches]
        self._copies = list(zip(arguments.batches, handles, strict=True))
        self.inputs = list(map(trace.var_of, handles))
        args, kwargs = arguments.with_members(handles)
        self.section, effects = Section(self.inputs), Effects()
        start, ties = len(trace.equations), capture.count_ties()
        shared = [x for i, x in enumerate(arguments.leaves) if i not in arguments.mapped]
        classes = map(type, [*args, *kwargs.values()])
        effects.reach("an argument", f, *shared, *classes)
        undo_refusal = refusal_undoer()
        with looking_on(trace, self.section, effects) as was_discarded:
            try:
                result = session.run(f, args, kwargs)
            except (GradientLostError, NonDifferentiableError):
                self.must_rerun = not self.is_nested and self._had_no_effects(start, effects)
                if not self.must_rerun:
                    raise
                undo_refusal()
                return None
            leaves = flatten(result)[0]
            trace.observer.reads_text(leaves)
            is_reusable = not was_discarded() and capture.count_ties() == ties
        if self._had_no_effects(start, effects):
            self.must_rerun = bool(self._written())
            self.is_pure = not self.must_rerun
        else:
            self._warn_of_stale_copies(member)
        self.equations = self.section.equations_among(trace.equations[start:])
        self.can_batch = (
            self.is_pure
            and is_reusable
            and all(is_data(y) or isinstance(y, str | bytes | None) for y in leaves)
            and all(equation.op is not equality_test for equation in self.equations)
        )
        for y in leaves if self.can_batch else ():
            var = trace.var_of(y) if is_data(y) else None
            self.outputs.append(None if var is None else (var, self.section.described(var, y)))
        return result

    def _had_no_effects(self, start: int, effects: Effects) -> bool:
        is_impure = any(equation.op.impure for equation in self.trace.equations[start:])
        return self.trace.active and not is_impure and effects.are_absent()

    def _warn_of_stale_copies(self, member: int) -> None:
        for batch, copy in self._copies:
            is_unwritten = is_array(copy._raw) and not link_of(copy).storage.version
            if is_unwritten and not same_bits(raw(batch)[member], copy._raw):
                warn(
                    "the function that vmap maps has changed a mapped array under another name, "
                    "such as a global. Its argument may be a copy, which does not show that "
                    "change. Write through the argument, or map over a copy of the array.",
                    RuntimeWarning,
                )

    def _handle(self, batch: Any, member: int) -> Value:
        """Copy a member, so that it has a variable of its own in the trace."""
        x = batch[member, ...]
        if self.trace.node_of(x) is None:
            x = wrap(raw(x), (self.trace.constant(x), *live_nodes(x)))
        handle: Any = np.copy(x) if x.ndim else np.copy(x)[()]
        node = self.trace.node_of(handle)
        assert node is not None
        node.varies, node.in_array = True, form_of(batch) is Form.ARRAY
        return handle

    def withdraw(self) -> None:
        """Remove this call's equations from the running trace, which no longer needs them."""
        if self.is_nested:
            withdrawn = set(self.equations)
            self.trace.equations[:] = [x for x in self.trace.equations if x not in withdrawn]


def _write_back(batch: Any, member: int, contents: Value) -> None:
    call(operator.setitem, batch, member, contents if live_nodes(contents) else raw(contents))
