"""The call of a function on one member of a batch, traced so that it can serve the others."""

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
    """One real call, with its effects. It is part of the running trace, if there is one.

    Attributes:
        result: What the function has returned.
        is_pure: Whether it is known to have changed nothing outside itself.
        is_void: Whether the call should be made again without a trace, which repeats no effect.
            It has written to its copy of a member, or has met code that takes no traced values.
        can_serve: Whether its equations give the result of each member that passes their guards.
        outputs: For each leaf of the result: its variable, and its description by the section.
    """

    def __init__(self, f: Callable[..., Any], arguments: Arguments, member: int) -> None:
        outer = context.trace
        self.is_nested = isinstance(outer, Trace) and outer.active
        self.trace = outer if self.is_nested and isinstance(outer, Trace) else Trace()
        self.is_pure = self.is_void = self.can_serve = False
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
            for batch, contents in () if self.is_void else self._written():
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
                self.is_void = not self.is_nested and self._had_no_effects(start, effects)
                if not self.is_void:
                    raise
                undo_refusal()
                return None
            leaves = flatten(result)[0]
            trace.observer.reads_text(leaves)
            is_reusable = not was_discarded() and capture.count_ties() == ties
        if self._had_no_effects(start, effects):
            self.is_void = bool(self._written())
            self.is_pure = not self.is_void
        else:
            self._warn_of_stale_copies(member)
        self.equations = self.section.equations_among(trace.equations[start:])
        self.can_serve = (
            self.is_pure
            and is_reusable
            and all(is_data(y) or isinstance(y, str | bytes | None) for y in leaves)
            and all(equation.op is not equality_test for equation in self.equations)
        )
        for y in leaves if self.can_serve else ():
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
                    "the function that vmap maps has changed a mapped array under another name. "
                    "Its argument may be a copy, which does not show that change. Write through "
                    "the argument, or map over a copy of the array.",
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
        """Take its equations out of the running trace, since a batch has given its result."""
        if self.is_nested:
            withdrawn = set(self.equations)
            self.trace.equations[:] = [x for x in self.trace.equations if x not in withdrawn]


def _write_back(batch: Any, member: int, contents: Value) -> None:
    call(operator.setitem, batch, member, contents if live_nodes(contents) else raw(contents))
