"""Differentiates a graph, by evaluating it on a tape and tracing what the ordinary rules do.

It needs example data, because rules compute as they are traced, and some of them branch.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from npgrad.autodiff.backward import Sweep
from npgrad.autodiff.cotangents import zeros_for
from npgrad.compiler.ir.evaluate import evaluate
from npgrad.compiler.ir.graph import Graph, Var
from npgrad.compiler.ir.verify import verified
from npgrad.compiler.passes.simplify import simplify
from npgrad.compiler.tracing.trace import Trace
from npgrad.core.context import OutermostCall, context
from npgrad.core.structures import Movement
from npgrad.core.tape import Tape, node_on
from npgrad.core.values import raw, wrap
from npgrad.errors import NonDifferentiableError


class Linearized(NamedTuple):
    """A graph split into the two passes of reverse mode."""

    forward: Graph  # From the inputs to the outputs, and then the residuals.
    backward: Graph  # From the inputs, the residuals and the cotangents to the gradients.
    tracked: list[int]  # The positions of the outputs that have cotangents.
    reached: list[int]  # The positions of the inputs that have gradients.


class Pullback(NamedTuple):
    """A graph from the inputs and the cotangents to the gradients, which computes both passes."""

    graph: Graph
    tracked: list[int]
    reached: list[int]
    results: list[Var]  # The outputs of the original graph.
    forward_length: int  # How many of the first equations compute ``results``.


def pullback(
    graph: Graph, data: Sequence[Any], wanted: Sequence[bool], differentiable: bool
) -> Pullback:
    """Trace the graph that computes the gradients with respect to the ``wanted`` inputs.

    With ``differentiable``, the new graph can be differentiated in turn.
    """
    trace, state, saved = Trace(keeps_derivatives=differentiable), vars(context), context.save()
    # Rules add what a second derivative needs only if an outer level asks for one.
    outer, tape = Tape(), Tape()

    def variable(x: Any, *tapes: Tape) -> Any:
        return wrap(x, (trace.new_input(x), *[each.input(x) for each in tapes]))

    try:
        context.trace, context.capture, context.listener = trace, None, None
        context.outermost, context.recording = OutermostCall(()), True
        context.transforms += 1
        tapes = [outer, tape] if differentiable else [tape]
        xs = [variable(x, *tapes * w) for x, w in zip(data, wanted, strict=True)]
        sources = [node_on(tape, x) for x in xs]
        ys = evaluate(graph, xs)
        results, forward_length = list(map(trace.var_of, ys)), len(trace.equations)
        tape.active = False
        sweep, sinks = Sweep(), [node_on(tape, y) for y in ys]
        with np.errstate(all="ignore"):
            for y, sink in zip(ys, sinks, strict=True):
                if sink is not None:
                    sweep.send(sink, variable(zero_cotangent(raw(y)), *tapes[:-1]))
            found = sweep.run()
        if trace.obstacle:
            raise NonDifferentiableError(trace.obstacle)
        gradients = [trace.var_of(found[node]) for node in sources if node in found]
        return Pullback(
            trace.graph(gradients),
            [i for i, sink in enumerate(sinks) if sink is not None],
            [i for i, node in enumerate(sources) if node in found],
            results,
            forward_length,
        )
    finally:
        state.update(saved)  # Not by a Python function, which Ctrl-C could interrupt.
        outer.active = tape.active = False
        outer.release()
        tape.release()
        trace.release()


def zero_cotangent(y: Any) -> Any:
    """Return a raw cotangent of zeros for a raw value."""
    zeros = raw(zeros_for(y))
    return zeros[()] if type(zeros) is np.ndarray else zeros


def linearize(graph: Graph, data: Sequence[Any], wanted: Sequence[bool]) -> Linearized:
    """Return the simplified graphs of the forward and the backward pass.

    The values of the forward pass that the backward pass reads are its *residuals*.
    """
    both = pullback(graph, data, wanted, differentiable=False)
    inputs, cotangents = both.graph.inputs[: len(data)], both.graph.inputs[len(data) :]
    equations = both.graph.equations
    first, second = equations[: both.forward_length], equations[both.forward_length :]
    # A residual is a copy, so views of the inputs and broadcasts are taken again instead.
    again, cheap = [], set(inputs)
    for equation in first:
        is_view = equation.is_view and isinstance(equation.op.structure, Movement)
        if is_view and (equation.inputs[0] in cheap or 0 in equation.out.strides):
            again.append(equation)
            cheap.add(equation.out)
    computed = [y for equation in first for y in equation.outputs if y not in cheap]
    backward = simplify(Graph(inputs + computed + cotangents, again + second, both.graph.outputs))
    read = {x for equation in backward.equations for x in equation.inputs}.union(backward.outputs)
    residuals = [y for y in computed if y in read]
    return Linearized(
        simplify(Graph(inputs, first, both.results + residuals)),
        _with_inputs(backward, inputs + residuals + cotangents),
        both.tracked,
        both.reached,
    )


@verified
def _with_inputs(graph: Graph, inputs: list[Var]) -> Graph:
    return Graph(inputs, graph.equations, graph.outputs)
