"""Tells a fault in generated code from an error that the function itself would raise."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from npgrad.compiler.ir.graph import GUARDS, Step
from npgrad.core.values import duplicate
from npgrad.device.registry import named
from npgrad.errors import warn


class CompilerFault(RuntimeError):
    """Generated code could not be compiled or run, although the operations themselves can."""

    def __init__(self, cause: Exception) -> None:
        super().__init__(
            f"npgrad's generated code failed with {type(cause).__name__}: {cause}. This is a "
            "fault in npgrad or in its installation, and not in your function"
        )


def warn_of(fault: CompilerFault) -> None:
    """Say that work goes on without the generated code."""
    warn(f"{fault}. It runs uncompiled.", RuntimeWarning)


def raises_uncompiled(inputs: Sequence[Step], steps: Sequence[Step], data: Sequence[Any]) -> bool:
    """Whether the steps, run one by one in NumPy, fail a guard or raise on this data."""
    values = dict(zip(inputs, data, strict=True))
    last_reader = {parent: step for step in steps for parent in step.parents}
    for step in steps:
        if step.op is None:
            values[step] = step.value
            continue
        operands = [values[parent] for parent in step.parents]
        if step.op.mutates:
            operands[0] = duplicate(operands[0], "C" if 0 in operands[0].strides else "K")
        devices = [p.device for p in step.parents if p.device != "cpu" and step.op not in GUARDS]
        try:
            with np.errstate(all="ignore"):
                values[step] = named([*devices, "cpu"][0]).run(step.op, operands, step.options)
        except Exception:  # noqa: BLE001 - whatever it is, the function will meet it too.
            return True
        for parent in step.parents:
            if last_reader[parent] is step:
                values.pop(parent, None)
    return False
