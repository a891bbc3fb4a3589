"""Derivatives of a branch at one point, computed in isolation from the enclosing transforms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from npgrad.compiler.ir.evaluate import evaluate
from npgrad.compiler.native.slopes import isolated
from npgrad.core.values import raw
from npgrad.solver_support.bodies import recorded_call
from npgrad.solver_support.branches import Branch
from npgrad.sparsity.propagation import dependencies
from npgrad.sparsity.sets import TooManyEntries
from npgrad.transforms.linearize import Linearization


def level_and_gradients(
    branch: Branch, column: int, label: int, slots: Sequence[int], point: Sequence[Any]
) -> tuple[float, list[Any]]:
    """Return the value of a switch's level function at a point, and a list of its gradients.

    The gradients are in the shared values at ``slots``, and then in each component of the point.
    """
    count, inputs = len(branch.data), [*branch.data, *point]

    def level(*inputs: Any) -> Any:
        return branch.body.level(column, label, inputs[:count], inputs[count:])

    with isolated(), recorded_call(level, inputs, [*slots, *range(count, len(inputs))]) as call:
        value = call.finish(call.result)
        pulled = call.pull([np.result_type(value, 1.0).type(1)], symbolic=True)
    pairs = zip(call.inputs, pulled, strict=True)
    return float(value), [np.zeros(np.shape(raw(x))) if g is None else raw(g) for x, g in pairs]


def plain_level(branch: Branch, column: int, label: int, point: Sequence[Any]) -> Any:
    with isolated():
        return branch.body.level(column, label, branch.data, point)


def jacobian_positions(branch: Branch, point: Sequence[Any], most: float) -> Any:
    """Return the flat indices of the structural nonzeros in the Jacobian of an ODE.

    Return ``None`` if there are more than ``most``.
    """
    graph, size = branch.body.unguarded, len(point[-1])
    kind = graph.inputs[-2].kind

    def rhs(y: Any) -> Any:
        found = evaluate(graph, [*branch.data, kind(point[0]), y])[0]
        return np.broadcast_to(np.ravel(found), size)

    with isolated(), Linearization(rhs, (point[-1],), {}, [0], ["the state"]) as call:
        call.finish(call.result)
        sets, outputs = dependencies(call.sources, call.sinks, [size])
        try:
            rows, columns = sets.pattern(outputs, most).tocoo().coords
        except TooManyEntries:
            return None
    return np.unique(rows.astype(np.int64) * size + columns)
