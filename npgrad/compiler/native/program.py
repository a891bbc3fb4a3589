"""The low-level form: blocks of scalar instructions that load from and store to flat buffers.

An instruction is also the value that it defines. Values never meet at a block: whatever differs
between two paths goes through a buffer, so one rule for loads and stores differentiates branches,
loops and arrays alike.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from npgrad.core.primitive import Primitive
from npgrad.errors import Site

FLOAT64, INT64, BOOL = np.dtype(np.float64), np.dtype(np.int64), np.dtype(bool)
SMALL = 64  # Up to so many elements, an array lives in registers and its loops are unrolled.

# A value is a float64, an int64 or a bool. Narrower types exist only in memory.
Type = Literal["f", "i", "b", ""]
# An "input" comes from the caller. A "state" outlives a run, and a "temporary" does not.
Role = Literal["input", "state", "temporary"]


class Buffer:
    """Flat memory. Addresses count real numbers, so a complex element takes two.

    Args:
        size: In elements. ``None`` if it is that of the input, or grows by ``reserve``.
        contents: Those of a constant.
    """

    __slots__ = ("contents", "dtype", "fill", "like", "role", "size", "width")

    def __init__(
        self,
        dtype: np.dtype[Any],
        size: int | None = 1,
        role: Role = "temporary",
        contents: Any = None,
    ) -> None:
        self.dtype, self.size, self.role, self.contents = dtype, size, role, contents
        self.width = 1 + (dtype.kind == "c")
        self.fill: float | None = None  # What it starts with, if that matters.
        self.like: Buffer | None = None  # The buffer whose derivatives it holds.

    @property
    def type(self) -> Type:
        return "f" if self.dtype.kind in "fc" else "b" if self.dtype.kind == "b" else "i"

    def derivative(self, fill: float) -> Buffer:
        """A buffer for the tangent or the adjoint of each element."""
        dtype = np.dtype(np.complex128) if self.width == 2 else FLOAT64
        other = Buffer(dtype, self.size, self.role if self.role == "temporary" else "state")
        other.fill, other.like = fill, self
        return other


class Level(IntEnum):
    """How often a value changes."""

    RUN = 0  # It is computed once, in the first block.
    BLOCK = 1
    ELEMENT = 2  # It depends on the indices of a kernel.


class Instruction:
    """One operation, and its result.

    Attributes:
        op: A key of ``builder.OPERATIONS``, or one of these, with its ``data``:
            ``constant`` (the number), ``index`` (of a kernel), ``apply`` (a ``Function``),
            ``load``, ``store``, ``add_to``, ``max_to``, ``min_to`` and ``reserve`` (a buffer),
            ``swap`` (two buffers), ``kernel``, ``call``, ``call_if_not_finite``, ``sample``, and
            ``guard`` (why it may fail).
            Two are never differentiated: ``load_if`` (a buffer), which gives 0 unless its second
            argument holds, and ``scan`` (``"add"`` or ``"multiply"``), the running total of its
            argument along a kernel's last index.
            Three more are resolved before code is generated: ``tape_is_full``, ``float_check``, and
            ``derivative_guard``, which holds only if its second argument is differentiated.
    """

    __slots__ = ("args", "data", "level", "op", "site", "type")

    def __init__(
        self,
        op: str,
        type: Type,
        args: tuple[Instruction, ...] = (),
        data: Any = None,
        level: Level = Level.BLOCK,
        site: Site | None = None,
    ) -> None:
        self.op, self.type, self.args, self.data = op, type, args, data
        self.level, self.site = level, site

    @property
    def value(self) -> Any:
        """The number, if this is a constant, and else ``None``."""
        return self.data if self.op == "constant" else None

    def written(self) -> Sequence[Buffer]:
        """The buffers that it may change."""
        if self.op in WRITES:
            return (self.data,)
        if self.op == "kernel":
            return [buffer for each in self.data.body for buffer in each.written()]
        return self.data if self.op == "swap" else self.data.writes if self.op == "call" else ()


LOADS = ("load", "load_if")
ACCUMULATES = ("add_to", "max_to", "min_to")
WRITES = frozenset({"store", "reserve", *ACCUMULATES})


class Function(NamedTuple):
    """An elementwise primitive on float64 scalars."""

    primitive: Primitive
    options: tuple[tuple[str, Any], ...] = ()


class Kernel(NamedTuple):
    """A nest of counted loops, whose extents are the arguments of its instruction.

    No iteration reads what another one writes, so they may run in any order. The exception is an
    ``ordered`` kernel, which may store to one address twice. An accumulation into a ``fresh``
    buffer starts anew, whatever that holds.
    """

    indices: list[Instruction]
    body: list[Instruction]
    ordered: bool = False
    fresh: frozenset[Buffer] = frozenset()


def needed_for(wanted: Sequence[Instruction], body: Sequence[Instruction]) -> list[Instruction]:
    """The part of a kernel's body that computes some of its instructions."""
    needed = set(wanted)
    for each in reversed(body):
        if each in needed:
            needed.update(each.args)
    return [each for each in body if each in needed]


