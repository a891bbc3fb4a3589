"""Simplifies a graph by merging common subexpressions, folding constants and using identities.

Only identities that also hold for inf and NaN are used.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from npgrad.compiler.ir.graph import Equation, Graph, Var
from npgrad.compiler.ir.inference import inferred
from npgrad.compiler.ir.verify import verified
from npgrad.compiler.passes.dead_code import without_dead_code
from npgrad.core.primitive import PRIMITIVES, Primitive, Structural
from npgrad.core.region import Region
from npgrad.core.values import PYTHON_NUMBERS, SCALAR_TYPES
from npgrad.device.registry import named

_EVERYTHING = Region((...,))
_BROADCAST = "np.broadcast_to"
_MAX_COMPARED = 1024  # A larger array among the options is compared by identity.


@verified
def simplify(graph: Graph) -> Graph:
    """Return a graph with the same outputs. Its derivatives may differ, so it is only for runs."""
    graph = without_dead_code(graph)
    rewriter = _Rewriter(graph)
    outputs = [rewriter.replaced.get(var, var) for var in graph.outputs]
    return without_dead_code(Graph(graph.inputs, rewriter.equations, outputs))


def options_key(obj: Any) -> Any:
    """Return a hashable key for options. Two keys are equal only for interchangeable options."""
    if type(obj) in (int, str, type(None)) or isinstance(obj, Structural):
        return obj
    if isinstance(obj, tuple | list):
        return (type(obj), *map(options_key, obj))
    if isinstance(obj, dict):
        return (dict, *[(name, options_key(value)) for name, value in obj.items()])
    if isinstance(obj, slice):
        return slice, obj.start, obj.stop, obj.step
    if type(obj) is np.ndarray and obj.size <= _MAX_COMPARED and not obj.dtype.hasobject:
        return obj.shape, obj.dtype, obj.tobytes()
    return (type(obj), repr(obj)) if type(obj) in SCALAR_TYPES else (object, id(obj))


def _scalar(var: Var) -> Any:
    """Return the one number that a constant holds everywhere, or ``None``."""
    value = var.value
    if value is None:
        return None
    if type(value) is np.ndarray:
        return value.flat[0] if value.size and not any(value.strides) else None
    return value if type(value) in SCALAR_TYPES else None


def _same_type(a: Var, b: Var) -> bool:
    return a.kind is b.kind and (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)


def _as_ufunc(op: Primitive) -> Primitive:
    """Return the ufunc's primitive for a Python operator's, which would keep Python numbers."""
    return op if op.ufunc is None or op.fn is op.ufunc else PRIMITIVES[f"np.{op.ufunc.__name__}"]


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self.equations: list[Equation] = []
        self.replaced: dict[Var, Var] = {}
        self._producers: dict[Var, Equation] = {}
        self._seen: dict[Hashable, Equation] = {}
        self._constants: dict[Hashable, Var] = {}
        self._shared = _used_twice(graph)
        for old in graph.equations:
            inputs = tuple([self.replaced.get(var, var) for var in old.inputs])
            options = old.options
            if options and (subgraphs := old.subgraphs()):
                options = options | {name: simplify(body) for name, body in subgraphs.items()}
            is_same = inputs == old.inputs and options is old.options
            outputs = self._emit(old if is_same else Equation(old.op, inputs, options, old.outputs))
            if outputs is not old.outputs:
                self.replaced.update(zip(old.outputs, outputs, strict=True))
                if not self._shared.isdisjoint(old.outputs):
                    self._shared.update(outputs)

    def _emit(self, equation: Equation) -> tuple[Var, ...]:
        """Add an equation, or find variables that have the values of its results."""
        simpler = self._rewrite(equation)
        if simpler is not None:
            return (simpler,)
        op, options = equation.op, equation.options
        if not op.impure:
            key = op.name, equation.inputs, options_key(options) if options else None
            earlier = self._seen.setdefault(key, equation)
            if earlier is not equation:
                self._shared.update(earlier.outputs)
                return earlier.outputs
        self.equations.append(equation)
        for var in equation.outputs:
            self._producers[var] = equation
        return equation.outputs

    def _compute(self, like: Var, op: Primitive, *inputs: Var, **options: Any) -> Var:
        """Emit a replacement equation, and return its result, which has the type of ``like``."""
        return self._emit(Equation(op, inputs, options, (like.fresh(),)))[0]

    def _made_by(self, var: Var, name: str) -> Equation | None:
        equation = self._producers.get(var)
        return equation if equation is not None and equation.op.name == name else None

    def _constant(self, value: Any) -> Var:
        key = options_key(value) if type(value) in SCALAR_TYPES else id(value)
        if key not in self._constants:
            self._constants[key] = Var.constant(value)
        return self._constants[key]

    def _rewrite(self, equation: Equation) -> Var | None:
        op, inputs = equation.op, equation.inputs
        first = inputs[0]
        if op.ufunc is not None or op.name == "np.where":
            if first.value is not None and all(var.value is not None for var in inputs):
                values = [var.value for var in inputs]
                with np.errstate(all="ignore"):
                    return self._constant(named(equation.out.device).run(op, values, {}))
            return self._drop_broadcasts(equation) or self._arithmetic(equation)
        if op.converts or op.name == _BROADCAST:
            out = equation.out
            alike = _same_type(out, first) and out.axis_order() == first.axis_order()
            return first if alike and (0 in out.strides or 0 not in first.strides) else None
        if op.name == "put" and equation.options["region"] == _EVERYTHING:
            return inputs[1] if _same_type(equation.out, inputs[1]) else None
        if op.name == "add_at":
            return self._merge_adds(equation)
        return None

    def _drop_broadcasts(self, equation: Equation) -> Var | None:
        """Let an elementwise equation broadcast its operands by itself, where it would anyway."""
        op, out = equation.op, equation.out
        if out.kind is not np.ndarray:
            return None
        for i, operand in enumerate(equation.inputs):
            if not operand.shape:
                continue
            if broadcast := self._made_by(operand, _BROADCAST):
                source = broadcast.inputs[0]
            elif (number := _scalar(operand)) is not None:
                source = self._constant(number)
            else:
                continue
            inputs = [*equation.inputs[:i], source, *equation.inputs[i + 1 :]]
            if np.broadcast_shapes(*[var.shape for var in inputs]) == out.shape:
                # In NumPy 2.2, ** with some scalar exponents does not promote.
                return self._compute(out, _as_ufunc(op) if op.ufunc is np.power else op, *inputs)
            if op.ufunc is not None:
                smaller = inferred(_as_ufunc(op), *inputs)
                if smaller.out.dtype == out.dtype:
                    [small] = self._emit(smaller)
                    return self._compute(out, PRIMITIVES[_BROADCAST], small, shape=out.shape)
        return None

    def _arithmetic(self, equation: Equation) -> Var | None:
        ufunc, out = equation.op.ufunc, equation.out
        if out.dtype.kind != "f" or out.kind in PYTHON_NUMBERS:
            return None  # A complex inf times 1 is NaN.
        first, last = equation.inputs[0], equation.inputs[-1]
        if ufunc in (np.multiply, np.divide, np.power) and _scalar(last) == 1:
            return first if _same_type(out, first) else None
        if ufunc is np.multiply and _scalar(first) == 1:
            return last if _same_type(out, last) else None
        if ufunc is np.power and _scalar(last) == 2 and _same_type(out, first) and out.shape:
            return self._compute(out, PRIMITIVES["operator.mul"], first, first)
        if ufunc is np.negative and (inner := self._producers.get(first)):
            if inner.op.ufunc is np.negative and _same_type(out, inner.inputs[0]):
                return inner.inputs[0]
        return None

    def _merge_adds(self, equation: Equation) -> Var | None:
        """Merge the first two additions to one region of an adjoint buffer into one pass."""
        target, value, *indices = equation.inputs
        before = self._made_by(target, "add_at")
        if before is None or indices or target in self._shared or not value.shape:
            return None
        buffer, earlier = before.inputs[:2]
        # Merge only on a buffer of zeros, so that the rounding stays the same.
        if _scalar(buffer) != 0 or options_key(before.options) != options_key(equation.options):
            return None
        if not _same_type(earlier, value) or value.dtype != equation.out.dtype:
            return None
        total = self._compute(value, PRIMITIVES["operator.add"], earlier, value)
        return self._compute(equation.out, equation.op, buffer, total, **equation.options)


def _used_twice(graph: Graph) -> set[Var]:
    once, twice = set(graph.outputs), set(graph.outputs)
    for equation in graph.equations:
        for var in equation.inputs:
            (twice if var in once else once).add(var)
    return twice
