"""Runs a graph one equation at a time, either on raw data or through the dispatcher.

Through the dispatcher, every level sees each equation as an ordinary operation. That is how the
rules differentiate a graph, and how it becomes part of another trace.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from npgrad.autodiff.cotangents import Chunks
from npgrad.capture.tie_detection import note_equal
from npgrad.compiler.ir.buffer_plan import plan_memory, writable_copy
from npgrad.compiler.ir.graph import Equation, Graph, Var
from npgrad.compiler.ir.guards import GUARDS, NOTES, assume_constant, equality_test, expect_value
from npgrad.core.context import context
from npgrad.core.escape_guards import observe, remember
from npgrad.core.primitive import Primitive
from npgrad.core.storage import link_of
from npgrad.core.tape import AMBIENT, Node, next_order, node_on, output
from npgrad.core.values import is_array, is_differentiated, live_nodes, nodes_of, raw, wrap
from npgrad.device.registry import named
from npgrad.dispatch import apply
from npgrad.errors import NonDifferentiableError, Site, describe_site
from npgrad.memory.region_primitives import mutate


def run_plain(graph: Graph, data: Sequence[Any]) -> list[Any]:
    """Return the outputs for raw inputs by NumPy calls alone, as a reference for native code."""
    values = dict(zip(graph.inputs, data, strict=True))
    last_use = plan_memory(graph.equations, graph.outputs).last_use
    for position, equation in enumerate(graph.equations):
        op, operands = equation.op, [values.get(x, x.value) for x in equation.inputs]
        if op.mutates and equation.inputs[0].is_array:
            operands[0] = writable_copy(operands[0])
        result = named(device_that_runs(equation)).run(op, operands, equation.options)
        values.update(zip(equation.outputs, result if op.multiple else [result], strict=False))
        _forget_dead(values, equation, last_use, position)
    return [values.get(y, y.value) for y in graph.outputs]


def device_that_runs(equation: Equation) -> str:
    """Return the name of the device that runs an equation. The host checks all guards."""
    if equation.op in GUARDS or equation.op in NOTES or equation.op is for_each_direction:
        return "cpu"
    return next((x.device for x in equation.inputs if x.device != "cpu"), "cpu")


def _forget_dead(
    values: dict[Var, Any], equation: Equation, last_use: dict[Var, int], position: int
) -> None:
    for var in equation.inputs:
        if last_use[var] == position:
            values.pop(var, None)


def _for_each_direction(*operands: Any, body: Graph, chunks: Chunks) -> list[Any]:
    return chunks.joined(lambda *data: run_plain(body, data), *operands)


for_each_direction = Primitive(
    "for_each_direction", _for_each_direction, label="for each direction", multiple=True
)


def evaluate(graph: Graph, arguments: Sequence[Any]) -> list[Any]:
    """Return the outputs for inputs that may be tracked, or raise ``GuardFailed``."""
    values = {var: _as_input(x) for var, x in zip(graph.inputs, arguments, strict=True)}
    plan = plan_memory(graph.equations, graph.outputs)

    def read(var: Var) -> Any:
        return values[var] if var.value is None else _wrapped(var.value)

    with np.errstate(all="ignore"):
        for position, equation in enumerate(graph.equations):
            operands = list(map(read, equation.inputs))
            if equation in plan.copied_targets:
                operands[0] = writable_copy(operands[0])
            for var, y in zip(equation.outputs, _apply(equation, operands), strict=True):
                values[var] = _wrapped(writable_copy(y) if var in plan.copied_views else y)
            _forget_dead(values, equation, plan.last_use, position)
    pairs = zip(map(read, graph.outputs), plan.copied_outputs, strict=True)
    return [writable_copy(y) if is_borrowed else y for y, is_borrowed in pairs]


def _wrapped(x: Any) -> Any:
    """Wrap an array as an ``Array``, so that a write first copies it for tapes that saved it."""
    return wrap(x) if is_array(x) else x


def _as_input(x: Any) -> Any:
    value = _wrapped(x)
    if value is not x:
        link_of(value).storage.has_plain_alias = True  # The caller may overwrite it.
    return value


def _apply(equation: Equation, operands: list[Any]) -> Sequence[Any]:
    op, options, first = equation.op, equation.options, operands[0]
    if op in GUARDS:
        if op is expect_value and live_nodes(first):
            observe(first, "decided a branch")  # A trace around this call needs the guard too.
        op.fn(raw(first), **options)
        return operands[: len(equation.outputs)]
    if op is assume_constant:
        if context.trace is not None:
            context.trace.assume_constant(first, **options)
        is_followed = context.recording and node_on(AMBIENT, first) is not None
        if is_followed if options["only_for_backward"] else is_differentiated(first):
            raise remember(NonDifferentiableError(_SHORTCUT.format(_place(equation))))
        return ()
    if op is equality_test:
        note_equal(*operands, **options)
        return ()
    if op is for_each_direction:
        body = options["body"]
        return options["chunks"].joined(lambda *xs: evaluate(body, xs), *operands)
    start = next_order()
    if op.mutates:
        result = mutate(op, first, operands[1], operands[2:], options["region"])
    else:
        result = apply(op, operands, options)
    results = result if op.multiple else [result]
    if equation.site is not None and not op.linear:
        attribute(results, start, equation.site)
    return results


_SHORTCUT = (
    "this Graph cannot be differentiated in a value that it took for a constant{}. Differentiate "
    "the function itself, or npgrad.jit of it."
)


def _place(equation: Equation) -> str:
    return f" at {describe_site(equation.site)}" if equation.site else ""


def attribute(results: Sequence[Any], start: int, site: Site) -> None:
    """Make warnings about the nodes recorded since ``start`` name the line that was traced."""
    for node in (node for y in results for node in nodes_of(y)):
        if isinstance(node, Node) and node.order < start:
            for each in (node, *node.parents) if node.op is output else (node,):
                assert each is not None
                each.site = site
