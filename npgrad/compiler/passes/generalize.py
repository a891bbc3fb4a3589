"""Merges two traces that differ only in some lengths into one graph for all such lengths.

Each number that differs between the traces has to be the length of an axis. A number that Python
computed from a length differs too, and then the traces cannot be merged.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.compiler.ir.graph import Equation, Graph, Var
from npgrad.compiler.ir.guards import expect_type, same_bits
from npgrad.compiler.ir.lengths import (
    Length,
    broadcast_to_lengths,
    expect_shape,
    length_of,
    lengths_in,
    pattern_of,
)
from npgrad.compiler.ir.verify import verified
from npgrad.core.primitive import Unlisted
from npgrad.core.structures import Elementwise, Reduction
from npgrad.core.values import is_array

# These primitives are right for all lengths, as are elementwise ones, reductions and indexing. The
# shapes of their results follow from those of their operands by one fixed rule, or are checked.
_GENERIC_PRIMITIVES = frozenset(
    "np.broadcast_to np.reshape np.transpose np.concatenate pack np.matmul np.dot einsum_pair "
    "np.cumsum last_writers constant_call constant_call_with_results expect_type length_of "
    "as_variable np.interp scipy.special.logsumexp scipy.special.softmax "
    "scipy.special.log_softmax solver".split()
)


class Mismatch(Exception):
    """The traces differ in more than their lengths, or in none."""


@verified
def generalize(old: Graph, new: Graph, changed: set[tuple[int, int]]) -> Graph:
    """Merge two simplified graphs, or raise ``Mismatch``.

    The result checks the shapes of its inputs. It can be run, but not differentiated. It also has
    to check all ``changed`` lengths, which include those of results that ``simplify`` dropped.
    """
    sizes = [(len(x.inputs), len(x.equations), len(x.outputs)) for x in (old, new)]
    if sizes[0] != sizes[1]:
        raise Mismatch
    merger = _Merger()
    inputs = [merger.variable(a, b) for a, b in zip(old.inputs, new.inputs, strict=True)]
    for a, b, var in zip(old.inputs, new.inputs, inputs, strict=True):
        merger.define(a, b, var, is_checked=bool(merger.lengths and var.shape))
    for first, second in zip(old.equations, new.equations, strict=True):
        merger.add(first, second)
    outputs = [merger.operand(a, b) for a, b in zip(old.outputs, new.outputs, strict=True)]
    if not merger.lengths or not changed <= merger.lengths.keys():
        raise Mismatch
    return Graph(inputs, merger.equations, outputs)


def _are_equal(a: Any, b: Any) -> bool:
    """Return whether the options of two equations are equal."""
    if type(a) is not type(b):
        return False
    if isinstance(a, Unlisted):
        return a.value is b.value
    if isinstance(a, dict):
        return _are_equal(list(a.items()), list(b.items()))
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(map(_are_equal, a, b))
    return a is b or (same_bits(a, b) if is_array(a) or isinstance(a, float) else bool(a == b))


class _Merger:
    def __init__(self) -> None:
        self.equations: list[Equation] = []
        self.lengths: dict[tuple[int, int], Length] = {}  # By their values in the two traces.
        self._bound: set[Var] = set()
        self._merged: dict[tuple[Var, Var], Var] = {}

    def variable(self, a: Var, b: Var) -> Var:
        """Merge a variable of each trace. A stride that differs is a ``Length`` with no value."""
        if (a.kind, a.dtype, a.device, len(a.shape)) != (b.kind, b.dtype, b.device, len(b.shape)):
            raise Mismatch
        shape = []
        for pair in zip(a.shape, b.shape, strict=True):
            if pair[0] != pair[1] and min(pair) < 2:  # Broadcasting treats a length of 1 specially.
                raise Mismatch
            if pair[0] != pair[1] and pair not in self.lengths:
                self.lengths[pair] = Length(pair[1], Var.like(0))
            shape.append(self.lengths.get(pair, pair[1]))
        triples = zip(a.strides, b.strides, b.shape, strict=True)
        strides = [q if p == q else 0 if n == 1 else Length(q, b) for p, q, n in triples]
        return Var(b.kind, tuple(shape), b.dtype, b.device, tuple(strides))

    def define(self, a: Var, b: Var, var: Var, is_checked: bool) -> None:
        """Register a merged variable, and add the equations that read and check its lengths.

        The first array that has a length defines it. Later arrays may have the same length by
        chance, so those are checked.
        """
        lengths = lengths_in(var.shape)
        for axis, n in enumerate(var.shape):
            if isinstance(n, Length) and n.var not in self._bound:
                self._bound.add(n.var)
                self.equations.append(Equation(length_of, (var,), {"axis": axis}, (n.var,)))
        if is_checked:
            options = {"pattern": pattern_of(var.shape), "dtype": var.dtype}
            operands = var, *(n.var for n in lengths)
            self.equations.append(Equation(expect_shape, operands, options, (var := var.fresh(),)))
        self._merged[a, b] = var

    def operand(self, a: Var, b: Var) -> Var:
        if (a, b) not in self._merged:
            if a.value is None or b.value is None:
                raise Mismatch
            self._merged[a, b] = b if same_bits(a.value, b.value) else self._uniform(a, b)
        return self._merged[a, b]

    def _uniform(self, a: Var, b: Var) -> Var:
        """Merge two constants that repeat one number, such as the zeros of an adjoint."""
        var = self.variable(a, b)
        if not lengths_in(var.shape) or any(a.strides + b.strides):
            raise Mismatch
        numbers = [x.value[(*[0] * len(x.shape), ...)] for x in (a, b)]
        if not same_bits(*numbers):
            raise Mismatch
        self.equations.append(self._broadcast(Var.constant(numbers[1]), var))
        return var

    def _broadcast(self, source: Var, out: Var) -> Equation:
        lengths = [n.var for n in lengths_in(out.shape)]
        if not self._bound.issuperset(lengths):
            raise Mismatch
        return Equation(
            broadcast_to_lengths, (source, *lengths), {"pattern": pattern_of(out.shape)}, (out,)
        )

    def add(self, a: Equation, b: Equation) -> None:
        op, options = b.op, b.options
        if (a.op.name, len(a.inputs), len(a.outputs)) != (op.name, len(b.inputs), len(b.outputs)):
            raise Mismatch
        inputs = tuple([self.operand(x, y) for x, y in zip(a.inputs, b.inputs, strict=True)])
        outputs = tuple([self.variable(x, y) for x, y in zip(a.outputs, b.outputs, strict=True)])
        given, made = ({n.var for x in xs for n in lengths_in(x.shape)} for xs in (inputs, outputs))
        if given or made:
            is_structured = op.indexed or isinstance(op.structure, Elementwise | Reduction)
            if not (is_structured or op.name in _GENERIC_PRIMITIVES):
                raise Mismatch
        if op is length_of and isinstance(n := inputs[0].shape[options["axis"]], Length):
            self._merged[a.out, b.out] = n.var
            return
        if made and op is expect_type:
            self.define(a.out, b.out, inputs[0], is_checked=False)  # Its operand has been checked.
            return
        if made and op.name == "np.broadcast_to":
            self.equations.append(self._broadcast(inputs[0], outputs[0]))
            self.define(a.out, b.out, outputs[0], is_checked=False)
            return
        if made and op.name == "np.reshape" and len(lengths_in(outputs[0].shape)) == 1:
            options = {"shape": tuple([n or -1 for n in pattern_of(outputs[0].shape)])}
        elif not _are_equal(a.options, options):
            raise Mismatch
        self.equations.append(equation := Equation(op, inputs, options, outputs))
        is_checked = not made <= given or bool(made and op.dynamic) or indexes_a_length(equation)
        for x, y, var in zip(a.outputs, b.outputs, outputs, strict=True):
            self.define(x, y, var, is_checked and var.is_array)


def indexes_a_length(equation: Equation) -> bool:
    """Return whether an equation indexes an axis of varying length, or by a mask that varies."""
    if not equation.op.indexed:
        return False
    region, shape = equation.options["region"], equation.inputs[0].shape
    if any(x.dtype == np.dtype(bool) and x.value is None for x in equation.indices):
        return True
    if not lengths_in(shape):
        return False
    items = [item for item in region.index if item is not None]
    if region.window or any(x.dtype == np.dtype(bool) for x in equation.indices):
        return True
    end = items.index(...) if ... in items else len(items)
    pairs = [
        *zip(items[:end], shape, strict=False),
        *zip(items[:end:-1], shape[::-1], strict=False),
    ]
    return any(isinstance(n, Length) and item != slice(None) for item, n in pairs)
