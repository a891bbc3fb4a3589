"""The dispatcher, which runs every operation on an ``Array`` and has each level record it."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from npgrad.core.context import context
from npgrad.core.escape_guards import observe, remember
from npgrad.core.large_arrays import MIN_LARGE, large_result
from npgrad.core.levels import Level, Tracker
from npgrad.core.operands import as_array, as_operand
from npgrad.core.placement import common_device, note_implicit_download
from npgrad.core.primitive import Primitive
from npgrad.core.storage import Link, link_of
from npgrad.core.structures import Movement
from npgrad.core.tape import AMBIENT
from npgrad.core.values import (
    CLASSES,
    DEVICE_SCALAR,
    HOST_CLASSES,
    PYTHON_NUMBERS,
    SCALAR_TYPES,
    Duck,
    Value,
    duplicate,
    is_array,
    is_differentiated,
    is_scalar,
    live_nodes,
    nodes_of,
    raw,
    wrap,
)
from npgrad.device.base import Device
from npgrad.device.cpu import CPU
from npgrad.device.registry import device_of, named
from npgrad.errors import NonDifferentiableError

ndarray = np.ndarray
NO_OPTIONS: dict[str, Any] = {}
_RANK = operator.attrgetter("rank")


class Op(Primitive):
    """A primitive that is called like a function. The call goes through ``apply``."""

    __slots__ = ()

    def __call__(self, *operands: Any, **options: Any) -> Any:
        return apply(self, operands, options)


def apply(op: Primitive, operands: Sequence[Any], options: dict[str, Any]) -> Any:
    """Run a primitive, and record it on every level that tracks one of its operands.

    This is the fast path, for data on the CPU and at most one level. ``_apply_anywhere`` handles
    every case, and the two must agree.
    """
    raws: list[Any] = []
    parents: list[Tracker | None] = []
    level = None
    wrapped = False
    for operand in operands:
        kind = type(operand)
        if kind in HOST_CLASSES:
            link = operand._link
            if link is not None and link.version != link.storage.version:
                operand._refresh()
            raws.append(operand._raw)
            nodes = operand._nodes
            if not nodes:
                parents.append(None)
                wrapped = True
            elif len(nodes) == 1 and (level is None or nodes[0].level is level):
                level = nodes[0].level
                parents.append(nodes[0])
            else:
                return _apply_anywhere(op, operands, options)
        elif kind in SCALAR_TYPES or (kind is ndarray and operand.dtype.kind in "fibcu"):
            raws.append(operand)
            parents.append(None)
        else:
            return _apply_anywhere(op, operands, options)
    if level is None:
        return _apply_anywhere(op, operands, options) if wrapped else op.fn(*raws, **options)
    if not (level.active and level.differentiates) or op.multiple:
        return _apply_anywhere(op, operands, options)
    if op.constant:
        if not (op.ufunc and context.transforms) or context.listener is not None:
            return _apply_anywhere(op, operands, options)
        data = op.fn(*raws)  # This is usually a comparison. See ``_plain_if_exact``.
        return wrap(data) if type(data) is ndarray and data.dtype.kind in "fc" else data
    like = raws[0] if type(raws[0]) is ndarray and raws[0].size >= MIN_LARGE else raws[-1]
    data = None
    if op.ufunc and type(like) is ndarray and like.size >= MIN_LARGE and level is not AMBIENT:
        data = large_result(op.ufunc, raws, like)
    if data is None:
        data = op.fn(*raws, **options) if options else op.fn(*raws)
    kind = type(data)
    if kind in _INEXACT_SCALARS:
        out = wrap(data)
    elif kind is not ndarray or data.dtype.kind not in "fc":
        return _apply_anywhere(op, operands, options)
    elif not op.view:
        out = wrap(data if op.ufunc or op.mutates else private(data, raws))
    elif data is raws[0]:
        return operands[0]
    else:
        out = wrap(data)
        if _shares_memory(data, raws[0]):
            _link_view(out, operands[0])
    level.record(op, operands, raws, parents, options, (out,))
    return out


_INEXACT_SCALARS = {t for t in SCALAR_TYPES if np.dtype(t).kind in "fc"}


def _apply_anywhere(op: Primitive, operands: Sequence[Any], options: dict[str, Any]) -> Any:
    device: Device = CPU
    if not all(map(_is_host_operand, operands)):
        operands = [as_operand(operand) for operand in operands]
        for operand in operands:
            if isinstance(operand, Duck) and not isinstance(operand, Value):
                return operand._intercept(op, tuple(operands), options)
        if not all(map(_is_host_operand, operands)):
            device = common_device(operands, op.mutates)
            operands = [_brought(operand, device, operands) for operand in operands]
    raws, values = list(operands), []
    parents: dict[Level, list[Tracker | None]] = {}
    for slot, operand in enumerate(operands):
        if isinstance(operand, Value):
            values.append(operand)
            raws[slot] = operand._raw
            for node in operand._nodes if operand._link is None else nodes_of(operand):
                level = node.level
                if level in parents:
                    parents[level][slot] = node
                elif level.active and not (op.constant and level.differentiates):
                    parents[level] = [None] * len(raws)
                    parents[level][slot] = node
    if not values:
        return device.run(op, raws, options)
    levels = sorted(parents, key=_RANK)
    try:
        result = device.run(op, raws, options)
    except Exception as error:
        # The user's code may catch it, and so branch on the data. Types are guarded already.
        trace = context.trace
        if trace and trace in parents and (op.impure or not isinstance(error, TypeError)):
            trace.abandon(f"{op.label} raised {type(error).__name__}")
        raise
    if op.view and result is raws[0] and is_array(result):
        return operands[0]

    datas = result if op.multiple else (result,)
    flat = op.constant or op.multiple
    if not flat and levels and levels[-1].differentiates and _is_exact(result):
        if any(is_differentiated(x) for i, x in enumerate(operands) if i not in op.flat_slots):
            return _apply_to_floats(op, operands, options, result)
        flat = True
    if not levels and not op.view and device is CPU and all(map(_outlived, values)):
        if op is not transfer:
            return result
    if not (op.view or op.mutates or op.ufunc):
        datas = [private(data, raws) for data in datas]
    outs = [wrap(data) for data in datas]
    if device is not CPU:
        for out in outs:
            if type(out) not in HOST_CLASSES and not out.ndim:
                if _gives_scalar(op, operands[0], options):
                    out.__class__ = CLASSES[DEVICE_SCALAR]
    if op.view and _shares_memory(result, raws[0]):
        _link_view(outs[0], operands[0])
    for level in levels:
        level.record(op, operands, raws, parents[level], options, outs)
    if type(result) is bool and levels and all(type(x) in (int, bool) for x in raws):
        return observe(outs[0], "decided a branch")  # Python may test it with ``is``.
    if flat:
        outs = [_plain_if_exact(out, values) for out in outs]
        if context.listener is not None and op.constant and any(map(is_differentiated, values)):
            context.listener.hears_of_step(values, outs)
    if not op.multiple:
        return outs[0]
    return result._make(outs) if hasattr(result, "_make") else type(result)(outs)


def record(
    op: Primitive, operands: Sequence[Any], options: dict[str, Any], results: Sequence[Any]
) -> list[Any]:
    """Record an operation that has already run, and return handles on its results."""
    parents: dict[Level, list[Tracker | None]] = {}
    for slot, operand in enumerate(operands):
        for node in live_nodes(operand):
            if node.level not in parents:
                parents[node.level] = [None] * len(operands)
            parents[node.level][slot] = node
    raws, outs = list(map(raw, operands)), list(map(wrap, results))
    for level in sorted(parents, key=_RANK):
        level.record(op, operands, raws, parents[level], options, outs)
    return outs


def _is_host_operand(x: Any) -> bool:
    kind = type(x)
    if kind is ndarray:
        return x.dtype.kind in "fibcu"
    return kind in HOST_CLASSES or kind in SCALAR_TYPES


def _is_exact(data: Any) -> bool:
    """Return whether raw data is a NumPy integer or bool.

    A Python int does not count, since it can be tracked as if it were a float.
    """
    return type(data) not in PYTHON_NUMBERS and data.dtype.kind not in "fc"


def _apply_to_floats(
    op: Primitive, operands: Sequence[Any], options: dict[str, Any], result: Any
) -> Any:
    """Redo an operation in which a tracked Python int gave an integer result."""
    whole = [isinstance(x, Value) and type(x._raw) is int for x in operands]
    if not any(whole) or op.mutates:
        raise remember(
            NonDifferentiableError(
                f"{op.label} turned a value that is being differentiated into {result.dtype}. "
                "Keep it as floats, or if you mean to round it, call .astype(...) first. "
                "The derivative is then 0."
            )
        )
    return apply(op, [x * 1.0 if w else x for x, w in zip(operands, whole, strict=True)], options)


def _outlived(value: Value) -> bool:
    """Return whether a value was left over from a level that has ended."""
    return bool(value._nodes) and not any(
        node.level is AMBIENT or node.level.active for node in value._nodes
    )


def _plain_if_exact(out: Value, operands: list[Value]) -> Any:
    """Unwrap a mask or an index inside a transform, so that it works wherever NumPy's would."""
    if out._nodes or type(out) not in HOST_CLASSES:
        return out
    data = out._raw
    if type(data) in PYTHON_NUMBERS:
        return data
    if data.dtype.kind in "fc" and type(data) is ndarray:
        return out  # A tracked value may yet be written into it.
    inside = context.transforms or any(
        node.level.rank > AMBIENT.rank for value in operands for node in value._nodes
    )
    return data if inside else out


