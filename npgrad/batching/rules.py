"""Batching rules, chosen by the structure of a primitive or by its name."""

from __future__ import annotations

import math
import string
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from npgrad.batching.calls import BatchCall, by_members, shape_of
from npgrad.batching.regions import batched_read, batched_write
from npgrad.core.structures import Elementwise, Opaque, Reduction, Stacked


def run_batch(call: BatchCall) -> Any:
    """Return the results of all members along a new first axis. Tapes and traces record it."""
    op, structure = call.op, call.op.structure
    if op.batch is not None:
        return op.batch(call)
    if op.indexed:
        return batched_write(call) if op.mutates else batched_read(call)
    if op.name in _BY_NAME:
        return _BY_NAME[op.name](call)
    if isinstance(structure, Elementwise):
        return _elementwise(call)
    if isinstance(structure, Reduction):
        return _reduction(call, structure)
    if isinstance(structure, Stacked) and not op.host_only:
        return _stacked(call, structure)
    if isinstance(structure, Opaque) and structure.axis and call.shape(0):
        return call.run(*call.operands, **_shifted(call, structure.axis))
    return by_members(call)


def _rows(x: Any, axis: int) -> Any:
    """Reshape to a matrix whose rows run over the axes before ``axis``."""
    shape = shape_of(x)
    return x.reshape(math.prod(shape[:axis]), math.prod(shape[axis:]))


def _elementwise(call: BatchCall) -> Any:
    slots = range(len(call.operands))
    ndim = max(len(call.shape(i)) for i in slots)
    operands = [call.padded(i, ndim) for i in slots]
    if call.op.ufunc is None and len(operands) > 1 and call.op.name != "np.where":
        # Some of these primitives return an operand unchanged, or do not broadcast.
        shape = np.broadcast_shapes(*map(shape_of, operands))
        operands = [
            np.broadcast_to(x, shape) if _has_to_fill(call, i, shape) else x
            for i, x in enumerate(operands)
        ]
    return call.run(*operands)


def _has_to_fill(call: BatchCall, slot: int, shape: tuple[int, ...]) -> bool:
    is_whole = call.shape(slot) == shape[1:] and hasattr(call.operands[slot], "shape")
    return is_whole and not call.mapped[slot]


def _shifted(call: BatchCall, name: str) -> dict[str, Any]:
    """Shift the axes in the option ``name`` past the axis of the members."""
    axis, ndim = call.options[name], len(call.shape(0))
    axes = range(ndim) if axis is None else normalize_axis_tuple(axis, ndim)
    shifted = tuple(i + 1 for i in axes)
    return {name: shifted if axis is None or isinstance(axis, tuple) else shifted[0]}


def _reduction(call: BatchCall, structure: Reduction) -> Any:
    [x], axis = call.operands, call.options[structure.axis]
    if axis is not None and call.shape(0):
        return call.run(x, **_shifted(call, structure.axis))
    [shape] = structure.result_shapes([call.shape(0)], call.options)
    is_position = call.op.constant and not structure.combine  # np.argmax takes one axis.
    flat = call.run(_rows(x, 1), **{structure.axis: 1 if is_position else (1,)})
    return flat.reshape(call.size, *shape)


def _stacked(call: BatchCall, structure: Stacked) -> Any:
    ndims = structure.core_ndims()[0]
    stack = max(len(call.shape(i)) - ndim for i, ndim in enumerate(ndims))
    return call.run(*[call.padded(i, stack + ndim) for i, ndim in enumerate(ndims)])


def _solve(call: BatchCall) -> Any:
    a, b = call.operands
    is_vector = len(call.shape(1)) == 1
    if call.mapped[0] or len(call.shape(0)) > 2 or len(call.shape(1)) > 2:
        call = call._replace(operands=(a, b[..., None] if is_vector else b))
        result = _stacked(call, Stacked("(n,n),(n,k)->(n,k)"))
        return result[..., 0] if is_vector else result
    return _as_columns(1)(call)


def _as_columns(slot: int) -> Callable[[BatchCall], Any]:
    """Return the batching rule for a primitive that treats the columns of one operand alike.

    A linear solver is the typical case: the members become more right-hand sides.
    """

    def rule(call: BatchCall) -> Any:
        operands, shape = list(call.operands), call.shape(slot)
        are_matrices = all(len(call.shape(i)) <= 2 for i in range(len(operands)))
        if sum(call.mapped) > 1 or not (call.mapped[slot] and shape and are_matrices):
            return by_members(call)
        operands[slot] = _rows(operands[slot].swapaxes(0, 1), 1)
        result = call.run(*operands)
        return result.reshape(len(result), call.size, *shape[1:]).swapaxes(0, 1)

    return rule


