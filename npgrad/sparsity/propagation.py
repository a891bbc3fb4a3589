"""Finding the set of inputs that each element of a result depends on, primitive by primitive.

The sets cover both sides of ``where`` and ``max``. Any other value that they depend on, such as an
index array, is reported to the running trace, which guards it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from npgrad.autodiff.forward import ForwardPass, Step
from npgrad.autodiff.tangent_rules import shape_of_part
from npgrad.core.structures import Elementwise, Movement, Opaque, Reduction, Stacked
from npgrad.core.tape import Node
from npgrad.core.values import on_host, raw
from npgrad.memory.region_primitives import put, take
from npgrad.sparsity import convolutions, probing
from npgrad.sparsity.constants import nonzeros, plain
from npgrad.sparsity.sets import EMPTY, Sets

_PASS_ON_THE_FIRST = {"kink", "modelled_value", "solution", "to"}
# A factor with this many elements for each input is assumed to describe pairs of inputs.
_PAIRWISE = 4


def dependencies(
    sources: Sequence[Node | None], sinks: Sequence[Node | None], sizes: Sequence[int]
) -> tuple[Sets, Any]:
    """Return all sets, and the number of the set for each element of outputs of these sizes."""
    shapes = {source: source.shape for source in filter(None, sources)}
    sets, seeds, start = Sets(sum(map(math.prod, shapes.values()))), {}, 1
    for source, shape in shapes.items():
        seeds[source] = np.arange(start, start := start + math.prod(shape)).reshape(shape)
    found = ForwardPass(sinks).run(seeds, partial(_step, sets))
    parts = [
        np.full(n, EMPTY) if y is None else y.ravel() for y, n in zip(found, sizes, strict=True)
    ]
    return sets, np.concatenate([np.empty(0, np.int64), *parts])


def _step(sets: Sets, step: Step, operands: list[Any], owned: bool) -> list[Any]:
    node, op = step.node, step.node.op
    assert op is not None
    structure, present = op.structure, [x for x in operands if x is not None]
    if not present:
        return [None] * len(step.results)
    sets.origin = node
    if op.name in _PASS_ON_THE_FIRST:
        found = operands[0]
    elif isinstance(structure, Elementwise):
        found = _elementwise(sets, node, operands)
    elif op.indexed:
        return [np.asarray(_index(sets, node, operands, owned))]
    elif isinstance(structure, Movement):
        options = {name: node.options[name] for name in op.signature.options}
        parts = [
            np.full(shape_of_part(node, i), EMPTY) if x is None else x
            for i, x in enumerate(operands)
        ]
        found = op.fn(*parts, **options)
    elif isinstance(structure, Reduction | Opaque) and structure.axis:
        axis, ndim = node.options[structure.axis], present[0].ndim
        axes = range(ndim) if axis is None or not ndim else normalize_axis_tuple(axis, ndim)
        found = sets.union_along(present[0], axes)
        found = found.reshape(node.shape) if isinstance(structure, Reduction) else found
    elif isinstance(structure, Stacked):
        return _stacked(sets, step, structure, operands)
    elif op.name in _PRODUCTS:
        found = _PRODUCTS[op.name](sets, node, operands)
    elif window := convolutions.window_of(node):
        found = convolutions.sets_of_result(sets, node, window, operands)
    else:
        return probing.sets_of_results(sets, step, operands)
    return [found if found is None else np.broadcast_to(found, y.shape) for y in step.results]


def _elementwise(sets: Sets, node: Node, operands: list[Any]) -> Any:
    assert node.op is not None
    found = sets.union([x for x in operands if x is not None])
    if node.op.ufunc is np.multiply and not node.op.linear and None in node.parents:
        # The zeros of an adjacency matrix are worth using. Those of a smaller factor are likely to
        # change with the inputs.
        factor = node.saved[node.parents.index(None)]
        if np.ndim(raw(factor)) > 1 and raw(factor).size >= _PAIRWISE * sets.inputs:
            if 2 * np.count_nonzero(on_host(factor)) <= raw(factor).size:
                mask = nonzeros(factor)
                return found if mask is None else np.where(mask, found, EMPTY)
    return found


def _index(sets: Sets, node: Node, operands: list[Any], owned: bool) -> Any:
    assert node.op is not None
    given, target = node.options["region"], operands[0]
    region = given._replace(part=None, wide=False)
    indices = list(map(plain, node.saved[1 + node.op.mutates : -1]))
    if node.op is take:
        part = take.fn(target, *indices, region=region)
        return np.array(part) if owned else part
    if target is None or not owned:
        target = np.full(node.shape, EMPTY if target is None else target)
    value: Any = EMPTY if operands[1] is None else operands[1]
    if node.op is put and given.part is None:
        return put.fn(target, value, *indices, region=region)
    if operands[1] is None:
        return target
    old = take.fn(target, *indices, region=region)
    value = value.reshape(value.shape[max(value.ndim - old.ndim, 0) :])
    if not indices:
        return put.fn(target, sets.union([old, value]) if old.any() else value, region=region)
    addresses = take.fn(np.arange(target.size).reshape(target.shape), *indices, region=region)
    touched, owners = np.unique(addresses, return_inverse=True)
    members = np.stack(np.broadcast_arrays(old, value))
    target.flat[touched] = sets.union_by_owner(len(touched), owners.reshape(old.shape), members)
    return target


def _stacked(sets: Sets, step: Step, structure: Stacked, operands: list[Any]) -> list[Any]:
    """Propagate sets through a stack: each result matrix depends on its own operand matrices."""
    given, results = structure.core_ndims()
    if "?" in structure.signature and len(step.node.shape) < np.ndim(raw(step.node.saved[0])):
        given[-1] = results[0] = 1  # The right-hand side of a system is a vector.
    stacks = [
        sets.union_along(x, range(-ndim, 0)).reshape(x.shape[: x.ndim - ndim])
        for x, ndim in zip(operands, given, strict=True)
        if x is not None
    ]
    found = sets.union(stacks)
    ndims = [results[y.options.get("index", 0)] for y in step.results]
    pairs = zip(step.results, ndims, strict=True)
    return [np.broadcast_to(found[(..., *[None] * ndim)], y.shape) for y, ndim in pairs]


def _contract(
    sets: Sets, node: Node, operands: list[Any], labels: Sequence[Sequence[Any]], result: Any
) -> Any:
    """Propagate sets through a product whose factors' axes have labels, as in ``einsum``."""
    lengths, terms = dict(zip(result, node.shape, strict=True)), []
    summed = [label for label in labels[0] if label not in result]
    for slot, x in enumerate(operands):
        if x is None:
            continue
        ours, theirs = list(labels[slot]), list(labels[1 - slot])
        mask = None if node.parents[1 - slot] else nonzeros(node.saved[1 - slot])
        if mask is None:
            found = sets.union_along(x, [ours.index(label) for label in summed])
            terms.append(_arranged(found, ours, result))
            continue
        lengths |= {label: x.shape[ours.index(label)] for label in summed}
        mask = np.broadcast_to(mask, [lengths[label] for label in theirs])
        x = np.broadcast_to(x, [lengths[label] for label in ours])
        at = {label: i[:, None] for label, i in zip(theirs, np.nonzero(mask), strict=True)}
        free = [label for label in ours if label not in theirs]
        shape = [lengths[label] for label in free]
        at |= dict(zip(free, np.indices(shape).reshape(len(free), math.prod(shape)), strict=True))
        owners = np.arange(math.prod(node.shape)).reshape(node.shape)[tuple(map(at.get, result))]
        found = sets.union_by_owner(math.prod(node.shape), owners, x[tuple(map(at.get, ours))])
        terms.append(found.reshape(node.shape))
    return sets.union(terms)


