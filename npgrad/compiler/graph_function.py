"""``npgrad.graph``, which records the operations of a call so that the user can look at them."""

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

MAX_DRAWN = 300  # A notebook shows a graph with more operations than this as text.


class Graph:
    """The operations that one call of a function ran, as `npgrad.graph` returns them.

    ``len(graph)`` counts the operations, ``print(graph)`` lists them, and a notebook draws them.
    Create a graph with `npgrad.graph`, and not by calling this class.

    A graph can be called, differentiated and compiled like the function. Its arguments need the
    same shapes, dtypes and non-float values as those of the recorded call, or it raises
    `TypeError`. If they lead to another branch, it raises `ValueError`. The globals and attributes
    that the function read are constants in the graph.

    Parameters
    ----------
    recording, graph, key : object
        Internal data, which `npgrad.graph` supplies.

    See Also
    --------
    npgrad.graph : Record a graph.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> recorded = npgrad.graph(lambda x: np.sum(x * x), np.ones(2))
    >>> len(recorded)
    2
    >>> float(recorded(np.array([1.0, 2.0])))
    5.0
    >>> npgrad.grad(recorded)(np.array([1.0, 2.0]))
    array([2., 4.])
    """

    def __init__(self, recording: Recording, graph: ir.Graph, key: Hashable) -> None:
        """Show and replay ``graph``, but take derivatives from the recording's original graph."""
        self._recording, self._graph, self._key = recording, graph, key

    def __len__(self) -> int:
        return len(operations(self._graph))

    @gc_pause.paused
    def simplify(self) -> Graph:
        """Return an equivalent graph without repeated, constant, unused or trivial operations.

        `npgrad.jit` simplifies in the same way before it compiles. Only identities that also hold
        for inf and NaN are used, so ``x * 1`` becomes ``x``, but ``x * 0`` stays.

        Returns
        -------
        Graph
            A new graph with the same results and the same derivatives.

        Examples
        --------
        >>> import numpy as np
        >>> import npgrad
        >>> recorded = npgrad.graph(lambda x: np.sin(x) * 1.0 + np.sin(x), np.ones(2))
        >>> len(recorded), len(recorded.simplify())
        (4, 2)
        """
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
                "this Graph needs arguments with the same containers, shapes, dtypes and non-float "
                f"values that it was traced with: {Listing(self._graph).header()}. For other "
                "arguments, call npgrad.graph again, or use npgrad.jit."
            )
        try:
            if writes_to_alias(recording.written, inputs):
                raise GuardFailed
            if any(map(live_nodes, inputs)):
                return replay_tracked(recording, partial(evaluate, recording.graph), inputs)
            return self._program.run(inputs if recording.takes_arrays else list(map(raw, inputs)))
        except GuardFailed as failure:
            if failure.__cause__ is not None:  # An operation raised, as it would in the function.
                raise failure.__cause__ from None
            raise ValueError(
                "these arguments take another branch, or select another number of elements, than "
                "those that this Graph was traced with. Call npgrad.graph again with them, or use "
                "npgrad.jit, which does that by itself."
            ) from None

    def __str__(self) -> str:
        return "\n".join(Listing(self._graph).lines())

    def __repr__(self) -> str:
        return f"<Graph of {len(self)} operations>"

    def to_dot(self) -> str:
        """Return the graph in the DOT language of Graphviz.

        Returns
        -------
        str
            Source text for Graphviz's ``dot`` program, with a node for each input, constant and
            operation.

        Examples
        --------
        >>> import numpy as np
        >>> import npgrad
        >>> dot = npgrad.graph(np.sin, np.ones(2)).to_dot()
        >>> "n0 -> n1;" in dot
        True
        """
        return as_dot(Listing(self._graph).boxes())

    def to_svg(self) -> str:
        """Return a drawing of the graph in the SVG format.

        This does not need Graphviz. A notebook shows the same drawing for a graph of up to 300
        operations.

        Returns
        -------
        str
            An SVG document, which can be written to a file and opened in a browser.

        Examples
        --------
        >>> import numpy as np
        >>> import npgrad
        >>> svg = npgrad.graph(np.sin, np.ones(2)).to_svg()
        >>> svg.startswith("<svg") and "np.sin" in svg
        True
        """
        return as_svg(Listing(self._graph).boxes())

    def _repr_svg_(self) -> str | None:
        return self.to_svg() if len(self) <= MAX_DRAWN else None


def _private(x: Any) -> Any:
    if not is_array(raw(x)):
        return x
    return wrap(duplicate(raw(x))) if isinstance(x, Value) else duplicate(x)


def graph(f: Callable[..., Any], *args: Any) -> Graph:
    """Call a function once, and return the graph of the operations that it ran.

    Use this to see what a function or its gradient computes, or what `npgrad.jit` would compile.
    Loops appear unrolled, unless they were compiled, and only the branches that ran are recorded.

    Parameters
    ----------
    f : callable
        The function to record.
    *args : tuple
        The arguments for the call. `f` gets copies of the arrays, so the originals stay unchanged.
        Arrays and floats become the inputs of the graph, and other values are constants.

    Returns
    -------
    Graph
        The recorded operations, which can be printed, drawn, simplified, called and differentiated.

    Raises
    ------
    RuntimeError
        If `f` does something that cannot be recorded, such as printing, or if `graph` is called by
        a function that is being differentiated or compiled.

    See Also
    --------
    npgrad.jit : Compile a function, and record it again whenever that is needed.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> print(npgrad.graph(lambda x: np.exp(np.sin(x)), np.ones(2)))
    graph(x0: float64[2]):
      v1: float64[2] = np.sin(x0)
      v2: float64[2] = np.exp(v1)
      return v2
    """
    if context.trace is not None or context.transforms:
        raise RuntimeError(
            "npgrad.graph cannot be called by a function that is being differentiated or "
            "compiled. Call it from the outside, as in npgrad.graph(npgrad.grad(f), x)."
        )
    leaves, tree = flatten_arguments(args)
    args = unflatten(tree, map(_private, leaves))
    key = type_signature(*flatten_arguments((args, {})))
    trace = CallTrace(keeps_derivatives=True)
    gc_pause.paused(trace.run)(f, args, {})
    if trace.recording is None:
        reason = trace.obstacle or "it writes to one of its arguments through another variable"
        raise RuntimeError(f"the function cannot be recorded as a graph: {reason}")
    return Graph(trace.recording, trace.recording.graph, key)
