"""Templates: loop nests that are not tied to particular memory. Equal ones share machine code."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from npgrad.compiler.fusion.expressions import Affine, Load, Tensor, affines_in
from npgrad.compiler.fusion.nests import Argument, Emitter, Nest, Write
from npgrad.compiler.native.builder import Builder, Operand
from npgrad.compiler.native.program import Buffer


class Template(NamedTuple):
    """A loop nest whose tensors are ``Argument`` placeholders, with contiguous axes collapsed.

    Attributes
    ----------
    shape
        The extents. A negative entry ``-n`` means ``n`` times a length that is given at run time.
    axis
        The axis that is split into blocks, if any.
    factor
        The number of iterations along ``axis`` in each slice of a block.
    """

    shape: tuple[int, ...]
    writes: tuple[Write, ...]
    kind: str
    arguments: tuple[Argument, ...]
    axis: int | None = None
    factor: int = 1


class Instance(NamedTuple):
    template: Template
    varying: list[int]  # The capacity behind each negative entry of the shape.
    places: list[tuple[Tensor, int]]  # For each argument, the element at which it starts.


def tensors_in_registers(nests: Iterable[Nest]) -> set[Tensor]:
    """Return the temporaries that one loop nest stores and reads back, and no other accesses."""
    counts, excluded = Counter[Tensor](), set()
    for nest in nests:
        counts.update({access.load.tensor for access in nest.accesses})
        stored = set()
        for load, op in nest.accesses:
            if op == "store" and not load.picks:
                stored.add(load)
            elif op != "load" or load not in stored:
                excluded.add(load.tensor)
    return {x for x, count in counts.items() if count == 1 and x.is_temporary and x not in excluded}


def _collapsed(
    nest: Nest, writes: Sequence[Write], leading: Collection[int | None]
) -> list[list[int]]:
    """Group the axes into runs that can collapse into one loop, slowest first.

    A ``leading`` axis always starts a new run.
    """
    rank = len(nest.shape)
    if rank < 2:
        return [[0]][:rank]
    parts = [x for write in writes for x in (write.value, write.target) if x is not None]
    strides = {at.strides for part in parts for at in affines_in(part)}
    order = list(range(rank))
    if nest.kind == "plain":
        order.sort(key=lambda i: -max((abs(each[i]) for each in strides), default=0))
    runs = [order[:1]]
    for i in order[1:]:
        outer, is_free = (
            runs[-1][-1],
            i not in leading and not (nest.kind == "scan" and i == rank - 1),
        )
        if is_free and all(each[outer] == each[i] * nest.shape[i] for each in strides):
            runs[-1].append(i)
        else:
            runs.append([i])
    return runs


def instance(
    nest: Nest,
    in_registers: Collection[Tensor],
    locate: Callable[[Load], Affine | None] = lambda load: None,
    axis: int | None = None,
    extent: int = 1,
    capacities: Collection[int] = (),
) -> Instance:
    """Separate a loop nest into its template and the memory that it accesses.

    For a tensor of which only one block is kept, ``locate`` gives a load's addresses within that
    block.
    """
    arguments: dict[Tensor, tuple[Argument, int]] = {}
    places: list[tuple[Tensor, int]] = []

    def place(load: Load) -> Load:
        tensor, local = load.tensor, locate(load)
        at = local or load.at
        if tensor not in arguments:
            number = -1 - len(arguments) if tensor in in_registers else len(places)
            arguments[tensor] = Argument(number, tensor.dtype, local is not None), at.offset
            places.extend([(tensor, at.offset)] * (number >= 0))
        argument, start = arguments[tensor]
        if argument.number < 0:  # A tensor in registers has no layout to stop axes from collapsing.
            return Load(argument, Affine(at.offset - start, (0,) * len(at.strides)))
        return Load(argument, Affine(at.offset - start, at.strides), load.picks)

    writes = [write.rewritten(lambda at: at, place) for write in nest.writes]
    leading = [axis, *(i for i, n in enumerate(nest.shape) if n in capacities)]
    runs, factor = _collapsed(nest, writes, leading), 1
    lengths = [math.prod([nest.shape[i] for i in run]) for run in runs]
    if len(nest.shape) > 1:
        inner = [run[-1] for run in runs]
        writes = [
            x.rewritten(lambda at: Affine(at.offset, tuple([at.strides[i] for i in inner])))
            for x in writes
        ]
    if axis is not None:
        axis = next(i for i, run in enumerate(runs) if run[0] == axis)
        factor = lengths[axis] // extent
    varying = []
    for i, run in enumerate(runs if capacities else ()):
        if i != axis and (n := nest.shape[run[0]]) in capacities:
            lengths[i] //= -n
            varying.append(n)
    given = tuple([argument for argument, _ in arguments.values() if argument.number >= 0])
    return Instance(
        Template(tuple(lengths), tuple(writes), nest.kind, given, axis, factor), varying, places
    )


def write_kernel(
    b: Builder, template: Template, lengths: Sequence[Operand], start: Operand = 0
) -> list[Buffer]:
    """Emit a template as a kernel, for the slices from ``start`` on.

    Return its argument buffers.
    """
    buffers = [Buffer(argument.dtype, None, "input") for argument in template.arguments]
    writes = template.writes
    fresh = [buffers[x.target.tensor.number] for x in writes if x.target and x.is_fresh]
    if not lengths:  # A reduction of a single term is a plain store.
        writes = tuple([x._replace(op="store") if x.is_fresh else x for x in writes])
    with b.kernel(lengths, template.kind == "ordered", fresh) as local:
        indices = list(local)
        if (axis := template.axis) is not None:
            indices[axis] = b.op("add", local[axis], b.op("mul", start, template.factor))
        emitter = Emitter(b, buffers, indices, local)
        for write in writes:
            emitter.write(write)
    return buffers
