"""Runs the equations of one member on a batch. Members that fail a guard are dropped."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from npgrad.batching.calls import BatchCall, by_members, shape_of
from npgrad.batching.regions import is_masked_fill
from npgrad.batching.rules import run_batch
from npgrad.compiler.ir.buffer_plan import writable_copy
from npgrad.compiler.ir.evaluate import attribute, evaluate
from npgrad.compiler.ir.graph import Equation, Graph, Var
from npgrad.compiler.ir.guards import GUARDS, GuardFailed, assume_constant, expect_value
from npgrad.compiler.ir.inference import operand_dtypes
from npgrad.compiler.mapping.member_trace import MemberTrace
from npgrad.core import registry
from npgrad.core.context import context
from npgrad.core.escape_guards import observe
from npgrad.core.operands import as_array
from npgrad.core.primitive import PRIMITIVES
from npgrad.core.region import SLOT
from npgrad.core.structures import Elementwise
from npgrad.core.tape import next_order
from npgrad.core.values import PYTHON_NUMBERS, live_nodes, raw, wrap
from npgrad.dispatch import apply
from npgrad.memory.region_primitives import may_be_view

_NEVER_RAISE = (np.add, np.subtract, np.multiply, np.negative, np.positive, np.absolute)
_UFUNCS_FOR_MATH = {
    **{f"math.{name}": f"scipy.special.{name}" for name in ("erf", "erfc", "gamma")},
    **{f"math.{name}": f"np.{name}" for name in ("hypot", "isnan", "isinf", "isfinite")},
    "math.lgamma": "scipy.special.gammaln",
}


class BatchRun:
    """Runs equations on some ``members``, and drops those that take another branch.

    It raises an exception if it cannot tell which members to drop. It has no side effects until
    then.

    Parameters
    ----------
    batches : dict
        The variables that differ between the members, with their values.
    results : iterable of Var
        The variables whose values are needed at the end.
    """

    def __init__(
        self,
        equations: Sequence[Equation],
        batches: dict[Var, Any],
        members: Any,
        results: Iterable[Var],
    ) -> None:
        self.members, self._equations, self._values = members, equations, batches
        # Results of writes that have no views, and may be overwritten.
        self._owned: set[Var] = set()
        self._last_use = {x: each for each in equations for x in each.inputs}
        for var in results:
            self._last_use.pop(var, None)

    def _operands(self, equation: Equation) -> list[Any]:
        """Return the batch of each operand, or the value that all members share."""
        raise NotImplementedError

    def _run(self, step: Callable[[Equation], None]) -> None:
        for equation in self._equations:
            step(equation)
            for var in equation.inputs:
                if self._last_use.get(var) is equation:
                    self._values.pop(var, None)

    def _stack(self, var: Var, x: Any) -> Any:
        return x if var in self._values else np.broadcast_to(x, (len(self.members), *var.shape))

    def _keep_where(self, holds: Any) -> None:
        if not holds.all():
            kept = np.flatnonzero(observe(holds, "decided a branch"))
            if not len(kept):
                raise GuardFailed
            self.members = self.members[kept]
            self._values = {var: x[kept] for var, x in self._values.items()}

    def _step(self, equation: Equation) -> None:
        op, first = equation.op, equation.inputs[0]
        if op is expect_value:
            x, expected = self._values[first], equation.options["value"]
            self._keep_where((x == expected).all(axis=tuple(range(1, x.ndim))))
        elif op in GUARDS:  # The type of each result is checked when it is computed.
            self._values[equation.out] = self._values[first]
        elif op is assume_constant:
            if context.trace is not None:
                context.trace.assume_constant(self._values[first], **equation.options)
        else:
            results = self._index(equation) if op.indexed else self._compute(equation)
            for var, y in zip(equation.outputs, results if op.multiple else [results], strict=True):
                if (shape_of(y), y.dtype) != ((len(self.members), *var.shape), var.dtype):
                    raise GuardFailed
                self._values[var] = y

    def _call(self, equation: Equation) -> BatchCall:
        inputs, operands = equation.inputs, self._operands(equation)
        mapped, kinds = [x in self._values for x in inputs], [x.kind for x in inputs]
        return BatchCall(equation.op, operands, mapped, equation.options, len(self.members), kinds)

    def _compute(self, equation: Equation) -> Any:
        self._owned.difference_update(equation.inputs)
        call, structure = self._call(equation), equation.op.structure
        if not isinstance(structure, Elementwise) or equation.op.multiple:
            return run_batch(call)
        if equation.op.name in ("float", "item", "from_number"):
            return (
                call.operands[0].astype(equation.out.dtype).reshape(call.size, *equation.out.shape)
            )
        if _needs_python(equation):
            return by_members(call)
        slots, operands = range(len(call.operands)), list(call.operands)
        if structure.on_floats is not None:
            return structure.on_floats(*[_as_doubles(call, i) for i in slots])
        if any(call.mapped[i] and call.kinds[i] in PYTHON_NUMBERS for i in slots):
            # Python's numbers take on the dtype of the other operand, which arrays would not.
            for i, dtype in enumerate(operand_dtypes(equation)):
                if call.mapped[i] and call.kinds[i] in PYTHON_NUMBERS:
                    operands[i] = operands[i].astype(dtype, copy=False)
        return run_batch(call._replace(operands=operands))

    def _index(self, equation: Equation) -> Any:
        op, target = equation.op, equation.inputs[0]
        call = self._call(equation)
        masks = [x for x in equation.indices if x.dtype == bool and x in self._values]
        if masks and not (op.mutates and is_masked_fill(call)):
            call = self._with_indices_for(masks, equation)
        is_owned = target in self._owned
        if not op.mutates:
            part = run_batch(call)
            return part.copy() if is_owned and may_be_view(call.operands[1:]) else part
        self._owned.add(equation.out)
        is_last = self._last_use.get(target) is equation and target not in equation.inputs[1:]
        if call.mapped[0] and not (is_owned and is_last):
            call = call._replace(operands=[writable_copy(call.operands[0]), *call.operands[1:]])
        return run_batch(call)

    def _with_indices_for(self, masks: list[Var], equation: Equation) -> BatchCall:
        """Turn masks into index arrays, and keep the members that select as many as the first."""
        for mask in masks:
            counts = (
                self._values[mask].reshape(len(self.members), math.prod(mask.shape)).sum(axis=1)
            )
            self._keep_where(counts == counts[0])
        call, first = self._call(equation), len(equation.inputs) - len(equation.indices)
        operands = list(zip(call.operands, call.mapped, strict=True))
        given, index = iter(zip(equation.indices, operands[first:], strict=True)), list[Any]()
        del operands[first:]
        for item in call.options["region"].index:
            parts = _index_arrays(*next(given), call.size) if item is SLOT else []
            operands += parts
            index += [SLOT] * len(parts) or [item]
        options = {"region": call.options["region"]._replace(index=tuple(index))}
        if not any(is_mapped for _, is_mapped in operands):
            operands[0] = call.repeated(0), True
        arrays, mapped = zip(*operands, strict=True)
        return BatchCall(call.op, arrays, mapped, options, call.size)


class MemberRun(BatchRun):
    """Computes for other members what ``vmap`` has traced for one."""

    def __init__(self, traced: MemberTrace, batches: Sequence[Any], members: Any) -> None:
        results = [var for var, _ in filter(None, traced.outputs)]
        values = dict(zip(traced.inputs, batches, strict=True))
        super().__init__(traced.equations, values, members, results)
        self._traced = traced

    def run(self) -> list[Any]:
        """Return a stack for each leaf of the result, or ``None`` for a leaf that is not data."""
        self._run(self._step_as_traced)
        return [y and self._stack(y[0], self._operand(*y)) for y in self._traced.outputs]

    def _step_as_traced(self, equation: Equation) -> None:
        with np.errstate(**self._error_handling(equation)):
            self._step(equation)
            if equation.outputs and _may_raise_in_python(equation):
                self._keep_where(np.isfinite(self._values[equation.out]))

    def _error_handling(self, equation: Equation) -> Any:
        """Return the ``np.errstate`` settings of the traced member. Python numbers never warn."""
        if any([var.kind in PYTHON_NUMBERS for var in equation.outputs]):
            return {"all": "ignore"}
        return self._traced.section.error_handling.get(equation, {})

    def _operands(self, equation: Equation) -> list[Any]:
        return list(map(self._operand, equation.inputs, self._traced.section.operands[equation]))

    def _operand(self, var: Var, description: Any) -> Any:
        """Return a variable's batch, tracked only by the tapes that tracked it in the trace."""
        if var not in self._values:
            return description
        x = self._values[var]
        nodes = [n for n in live_nodes(x) if n.level in description or not n.level.differentiates]
        return x if len(nodes) == len(live_nodes(x)) else wrap(raw(x), tuple(nodes))


