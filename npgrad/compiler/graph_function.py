"""``npgrad.graph``: what a function computes, to be listed, drawn, called and differentiated."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from npgrad.compiler.ir import graph as ir
from npgrad.compiler.ir.drawing import as_dot, as_svg
from npgrad.compiler.ir.evaluate import evaluate
from npgrad.compiler.ir.guards import GuardFailed
from npgrad.compiler.ir.listing import Listing, operations
from npgrad.compiler.passes.simplify import simplify
from npgrad.compiler.runtime.aliasing import writes_to_alias
from npgrad.compiler.runtime.program import Program, replay_tracked
from npgrad.compiler.tracing.arguments import flatten_arguments, is_input
from npgrad.compiler.tracing.call_trace import CallTrace
from npgrad.compiler.tracing.recording import Recording
from npgrad.compiler.tracing.signatures import type_signature
from npgrad.core import forks, gc_pause
from npgrad.core.context import context
from npgrad.core.pytree import unflatten
from npgrad.core.values import Value, duplicate, is_array, live_nodes, raw, wrap

MAX_DRAWN = 300  # Operations; a notebook shows a larger graph as text.


class Graph:
    """The primitives that one call of a function ran. Get one from ``npgrad.graph``.

    ``len`` counts its operations and ``str`` lists them. Calling it replays them on arguments of
    the traced shapes and dtypes; whatever the function read from outside is a constant. It can be
    differentiated like any function.
    """

    def __init__(self, recording: Recording, graph: ir.Graph, key: Hashable) -> None:
        """``graph`` is shown and replayed. Derivatives come from the recording's own."""
        self._recording, self._graph, self._key = recording, graph, key

    def __len__(self) -> int:
        return len(operations(self._graph))

    @gc_pause.paused
    def simplify(self) -> Graph:
        """An equivalent graph without repeated, constant, unused or trivial operations."""
        return Graph(self._recording, simplify(self._graph), self._key)

    @forks.cached_property
    def _program(self) -> Program:
        return Program(self._recording, self._graph, native=False)

    def _reachable(self) -> tuple[Any, ...]:
        return ()

    def __call__(self, *args: Any) -> Any:
        leaves, tree = flatten_arguments((args, {}))
        inputs, recording = list(filter(is_input, leaves)), self._recording
        if type_signature(leaves, tree) != self._key:
            raise TypeError(
                "a Graph needs arguments with the structure, shapes, dtypes and non-float values "
                f"that it was traced with: {Listing(self._graph).header()}"
            )
        try:
            if writes_to_alias(recording.written, inputs):
                raise GuardFailed
            if any(map(live_nodes, inputs)):
                return replay_tracked(recording, partial(evaluate, recording.graph), inputs)
            return self._program.run(inputs if recording.takes_arrays else list(map(raw, inputs)))
        except GuardFailed as failure:
            if failure.__cause__ is not None:  # An operation has raised, as it would uncompiled.
                raise failure.__cause__ from None
            raise ValueError(
                "these arguments take another branch, or select other elements, than those that "
                "the graph was traced with; npgrad.jit would trace again"
            ) from None

    def __str__(self) -> str:
        return "\n".join(Listing(self._graph).lines())

    def __repr__(self) -> str:
        return f"<Graph of {len(self)} operations>"

    def to_dot(self) -> str:
        """The graph in Graphviz's DOT language."""
        return as_dot(Listing(self._graph).boxes())

    def to_svg(self) -> str:
        """A drawing of the graph, which is also how a notebook shows a small one."""
        return as_svg(Listing(self._graph).boxes())

    def _repr_svg_(self) -> str | None:
        return self.to_svg() if len(self) <= MAX_DRAWN else None


def _private(x: Any) -> Any:
    if not is_array(raw(x)):
        return x
    return wrap(duplicate(raw(x))) if isinstance(x, Value) else duplicate(x)


def graph(f: Callable[..., Any], *args: Any) -> Graph:
    """Call ``f`` on copies of ``args``, and return the ``Graph`` of what it computed."""
    if context.trace is not None or context.transforms:
        raise RuntimeError("npgrad.graph cannot be called inside jit, graph or a transform")
    leaves, tree = flatten_arguments(args)
    args = unflatten(tree, map(_private, leaves))
    key = type_signature(*flatten_arguments((args, {})))
    trace = CallTrace(keeps_derivatives=True)
    gc_pause.paused(trace.run)(f, args, {})
    if trace.recording is None:
        reason = trace.obstacle or "it writes to one of its arguments under another name"
        raise RuntimeError(f"the function cannot be recorded as a graph: {reason}")
    return Graph(trace.recording, trace.recording.graph, key)
