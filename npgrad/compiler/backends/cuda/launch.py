"""Runs a fused group on a GPU, without waiting for it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from npgrad.compiler.backends.cuda.source import BLOCK, NAME, CudaSource
from npgrad.compiler.backends.strides import spread
from npgrad.compiler.ir.graph import Var
from npgrad.compiler.ir.schedule import Group
from npgrad.device.cuda import Cuda
from npgrad.device.registry import named


class CudaLauncher:
    """A group as a function from its inputs to its outputs."""

    def __init__(self, group: Group) -> None:
        self._group = group
        device = named(group.device)
        assert isinstance(device, Cuda)
        self._device = device
        self._arrays = [i for i, var in enumerate(group.inputs) if var.is_array]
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
        results = self._group.outputs
        partial = self._group.reductions if source.parts > 1 else {}
        outputs = [
            self._device.empty(_with_parts(y.shape, source) if y in partial else y.shape, y.dtype)
            for y in results
        ]
        kernel((-(-source.threads // BLOCK),), (BLOCK,), (*arguments, *outputs))
        for i, var in enumerate(results):
            if var in partial:
                axis = len(var.shape) if source.parts_last else 0
                outputs[i] = partial[var].op.fn(outputs[i], axis=(axis,), keepdims=False)
        return outputs

    def _compile(self, inputs: Sequence[Any]) -> tuple[Any, CudaSource]:
        group, rank = self._group, len(self._group.space)
        strides: dict[Var, Sequence[int]] = {
            group.inputs[i]: spread(inputs[i], rank) for i in self._arrays
        }
        dense = [math.prod(group.space[axis + 1 :]) for axis in range(rank)]
        strides.update({var: dense for var in group.outputs if var not in group.reductions})
        source = CudaSource(group, strides)
        return self._device.kernel(str(source), NAME), source


def _with_parts(shape: tuple[int, ...], source: CudaSource) -> tuple[int, ...]:
    """A reduction that threads share has one more axis, for their parts."""
    return (*shape, source.parts) if source.parts_last else (source.parts, *shape)
