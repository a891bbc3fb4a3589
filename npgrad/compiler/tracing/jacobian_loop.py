"""A Jacobian's rows or columns as one step, which runs a graph of its own for each of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from npgrad.compiler.ir.graph import Step
from npgrad.compiler.passes.simplify import simplify
from npgrad.compiler.runtime.faults import CompilerFault
from npgrad.compiler.runtime.python_emitter import Replays
from npgrad.core.tape import node_on, state
from npgrad.core.values import is_differentiated, raw, wrap
from npgrad.dispatch import Op

if TYPE_CHECKING:
    from npgrad.compiler.tracing.trace import Trace


def record_loop(
    trace: Trace,
    run: Callable[[Any], list[Any]],
    directions: Callable[[], Iterator[Any]],
    unrolled: Callable[[], list[Any]],
) -> list[Any]:
    """What ``unrolled`` gives, which stacks each result of ``run`` over the directions."""
    passes = state.careful_passes
    trace.active, state.trace = False, None
    try:
        stacks = unrolled()
    finally:
        trace.active, state.trace = True, trace
    if state.careful_passes != passes or any(map(is_differentiated, stacks)):
        return unrolled()  # The directions do not all take one way.

    first, start = next(directions()), len(trace.steps)
    seed = Step(None, (), {}, first)
    seed.level, seed.varies = trace, True
    results = [node_on(trace, y) for y in run(wrap(first, (seed,))) if y is not None]  # type: ignore[arg-type]
    # What does not depend on the direction stays outside the loop.
    inside: dict[Any, Step] = {seed: seed}
    free: dict[Step, Step] = {}
    recorded, trace.steps[start:] = trace.steps[start:], []
    body: list[Step] = []
    for step in recorded:
        if not any(parent in inside for parent in step.parents):
            trace.steps.append(step)
            continue
        for parent in step.parents:
            if parent not in inside and parent not in free:
                free[parent] = parent if parent.value is not None else parent.derive(None, (), {})
                body += [parent] * (parent.value is not None)
        parents = [inside.get(parent) or free[parent] for parent in step.parents]
        inside[step] = step.derive(step.op, parents, step.options)
        body.append(inside[step])
    if not trace.active or not all(result in inside for result in results):
        return unrolled()

    operands = [step for step in free if step.value is None]
    inputs = [seed, *(free[step] for step in operands)]
    try:
        replay = Replays(inputs, *simplify(body, [inside[y] for y in results]), compiles=True)
    except CompilerFault as fault:
        trace.fault = fault  # It is raised when the function has returned.
        return unrolled()

    def loop(*values: Any) -> tuple[Any, ...]:
        rows = [replay(direction, *values) for direction in directions()]
        return tuple(np.stack(stack) for stack in zip(*rows, strict=True))

    outs = [None if stack is None else wrap(raw(stack)) for stack in stacks]
    if operands:
        op = Op("for each direction", loop, multiple=True)
        trace.record(op, operands, list(operands), operands, {}, [y for y in outs if y is not None])
    return outs
