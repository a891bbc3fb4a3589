"""Many directions through a recorded call, in batches of a size that bounds the memory.

The directions are given by colours: each element has a number, and direction k moves the elements
that have number k. For a dense Jacobian, all elements have numbers of their own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from npgrad.autodiff.cotangents import Chunks, beside, conjugate, dtype_of
from npgrad.autodiff.forward import ForwardPass
from npgrad.batching.directions import Directions, by_directions, stack_of
from npgrad.core.attempts import attempted
from npgrad.core.values import raw
from npgrad.device.cpu import CPU
from npgrad.device.registry import device_of
from npgrad.transforms.context import context
from npgrad.transforms.forward_mode import Pushforward
from npgrad.transforms.leaves import is_complex, size_of, split
from npgrad.transforms.linearize import Linearization

MAX_ALIVE = 1 << 23  # Elements in the tangents of one batch.
MEAN_STEP = 1 << 16  # Elements that one operation computes, so that they stay in the cache.
MEAN_COMPILED_STEP = 1 << 19  # Fused code stores few results, so it takes larger batches.
Pass = Callable[..., list[Any]]


def by_columns(call: Linearization, colours: Any, count: int) -> list[Any] | None:
    """Return each output's derivatives along the directions, or ``None`` if they are zero.

    ``colours`` has one entry for each element of the inputs, in their order. The whole result is
    ``None`` if forward mode cannot take the call.
    """
    if any(map(is_complex, call.inputs)):
        return None
    return attempted(
        partial(_stacks, call, lambda: Pushforward(call).push, call.inputs, colours, count)
    )


def by_rows(call: Linearization, colours: Any, count: int) -> list[Any]:
    """Return, for each input, the derivatives of the sum of the outputs of each colour."""
    along = partial(_stacks, call, lambda: call.pull, call.outputs, colours, count)
    real = along()
    if not any(map(is_complex, call.outputs)):
        return [g if g is None else conjugate(g) for g in real]
    pairs = zip(real, along(-1j), strict=True)
    return [a if b is None else a + b * 1j for a, b in pairs]


def _stacks(
    call: Linearization,
    make: Callable[[], Pass],
    leaves: Sequence[Any],
    colours: Any,
    count: int,
    unit: complex = 1,
) -> list[Any]:
    parts = split(colours, leaves)
    if unit != 1:
        parts = [part if is_complex(x) else None for part, x in zip(parts, leaves, strict=True)]
    trace = context.trace
    is_traced = trace is not None and trace.active
    on_host = all(device_of(raw(x)) is CPU for x in (*call.inputs, *call.outputs))
    chunks = _chunks(call, count, MEAN_STEP if on_host and not is_traced else MEAN_COMPILED_STEP)

    def new_pass() -> Pass:
        return partial(_run, BatchedPass(make()), leaves, parts, unit)

    def unrolled() -> list[Any]:
        return chunks.joined(new_pass())

    if trace and is_traced and on_host and len(chunks) > 1 and not context.transforms:
        return trace.map_directions(new_pass, chunks, unrolled)
    return unrolled()


def _chunks(call: Linearization, count: int, mean_step: int) -> Chunks:
    step, alive = ForwardPass(call.sinks).footprint()
    alive += sum(map(size_of, call.inputs))
    largest = max(min(int(mean_step / max(step, 1)), MAX_ALIVE // max(alive, 1)), 1)
    return Chunks(count, -(-count // -(-count // largest)))  # Evenly, so that few are left over.


def _run(
    sweep: Pass, leaves: Sequence[Any], colours: Sequence[Any], unit: complex, numbers: Any
) -> list[Any]:
    seeds: list[Any] = []
    for x, part in zip(leaves, colours, strict=True):
        if part is None:
            seeds.append(None)
            continue
        seed = (numbers.reshape(-1, *[1] * part.ndim) == part).astype(dtype_of(x))
        seeds.append(Directions(beside(seed if unit == 1 else seed * unit, x)))
    return list(map(stack_of, sweep(seeds, len(numbers))))


class BatchedPass:
    """Runs a pass on a batch of directions at once, or if that fails, once for each direction."""

    def __init__(self, sweep: Pass) -> None:
        # For a backward pass, ``sparse`` says that the zeros of a seed are unused elements.
        self._sweep, self._takes_batches = partial(sweep, sparse=True), True

    def __call__(self, seeds: Sequence[Any], count: int) -> list[Any]:
        if self._takes_batches and count > 1:
            results = attempted(partial(self._sweep, seeds))
            if results and all(g is None or type(g) is Directions for g in results):
                return results
            self._takes_batches = False
        return by_directions(self._sweep, seeds, count)