def _matmul(call: BatchCall) -> Any:
    (x, y), left, right = call.operands, call.shape(0), call.shape(1)
    if not (left and right):
        return by_members(call)
    if not call.mapped[1] and len(right) <= 2:  # Use one large product, not a stack of small ones.
        return (_rows(x, len(left)) @ y).reshape(call.size, *left[:-1], *right[1:])
    if not call.mapped[0] and len(left) <= 2 and len(right) == 1:
        return y @ x.T
    if len(left) == len(right) == 1:
        return (x * y).sum(axis=1, dtype=np.result_type(x.dtype, y.dtype))
    x, y = x[..., None, :] if len(left) == 1 else x, y[..., None] if len(right) == 1 else y
    matrices, ndim = call._replace(operands=(x, y)), max(len(left), len(right), 2)
    result = matrices.padded(0, ndim) @ matrices.padded(1, ndim)
    return result[..., 0, :] if len(left) == 1 else result[..., 0] if len(right) == 1 else result


def _labelled(call: BatchCall, *names: str) -> Any:
    """Batch a step of ``einsum`` by adding a label to the options ``names``."""
    used = "".join(call.options.values())
    new = next(letter for letter in string.ascii_letters if letter not in used)
    mapped = [name for name, is_mapped in zip(names, call.mapped, strict=True) if is_mapped]
    return call.run(*call.operands, **{x: new + call.options[x] for x in (*mapped, "result")})


def _reshape(call: BatchCall) -> Any:
    return call.run(*call.operands, shape=(call.size, *call.options["shape"]))


def _broadcast(call: BatchCall) -> Any:
    shape = call.options["shape"]
    return call.run(call.padded(0, len(shape)), shape=(call.size, *shape))


def _transpose(call: BatchCall) -> Any:
    return call.run(*call.operands, axes=(0, *_shifted(call, "axes")["axes"]))


def _concatenate(call: BatchCall) -> Any:
    return call.run(*map(call.repeated, range(len(call.operands))), **_shifted(call, "axis"))


def _pack(call: BatchCall) -> Any:
    return call.run(*map(call.repeated, range(len(call.operands)))).swapaxes(0, 1)


def _as_images(call: BatchCall) -> Any:
    """Batch a convolution with shared filters by treating the members as more images."""
    if call.mapped[1]:
        return by_members(call)
    count, *shape = call.shape(0)
    result = call.run(call.operands[0].reshape(call.size * count, *shape), call.operands[1])
    return result.reshape(call.size, count, *shape_of(result)[1:])


def _interpolate(call: BatchCall) -> Any:
    if any(call.mapped[1:]):
        return by_members(call)
    x, *table = call.operands
    return call.run(x.reshape(-1), *table).reshape(shape_of(x))


def _constant_call(call: BatchCall) -> Any:
    """Batch a constant call. A search in a shared table treats the members as more points."""
    slot = {np.searchsorted: 1, np.digitize: 0}.get(call.options["function"].value)
    has_holes = len(call.operands) == 2 and len(call.options["arguments"][0]) >= 2
    if has_holes and list(call.mapped) == [slot == 0, slot == 1]:
        return call.run(*call.operands)
    return by_members(call)


def _kink(call: BatchCall) -> Any:
    """Batch a kink. Its last operand is a scalar that depends on all inputs of the derivative."""
    at = call.padded(1, len(call.shape(0)))
    return call.run(call.repeated(0), at, np.sum(call.operands[2]))


def _unchanged(call: BatchCall) -> Any:
    return call.run(*map(call.repeated, range(len(call.operands))))


_BY_NAME: dict[str, Callable[[BatchCall], Any]] = {
    "np.reshape": _reshape,
    "np.broadcast_to": _broadcast,
    "np.transpose": _transpose,
    "np.concatenate": _concatenate,
    "pack": _pack,
    "np.lib.stride_tricks.sliding_window_view": (
        lambda call: call.run(*call.operands, **_shifted(call, "axis"))
    ),
    "einsum_diagonals": lambda call: _labelled(call, "labels"),
    "einsum_pair": lambda call: _labelled(call, "left", "right"),
    "np.matmul": _matmul,
    "np.dot": _matmul,
    "np.linalg.solve": _solve,
    "solve_by_factors": _as_columns(1),
    "scipy.linalg.solve_triangular": _as_columns(1),
    "scipy.linalg.solve_banded": _as_columns(1),
    "sparse_product": _as_columns(3),
    "conv2d": _as_images,
    "conv2d_to_images": _as_images,
    "np.interp": _interpolate,
    "constant_call": _constant_call,
    "kink": _kink,
    **dict.fromkeys(["to", "np.diagonal", "modelled_value", "solution"], _unchanged),
}