def _shares_memory(data: Any, other: Any) -> bool:
    if type(data) is ndarray:
        return isinstance(other, ndarray) and CPU.shares_memory(data, other)
    return (
        type(data) is type(other) and is_array(data) and device_of(data).shares_memory(data, other)
    )


def private(data: Any, raws: list[Any]) -> Any:
    """Return a result, copied if it aliases an operand, since nothing would follow writes to it."""
    is_owner = type(data) is ndarray and data.base is None
    if is_owner or is_array(data):
        for other in raws:
            if data is other or (not is_owner and _shares_memory(data, other)):
                return duplicate(data)
    return data


def _link_view(view: Value, source: Value) -> None:
    link = link_of(source)
    view._link = Link(link.storage, link.detached or not context.recording)


def _gives_scalar(op: Primitive, first: Any, options: dict[str, Any]) -> bool:
    """Return whether NumPy would give a scalar in place of this 0-d result."""
    if op.indexed:
        return not op.mutates and ... not in options["region"].index
    if op.view or op.converts:
        return is_scalar(first) and "order" not in options
    return True


def _brought(x: Any, device: Device, operands: Sequence[Any]) -> Any:
    """Move an operand to the device where the operation runs. Plain numbers need no move."""
    data = raw(x)
    if device_of(data) is device or not (is_array(data) or is_differentiated(x)):
        return x
    if device is CPU:
        note_implicit_download()
    elif type(data) in PYTHON_NUMBERS:  # It must not change the result's dtype.
        dtypes = [y.dtype for y in operands if type(raw(y)) not in PYTHON_NUMBERS]
        x = as_array(x).astype(np.result_type(*dtypes, data * 1.0))
    elif context.trace is not None and not isinstance(x, Value):
        context.trace.guard_contents(x)
    return move(x if isinstance(x, Value) else wrap(x), device.name)


def _copy_across(x: Any, *, source: str, target: str) -> Any:
    return named(target).upload(np.asarray(named(source).download(x)))


transfer = Op(
    "to",
    _copy_across,
    lambda g, source: move(g, source),
    structure=Movement(),
    linear=True,
    converts=True,
)


def move(x: Any, device: Any) -> Any:
    """Move ``x`` to the device with this name, as a differentiable operation."""
    source, target = device_of(raw(x)), named(device)
    if source is target:
        return x
    x = x if isinstance(x, Duck) else wrap(x)
    moved = _apply_anywhere(transfer, (x,), {"source": source.name, "target": target.name})
    if source is CPU and moved.dtype.kind in "iu" and moved.size and isinstance(moved, Value):
        link_of(moved).storage.bounds = int(np.min(raw(x))), int(np.max(raw(x)))
    return moved


def to_host(x: Any) -> Any:
    """Move ``x`` to the CPU, for an operation that only Python or NumPy itself can do."""
    if device_of(raw(x)) is CPU:
        return x
    note_implicit_download()
    return move(x, CPU.name)[()] if is_scalar(x) else move(x, CPU.name)