class GraphRun(BatchRun):
    """Computes a graph for a batch of its last inputs. The members share the other inputs."""

    def __init__(self, graph: Graph, shared: Sequence[Any], batches: Sequence[Any]) -> None:
        values = dict(zip(graph.inputs[len(shared) :], batches, strict=True))
        super().__init__(graph.equations, values, np.arange(len(raw(batches[0]))), graph.outputs)
        self._graph, self._shared = graph, dict(zip(graph.inputs, shared, strict=False))

    def run(self) -> list[Any]:
        """Return a stack for each output."""
        with np.errstate(all="ignore"):
            self._run(self._step_any)
        return [self._stack(y, self._read(y)) for y in self._graph.outputs]

    def _read(self, var: Var) -> Any:
        return self._values[var] if var in self._values else self._shared.get(var, var.value)

    def _operands(self, equation: Equation) -> list[Any]:
        return list(map(self._read, equation.inputs))

    def _compute(self, equation: Equation) -> Any:
        """Compute with int64 in place of Python's ints, and ufuncs in place of ``math``."""
        op, kind = equation.op, equation.outputs[0].kind
        if op.name in _UFUNCS_FOR_MATH:
            registry.load_waiting()
        substitute = PRIMITIVES.get(_UFUNCS_FOR_MATH.get(op.name, ""))
        if kind is int and op.ufunc is not None and op.ufunc is not np.power:
            substitute = PRIMITIVES[f"np.{op.ufunc.__name__}"]
        if substitute is None or len(equation.inputs) != substitute.ufunc.nin:  # type: ignore[union-attr]
            return super()._compute(equation)
        dtype = np.int64 if kind is int else np.float64
        operands = [as_array(x).astype(dtype, copy=False) for x in self._operands(equation)]
        return apply(substitute, operands, {})

    def _step_any(self, equation: Equation) -> None:
        if any([x in self._values for x in equation.inputs]):
            start = next_order()
            self._step(equation)
            if equation.site is not None and not equation.op.linear:
                attribute(list(map(self._read, equation.outputs)), start, equation.site)
        else:
            inputs = list(dict.fromkeys(equation.inputs))
            alone = Graph(inputs, [equation], list(equation.outputs))
            results = evaluate(alone, list(map(self._read, inputs)))
            self._shared.update(zip(equation.outputs, results, strict=True))


