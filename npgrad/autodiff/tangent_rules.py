"""The tangent of one operation, where it follows from the structure of its primitive."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from typing import Any

import numpy as np

from npgrad.autodiff.transposition import filled
from npgrad.core.structures import Elementwise
from npgrad.core.tape import Node
from npgrad.core.values import is_array, raw
from npgrad.dispatch import apply, move, transfer
from npgrad.memory.region_primitives import may_be_view, mutate, private_buffer, put, take


def has_tangent_rule(node: Node) -> bool:
    """Return whether a node's tangent follows from its structure, without transposing its rule."""
    op = node.op
    assert op is not None
    if op.multiple:
        return False
    if isinstance(op.structure, Elementwise):
        # Multiplying by a derivative is its own transpose. NumPy's ufuncs with complex results have
        # a complex derivative, or conjugate.
        # Other functions of complex numbers, such as abs and jve, have none.
        is_real = all(x is None or x.dtype.kind == "f" for x in (node, *node.parents))
        is_numpys = op.ufunc is not None and getattr(np, op.ufunc.__name__, None) is op.ufunc
        return is_real or (is_numpys and node.dtype.kind == "c")
    return op.linear or op.is_contraction


def scales_each_element(node: Node) -> bool:
    """Return whether the tangent is a sum of the operands' tangents, each times a derivative."""
    op = node.op
    assert op is not None
    is_curved = isinstance(op.structure, Elementwise) and not op.linear
    return is_curved and node.dtype.kind == "f" and has_tangent_rule(node)


def slope(node: Node, slot: int, like: Any) -> Any:
    """Return an elementwise operation's derivative in one operand, or ``None`` if it is 0."""
    return _times_slope(node, slot, filled(np.ones_like, like, node, ()))


def _times_slope(node: Node, slot: int, t: Any) -> Any:
    op = node.op
    assert op is not None
    t = conformed(t, node)
    if op.joint is None:
        return op.rule(slot).call(t, node, slot)
    alone = copy(node)
    alone.parents = [parent if i == slot else None for i, parent in enumerate(node.parents)]
    return op.joint.call(t, alone, 0)[slot]


def conformed(t: Any, node: Node) -> Any:
    """Cast and broadcast a tangent to the dtype and the shape of a node's value."""
    if t.dtype != node.dtype:
        t = (t.real if node.dtype.kind == "f" else t).astype(node.dtype)
    return t if t.shape == node.shape else np.broadcast_to(t, node.shape)


def total(terms: Sequence[Any], node: Node) -> Any:
    """Add up the terms of a node's tangent. ``None`` stands for zero."""
    result = None
    for term in terms:
        if term is not None:
            result = term if result is None else result + term
    return result if result is None else conformed(result, node)


def tangent(node: Node, tangents: Sequence[Any], owned: bool) -> Any:
    """Return the result's tangent, given those of the operands. ``None`` stands for zero.

    If ``owned``, the first tangent is the result of a write, and a write may change it in place.
    """
    op = node.op
    assert op is not None
    moving = [(slot, t) for slot, t in enumerate(tangents) if t is not None]
    if isinstance(op.structure, Elementwise):
        return total([_times_slope(node, slot, t) for slot, t in moving], node)
    options = {name: node.options[name] for name in op.signature.options}
    if op.is_contraction:
        factors = node.saved[: len(tangents)]
        terms = [apply(op, [*factors[:i], t, *factors[i + 1 :]], options) for i, t in moving]
        return total(terms, node)
    like = moving[0][1]
    if op.mutates:
        return _write(node, tangents[0], tangents[1], like, owned)
    if op is transfer:
        return move(like, options["target"])
    if op is take:
        indices = node.saved[1:-1]
        part = apply(take, (like, *indices), options)
        return part.copy() if owned and may_be_view(indices) and is_array(raw(part)) else part
    operands = [
        filled(np.zeros_like, like, node, shape_of_part(node, slot)) if t is None else t
        for slot, t in enumerate(tangents)
    ]
    return conformed(apply(op, operands, options), node)


def _write(node: Node, target: Any, value: Any, like: Any, owned: bool) -> Any:
    assert node.op is not None
    if target is None:
        target, owned = filled(np.zeros_like, like, node)[...], True
    target = target if owned else private_buffer(target)
    if value is None and node.op is not put:
        return target
    if value is not None and value.dtype.kind == "c" and node.dtype.kind == "f":
        value = value.real
    region, indices = node.options["region"], node.saved[2:-1]
    return mutate(node.op, target, 0 if value is None else value, indices, region)


def shape_of_part(node: Node, slot: int) -> tuple[int, ...]:
    """Return the shape of an operand of ``np.concatenate`` or ``np.array``."""
    if "bounds" not in node.options:
        return node.shape[1:]
    axis, (start, end) = node.options["axis"], node.options["bounds"][slot : slot + 2]
    return *node.shape[:axis], end - start, *node.shape[axis + 1 :]
