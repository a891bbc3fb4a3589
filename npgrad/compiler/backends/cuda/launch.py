"""Runs a fused group on a GPU, without waiting for it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from npgrad.compiler.backends.cuda.source import BLOCK, NAME, REDUCTIONS, CudaSource
from npgrad.compiler.backends.strides import spread
from npgrad.compiler.ir.graph import Group, Step
from npgrad.device.registry import named


class CudaLauncher:
    """A group as a function from its inputs to its outputs."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._device: Any = named(group.members[0].device)
        self._arrays = [i for i, step in enumerate(group.inputs) if step.is_array]
        self._numbers = [(i, s.dtype.type) for i, s in enumerate(group.inputs) if not s.is_array]
        self._kernels: dict[Any, tuple[Any, CudaSource]] = {}  # By the strides of the inputs.

    def __call__(self, *inputs: Any) -> list[Any]:
        return self._device.call(self._launch, list(inputs))

    def _launch(self, arguments: list[Any]) -> list[Any]:
        key = tuple([arguments[i].strides for i in self._arrays])
        if key not in self._kernels:
            self._kernels[key] = self._compile(arguments)
        kernel, source = self._kernels[key]
        for i, kind in self._numbers:
            arguments[i] = kind(arguments[i])
        steps = self._group.outputs
        outputs = [self._device.empty(_stored_shape(step, source), step.dtype) for step in steps]
        kernel((-(-source.threads // BLOCK),), (BLOCK,), (*arguments, *outputs))
        for i, step in enumerate(steps):
            if source.parts > 1 and step.op in REDUCTIONS:
                axis = len(step.shape) if source.parts_last else 0
                outputs[i] = step.op.fn(outputs[i], axis=(axis,), keepdims=False)
        return outputs

    def _compile(self, inputs: Sequence[Any]) -> tuple[Any, CudaSource]:
        group, rank = self._group, len(self._group.shape)
        strides: Any = {group.inputs[i]: spread(inputs[i], rank) for i in self._arrays}
        dense = [math.prod(group.shape[axis + 1 :]) for axis in range(rank)]
        strides.update({step: dense for step in group.outputs if step.op not in REDUCTIONS})
        source = CudaSource(group, strides)
        return self._device.kernel(str(source), NAME), source


def _stored_shape(step: Step, source: CudaSource) -> tuple[int, ...]:
    """A reduction that threads share has one more axis, for their parts."""
    if source.parts == 1 or step.op not in REDUCTIONS:
        return step.shape
    return (*step.shape, source.parts) if source.parts_last else (source.parts, *step.shape)
