"""The CUDA back end, which runs a group of equations as asynchronous kernel launches."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from npgrad.compiler.fusion.arrays import load_of
from npgrad.compiler.fusion.expressions import Shape, Tensor, order_of
from npgrad.compiler.fusion.lowering import lower
from npgrad.compiler.fusion.merging import merge_nests
from npgrad.compiler.fusion.periods import find_periods
from npgrad.compiler.fusion.templates import Template, instance, tensors_in_registers, write_kernel
from npgrad.compiler.ir.graph import Var
from npgrad.compiler.ir.schedule import Group
from npgrad.compiler.native.builder import Builder
from npgrad.compiler.native.cuda_source import BLOCK, NAME, CudaSource
from npgrad.device.cuda import Cuda
from npgrad.device.registry import named

_METHODS = {"add_to": "sum", "max_to": "max", "min_to": "min"}


class _Source(NamedTuple):
    text: str
    threads: int
    parts: int
    parts_last: bool
    totals: dict[int, str]  # The accumulation for each argument that takes partial results.


@lru_cache(maxsize=1024)
def _source(template: Template, by_value: tuple[bool, ...]) -> _Source:
    b = Builder(wraps=True)
    buffers = write_kernel(b, template, template.shape)
    numbers = [x for x, is_number in zip(buffers, by_value, strict=True) if is_number]
    source = CudaSource(b.entry.instructions, buffers, numbers)
    totals = {buffers.index(x): op for x, op in source.totals.items() if source.parts > 1}
    return _Source(str(source), source.threads, source.parts, source.parts_last, totals)


class _Launch(NamedTuple):
    kernel: Any
    source: _Source
    places: list[tuple[Tensor, np.int64]]
    freed: list[Tensor]


class _Code:
    """The kernel launches of a group, for inputs with particular strides."""

    def __init__(
        self, group: Group, strides: dict[Var, Shape], donated: Collection[Var], device: Cuda
    ) -> None:
        periods = find_periods([equation.op.name for equation in group.members])
        lowered = lower(group, strides, donated, periods.starts, fuses=True)
        nests = merge_nests(lowered.nests, one_reduction=True)
        self._device, self._inputs, self._outputs = device, lowered.inputs, lowered.outputs
        tensors = {access.load.tensor for nest in nests for access in nest.accesses}
        # Numbers on the host are passed by value with each launch.
        self._constants = {x: x.contents for x in tensors if x.contents is not None}
        self._numbers = {x for x, data in self._constants.items() if type(data) is np.ndarray}
        pairs = zip(strides, lowered.inputs, strict=True)
        self._numbers |= {tensor for var, tensor in pairs if not var.is_array}
        in_registers = tensors_in_registers(nests)
        last = {access.load.tensor: nest for nest in nests for access in nest.accesses}
        self._launches = []
        for nest in nests:
            template, _, places = instance(nest, in_registers)
            if places:
                source = _source(template, tuple([x in self._numbers for x, _ in places]))
                freed = [x for x, _ in places if x.is_temporary and last[x] is nest]
                offsets = [(x, np.int64(start)) for x, start in places]
                self._launches.append(
                    _Launch(device.kernel(source.text, NAME), source, offsets, freed)
                )

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        memory, empty = (
            self._constants | dict(zip(self._inputs, inputs, strict=True)),
            self._device.empty,
        )
        for kernel, source, places, freed in self._launches:
            arguments: list[Any] = []
            for i, (tensor, offset) in enumerate(places):
                if i in source.totals:
                    shape = (
                        (tensor.size, source.parts)
                        if source.parts_last
                        else (source.parts, tensor.size)
                    )
                    memory[tensor] = empty(shape, tensor.dtype)
                elif tensor not in memory:
                    memory[tensor] = empty((tensor.size,), tensor.dtype)
                data = memory[tensor]
                arguments += (
                    [tensor.dtype.type(data)] if tensor in self._numbers else [data, offset]
                )
            kernel((-(-source.threads // BLOCK),), (BLOCK,), tuple(arguments))
            for i, op in source.totals.items():
                tensor = places[i][0]
                memory[tensor] = getattr(memory[tensor], _METHODS[op])(axis=int(source.parts_last))
            for tensor in freed:
                del memory[tensor]
        results = []
        for a in self._outputs:
            data, order = memory[load_of(a).tensor], order_of(load_of(a).at)
            if load_of(a).tensor not in self._inputs:
                data = data.reshape([a.shape[axis] for axis in order]).transpose(
                    np.argsort(order).tolist()
                )
            results.append(data)
        return results


class CudaGroup:
    """A callable that maps the non-constant inputs of a group to its outputs, on a GPU.

    It may overwrite the ``donated`` inputs.
    """

    def __init__(self, group: Group, donated: Collection[Var]) -> None:
        device = named(group.device)
        assert isinstance(device, Cuda)
        self._group, self._donated, self._device = group, donated, device
        self._inputs = [x for x in group.inputs if x.value is None]
        self._layouts: dict[tuple[Shape, ...], _Code] = {}

    def __call__(self, *inputs: Any) -> list[Any]:
        return self._device.call(self._launch, inputs)

    def _launch(self, inputs: Sequence[Any]) -> list[Any]:
        key = tuple([getattr(x, "strides", ()) for x in inputs])
        if key not in self._layouts:
            strides = dict(zip(self._inputs, key, strict=True))
            self._layouts[key] = _Code(self._group, strides, self._donated, self._device)
        return self._layouts[key](inputs)
