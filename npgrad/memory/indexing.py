"""Indexing, views and in-place writes.

Tracking belongs to the storage. A write records a new version of the whole storage, and every other
handle reads its part of that version the next time it is used. The *root* of a view is the array
that spans its whole storage.
"""

from __future__ import annotations

import operator
from functools import lru_cache
from typing import Any

import numpy as np

from npgrad.core.context import context
from npgrad.core.escape_guards import refuse_loss, remember
from npgrad.core.levels import Tracker
from npgrad.core.operands import as_array, as_operand
from npgrad.core.primitive import Primitive
from npgrad.core.region import SLOT, Region, Window
from npgrad.core.storage import Link, link_of
from npgrad.core.tape import AMBIENT, Leaf, in_transform, node_on, recording
from npgrad.core.values import (
    Duck,
    Value,
    is_array,
    is_differentiated,
    is_scalar,
    live_nodes,
    nodes_of,
    raw,
    wrap,
)
from npgrad.device.registry import device_of
from npgrad.dispatch import apply
from npgrad.errors import GradientLostError, describe_type
from npgrad.memory.index_checks import check_bounds, involves_a_gpu
from npgrad.memory.region_primitives import add, mutate, put, take
from npgrad.memory.view_geometry import find_elements, find_window, is_writeable

EVERYTHING = (...,)
# For fewer elements, computing their indices costs more than a cotangent of the whole view.
_MIN_GATHERED = 1024
_STATIC = frozenset({int, type(None), type(...)})


def split_index(index: Any, ndim: int) -> tuple[tuple[Any, ...], list[Any]]:
    """Separate an index into its static part and its arrays."""
    items = index if type(index) is tuple else (index,)
    static, arrays = [], []
    for item in items:
        kind = type(item)
        if kind is slice:
            ends = item.start, item.stop, item.step
            if not _STATIC.issuperset(map(type, ends)):
                item = slice(*[end if end is None else operator.index(end) for end in ends])
        elif kind not in _STATIC:
            item = _index_item(item, len(items) == ndim and _all_numbers(items))
            if type(item) is not int:
                arrays.append(item)
                item = SLOT
        static.append(item)
    return tuple(static), arrays


def _all_numbers(items: tuple[Any, ...]) -> bool:
    return not any(item is None or item is ... or type(item) is slice for item in items)


def _index_item(item: Any, selects_element: bool) -> Any:
    """Convert one entry of an index to a Python int or to an array."""
    data = raw(item)
    is_integer = isinstance(data, int) or (is_scalar(item) and np.result_type(data).kind in "iu")
    if is_integer and not isinstance(data, bool):
        # A traced integer stays an operand if the index selects one element. If the result is a
        # view, the integer fixes its position in memory and has to be static.
        traced = selects_element and not isinstance(data, int) and live_nodes(item)
        return item if traced else operator.index(item)
    if not isinstance(item, Duck | list | tuple | np.ndarray | bool | np.bool_):
        if hasattr(item, "__index__") and not hasattr(item, "ndim"):
            return operator.index(item)
    try:
        array = as_array(np.asarray(item) if isinstance(item, np.ndarray) else item)
    except TypeError:
        array = None
    if array is not None and array.size == 0 and isinstance(item, list | tuple | range):
        return array.astype(np.intp)
    if array is None or array.dtype.kind not in "iub":
        raise IndexError(
            "only integers, slices (`:`), ellipsis (`...`), numpy.newaxis (`None`) and integer "
            "or boolean arrays are valid indices"
        )
    return array


def is_view(x: Value) -> bool:
    """Return whether a handle is a view of another array."""
    return x._link is not None and x._raw is not x._link.storage.data


def root_is_tracked_alike(x: Value) -> bool:
    """Return ``False`` only if a trace has this handle as an input but does not track its root."""
    trace = context.trace
    if trace is None or trace.node_of(x) is None:
        return True
    return trace.node_of(root_of(link_of(x))) is not None


def _window(x: Value, link: Link) -> tuple[Window | None, str | None]:
    if link.window is None:
        link.window = find_window(link.storage.data, x._raw)
    return link.window


def root_of(link: Link) -> Value:
    """Return a handle on the current version of the whole storage."""
    root: Value = wrap(link.storage.data, _visible(link, link.storage.nodes))
    root._link = Link(link.storage, link.detached)
    return root


def _visible(link: Link, nodes: tuple[Tracker, ...]) -> tuple[Tracker, ...]:
    return _off_ambient(nodes) if link.detached else nodes


def _off_ambient(nodes: tuple[Tracker, ...]) -> tuple[Tracker, ...]:
    return tuple(node for node in nodes if node.level is not AMBIENT)


def _locate(x: Value, index: tuple[Any, ...], arrays: list[Any]) -> tuple[Region, list[Any]]:
    """Restate an index into a handle as a region of its storage."""
    link = link_of(x)
    if not is_view(x):
        return Region(index), arrays
    window, part = _window(x, link)
    if window is not None:
        return Region(index, window, part), arrays
    root = link.storage.data
    elements = find_elements(root, x._raw)
    if not root.ndim:  # Index arrays need an axis to pick from.
        window, elements = find_window(root, root[None])[0], (np.zeros(x._raw.shape, np.intp),)
    picked = [as_array(take(axis, *arrays, region=Region(index))) for axis in elements]
    return Region((SLOT,) * len(picked), window, part), picked