def _index_arrays(var: Var, operand: tuple[Any, bool], size: int) -> list[tuple[Any, bool]]:
    """Return the index arrays that replace one index operand, and whether each is mapped."""
    x, is_mapped = operand
    if var.dtype != bool or not is_mapped:
        return [operand]
    if not var.shape:  # With equal counts, a single bool is the same for all members.
        return [(x[0], False)]
    return [(i.reshape(size, len(i) // size), True) for i in np.nonzero(x)[1:]]


def _as_doubles(call: BatchCall, slot: int) -> Any:
    x = call.operands[slot]
    return x.astype(np.float64, copy=False) if hasattr(x, "astype") else x


def _needs_python(equation: Equation) -> bool:
    """Return whether an elementwise equation on scalars has no equivalent on arrays."""
    structure, kind = equation.op.structure, equation.out.kind
    assert isinstance(structure, Elementwise)
    if kind not in PYTHON_NUMBERS:
        return equation.op.name == "round"
    if kind in (int, complex):
        return True
    return structure.ufunc is None and structure.on_floats is None


def _may_raise_in_python(equation: Equation) -> bool:
    """Return whether an equation on Python floats may raise where NumPy gives inf or NaN."""
    op = equation.op
    if op.multiple or equation.out.kind is not float or not isinstance(op.structure, Elementwise):
        return False
    return op.ufunc not in _NEVER_RAISE and not _needs_python(equation)


def elements_per_member(traced: MemberTrace) -> int:
    """Return the size of the largest result of any equation."""
    return max((math.prod(y.shape) for e in traced.equations for y in e.outputs), default=1)
