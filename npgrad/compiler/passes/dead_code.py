"""Removes the equations whose results nothing reads."""

from __future__ import annotations

import numpy as np

from npgrad.compiler.ir.graph import Equation, Graph
from npgrad.compiler.ir.verify import verified
from npgrad.core.values import PYTHON_NUMBERS

_RAISE_ON_PYTHON_NUMBERS = (np.divide, np.floor_divide, np.remainder, np.power)


@verified
def without_dead_code(graph: Graph) -> Graph:
    """Keep only the equations that the outputs need, and those that may fail a guard or raise."""
    needed, kept = set(graph.outputs), []
    for equation in reversed(graph.equations):
        if not needed.isdisjoint(equation.outputs) or _may_raise(equation):
            needed.update(equation.inputs)
            kept.append(equation)
    return Graph(graph.inputs, kept[::-1], graph.outputs)


def _may_raise(equation: Equation) -> bool:
    """Return whether an equation may raise for some operands. If that is unknown, it may."""
    op = equation.op
    if op.ufunc is not None:
        if equation.out.kind in PYTHON_NUMBERS:  # Python raises where NumPy gives inf or NaN.
            return op.ufunc in _RAISE_ON_PYTHON_NUMBERS
        return op.ufunc is np.power and equation.out.dtype.kind == "i"
    if op.indexed:  # An index may be out of range.
        return any(index.value is None for index in equation.indices)
    return not (op.never_raises or op.linear or op.is_contraction or op.converts)
