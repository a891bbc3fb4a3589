"""Checks that a graph is well formed and well typed.

The tests set ``ENABLED``, which runs the check after tracing and after every pass.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

import numpy as np

from npgrad.compiler.ir.evaluate import for_each_direction
from npgrad.compiler.ir.graph import Equation, Graph, Type, Var
from npgrad.compiler.ir.guards import GUARDS, NOTES, expect_value
from npgrad.compiler.ir.inference import result_dtype
from npgrad.compiler.ir.schedule import Group, Schedule, Unit
from npgrad.core.primitive import PRIMITIVES
from npgrad.core.structures import Movement
from npgrad.core.values import PYTHON_NUMBERS

P = ParamSpec("P")
Result = TypeVar("Result", Graph, Schedule)

ENABLED = False


class InvalidGraph(AssertionError):
    """A trace or a pass has made a graph that breaks a rule of the representation."""


def verified(make: Callable[P, Result]) -> Callable[P, Result]:
    """Decorate a function that makes a graph, to verify its result if ``ENABLED`` is set."""

    @functools.wraps(make)
    def run(*args: P.args, **kwargs: P.kwargs) -> Result:
        result = make(*args, **kwargs)
        if ENABLED:
            try:
                verify(result)
            except InvalidGraph as error:
                error.add_note(f"It was made by {make.__qualname__}.")
                raise
        return result

    return run


def verify(graph: Graph | Schedule) -> None:
    """Raise ``InvalidGraph`` unless each variable is well typed and defined once, before use."""
    units = graph.equations if isinstance(graph, Graph) else graph.units
    _verify_scope(graph.inputs, units, graph.outputs)


def _verify_scope(inputs: Sequence[Var], units: Sequence[Unit], outputs: Sequence[Var]) -> None:
    defined: set[Var] = set()
    _define(inputs, defined, "an input")
    for unit in units:
        name = "a group" if isinstance(unit, Group) else unit.op.name
        _use(unit.inputs, defined, f"an operand of {name}")
        if isinstance(unit, Group):
            _verify_scope([x for x in unit.inputs if x.value is None], unit.members, unit.outputs)
        elif problem := _type_error(unit):
            raise InvalidGraph(f"{name} of {[x.type for x in unit.inputs]} {problem}")
        _define(unit.outputs, defined, f"a result of {name}")
    _use(outputs, defined, "an output")


def _define(variables: Sequence[Var], defined: set[Var], role: str) -> None:
    for var in variables:
        if var in defined or var.value is not None:
            raise InvalidGraph(f"{role} is already defined")
        defined.add(var)


def _use(variables: Sequence[Var], defined: set[Var], role: str) -> None:
    for var in variables:
        if var.value is None and var not in defined:
            raise InvalidGraph(f"{role} is not defined at that point")
        if var.value is not None and Type.of(var.value) != var.type:
            raise InvalidGraph(f"{role} is a constant of another type than it claims")


def _type_error(equation: Equation) -> str | None:
    op, inputs, outputs = equation.op, equation.inputs, equation.outputs
    if op.name not in PRIMITIVES or PRIMITIVES[op.name].fn is not op.fn:
        return "is not in the table of primitives"
    if equation.options.keys() != set(op.signature.options):
        return f"has the options {list(equation.options)}, not {list(op.signature.options)}"
    if not op.multiple and len(outputs) != (0 if op is expect_value or op in NOTES else 1):
        return f"has {len(outputs)} results"
    for graph in equation.subgraphs().values():
        verify(graph)
    if op is for_each_direction:
        return _loop_error(equation)
    if not outputs:
        return None
    devices = {x.device for x in (*inputs, *outputs) if x.is_array}
    if len(devices) > 1 and not (op.converts or op.host_only):
        return "mixes devices"
    if op in GUARDS and inputs[0].type != equation.out.type:
        return "changes the type"
    # Python's operators on its own numbers, and NumPy's **, choose their types by value.
    if equation.out.kind in PYTHON_NUMBERS:
        return None
    try:
        shapes = _result_shapes(equation)
    except ValueError as error:
        return f"has operands that do not fit: {error}"
    if shapes is not None and shapes * (len(outputs) // len(shapes)) != [y.shape for y in outputs]:
        return f"has results of shapes {[y.shape for y in outputs]}, not {shapes}"
    dtype = None if op.name == "operator.pow" else result_dtype(op, inputs)
    if dtype is not None and dtype != equation.out.dtype:
        return f"has a result of dtype {equation.out.dtype}, not {dtype}"
    return None


def _result_shapes(equation: Equation) -> list[tuple[int, ...]] | None:
    op, shapes = equation.op, [x.shape for x in equation.inputs]
    if op.mutates:
        return shapes[:1]
    if isinstance(op.structure, Movement) and op.view and not op.indexed:
        return [op.fn(np.broadcast_to(False, shapes[0]), **equation.options).shape]
    return op.structure.result_shapes(shapes, equation.options)


def _loop_error(equation: Equation) -> str | None:
    body, count = equation.options["body"], equation.options["chunks"].count
    if [x.type for x in body.inputs[1:]] != [x.type for x in equation.inputs]:
        return "has a body that takes other types"
    if [(count, *y.shape[1:]) for y in body.outputs] != [y.shape for y in equation.outputs]:
        return "has a body whose results do not stack to its own"
    return None
