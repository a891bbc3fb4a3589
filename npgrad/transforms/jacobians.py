"""Full Jacobians and Hessians, one row or one column at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from npgrad.autodiff.cotangents import Basis, beside, conjugate, dtype_of
from npgrad.core import forks
from npgrad.core.pickle_names import permanent
from npgrad.core.pytree import unflatten
from npgrad.core.values import raw
from npgrad.device.cpu import CPU
from npgrad.device.registry import device_of
from npgrad.errors import GradientWarning, NonDifferentiableError
from npgrad.transforms.context import context
from npgrad.transforms.forward_mode import Pushforward
from npgrad.transforms.gradients import Argnums, Transformed, grad
from npgrad.transforms.linearize import Linearization, form_of, hand_back, is_numeric

# blocks[i][j] is the derivative of output i in input j, as a stack of its rows or its columns.
Blocks = list[list[Any]]
MAX_UNROLLED = 8  # Under jit, more directions than this become a loop.
_PEAK = 3  # The rows, their stack, and that in the order of the result.
_ALWAYS_FITS = 1 << 26  # Bytes.


def _stacks(
    sweep: Callable[..., list[Any]], values: Sequence[Any], which: int, unit: complex = 1
) -> list[Any]:
    """Each result of a sweep, stacked over the directions along the elements of one value."""
    x = values[which]
    directions = Basis(np.shape(raw(x)), dtype_of(x), unit)

    def run(direction: Any) -> list[Any]:
        seeds = [beside(direction, x) if i == which else None for i in range(len(values))]
        return sweep(seeds, sparse=True)

    def unrolled() -> list[Any]:
        stacks = zip(*map(run, directions), strict=True)
        return [None if stack[0] is None else np.stack(stack) for stack in stacks]

    trace = context.trace
    if trace and trace.active and not context.transforms and np.size(x) > MAX_UNROLLED:
        if device_of(raw(x)) is CPU:
            return trace.map_directions(run, directions, unrolled)
    return unrolled()


def _by_rows(call: Linearization) -> Blocks:
    blocks: Blocks = [[None] * len(call.inputs) for _ in call.outputs]
    for i, y in enumerate(call.outputs):
        if call.sinks[i] is not None and np.size(y):
            real = _stacks(call.pull, call.outputs, i)
            if dtype_of(y).kind == "c":
                pairs = zip(real, _stacks(call.pull, call.outputs, i, -1j), strict=True)
                blocks[i] = [None if a is None else a + b * 1j for a, b in pairs]
            else:
                blocks[i] = [None if g is None else conjugate(g) for g in real]
    return blocks


def _by_columns(call: Linearization, forward: Pushforward) -> Blocks:
    blocks: Blocks = [[None] * len(call.inputs) for _ in call.outputs]
    for j, x in enumerate(call.inputs):
        if x is not None and np.size(x):
            for i, stack in enumerate(_stacks(forward.push, call.inputs, j)):
                blocks[i][j] = stack
    return blocks


def _check_size(call: Linearization) -> None:
    """Refuse at once what could only end with the process being killed."""
    xs = [x for x in call.inputs if x is not None]
    rows = sum(np.size(y) for y in call.outputs if is_numeric(y))
    size = rows * sum(np.size(x) * dtype_of(x).itemsize for x in xs)
    if size <= _ALWAYS_FITS:
        return
    with forks.importing:  # The host's answer comes from a library that is loaded now.
        free = device_of(raw(xs[0])).free_memory()
    if _PEAK * size > free:
        raise MemoryError(
            f"this matrix of {rows:,} x {sum(map(np.size, xs)):,} derivatives needs "
            f"{size / 1e9:,.1f} GB, and {_PEAK} times that while it is built, but "
            f"{free / 1e9:,.1f} GB are free. npgrad.hvp, vjp and jvp multiply by it without "
            "forming it."
        )


def _try_forward(call: Linearization) -> Pushforward | None:
    """Forward mode, if it is the cheaper direction and every rule allows it."""
    columns = sum(np.size(x) for x in call.inputs if x is not None)
    rows = sum(np.size(y) for y, node in zip(call.outputs, call.sinks, strict=True) if node)
    # Recording the pullback costs about as much as three more columns.
    if columns + 3 >= rows or any(_is_complex(x) for x in call.inputs):
        return None
    session = context.capture
    refusal = session.refusal if session else None
    try:
        return Pushforward(call)
    except GradientWarning:
        raise
    except Exception:  # noqa: BLE001 - a user's rule may hand g to anything; reverse mode decides.
        if session:
            session.refusal = refusal
        return None


def _is_complex(x: Any) -> bool:
    return is_numeric(x) and dtype_of(x).kind == "c"


def _assemble(stack: Any, y: Any, x: Any, by_rows: bool) -> Any:
    shape = np.shape(raw(y)) + np.shape(raw(x))
    dtype = np.result_type(dtype_of(x), 1j if _is_complex(y) else 1.0)
    if stack is None:
        return beside(np.zeros(shape, dtype), x)[()]
    stack = stack if by_rows else beside(np.moveaxis(stack, 0, -1), x)
    block = stack.astype(dtype, order="C", copy=False).reshape(shape)
    return block if shape else block[()]


def matrix_of(call: Linearization) -> Any:
    """The Jacobian, as a matrix, of a finished call from one real array to one array."""
    _check_size(call)
    forward = _try_forward(call)
    [[stack]] = _by_columns(call, forward) if forward else _by_rows(call)
    [y], [x] = call.outputs, call.inputs
    return hand_back(_assemble(stack, y, x, not forward).reshape(-1, np.size(x)), call.form)


@permanent("_Jacobian")
class _Jacobian(Transformed):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._record(args, kwargs) as call:
            call.finish(call.result)
            if any(map(_is_complex, call.inputs)) and any(map(_is_complex, call.outputs)):
                raise NonDifferentiableError(
                    "a complex result has no single Jacobian in a complex input unless it is "
                    "holomorphic. Pass the real and imaginary parts as real arguments, or use jvp."
                )
            _check_size(call)
            forward = _try_forward(call)
            blocks = _by_columns(call, forward) if forward else _by_rows(call)

        def in_inputs(y: Any, row: list[Any]) -> Any:
            leaves = []
            for given, x, stack in zip(call.given, call.inputs, row, strict=True):
                if x is not None:
                    x = hand_back(_assemble(stack, y, x, not forward), form_of(given))
                leaves.append(x)
            return self._select(unflatten(call.tree, leaves))

        pairs = zip(call.outputs, blocks, strict=True)
        return unflatten(
            call.out_tree, [in_inputs(y, row) if is_numeric(y) else None for y, row in pairs]
        )


def jacobian(f: Callable[..., Any], argnums: Argnums = 0) -> Callable[..., Any]:
    """The function that computes the Jacobian of ``f``, with shape ``output + input``.

    It goes by rows or by columns, whichever are fewer. For nested results and arguments it gives
    the structure of the result, with the structure of the argument at each leaf.
    """
    return _Jacobian(f, argnums)


def hessian(f: Callable[..., Any], argnums: Argnums = 0) -> Callable[..., Any]:
    """The function that computes the Hessian of a real scalar function."""
    return _Jacobian(grad(f, argnums), argnums)
