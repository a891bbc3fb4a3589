"""Guards on a GPU's values become one flag, which the host reads after the last launch.

What follows a failed guard then computes nonsense, but harmlessly: the GPU wraps indices around,
and nothing that was given is changed.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.compiler.ir.graph import Step, expect_value
from npgrad.core.registry import handlers
from npgrad.core.values import on_host
from npgrad.vjp_rules import basics, reductions


def defer_guards(
    steps: list[Step], outputs: list[Step], written: dict[int, Step]
) -> tuple[list[Step], list[Step], bool]:
    """New steps and outputs, and whether the flag was added as the last output.

    ``written`` has, for each output that overwrites an input, that input. Unless the flag is set,
    such an output is the input itself, if it is on the flag's device.
    """
    on_gpu = [s for s in steps if s.op is expect_value and s.parents[0].device != "cpu"]
    # A user's primitive must not see what it would not have seen uncompiled.
    if not on_gpu or any(step.op is not None and step.op.opaque for step in steps):
        return steps, outputs, False
    device = on_gpu[0].parents[0].device
    guards = [s for s in on_gpu if s.parents[0].device == device]
    guards = [s for s in guards if s.parents[0].dtype.kind in "biu"]  # Floats compare by bits.
    if not guards:
        return steps, outputs, False
    deferred = set(guards)
    steps = [step for step in steps if step not in deferred]

    def add(like: Step, op: Any, *parents: Step, **options: Any) -> Step:
        steps.append(like.derive(op, parents, options))
        return steps[-1]

    flag = None
    for guard in guards:
        holds, expected = guard.parents[0], guard.options["value"]
        if holds.shape or holds.dtype != bool or not on_host(expected):
            steps.append(Step.constant(expected))
            holds = add(holds, handlers[np.equal], holds, steps[-1])
            holds.dtype = np.dtype(bool)
        if holds.shape:
            axis = tuple(range(len(holds.shape)))
            holds = add(holds, reductions.every, holds, axis=axis, keepdims=False)
            holds.shape = holds.strides = ()
        flag = holds if flag is None else add(flag, handlers[np.logical_and], flag, holds)
    assert flag is not None
    outputs = [
        add(y, basics.select, flag, y, written[i]) if i in written and y.device == device else y
        for i, y in enumerate(outputs)
    ]
    return steps, [*outputs, flag], True
