"""Tracing one call of a solver's callback, as a function of its point and its shared values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from npgrad.capture import session
from npgrad.capture.call_hooks import call
from npgrad.capture.shadow_buffers import resolve
from npgrad.compiler.ir.graph import Equation, Var
from npgrad.compiler.ir.guards import GuardFailed, assume_constant, expect_value
from npgrad.compiler.mapping.axes import is_data
from npgrad.compiler.mapping.effects import Effects, looking_on
from npgrad.compiler.tracing.sections import Section
from npgrad.compiler.tracing.trace import Trace
from npgrad.core import gc_pause
from npgrad.core.context import context, refusal_undoer
from npgrad.core.escape_guards import TEXT
from npgrad.core.pytree import Tree, flatten, skeleton, unflatten
from npgrad.core.storage import link_of
from npgrad.core.tape import AMBIENT, Tape, node_on
from npgrad.core.values import Value, is_array, live_nodes, raw, snapshot, wrap
from npgrad.dispatch import to_host
from npgrad.solver_support.bodies import Body, body_for
from npgrad.solver_support.closure_conversion import ClosureConversion, Prologue
from npgrad.solver_support.switches import tapes_of, watching


class Branch:
    """One path through a callback: a body, together with the values that the callback has read.

    Attributes
    ----------
    shared
        The values that the callback has read, which may be tracked.
    data
        The shared values as plain data.
    tree, leaves
        The pytree of the result. A leaf ``Var`` stands for the next output of the graph.
    """

    def __init__(self, body: Body, shared: list[Any], tree: Tree | None, leaves: list[Any]) -> None:
        self.body, self.shared, self.tree, self.leaves = body, shared, tree, leaves
        self.data = list(map(raw, shared))
        self.tapes = set[Tape]().union(*map(tapes_of, shared))

    def result(self, outputs: Sequence[Any]) -> Any:
        """Put the outputs of the graph in the structure that the callback returns."""
        if self.tree is None and outputs:
            return outputs[0]
        rest = iter(outputs)
        return unflatten(self.tree, [next(rest) if y is Var else y for y in self.leaves])


class Outcome(NamedTuple):
    """The outcome of tracing one call of a callback.

    Attributes
    ----------
    branch
        The recorded branch, or ``None`` if some operation could not be recorded.
    result
        What the callback returned, as plain data.
    is_pure
        Whether the call is known to have had no side effects.
    needs_plain_call
        Whether the call raised or wrote to an argument, so that it must be repeated untraced.
    error
        The exception that the callback raised, if any.
    reads
        Everything that the call read besides its arguments, or ``None`` if that is unknown.
    prologue
        Computes the branch's shared values from the ``inputs`` of ``trace_branch``, if it had any.
    """

    branch: Branch | None
    result: Any = None
    is_pure: bool = False
    needs_plain_call: bool = True
    error: Exception | None = None
    reads: Effects | None = None
    prologue: Prologue | None = None


class _OwnTrace(Trace):
    """The trace of a callback outside ``jit``.

    When a scalar is passed to code without hooks, the trace goes on with a guard on its exact
    value.
    """

    def __init__(self) -> None:
        super().__init__()
        # Inputs that are copies of the user's objects, so that ``is`` would answer wrongly.
        self.copies: Sequence[Any] = ()

    def note_identity(self, x: Any) -> None:
        if any(
            x is y or is_array(raw(x)) and np.may_share_memory(raw(x), raw(y)) for y in self.copies
        ):
            self.abandon("it asks for the identity of an argument")
            raise GuardFailed

    def escape(self, value: Value, how: str) -> None:
        node = self.node_of(value)
        if node is not None and how is not TEXT and not is_array(value._raw):
            self.equations.append(Equation(expect_value, (node.var,), {"value": value._raw}, ()))
        else:
            super().escape(value, how)


@gc_pause.paused
def trace_branch(
    f: Callable[..., Any],
    point: Sequence[Any],
    outer: Trace | None,
    fixed: int = 0,
    inputs: Sequence[Any] = (),
) -> Outcome:
    """Call ``f`` at a point, and record the branch that it takes.

    Parameters
    ----------
    outer
        The paused trace of an enclosing ``jit``, if any. It guards the globals and attributes that
        ``f`` reads.
    fixed
        The number of leading components of the point that are not differentiated, so that they can
        be passed to any code.
    inputs
        Values that differ between solves, which ``f`` takes before the point. They are allowed only
        without ``outer``.
    """
    trace, before = outer or _OwnTrace(), context.trace
    keeps_derivatives, undo_refusal = trace.keeps_derivatives, refusal_undoer()
    start, nodes = len(trace.equations), [trace.new_node(raw(x)) for x in (*inputs, *point)]
    variables, count = [node.var for node in nodes], len(inputs)
    of_point, of_any, tape = Section(variables[count:]), Section(variables), Tape()
    tape.nodes = None
    on_tapes = [live_nodes(x) for x in inputs]
    on_tapes += [(tape.input(x),) if i >= fixed else () for i, x in enumerate(point)]
    handles = [
        wrap(snapshot(raw(x)), (node, *others))
        for x, node, others in zip((*inputs, *point), nodes, on_tapes, strict=True)
    ]
    if inputs and isinstance(trace, _OwnTrace):
        trace.copies = handles[:count]
        trace.sections.append(of_any)
    try:
        context.trace, trace.active, trace.keeps_derivatives = trace, True, True
        context.transforms += 1
        effects = Effects()
        reads: Effects | None = effects
        effects.reach("an argument", f)
        with looking_on(trace, of_point, effects) as was_discarded, watching():
            try:
                result = (
                    session.run(f, handles, {}) if context.capture is None else call(f, *handles)
                )
            except Exception as error:  # noqa: BLE001 - the plain call shows if the error is real.
                undo_refusal()
                return Outcome(None, error=error)
            leaves, tree = flatten(resolve(result))
            trace.observer.reads_text(leaves)
            is_whole = trace.active and not was_discarded()
        needs_plain_call = any(is_array(x._raw) and link_of(x).storage.version for x in handles)
        recorded = trace.equations[start:]
        equations = of_point.equations_among(recorded)
        is_pure = is_whole and not needs_plain_call and effects.are_absent()
        is_whole &= all(is_data(y) or isinstance(y, str | None) for y in leaves)
        branch = prologue = None
        if is_whole and all(y.device == "cpu" for each in equations for y in each.outputs):
            converter = ClosureConversion(of_point, equations, of_any.dependent if inputs else ())
            outputs = [converter.output(trace.var_of(y), y) for y in leaves if is_data(y)]
            read, replayed = converter.shared, set(equations)
            if inputs:
                own = [x for x in of_any.equations_among(recorded) if x not in replayed]
                prologue = Prologue(of_any, own, variables[:count], converter.origins)
                read, replayed = [*read, *prologue.captured, *inputs], replayed.union(own)
            if not _is_detached([x for x in recorded if x in replayed], read):
                body = body_for(converter.graph(variables[count:], outputs), len(converter.shared))
                marks = [Var if is_data(y) else y for y in leaves]
                branch = Branch(body, converter.shared, skeleton(tree), marks)
            # A user's primitive may read any state. If it is not among the replayed equations, a
            # later solve would reuse its stale result.
            if any(x.op.impure and x not in replayed for x in recorded):
                reads = None
        plain = unflatten(tree, [snapshot(raw(to_host(y))) if is_data(y) else y for y in leaves])
        is_pure &= branch is not None
        return Outcome(branch, plain, is_pure, needs_plain_call, None, reads, prologue)
    finally:
        context.transforms -= 1
        tape.active, context.trace = False, before
        trace.active, trace.keeps_derivatives = False, keeps_derivatives
        if outer is None:
            trace.release()
        else:
            withdrawn = set(of_point.equations_among(trace.equations[start:]))
            trace.equations[start:] = [x for x in trace.equations[start:] if x not in withdrawn]


def _is_detached(equations: Sequence[Equation], read: Sequence[Any]) -> bool:
    """Return whether ``detach`` or ``no_grad`` hid a value from ``backward()``.

    A graph cannot express that.
    """
    notes = (x.options["only_for_backward"] for x in equations if x.op is assume_constant)
    return context.recording and any(node_on(AMBIENT, x) for x in read) and any(notes)