@lru_cache(maxsize=4096)
def _at_integer(index: int) -> dict[str, Any]:
    return {"region": Region((index,))}


def read(x: Any, index: Any) -> Any:
    """Return ``x[index]``."""
    arrays: list[Any]
    link: Link | None = getattr(x, "_link", None)
    if link is not None and x._raw is link.storage.data:
        link = None  # It is only needed for a view.
    if type(index) is int:
        if link is None:
            return apply(take, (x,), _at_integer(index))
        static, arrays = (index,), []
    else:
        static, arrays = split_index(index, x.ndim)
        if arrays and involves_a_gpu(x, arrays):
            check_bounds(x.shape, static, arrays)
    if link is not None and link.storage.nodes and root_is_tracked_alike(x):
        # Read from the root, because a cotangent for the view would cost the view's full size.
        window, part = _window(x, link)
        if window is not None and is_writeable(x._raw) and not _only_adds_axes(static):
            return apply(take, (root_of(link), *arrays), {"region": Region(static, window, part)})
        if window is None and not arrays:
            return _read_overlapping(x, static)
    return apply(take, (x, *arrays), {"region": Region(static)})


def _only_adds_axes(index: tuple[Any, ...]) -> bool:
    return None in index and all(item in (None, ..., slice(None)) for item in index)


def _read_overlapping(x: Value, index: tuple[Any, ...]) -> Any:
    """Slice a view that overlaps itself, such as sliding windows.

    A small slice is recorded as a gather from the root, which avoids a cotangent of the size of the
    whole view.
    """
    result = apply(take, (x,), {"region": Region(index)})
    if _MIN_GATHERED <= result._raw.size <= x._raw.size // 4 and result._link is not None:
        if x._raw.size > 4 * link_of(x).storage.data.size and context.recording:
            refresh(result)
    return result


def scatter_add(values: Any, index: Any, shape: tuple[int, ...]) -> Any:
    """Return zeros of ``shape`` with ``values`` added at ``index``: the transpose of ``read``."""
    static, arrays = split_index(index, len(shape))
    like = next((x for x in (values, *arrays) if isinstance(x, Duck)), values)
    zeros = np.zeros_like(like, values.dtype, "C", shape=shape)
    return mutate(add, zeros, values, arrays, Region(static, wide=True))


def refresh(x: Value) -> None:
    """Give a handle the nodes of its storage's current version."""
    link = link_of(x)
    storage = link.storage
    if not is_view(x):
        x._nodes = _visible(link, storage.nodes)
    elif not any([node.level is AMBIENT or node.level.active for node in storage.nodes]):
        x._nodes = ()
    else:
        region, arrays = _locate(x, EVERYTHING, [])
        with recording(True):
            x._nodes = nodes_of(apply(take, (root_of(link), *arrays), {"region": region}))
    link.version = storage.version


def write(x: Any, index: Any, value: Any, op: Primitive = put) -> None:
    """Do ``x[index] = value``, or with ``op=add``, ``np.add.at(x, index, value)``."""
    if not isinstance(x, Value):
        _write_plain(x, index, value, op)
        return
    if not is_array(x._raw):
        raise TypeError(f"'{type(x._raw).__name__}' object does not support item assignment")
    if not is_writeable(x._raw):
        raise ValueError("assignment destination is read-only")
    static, arrays = split_index(index, x._raw.ndim)
    if arrays and involves_a_gpu(x, ()):
        check_bounds(x._raw.shape, static, arrays)
    # As in NumPy, assigning an instance of an ndarray subclass takes only its numbers.
    value = as_operand(np.asarray(value) if isinstance(value, np.ndarray) else value)
    if isinstance(value, Duck) and not value._can_be_assigned:
        raise TypeError(
            "a derivative rule wrote its argument g into an array, but g stands for a whole batch "
            "of gradients here. Compute the rule's result from g without assigning to elements."
        )
    link = link_of(x)
    storage = link.storage
    if op is put and not arrays and _is_same_view(x, static, value):
        return  # Python ends ``x[i] += v`` by assigning the updated view to itself.
    if x._raw.dtype.kind not in "fc" and is_differentiated(value):
        value = as_array(value).astype(x._raw.dtype)
    if storage.is_exported and in_transform(value):
        raise remember(
            GradientLostError(
                "a value that is being differentiated was written into an array whose memory "
                "np.asarray has shared with an ordinary ndarray. That ndarray would get the value "
                "without its gradient. Replace the np.asarray call with np.array, which copies, "
                "or use the original array instead."
            )
        )
    if link.detached and context.recording and node_on(AMBIENT, value):
        raise remember(
            GradientLostError(
                "a value that requires a gradient was written into a detached array, or into a "
                "view taken under no_grad(), which would drop the gradient. Write into "
                "x.detach().copy(), or detach the value too."
            )
        )
    region, arrays = _locate(x, static, arrays)

    nodes = storage.nodes
    leaf = None
    for node in nodes:
        if type(node) is Leaf:
            leaf = node
    hidden = link.detached or not context.recording
    if leaf is not None:
        if not hidden:
            raise RuntimeError(
                "an array with requires_grad=True was changed in place, so it is unclear whether "
                "its .grad would refer to the old or the new values. Update it under "
                "`with npgrad.no_grad():`, or change a copy."
            )
        nodes = _off_ambient(nodes)
    if not context.recording and isinstance(value, Value):
        if context.trace is not None:
            context.trace.assume_constant(value, only_for_backward=True)
        value = wrap(value._raw, _off_ambient(nodes_of(value)))
    if storage.savers:
        storage.protect()
    target = wrap(storage.data, nodes)
    if hidden:
        # A value written under no_grad() is a constant. The write is recorded all the same, because
        # it cuts off the gradient of the overwritten elements.
        with recording(True):
            nodes = nodes_of(mutate(op, target, value, arrays, region))
    else:
        nodes = nodes_of(mutate(op, target, value, arrays, region))
    if leaf is not None:
        nodes = tuple(sorted((*nodes, leaf), key=lambda node: node.level.rank))
    storage.nodes = nodes
    storage.version += 1
    if storage.mirror is not None:
        sources = (value, *arrays) if op is put else (target, value, *arrays)
        is_constant = not any(map(live_nodes, sources))
        storage.mirror.follow(region, arrays, is_constant)


