"""Tracing one call of a solver's callback, as a function of its arguments and all else it reads."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from npgrad.capture import session
from npgrad.capture.call_hooks import call
from npgrad.capture.shadow_buffers import resolve
from npgrad.compiler.ir.evaluate import evaluate
from npgrad.compiler.ir.graph import Equation, Graph, Var
from npgrad.compiler.ir.guards import NOTES, GuardFailed, expect_value
from npgrad.compiler.mapping.axes import is_data
from npgrad.compiler.mapping.effects import Effects, looking_on
from npgrad.compiler.tracing.sections import Section
from npgrad.compiler.tracing.trace import Trace
from npgrad.core import gc_pause
from npgrad.core.context import context, refusal_undoer
from npgrad.core.escape_guards import TEXT
from npgrad.core.pytree import Tree, flatten, skeleton, unflatten
from npgrad.core.storage import link_of
from npgrad.core.tape import Tape
from npgrad.core.values import Value, is_array, live_nodes, nodes_of, raw, snapshot, wrap
from npgrad.dispatch import to_host
from npgrad.solver_support.bodies import Body, body_for
from npgrad.solver_support.switches import matches, watching


class Branch:
    """One way through a callback: a body, with the values that the callback has read.

    Attributes:
        shared: Those values, which may be tracked. ``data`` holds them as plain data.
        leaves: Those of the result. ``Var`` stands for the next output of the graph.
    """

    def __init__(self, body: Body, shared: list[Any], tree: Tree | None, leaves: list[Any]) -> None:
        self.body, self.shared, self.tree, self.leaves = body, shared, tree, leaves
        self.data = list(map(raw, shared))

    def result(self, outputs: Sequence[Any]) -> Any:
        """Put the outputs of the graph in the structure that the callback returns."""
        if self.tree is None and outputs:
            return outputs[0]
        rest = iter(outputs)
        return unflatten(self.tree, [next(rest) if y is Var else y for y in self.leaves])


class Prologue(NamedTuple):
    """The work of a callback that does not depend on the point, and so is done once for a solve.

    Attributes:
        graph: Takes ``shared`` and then the given values.
        positions: Those of its outputs among the shared values of the branch.
    """

    graph: Graph
    shared: list[Any]
    positions: list[int]

    def applied(self, branch: Branch, given: Sequence[Any]) -> Branch:
        """Return the branch for other given values. Raises ``GuardFailed`` if they leave it."""
        graph, shared, inputs = self.graph, list(branch.shared), [*self.shared, *given]
        if graph.equations:
            outputs = [y if live_nodes(y) else raw(y) for y in evaluate(graph, inputs)]
        else:
            outputs = [inputs[graph.inputs.index(var)] for var in graph.outputs]
        for position, y in zip(self.positions, outputs, strict=True):
            is_broadcast = is_array(raw(y)) and 0 in raw(y).strides
            shared[position] = y.copy() if is_broadcast else y  # BLAS needs all of it.
        return Branch(branch.body, shared, branch.tree, branch.leaves)


class Outcome(NamedTuple):
    """What a traced call has shown.

    Attributes:
        branch: ``None`` if the operations could not all be recorded.
        result: As plain data.
        is_pure: It is known to have changed nothing outside itself.
        is_void: It has raised or has written to an argument, so a plain call has to follow.
        reads: All that it has read besides its arguments.
        prologue: How the shared values of the branch follow from the given ones, if there are any.
    """

    branch: Branch | None
    result: Any = None
    is_pure: bool = False
    is_void: bool = True
    error: Exception | None = None
    reads: Effects | None = None
    prologue: Prologue | None = None


class _OwnTrace(Trace):
    """Outside ``jit``, a value that reaches unseen code ties the branch to that value."""

    def __init__(self) -> None:
        super().__init__()
        self.given: Sequence[Any] = ()  # These stand for the caller's objects, but are copies.

    def note_identity(self, x: Any) -> None:
        if any(x is y for y in self.given):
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
    given: Sequence[Any] = (),
) -> Outcome:
    """Call ``f`` at a point, and record it.

    Args:
        outer: The trace of a ``jit``, which is paused. It guards what ``f`` reads from outside.
        fixed: So many of the first arguments are not differentiated, so that any code takes them.
        given: Values that ``f`` takes before the point. It is for a trace outside ``jit``.
    """
    trace, before = outer or _OwnTrace(), context.trace
    keeps_derivatives, undo_refusal = trace.keeps_derivatives, refusal_undoer()
    start, nodes = len(trace.equations), [trace.new_node(raw(x)) for x in (*given, *point)]
    variables = [node.var for node in nodes]
    section, whole, tape = Section(variables[len(given) :]), Section(variables), Tape()
    tape.nodes = None
    others = [live_nodes(x) for x in given]
    others += [(tape.input(x),) if i >= fixed else () for i, x in enumerate(point)]
    handles = [
        wrap(snapshot(raw(x)), (node, *rest))
        for x, node, rest in zip((*given, *point), nodes, others, strict=True)
    ]
    if given and isinstance(trace, _OwnTrace):
        trace.given = handles[: len(given)]
        trace.sections.append(whole)
    try:
        context.trace, trace.active, trace.keeps_derivatives = trace, True, True
        context.transforms += 1
        effects = Effects()
        effects.reach("an argument", f)
        with looking_on(trace, section, effects) as was_discarded, watching():
            try:
                result = (
                    session.run(f, handles, {}) if context.capture is None else call(f, *handles)
                )
            except Exception as error:  # noqa: BLE001 - the plain call decides whether it is an error.
                undo_refusal()
                return Outcome(None, error=error)
            leaves, tree = flatten(resolve(result))
            trace.observer.reads_text(leaves)
            is_whole = trace.active and not was_discarded()
        is_void = any(is_array(x._raw) and link_of(x).storage.version for x in handles)
        equations = section.equations_among(trace.equations[start:])
        is_pure = is_whole and not is_void and effects.are_absent()
        is_whole &= all(is_data(y) or isinstance(y, str | None) for y in leaves)
        branch = prologue = None
        if is_whole and all(y.device == "cpu" for each in equations for y in each.outputs):
            converter = _ClosureConversion(section, equations, whole.dependent if given else ())
            outputs = [converter.output(trace.var_of(y), y) for y in leaves if is_data(y)]
            graph = converter.graph(variables[len(given) :], outputs)
            body = body_for(graph, len(converter.shared))
            marks = [Var if is_data(y) else y for y in leaves]
            branch = Branch(body, converter.shared, skeleton(tree), marks)
            if given:
                rest = set(whole.equations_among(trace.equations)).difference(equations)
                own = [each for each in trace.equations if each in rest]
                prologue = _prologue(whole, own, variables[: len(given)], converter.origins)
        plain = unflatten(tree, [snapshot(raw(to_host(y))) if is_data(y) else y for y in leaves])
        return Outcome(
            branch, plain, is_pure and branch is not None, is_void, None, effects, prologue
        )
    finally:
        context.transforms -= 1
        tape.active, context.trace = False, before
        trace.active, trace.keeps_derivatives = False, keeps_derivatives
        if outer is None:
            trace.release()
        else:
            withdrawn = set(section.equations_among(trace.equations[start:]))
            trace.equations[start:] = [x for x in trace.equations[start:] if x not in withdrawn]


def _prologue(
    section: Section, equations: Sequence[Equation], given: list[Var], origins: list[Var]
) -> Prologue:
    """Make the graph that computes, from the given variables, those that a body reads."""
    converter = _ClosureConversion(section, equations)
    positions = [i for i, var in enumerate(origins) if var in section.dependent]
    graph = converter.graph(given, [origins[i] for i in positions])
    return Prologue(graph, converter.shared, positions)


class _ClosureConversion:
    """Makes an input of each value that the equations of a section read from outside it.

    Args:
        varying: Variables whose values differ between solves, and so cannot become constants.

    Attributes:
        shared: Those values. ``origins`` has the variable of each in the trace.
    """

    def __init__(
        self, section: Section, equations: Sequence[Equation], varying: Container[Var] = ()
    ) -> None:
        self._section, self._inputs, self._varying = section, dict[Any, Var](), varying
        self.shared: list[Any] = []
        self.origins: list[Var] = []
        self._equations: list[Equation] = []
        for equation in equations:
            if equation.op is expect_value and equation.inputs[0].dtype != bool:
                self._compare(equation.inputs[0], equation.options["value"])
            elif equation.op not in NOTES:
                self._equations.append(self._converted(equation))

    def _compare(self, var: Var, value: Any) -> None:
        """Guard a number by an input, so that the branches for all its values share a body."""
        holds = np.ones(var.shape, bool)[()]
        inputs, out = (var, self._input(Var.constant(value), value)), Var.like(holds)
        self._equations.append(Equation(matches, inputs, {}, (out,)))
        self._equations.append(Equation(expect_value, (out,), {"value": holds}, ()))

    def _converted(self, old: Equation) -> Equation:
        dependent = self._section.dependent
        if dependent.issuperset(old.inputs):
            return old
        inputs = []
        for slot, (var, x) in enumerate(zip(old.inputs, self._section.operands[old], strict=True)):
            if var not in dependent:
                is_exponent = old.op.ufunc is np.power and slot
                if is_exponent and var not in self._varying and _is_simple_exponent(x):
                    var = Var.constant(x)  # The rules of a power depend on its exponent.
                else:
                    var = self._input(var, x, is_dense=old.op.is_contraction)
            inputs.append(var)
        return Equation(old.op, tuple(inputs), old.options, old.outputs, old.site)

    def _input(self, var: Var, x: Any, is_dense: bool = False) -> Var:
        key = var, nodes_of(x), is_dense  # A trace keeps equal constants as one.
        if key not in self._inputs:
            if is_dense and is_array(raw(x)) and 0 in raw(x).strides:  # BLAS needs all of it.
                x = wrap(raw(x).copy(), nodes_of(x)) if nodes_of(x) else raw(x).copy()
            self._inputs[key] = var.fresh()
            self.shared.append(x)
            self.origins.append(var)
        return self._inputs[key]

    def output(self, var: Var, y: Any) -> Var:
        section = self._section
        return var if var in section.dependent else self._input(var, section.described(var, y))

    def graph(self, arguments: list[Var], outputs: list[Var]) -> Graph:
        return Graph([*self._inputs.values(), *arguments], self._equations, outputs)


def _is_simple_exponent(x: Any) -> bool:
    return type(x) in (int, float) and abs(x) < 100 and 2 * x % 1 == 0
