"""Primitives that read, overwrite and add to part of an array, at the cost of only that part.

The three are each other's transposes. They therefore serve the user's indexing, the adjoint buffers
of the backward pass, and derivatives of every higher order.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from npgrad.core.context import context
from npgrad.core.interfaces import BackwardPass
from npgrad.core.primitive import Primitive
from npgrad.core.region import Region
from npgrad.core.structures import Movement
from npgrad.core.summation import is_crowded, wide
from npgrad.core.tape import Node
from npgrad.core.values import Duck, Value, is_array, nodes_of, raw, wrap
from npgrad.device.base import may_repeat
from npgrad.device.registry import device_of
from npgrad.dispatch import Op, apply

ndarray = np.ndarray


def _picks_whole_rows(x: Any, key: tuple[Any, ...]) -> bool:
    rows = key[0]
    if len(key) > 1 or type(x) is not ndarray or type(rows) is not ndarray:
        return False
    return rows.ndim == 1 and rows.dtype == np.intp and x.ndim > 1 and x.flags.c_contiguous


def _take(x: Any, *indices: Any, region: Region) -> Any:
    if region.window is not None or region.part is not None:
        x = region.frame(region.arrange(x))
    key = region.key(indices) if indices else region.index
    if indices and _picks_whole_rows(x, key):
        return x.take(key[0], 0)  # This is several times as fast as indexing.
    return x[key] if type(x) is ndarray else device_of(x).take(x, key)


def may_be_view(indices: Sequence[Any]) -> bool:
    """Return whether a read with these index operands may give a view, as a traced int does."""
    return not any([getattr(raw(index), "ndim", 0) for index in indices])


def _put(x: Any, value: Any, *indices: Any, region: Region) -> Any:
    if type(x) is ndarray and not indices and region.is_plain_index:
        x[region.index] = value
        return x
    x = region.arrange(x)
    device_of(x).assign(region.frame(x), region.key(indices), value)
    return x


def _add(x: Any, value: Any, *indices: Any, region: Region) -> Any:
    if type(x) is ndarray and not indices and region.is_plain_index:
        x[region.index] += value
        return x
    x = region.arrange(x)
    if type(x) is ndarray and not indices:
        region.frame(x)[region.index] += value
    elif region.wide and is_crowded(x.dtype, indices):
        frame = region.frame(x)
        total = frame.astype(wide(frame.dtype))
        terms = value.astype(total.dtype) if is_array(value) else value
        device_of(x).add_at(total, region.key(indices), terms)
        frame[...] = total
    else:
        device_of(x).add_at(region.frame(x), region.key(indices), value)
    return x


def _last_writers(*indices: Any, shape: tuple[int, ...], region: Region) -> Any:
    """Return a mask of the written elements that no repeat of the same index overwrites."""
    key = region.key(indices)
    owners = np.empty_like(indices[0], dtype=np.intp, shape=shape)
    selected = owners[key]
    writers = np.arange(selected.size, like=owners).reshape(selected.shape)
    device_of(owners).assign(owners, key, writers)
    return owners[key] == writers


def _to_cotangent(g: Any, region: Region) -> Any:
    # Inside the engine a complex cotangent is dL/dRe - i dL/dIm.
    return -g if region.part == "imag" else g


def _pull_take(sweep: BackwardPass, node: Node, g: Any, owned: bool) -> None:
    region, source = node.options["region"], node.parents[0]
    assert source is not None
    indices = node.saved[1:-1]
    sweep.send_to_region(source, _to_cotangent(g, region), indices, region)


def _pull_write(sweep: BackwardPass, node: Node, g: Any, owned: bool) -> None:
    """Send the written region of the cotangent to the value, and the buffer to the old array."""
    before, value = node.parents[:2]
    region, indices = node.options["region"], node.saved[2:-1]
    if value is not None:
        part = _to_cotangent(apply(take, (g, *indices), node.options), region)
        if node.op is put and may_repeat(indices):
            shape = region.window.shape if region.window else node.shape
            part = np.where(last_writers(*indices, shape=shape, region=region), part, 0)
        elif before is not None and may_be_view(indices) and is_array(raw(part)):
            part = part.copy()  # The buffer is about to change.
        sweep.send(value, part)
    if before is not None:
        if node.op is put:
            g, owned = mutate(put, g if owned else private_buffer(g), 0, indices, region), True
        sweep.send(before, g, owned)


def private_buffer(g: Any) -> Any:
    """Return a writeable copy of a cotangent."""
    return g[...].copy() if not g.ndim else g.copy("K")


def mutate(op: Primitive, target: Any, value: Any, indices: Sequence[Any], region: Region) -> Any:
    """Run ``put`` or ``add`` in place. The result replaces ``target``, which is then stale."""
    if not isinstance(target, Duck) and not isinstance(value, Duck) and not indices:
        return op.fn(target, value, region=region)
    link = getattr(target, "_link", None)
    # An outer level has saved the buffer for its rules.
    if link is not None and link.storage.savers:
        link.storage.protect()
    trace = context.trace
    if trace is not None:
        trace.before_write(target, (value, *indices))
    if trace is not None and is_array(raw(target)) and not trace.node_of(target):
        if isinstance(target, Value) or not isinstance(target, Duck):
            if any(trace.node_of(x) for x in (value, *indices)):
                # The trace has to see the contents before they change.
                target = wrap(raw(target), (trace.constant(target), *nodes_of(target)))
    return apply(op, (target, value, *indices), {"region": region})


def _uses_indices(g: Any, indices: Any) -> Any:
    """Do nothing. This placeholder rule names ``indices`` so that the tape saves them."""


_INDEXED = Movement(indexed=True)
_WRITE_RULES = _uses_indices, _uses_indices, None
take = Op(
    "take", _take, _uses_indices, None, structure=_INDEXED, pull=_pull_take, linear=True, view=True
)
put = Op(
    "put", _put, *_WRITE_RULES, structure=_INDEXED, pull=_pull_write, linear=True, mutates=True
)
add = Op(
    "add_at", _add, *_WRITE_RULES, structure=_INDEXED, pull=_pull_write, linear=True, mutates=True
)
last_writers = Op("last_writers", _last_writers, never_raises=True)
