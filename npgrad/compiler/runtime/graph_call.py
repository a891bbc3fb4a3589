"""Records a compiled graph as one operation on the tapes of the transforms around it.

The forward pass runs compiled and saves residuals, which are the intermediate values that the
backward pass needs. The backward pass runs a second compiled graph on them. Code that has to see
the single operations, such as a masked pass, evaluates the graph instead.
"""

from __future__ import annotations

import cmath
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from npgrad.autodiff.cotangents import beside
from npgrad.batching.directions import by_directions, count_of_directions
from npgrad.compiler.ir.evaluate import evaluate
from npgrad.compiler.ir.faults import CompilerFault, blame, warn_of
from npgrad.compiler.ir.graph import Graph, Var
from npgrad.compiler.ir.guards import GuardFailed
from npgrad.compiler.passes.differentiate import linearize, pullback
from npgrad.compiler.passes.simplify import simplify
from npgrad.compiler.runtime.executable import Executable
from npgrad.core import forks, gc_pause
from npgrad.core.context import context
from npgrad.core.interfaces import BackwardPass
from npgrad.core.primitive import Primitive, tape_only
from npgrad.core.tape import Node, Tape, node_on, reopened
from npgrad.core.values import is_array, is_differentiated, live_nodes, raw, wrap
from npgrad.device.registry import named
from npgrad.dispatch import record
from npgrad.errors import NonDifferentiableError


class _Passes:
    """The compiled passes for one choice of inputs to differentiate."""

    def __init__(self, graph: Graph, data: Sequence[Any], wanted: tuple[bool, ...]) -> None:
        forward, backward, self.tracked, self.reached = linearize(graph, data, wanted)
        self.graph, self._wanted = graph, wanted
        self.forward, self.backward = Executable(forward, True), Executable(backward, True)
        self._higher_order: GraphCall | None = None

    def higher_order(self, data: Sequence[Any]) -> GraphCall:
        """Return both passes as one graph, for when the gradient is differentiated in turn."""
        if self._higher_order is None:
            both = pullback(self.graph, data, self._wanted, differentiable=True)
            assert (both.tracked, both.reached) == (self.tracked, self.reached)
            self._higher_order = GraphCall(both.graph)
        return self._higher_order


class GraphCall:
    """Maps inputs, which may be differentiated, to the outputs of a graph. It compiles on demand.

    It raises ``GuardFailed``, before anything else has changed, where the graph would fail a
    guard or raise.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._passes: dict[tuple[bool, ...], _Passes | None] = {}
        # The rules of a user's primitive are Python that nothing guards, so they have to run.
        # The tape cannot take a tracked int as one of several results.
        has_int = any(y.kind is int and y.value is None for y in graph.outputs)
        self._compiles = not (has_int or any(equation.op.impure for equation in graph.walk()))

    @forks.cached_property
    def _plain(self) -> Executable:
        return Executable(simplify(self._graph), True)

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        data, wanted = list(map(raw, inputs)), tuple(map(is_differentiated, inputs))
        if not any(wanted):
            return self._plain(*data)
        if wanted not in self._passes:
            self._passes[wanted] = self._compile(data, wanted) if self._compiles else None
        passes = self._passes[wanted]
        if passes is None:
            return self._evaluate(inputs)
        outputs, count = passes.forward(*data), len(self._graph.outputs)
        outputs, residuals = outputs[:count], outputs[count:]
        tracked = [outputs[i] for i in passes.tracked]
        # The search for ties has to see the first inf or NaN.
        if not all(map(_is_finite, tracked)):
            return self._evaluate(inputs)
        if tracked:
            options = {"passes": passes, "residuals": residuals}
            for i, y in zip(passes.tracked, record(_call, inputs, options, tracked), strict=True):
                outputs[i] = y
        return outputs

    def _compile(self, data: Sequence[Any], wanted: tuple[bool, ...]) -> _Passes | None:
        try:
            return gc_pause.paused(_Passes)(self._graph, data, wanted)
        except NonDifferentiableError:  # It is an error only if that rule is ever needed.
            return None
        except (GuardFailed, CompilerFault):
            raise
        except Exception as error:
            raise blame(error, self._graph, data) from error

    def _evaluate(self, inputs: Sequence[Any]) -> list[Any]:
        try:
            return evaluate(self._graph, inputs)
        except GuardFailed:
            raise
        except Exception as error:
            raise blame(error, self._graph, list(map(raw, inputs))) from error


def _is_finite(y: Any) -> bool:
    """Return whether a value is finite. GPU arrays count as finite, to avoid a synchronisation."""
    if type(y) is np.ndarray:
        return bool(np.isfinite(y).all())
    return is_array(y) or cmath.isfinite(y)


def _pull(sweep: BackwardPass, node: Node, gs: list[Any], owned: bool) -> None:
    passes: _Passes = node.options["passes"]
    inputs = node.saved[: len(node.parents)]
    gradients = None
    if sweep.is_plain and context.trace is None:
        try:
            gradients = _gradients(passes, inputs, node.options["residuals"], gs)
        except (GuardFailed, NonDifferentiableError):  # A rule takes another branch on this data.
            pass
        except CompilerFault as fault:
            warn_of(fault)
    if gradients is None:
        _pull_each_operation(sweep, node, passes, inputs, gs)
        return
    for i, g in zip(passes.reached, gradients, strict=True):
        if (parent := node.parents[i]) is not None:
            sweep.send(parent, g, type(g) is np.ndarray)


def _gradients(
    passes: _Passes, inputs: list[Any], residuals: list[Any], gs: list[Any]
) -> list[Any]:
    if count := count_of_directions(gs):  # The compiled pass takes one direction at a time.
        return by_directions(partial(_gradients, passes, inputs, residuals), gs, count)
    data, graph = list(map(raw, inputs)), passes.graph
    cotangents = [
        _as_cotangent(g, graph.outputs[i]) for g, i in zip(gs, passes.tracked, strict=True)
    ]
    if any(map(is_differentiated, (*inputs, *cotangents))):
        gradients = passes.higher_order(data)([*inputs, *cotangents])
    else:
        gradients = passes.backward(*data, *residuals, *map(raw, cotangents))
    return [beside(g, g) for g in gradients]


def _as_cotangent(g: Any, y: Var) -> Any:
    """Convert a cotangent to the type that the backward graph was traced with."""
    if g is None:
        g = named(y.device).upload(np.zeros(y.shape, y.dtype))
    return g[()] if type(raw(g)) is np.ndarray and not y.shape else g


def _pull_each_operation(
    sweep: BackwardPass, node: Node, passes: _Passes, inputs: list[Any], gs: list[Any]
) -> None:
    """Record the graph's operations on the tape, and let the pass go through them."""
    tape = node.level
    assert isinstance(tape, Tape)
    pairs = zip(inputs, node.parents, strict=True)
    tracked = [x if p is None else wrap(raw(x), (*live_nodes(x), p)) for x, p in pairs]
    with reopened(tape):
        outputs = evaluate(passes.graph, tracked)
        sinks = [node_on(tape, outputs[i]) for i in passes.tracked]
    for sink, g in zip(sinks, gs, strict=True):
        if sink is not None and g is not None:
            sweep.send(sink, g)


_call = Primitive(
    "graph_call",
    lambda *inputs, passes, residuals: tape_only(),
    lambda g, inputs: None,
    pull=_pull,
    multiple=True,
)
