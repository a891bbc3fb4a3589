"""Emits the derivative of a function of scalars, by tracing its ordinary derivative rule."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from npgrad.autodiff.masked_pass import kink
from npgrad.compiler.ir.graph import Graph, Var
from npgrad.compiler.ir.guards import NOTES, expect_real
from npgrad.compiler.native import elements
from npgrad.compiler.native.builder import Builder
from npgrad.compiler.native.elements import NoNativeCode
from npgrad.compiler.native.program import Function, Instruction
from npgrad.compiler.tracing.trace import Trace
from npgrad.core.context import context
from npgrad.core.structures import Elementwise
from npgrad.core.values import wrap
from npgrad.dispatch import Op
from npgrad.errors import site_of_derivative

# Returns x. Where ``at`` is nonzero, a second derivative through it warns of a kink.
at_kink = Op(
    "at_kink",
    lambda x, at: x,
    lambda g, x, at: g * kink(np.float64(1), lambda: at != 0, x),
    None,
    structure=Elementwise(),
    label="a maximum, minimum or norm",
)


@contextmanager
def isolated(trace: Trace | None = None) -> Iterator[None]:
    """Run npgrad's own operations, hidden from any enclosing capture, trace or solver."""
    saved = context.save()
    try:
        context.trace, context.capture, context.listener, context.choices = trace, None, None, None
        context.recording, context.transforms = True, 1
        yield
    finally:
        context.restore(saved)


def trace_function(f: Callable[..., Any], examples: Sequence[Any]) -> tuple[Trace, Any]:
    """Call a function on traced copies of ``examples``, and return the trace and the result."""
    trace = Trace(keeps_derivatives=True)
    with isolated(trace), np.errstate(all="ignore"):
        result = f(*[wrap(x, (trace.new_input(x),)) for x in examples])
    if trace.obstacle:
        raise NoNativeCode
    return trace, result


@lru_cache(maxsize=1024)
def _rule_graph(f: Function, count: int, slot: int, exponent: float | None) -> Graph | None:
    """Trace the derivative rule for one operand, or return ``None`` if the derivative is zero.

    The graph maps the cotangent, the operands and the result to the cotangent of that operand.
    """
    primitive = f.primitive

    def rule(g: Any, *saved: Any) -> Any:
        values = [saved[0], exponent, saved[2]] if exponent is not None else list(saved)
        parents = [True if i == slot else None for i in range(count)]
        facts = primitive.needs(parents).gather_facts([np.float64(0)] * count)
        node: Any = SimpleNamespace(saved=values, parents=parents, options=dict(f.options) | facts)
        if primitive.joint is not None:
            return primitive.joint.call(g, node, 0)[slot]
        return primitive.rule(slot).call(g, node, slot)

    if primitive.constant or slot in primitive.flat_slots:
        return None
    trace, result = trace_function(rule, [np.float64(0.5)] * (count + 2))
    return None if result is None else Graph(trace.inputs, trace.equations, [trace.var_of(result)])


def times_derivative(
    b: Builder, f: Function, slot: int, g: Instruction, args: Sequence[Instruction], y: Instruction
) -> Instruction | None:
    """Emit ``g`` times the partial derivative of ``y = f(*args)`` in the argument at ``slot``.

    Return ``None`` if that derivative is identically zero.
    """
    exponent = args[1].value if f.primitive.ufunc is np.power and slot == 0 else None
    graph = _rule_graph(f, len(args), slot, exponent)
    if graph is None:
        return None
    site, b.site = b.site, b.site and site_of_derivative(b.site, f.primitive.label)
    try:
        return _emit(b, graph, (g, *args, y))
    finally:
        b.site = site


def _emit(b: Builder, graph: Graph, inputs: Sequence[Instruction]) -> Instruction:
    """Emit the graph of a scalar rule, and return its result."""
    values: dict[Var, Any] = dict(zip(graph.inputs, inputs, strict=True))

    def read(var: Var) -> Any:
        if var.shape:
            raise NoNativeCode
        return values[var] if var.value is None else elements.constant(b, var.value)

    for equation in graph.equations:
        op, operands = equation.op, list(map(read, equation.inputs))
        if op in NOTES:
            continue
        if not equation.outputs or op.multiple:
            raise NoNativeCode
        if op is expect_real or op.name in _KEEP_A_SCALAR:
            values[equation.out] = operands[0]
            continue
        given = [x.kind if x.kind in (int, float, complex) else x.dtype for x in equation.inputs]
        dtypes = elements.operand_dtypes(op, given, equation.out.dtype)
        values[equation.out] = elements.compute(
            b, op, equation.options, operands, dtypes, equation.out.dtype
        )
    return read(graph.outputs[0])


_KEEP_A_SCALAR = {"np.sum", "np.reshape", "np.broadcast_to", "take"}


@lru_cache(maxsize=1024)
def has_native_derivative(f: Function, count: int, slot: int) -> bool:
    """Return whether the derivative rule for one operand uses only functions with native code."""
    b = Builder()
    g, *args, y = [Instruction("index", "f") for _ in range(count + 2)]
    try:
        times_derivative(b, f, slot, g, args, y)
    except Exception:  # noqa: BLE001 - the program calls the rule, which raises it again.
        return False
    return not any(each.op == "guard" for each in b.entry.instructions)