class Reason(NamedTuple):
    """Why a guard may fail.

    Attributes:
        assumption: If the guard only protects a shortcut, a key for that. It can then be dropped.
    """

    text: str
    assumption: Any = None


OVERFLOW = Reason("an integer does not fit its type")
ZERO_DIVISOR = Reason("it divides by zero")


class Callback(Protocol):
    """Python code that a program calls. The arguments of its instruction are ints."""

    @property
    def reads(self) -> Sequence[Buffer]: ...

    @property
    def writes(self) -> Sequence[Buffer]: ...

    def run(self, machine: Any, words: list[int]) -> bool:
        """Do the work. False makes the program stop, as a failed guard does."""


@dataclass(eq=False)
class Block:
    """Instructions, and where to go next: ``targets[condition]``, the only target, or back."""

    instructions: list[Instruction] = field(default_factory=list)
    targets: list[Block] = field(default_factory=list)
    condition: Instruction | None = None
    starts_loop: bool = False


class Control(IntEnum):
    """The words of the control buffer."""

    ITERATION = 0  # How many iterations of the outermost loop have begun.
    LIMIT = 1  # The loop is left before one more would.
    RESUME = 2  # Where the next run starts: 0 at the beginning, else at a suspended iteration.
    EXIT = 3  # Which way out was taken, or ``SUSPENDED``.
    TAPE_BUDGET = 4  # The run is suspended at the first iteration that finds more on the tape.
    STRICT = 5  # The floating-point errors that stop the run, as a bit mask.
    REPEATING = 6  # The run is known to pass, so the guards for derivatives are off.
    HEEDED = 7  # The floating-point errors that stop the run if a call into Python meets them.

    DRAWN = 8  # How many single floats have been drawn.
    LOGGED = 9  # How many of them an earlier run has left in ``DRAWS``, or -1 in a first run.
    DISCARDS = 10  # Each iteration overwrites the tape, which only counts towards the budget.


# For each such draw: the number, and the position in ``SAMPLERS`` of the function that gave it.
DRAWS = Buffer(FLOAT64, None, "temporary")
SAMPLERS = Buffer(INT64, None, "temporary")  # The ids of Python functions without arguments.
SUSPENDED = -1


@dataclass(eq=False)
class Program:
    """Each value is defined in an earlier block than its uses.

    The last block returns. Any other without targets ends in a guard that always fails. A block
    that branches is the only one to lead to each of its targets.
    """

    blocks: list[Block]
    inputs: list[Buffer]
    outputs: list[Buffer]
    control: Buffer

    def walk(self) -> Iterator[Instruction]:
        """All instructions, with those of kernels."""
        for block in self.blocks:
            for instruction in block.instructions:
                yield instruction
                if instruction.op == "kernel":
                    yield from instruction.data.body

    def written(self) -> set[Buffer]:
        return {x for block in self.blocks for each in block.instructions for x in each.written()}

    def predecessors(self) -> dict[Block, list[Block]]:
        found: dict[Block, list[Block]] = {block: [] for block in self.blocks}
        for block in self.blocks:
            for target in dict.fromkeys(block.targets):
                found[target].append(block)
        return found

    def swap_groups(self) -> dict[Buffer, list[Buffer]]:
        """For each buffer that is swapped, all those whose memory it may come to have."""
        groups: dict[Buffer, list[Buffer]] = {}
        for swap in (each for each in self.walk() if each.op == "swap"):
            joined = [other for x in swap.data for other in groups.get(x, [x])]
            groups.update(dict.fromkeys(joined, list(dict.fromkeys(joined))))
        return groups
