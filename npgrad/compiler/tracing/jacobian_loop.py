"""Records the passes for a Jacobian's rows or columns as one loop equation.

The body of the loop is the graph for one chunk of rows or columns, which are called directions.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from npgrad.autodiff.cotangents import Chunks
from npgrad.compiler.ir.evaluate import for_each_direction
from npgrad.compiler.ir.graph import Equation, Graph, Var
from npgrad.core.context import context, untraced
from npgrad.core.values import is_differentiated, raw, wrap
from npgrad.transforms.context import PassMaker

if TYPE_CHECKING:
    from npgrad.compiler.tracing.trace import Trace


def record_loop(
    trace: Trace, make: PassMaker, chunks: Chunks, unrolled: Callable[[], list[Any]]
) -> list[Any]:
    """Record a pass over the chunks as one loop, and return what ``unrolled`` returns."""
    passes = context.counts.masked_passes
    with untraced():
        stacks = unrolled()
    if context.counts.masked_passes != passes or any(map(is_differentiated, stacks)):
        return unrolled()  # The chunks may not all run the same operations.

    first, start = next(iter(chunks)), len(trace.equations)
    seed = trace.new_node(first)
    results = [trace.var_of(y) for y in make()(wrap(first, (seed,))) if y is not None]
    # What does not depend on the direction stays outside the loop.
    inside = {seed.var}
    free: dict[Var, Var] = {}  # Maps each variable from outside the loop to the body's input.
    recorded, trace.equations[start:] = trace.equations[start:], []
    body: list[Equation] = []
    for old in recorded:
        if inside.isdisjoint(old.inputs):
            trace.equations.append(old)
            continue
        for var in old.inputs:
            if var.value is None and var not in inside and var not in free:
                free[var] = var.fresh()
        inputs = tuple(free.get(var, var) for var in old.inputs)
        body.append(Equation(old.op, inputs, old.options, old.outputs, old.site))
        inside.update(old.outputs)
    if not trace.active or not inside.issuperset(results):
        return unrolled()

    outs = [None if stack is None else wrap(raw(stack)) for stack in stacks]
    if free:
        nodes = [trace.new_node(y._raw) for y in outs if y is not None]
        for y, node in zip([y for y in outs if y is not None], nodes, strict=True):
            y._nodes = (node,)
        options = {"body": Graph([seed.var, *free.values()], body, results), "chunks": chunks}
        stacked = tuple(node.var for node in nodes)
        trace.equations.append(Equation(for_each_direction, tuple(free), options, stacked))
    return outs
