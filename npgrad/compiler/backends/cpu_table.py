"""Builds the table that ``dispatcher.py`` runs: the kernels, and the addresses of their data."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from npgrad.compiler.backends import arena, cpu_kernels, dispatcher
from npgrad.compiler.backends.cpu_kernels import Signature
from npgrad.compiler.fusion import blocks
from npgrad.compiler.fusion.blocks import Stage
from npgrad.compiler.fusion.expressions import Affine, Load, Tensor
from npgrad.compiler.fusion.nests import Nest
from npgrad.compiler.fusion.templates import instance, tensors_in_registers
from npgrad.compiler.native import pool

MAX_KERNELS = 250
_MIN_UNLOCKED_WORK = 100_000


class TooManyKernels(Exception):
    """There are so many different loop nests that compiling them all would take too long."""


class Table:
    """The dispatcher's table for some loop nests, and the memory that they need.

    Parameters
    ----------
    objects
        The tensors that each call passes.
    capacities
        The capacities of the lengths that vary.
    is_generic
        Whether extents are passed as arguments, so that loop nests which differ only in their
        extents share a kernel.
    """

    def __init__(
        self,
        nests: Sequence[Nest],
        objects: Sequence[Tensor],
        capacities: Sequence[int],
        is_generic: bool,
    ) -> None:
        stages = list(blocks.stages(nests, merges=not is_generic))
        self.is_shared, self._is_generic = any(x.parts > 1 for x in stages), is_generic
        self.is_long = (
            not is_generic and sum(x.work for x in nests) >= _MIN_UNLOCKED_WORK or self.is_shared
        )
        self.threads = pool.shared().threads if self.is_shared else 1
        self._in_registers = tensors_in_registers(
            x for each in stages for x in each.setup + each.nests
        )
        self._bases = {tensor: dispatcher.FIRST_OBJECT + i for i, tensor in enumerate(objects)}
        # The bases of the lengths follow those of the objects, and then come the constants.
        first = dispatcher.FIRST_OBJECT + len(objects)
        self.lengths = {n: first + i for i, n in enumerate(capacities)}
        self.constants: list[Any] = []
        self._first_constant = first + len(capacities)
        self._place(stages)
        # For each kernel, the positions in the table that hold its address.
        self._signatures: dict[Signature, list[int]] = {}
        self.words: list[int] = []
        start = None
        for stage in stages:
            if stage.axes or start is None:
                start = len(self.words)
                self.words += [0, stage.parts, self.word_for(stage.extent), stage.block, 0]
            for nest in stage.setup:
                self._add_row(nest, stage)
            if stage.setup:
                self.words[start + 4] = len(self.words) - start - dispatcher.STAGE_HEADER
            for nest in stage.nests:
                self._add_row(nest, stage)
            self.words[start] = len(self.words) - start
            start = None if stage.axes else start
        self.kernels = cpu_kernels.compiled(list(self._signatures))
        for kernel, positions in zip(self.kernels, self._signatures.values(), strict=True):
            for position in positions:
                self.words[position] = kernel.address

    def word_for(self, length: int) -> int:
        return -self.lengths[length] if length in self.lengths else length

    def _temporaries(self, nests: Sequence[Nest]) -> list[Tensor]:
        tensors = dict.fromkeys([access.load.tensor for nest in nests for access in nest.accesses])
        return [x for x in tensors if x.is_temporary and x not in self._in_registers]

    def _place(self, stages: Sequence[Stage]) -> None:
        """Assign each temporary its place in the arena.

        A tensor that only one stage accesses, slice by slice, needs just one block for each thread.
        """
        uses: list[list[Any]] = [self._temporaries(stage.setup + stage.nests) for stage in stages]
        counts: defaultdict[Tensor, int] = defaultdict(int)
        for tensor in (x for each in uses for x in each):
            counts[tensor] += 1
        sizes: dict[Any, int] = {tensor: tensor.nbytes for tensor in counts}
        # For each such tensor: its stage, its offset, and the stride between the threads' copies.
        self._local: dict[Tensor, tuple[int, int, int]] = {}
        for i, stage in enumerate(stages):
            local = {
                x: x.nbytes // stage.extent * stage.block for x in stage.slabs if counts[x] == 1
            }
            if local:
                steps = [
                    [x for x in self._temporaries([nest]) if x in local] for nest in stage.nests
                ]
                offsets, size = arena.place(steps, local)
                self._local |= {x: (i, offset, size) for x, offset in offsets.items()}
                uses[i] = [i, *(x for x in uses[i] if x not in local)]
                sizes[i] = size * (self.threads if stage.parts > 1 else 1)
        self._offsets, self.size = arena.place(uses, sizes)

    def _add_row(self, nest: Nest, stage: Stage) -> None:
        def locate(load: Load) -> Affine | None:
            if load.tensor not in self._local:
                return None
            whole, block = (stage.slabs[load.tensor] * n for n in (stage.extent, stage.block))
            outer, inner = divmod(load.at.offset, whole)
            strides = [n // whole * block if abs(n) >= whole else n for n in load.at.strides]
            return Affine(outer * block + inner, tuple(strides))

        template, varying, places = instance(
            nest, self._in_registers, locate, stage.axes.get(nest), stage.extent, self.lengths
        )
        row: list[int] = []
        steps = []
        for tensor, element in places:
            base, offset, for_each_thread = self._address(tensor)
            row += base, offset + element * tensor.dtype.itemsize
            steps.append(
                (
                    stage.copies.get(tensor, 0) * tensor.dtype.itemsize,
                    for_each_thread * (stage.parts > 1),
                )
            )
        row += [word for n in varying for word in (self.lengths[n], 0)]
        if self._is_generic and template.axis is None and not varying:
            row += [word for n in template.shape for word in (dispatcher.ZERO, n)]
            template = template._replace(shape=(-1,) * len(template.shape))
        is_even = (
            template.axis is not None
            and stage.extent % stage.block == 0
            and stage.extent not in self.lengths
        )
        signature = Signature(template, tuple(steps), stage.block if is_even else None)
        self._signatures.setdefault(signature, []).append(len(self.words))
        self.words += 0, 2 + len(row), *row
        if len(self._signatures) > MAX_KERNELS:
            raise TooManyKernels

    def _address(self, tensor: Tensor) -> tuple[int, int, int]:
        """Return a tensor's base, its offset from that base, and the stride between threads."""
        if tensor in self._local:
            stage, offset, step = self._local[tensor]
            return dispatcher.ARENA, self._offsets[stage] + offset, step
        if tensor.is_temporary:
            return dispatcher.ARENA, self._offsets[tensor], 0
        if tensor not in self._bases:
            self._bases[tensor] = self._first_constant + len(self.constants)
            self.constants.append(tensor.contents)
        return self._bases[tensor], 0, 0
