"""Cache blocking: runs several loop nests block by block along a shared axis, and on threads.

What one loop nest writes for the next then stays in the cache, and needs only one block of memory.
The axis is cut into *slices*, consecutive slices form a *block*, and consecutive blocks form a
*part*, which one thread runs. A reduction over that axis has a partial result for each part.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from npgrad.compiler.fusion.expressions import Affine, Load, Tensor
from npgrad.compiler.fusion.merging import Cluster, accesses_by_tensor, clustered
from npgrad.compiler.fusion.nests import Nest, Write, filling, start_of
from npgrad.compiler.native import pool

BLOCK_BYTES = 1 << 17  # The bytes that a block should touch: a fraction of the L2 cache.
WORK_PER_PART = 150_000  # The least ``Nest.work`` that repays handing a part to a thread.
MIN_SHARED = 2048  # Elements. A smaller tensor stays in the cache anyway.
_MAX_BLOCK_BYTES = 1 << 22
_MAX_PARTIAL_BYTES = 1 << 17  # The largest total that all blocks may accumulate into.
_MIN_RUN = 64  # The fewest consecutive elements along the vectorised axis.
_MAX_NESTS, _MAX_SPLITS = 64, 6
_PARTS_PER_THREAD = 4  # With several parts each, a thread that starts late just takes fewer.

Axes = dict[Nest, int]  # The axis along which each loop nest is split.


@dataclass
class Stage:
    """Loop nests that run together, one block at a time.

    Attributes
    ----------
    extent
        The number of slices. A loop nest with a longer axis has several iterations in each slice.
    block
        The number of slices in a block.
    slabs
        The tensors in which the slices access disjoint regions, with the stride between regions.
    partial
        The tensors that several blocks accumulate into, with the writes that do so.
    setup
        The loop nests that run at the start of each part.
    copies
        For each tensor of partial results, the stride between the copies of the parts.
    """

    nests: list[Nest]
    axes: Axes = field(default_factory=dict)
    extent: int = 1
    block: int = 1
    parts: int = 1
    slabs: dict[Tensor, int] = field(default_factory=dict)
    partial: dict[Tensor, Write] = field(default_factory=dict)
    setup: list[Nest] = field(default_factory=list)
    copies: dict[Tensor, int] = field(default_factory=dict)


class _Split(NamedTuple):
    stage: Stage
    # The estimated cost, from idle threads and from memory that is touched repeatedly.
    cost: float


def _slab(load: Load, nest: Nest, axis: int, extent: int) -> int | None:
    """Return the stride between the regions that the slices access, or ``None`` if they overlap."""
    factor, strides = nest.shape[axis] // extent, load.at.strides
    step = strides[axis] * factor
    if step <= 0 or load.picks or load.at.offset < 0 or load.at.offset // step % extent:
        return None
    low = high = load.at.offset % step
    for i, stride in enumerate(strides):
        if abs(stride) < step:
            reach = stride * ((factor if i == axis else nest.shape[i]) - 1)
            low, high = low + min(reach, 0), high + max(reach, 0)
        elif i != axis and stride % (step * extent):
            return None
    return step if low >= 0 and high < step else None


def _split(axes: Axes) -> _Split | None:
    """Plan a stage that splits loop nests along these axes, or return ``None`` if impossible."""
    lengths = [nest.shape[axis] for nest, axis in axes.items()]
    stage, work = Stage(list(axes), axes, extent := min(lengths)), sum(nest.work for nest in axes)
    if any(n % extent for n in lengths):
        return None
    sliced = repeated = scattered = 0.0
    least = 1
    for tensor, uses in accesses_by_tensor(stage.nests).items():
        steps = {_slab(access.load, nest, axes[nest], extent) for nest, access in uses}
        writes = [
            x
            for nest in {nest for nest, _ in uses}
            for x in nest.writes
            if x.target and x.target.tensor is tensor
        ]
        nest, (load, _) = uses[0]
        moves = load.at.strides[axes[nest]]
        if len(steps) == 1 and (step := steps.pop()):
            stage.slabs[tensor] = step
        elif writes and any(other is not nest for other, _ in uses):
            return None
        elif any(
            x.target and (x.target.picks or not x.target.at.strides[axes[nest]]) for x in writes
        ):
            if len(uses) > 1 or tensor.nbytes > (work / 2 if load.picks else _MAX_PARTIAL_BYTES):
                return None
            stage.partial[tensor] = writes[0]
        touched = math.prod([n for n, s in zip(nest.shape, load.at.strides, strict=True) if s])
        touched = min(touched, tensor.size) * tensor.dtype.itemsize
        if load.picks:
            scattered += tensor.nbytes * bool(writes)
        elif not moves:
            repeated += touched * (1 + bool(writes))
        else:
            sliced += touched / extent
            run = abs(moves) * nest.shape[axes[nest]] // extent
            least = max(least, math.ceil(_MIN_RUN / run) if touched >= MIN_SHARED else 1)
    if len(axes) > 1 and (extent < max(pool.CORES, 4) or least * sliced > _MAX_BLOCK_BYTES):
        return None
    partial = sum(tensor.size for tensor in stage.partial)
    most = pool.CORES * (_PARTS_PER_THREAD if partial + repeated < BLOCK_BYTES else 1)
    parts = (
        min(most, work // (WORK_PER_PART + 4 * partial), extent // least) if pool.CORES > 1 else 1
    )
    parts = max(int(parts), 1)
    parts -= parts % pool.CORES if parts > pool.CORES else 0
    cached = max(BLOCK_BYTES, repeated) / max(sliced, 1)
    is_one_pass = len(axes) == 1 and stage.nests[0].kind != "product" and not partial
    stage.block = _block_size(extent, parts, extent if is_one_pass else max(cached, least))
    blocks = math.ceil(extent / stage.block)
    stage.parts = min(parts, blocks)
    idle = work * (1 / min(stage.parts, pool.CORES))
    return _Split(
        stage, idle + repeated * blocks / 8 + scattered + work * min(least / stage.block, 1) / 4
    )


def _block_size(extent: int, parts: int, most: float) -> int:
    """Choose a block size near ``most`` that makes the parts about equal.

    Multiples of the tile and vector sizes are preferred.
    """
    size = math.ceil(extent / (parts * math.ceil(extent / parts / most)))
    unit = 32 if size >= 256 else 8 if size >= 8 else 1
    sizes = [n for n in range(size // unit * unit, size // 2, -unit) if extent % n == 0]
    even = (
        n for n in sizes if extent // n % parts == 0 or extent // n >= 8 * min(parts, pool.CORES)
    )
    return min(next(even, -(-size // unit) * unit), extent)


def _splits_of(nest: Nest) -> list[Axes]:
    count = 0 if nest.kind == "ordered" else len(nest.shape) - (nest.kind == "scan")
    return [{nest: axis} for axis in range(count)]


def _join(
    parts: list[Cluster[list[Axes]]], a: Nest, b: Nest, shared: Tensor | None
) -> list[Axes] | None:
    if sum(len(part.nests) for part in parts) > _MAX_NESTS:
        return None
    splits = parts[0].state
    for part in parts[1:]:
        found = [x for x in (_split(p | q) for p in splits for q in part.state) if x]
        if part is parts[-1]:
            found = [x for x in found if shared in x.stage.slabs]
        splits = [x.stage.axes for x in sorted(found, key=lambda x: x.cost)[:_MAX_SPLITS]]
    return splits or None


def stages(nests: Sequence[Nest], merges: bool) -> Iterator[Stage]:
    """Group loop nests into stages, and yield those in execution order."""

    def is_promising(a: Nest, b: Nest, tensor: Tensor | None) -> bool:
        return (
            tensor is not None and tensor.size >= MIN_SHARED and min(a.work, b.work) >= MIN_SHARED
        )

    if merges:
        groups = [(c.nests, c.state) for c in clustered(nests, _splits_of, is_promising, _join)]
    else:
        groups = [([nest], None) for nest in nests]  # type: ignore[misc]
    for members, splits in groups:
        found = []
        if len(members) > 1 or (members[0].shape and members[0].work >= WORK_PER_PART):
            found = [x for x in map(_split, splits or _splits_of(members[0])) if x]
        stage = min(found, key=lambda x: x.cost).stage if found else None
        if stage is None or stage.block == stage.extent:
            yield from (each for nest in members for each in _whole(nest))
        else:
            yield from _with_partial_results(stage)


def _whole(nest: Nest) -> Iterator[Stage]:
    """Yield the stages that run a loop nest without splitting it.

    The target of a scatter is initialised first, since a kernel can only initialise an accumulation
    whose addresses it knows in advance.
    """
    scatters = [x for x in nest.writes if x.is_fresh and x.target and x.target.picks]
    for write in scatters:
        assert write.target is not None
        tensor = write.target.tensor
        yield from stages([filling(tensor, tensor.size, start_of(write.op, tensor, True))], False)
    yield Stage([_retargeted(nest, {x: x._replace(is_fresh=False) for x in scatters})])


def _retargeted(nest: Nest, changes: dict[Write, Write]) -> Nest:
    if not any(write in changes for write in nest.writes if changes):
        return nest
    return Nest(nest.shape, tuple([changes.get(x, x) for x in nest.writes]), nest.kind, nest.epoch)


def _with_partial_results(stage: Stage) -> Iterator[Stage]:
    """Yield a stage with the setup of its partial results, then the stages that combine them."""
    changes, finishing = {}, []
    for tensor, write in stage.partial.items():
        assert write.target is not None
        size, own = tensor.size, tensor
        if stage.parts > 1:
            step = size + -size % 16 + 16  # No two parts share a cache line.
            own = Tensor(tensor.dtype, step * stage.parts)
            stage.copies[own] = step
            shape, rank = (stage.parts, size)[: 1 + (size > 1)], 1 + (size > 1)
            terms, total = (
                Load(own, Affine(0, (step, 1)[:rank])),
                Load(tensor, Affine(0, (0, 1)[:rank])),
            )
            finishing.append(Nest(shape, (Write(write.op, total, terms, write.is_fresh),)))
        if stage.parts > 1 or write.is_fresh:
            stage.setup.append(filling(own, size, start_of(write.op, tensor, own is tensor)))
        changes[write] = Write(write.op, write.target._replace(tensor=own), write.value)
    stage.axes = {_retargeted(nest, changes): axis for nest, axis in stage.axes.items()}
    stage.nests = list(stage.axes)
    yield stage
    yield from stages(finishing, False)
