"""Loop fission: splits a kernel into several that run faster, or restricts its index range."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from npgrad.compiler.native.builder import difference
from npgrad.compiler.native.loop_order import steps_along, weight
from npgrad.compiler.native.program import (
    ACCUMULATES,
    LOADS,
    WRITES,
    Instruction,
    Kernel,
    Level,
    needed_for,
)

NEAR = 32  # Addresses that are closer than this may lie in one vector.
# The most vector instructions that are worth repeating so that a matrix product can be tiled.
_LIGHT = 6


@dataclass(frozen=True, eq=False)
class Loops:
    """A kernel with its extents."""

    kernel: Kernel
    extents: Sequence[Instruction]


def constant(value: bool | int | float) -> Instruction:
    kind = "b" if type(value) is bool else "i" if type(value) is int else "f"
    return Instruction("constant", kind, (), value, Level.RUN)  # type: ignore[arg-type]


def substituted(
    body: Sequence[Instruction], changes: Mapping[Instruction, Instruction]
) -> list[Instruction]:
    """Return a copy of a kernel's body with the replacements in ``changes``."""
    copies = dict(changes)
    for x in body:
        source = changes.get(x, x)
        args = tuple([copies.get(arg, arg) for arg in source.args])
        copies[x] = Instruction(
            source.op, source.type, args, source.data, source.level, source.site
        )
    return [copies[x] for x in body]


def restricted(loops: Loops, index: Instruction, start: Instruction, count: Instruction) -> Loops:
    """Restrict a kernel to the ``count`` values of an index that begin at ``start``."""
    kernel, own = loops.kernel, Instruction("index", "i", level=Level.ELEMENT)
    position = Instruction("add", "i", (own, start), level=Level.ELEMENT)
    indices = [own if x is index else x for x in kernel.indices]
    body = [position, *substituted(kernel.body, {index: position})]
    extents = [
        count if x is index else n for x, n in zip(kernel.indices, loops.extents, strict=True)
    ]
    return Loops(kernel._replace(indices=indices, body=body), extents)


def by_effect(loops: Loops) -> list[Loops]:
    """Split a kernel into one for each write, if those are cheap sums along different axes.

    Such kernels come from the adjoint of a matrix product, and from a product that also writes to
    the tape. Any other kernel is returned whole.
    """
    kernel, body = loops.kernel, loops.kernel.body
    effects, loaded = [x for x in body if not x.type], {x.data for x in body if x.op in LOADS}
    if (
        len(effects) < 2
        or kernel.ordered
        or any(x.op not in WRITES or x.data in loaded for x in effects)
    ):
        return [loops]
    steps = {index: steps_along(index, body) for index in kernel.indices}
    moving = {x: tuple([i for i in kernel.indices if x.args[0] in steps[i]]) for x in effects}
    sums = [x for x in effects if x.op in ACCUMULATES and 0 < len(moving[x]) < len(kernel.indices)]
    is_light = all(sum(map(weight, needed_for([x], body))) <= _LIGHT for x in effects)
    if len(kernel.indices) < 3 or not sums or not is_light or len(set(moving.values())) == 1:
        return [loops]
    parts = []
    for x in effects:
        is_repeated = x.op == "store" and moving[x]  # Other axes repeat the same store.
        indices = [i for i in kernel.indices if x in steps[i]] if is_repeated else kernel.indices
        extents = [n for i, n in zip(kernel.indices, loops.extents, strict=True) if i in indices]
        parts.append(Loops(kernel._replace(indices=indices, body=needed_for([x], body)), extents))
    return parts


def neighbours(body: Sequence[Instruction]) -> list[dict[Instruction, int]]:
    """Return the groups of additions to nearby addresses of one buffer.

    A group maps each addition to its distance from the group's lowest address. The adjoint of a
    stencil has such groups, in which each vector load would stall on the preceding store.
    """
    touched = {x.data for x in body if x.op in LOADS or x.op == "store"}
    groups: list[dict[Instruction, int]] = []
    for x in body:
        if x.op == "add_to" and x.data not in touched and x.data.width == 1:
            for group in groups:
                first = next(iter(group))
                gap = difference(x.args[0], first.args[0]) if x.data is first.data else None
                if gap is not None and abs(gap) < NEAR:
                    group[x] = gap
                    break
            else:
                groups.append({x: 0})
    return [{x: gap - min(g.values()) for x, gap in g.items()} for g in groups if any(g.values())]


def in_passes(loops: Loops, groups: Sequence[Mapping[Instruction, int]]) -> list[Loops]:
    """Split a kernel so that no part has two additions from one group of ``neighbours``."""
    kernel, body = loops.kernel, loops.kernel.body
    passes = [[list(g)[i] for g in groups if i < len(g)] for i in range(1, max(map(len, groups)))]
    early = {x for effects in passes for x in effects}
    passes.append([x for x in body if not x.type and x not in early])
    return [Loops(kernel._replace(body=needed_for(x, body)), loops.extents) for x in passes]