def overwrite(x: Any, contents: Any) -> None:
    """Do ``x[...] = contents`` for untracked contents, as if under ``no_grad``."""
    if type(x) is np.ndarray:
        x[...] = contents
        return
    x = x if isinstance(x, Value) else wrap(x)
    storage = link_of(x).storage
    if all(type(node) is Leaf for node in storage.nodes):
        storage.protect()
        storage.version += 1
        device_of(x._raw).call(operator.setitem, x._raw, ..., contents)
    else:
        with recording(False):
            write(x, ..., contents)


def _is_same_view(x: Value, index: tuple[Any, ...], value: Any) -> bool:
    other = getattr(value, "_link", None)
    if other is None or x._link is None or other.storage is not x._link.storage or other.detached:
        return False
    there = value._raw
    here = device_of(there).call(device_of(there).take, x._raw, index)
    if not is_array(here) or (here.shape, here.strides) != (there.shape, there.strides):
        return False
    address = device_of(here).address
    return here.dtype == there.dtype and address(here) == address(there)


def _write_plain(x: Any, index: Any, value: Any, op: Primitive) -> None:
    """Write into a plain array, and raise if that would drop the gradient of ``value``."""
    if not isinstance(x, np.ndarray):
        raise TypeError(f"cannot write into a {type(x).__name__}; it has to be an array")
    value = as_operand(value)
    if x.dtype.kind in "iub" and isinstance(value, Value):
        value = as_array(value).astype(x.dtype)
    contents = refuse_loss(
        value,
        f"was written into a plain {describe_type(x)} ndarray",
        "Create that array with np.zeros(shape, like=x), or write y = y + x in place of y += x.",
    )
    static, arrays = split_index(index, x.ndim)
    op.fn(x, contents, *map(np.asarray, arrays), region=Region(static))


def deliver(result: Any, out: Any, casting: Any = "same_kind") -> Any:
    """Write ``result`` into ``out`` and return it. With ``out=None``, just return ``result``."""
    if out is None:
        return result
    if isinstance(out, tuple):
        (out,) = out
    result = as_array(result)
    if not np.can_cast(result.dtype, out.dtype, casting):
        raise TypeError(
            f"Cannot cast the output from {result.dtype!r} to {out.dtype!r} "
            f"with casting rule {casting!r}"
        )
    if result.shape != out.shape and np.broadcast_shapes(result.shape, out.shape) != out.shape:
        raise ValueError(
            f"non-broadcastable output operand with shape {out.shape} doesn't match the "
            f"broadcast shape {result.shape}"
        )
    write(out, ..., result)
    return out


def accumulate(x: Value, value: Any) -> bool:
    """Do ``x += value`` in one pass if that is possible, and return whether it was."""
    data = raw(value)
    if not context.recording or not hasattr(data, "dtype") or data.dtype != x._raw.dtype:
        return False
    if data.shape not in ((), x._raw.shape) or x._raw.dtype.kind not in "fc":
        return False
    write(x, ..., value, add)
    return True


def detached_view(x: Value) -> Value:
    """Return a handle on the same memory that the ``backward()`` tape does not track."""
    if context.trace is not None:
        context.trace.assume_constant(x, only_for_backward=bool(context.transforms))
    view: Value = wrap(x._raw, _off_ambient(nodes_of(x)))
    if is_array(x._raw):
        view._link = Link(link_of(x).storage, detached=True)
    return view