def _arranged(x: Any, labels: list[Any], result: Sequence[Any]) -> Any:
    """Reorder the axes of an array of sets, so that it broadcasts against a result."""
    order = [labels.index(label) for label in result if label in labels]
    shape = [x.shape[labels.index(label)] if label in labels else 1 for label in result]
    return x.transpose(order + [i for i in range(x.ndim) if i not in order]).reshape(shape)


def _matmul(sets: Sets, node: Node, operands: list[Any]) -> Any:
    left, right = (
        len(parent.shape) if parent else np.ndim(raw(node.saved[i]))
        for i, parent in enumerate(node.parents)
    )
    labels = [
        [*range(2 - left, 0), *"ik"[-left:]],
        [*range(2 - right, 0), *"kj"[:right]],
    ]
    result = [*range(2 - max(left, right), 0), *"i" * (left > 1), *"j" * (right > 1)]
    return _contract(sets, node, operands, labels, result)


def _einsum(sets: Sets, node: Node, operands: list[Any]) -> Any:
    left, right, result = map(node.options.get, ("left", "right", "result"))
    return _contract(sets, node, operands, [left or "", right or ""], result)


def _sparse_product(sets: Sets, node: Node, operands: list[Any]) -> Any:
    minor, starts = map(plain, node.saved[1:3])
    major = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    rows, columns = (major, minor) if node.options["by_rows"] else (minor, major)
    count = math.prod(node.shape)
    owners = np.arange(count).reshape(node.shape)[rows[: len(major)]].T
    values, x = operands[0], operands[3]
    factors = [] if values is None else [values[: len(major)]]
    factors += [] if x is None else [x[columns[: len(major)]].T]
    return sets.union([sets.union_by_owner(count, owners, f).reshape(node.shape) for f in factors])


_PRODUCTS = {
    "np.matmul": _matmul,
    "np.dot": _matmul,
    "einsum_pair": _einsum,
    "sparse_product": _sparse_product,
}
