"""The low-level form: basic blocks of scalar instructions that load from and store to flat buffers.

An instruction is also the value that it defines. There are no phi nodes: a value that differs
between two paths goes through a buffer. So one derivative rule for loads and stores covers
branches, loops and arrays alike.

In this package, a *run* is one execution of a program, a *word* is eight bytes, and the *extent* of
a loop is its trip count. A run *stops* when a guard fails, and its caller then falls back to Python
or NumPy.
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
SMALL = 64  # An array of up to this many elements lives in registers, and its loops are unrolled.

# A value is a float64, an int64 or a bool. Narrower types exist only in memory.
Type = Literal["f", "i", "b", ""]
# An "input" buffer comes from the caller. A "state" buffer outlives a run, and a "temporary" buffer
# does not.
Role = Literal["input", "state", "temporary"]


class Buffer:
    """Flat memory. Addresses count real numbers, so a complex element takes two addresses.

    Parameters
    ----------
    size
        The number of elements. It is ``None`` if the caller's input decides it, or if the buffer
        grows by ``reserve``.
    contents
        The data, if the buffer is a constant.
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
        self.fill: float | None = None  # The initial value of each element, if it matters.
        self.like: Buffer | None = None  # The buffer whose derivatives this one holds.

    @property
    def type(self) -> Type:
        return "f" if self.dtype.kind in "fc" else "b" if self.dtype.kind == "b" else "i"

    def derivative(self, fill: float) -> Buffer:
        """Return a new buffer for the tangent or the adjoint of each element."""
        dtype = np.dtype(np.complex128) if self.width == 2 else FLOAT64
        other = Buffer(dtype, self.size, self.role if self.role == "temporary" else "state")
        other.fill, other.like = fill, self
        return other


class Level(IntEnum):
    """How often a value changes, which decides how far its instruction can be hoisted."""

    RUN = 0  # The value is computed once, in the entry block.
    BLOCK = 1
    ELEMENT = 2  # The value depends on the induction variables of a kernel.


class Instruction:
    """One operation, which also stands for its result.

    ``op`` is a key of ``builder.OPERATIONS``, or one of the following, with the meaning of ``data``
    in parentheses: ``constant`` (the number), ``index`` (none: it is an induction variable of a
    kernel), ``apply`` (a ``Function``), ``load``, ``store``, ``add_to``, ``max_to``, ``min_to`` and
    ``reserve`` (a buffer), ``swap`` (two buffers), ``kernel`` (a ``Kernel``), ``call`` (a
    ``Callback``), ``call_if_not_finite``, ``sample``, and ``guard`` (a ``Reason``).

    Two operations are never differentiated. ``load_if`` (a buffer) gives 0 unless its second
    argument is true. ``scan`` (``"add"`` or ``"multiply"``) is the running total of its argument
    along a kernel's last index.

    Three more are replaced before code is generated: ``tape_is_full``, ``float_check``, and
    ``derivative_guard``, a guard that applies only if its second argument is differentiated.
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
        """The number if this instruction is a constant, or else ``None``."""
        return self.data if self.op == "constant" else None

    def written(self) -> Sequence[Buffer]:
        """Return the buffers that this instruction may change."""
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
    """A loop nest with counted loops, whose extents are the arguments of its instruction.

    No iteration reads what another one writes, so they may run in any order. The exception is an
    ``ordered`` kernel, which may store to one address twice. An accumulation into a ``fresh``
    buffer starts from its identity, and ignores the buffer's old contents.
    """

    indices: list[Instruction]
    body: list[Instruction]
    ordered: bool = False
    fresh: frozenset[Buffer] = frozenset()


def needed_for(wanted: Sequence[Instruction], body: Sequence[Instruction]) -> list[Instruction]:
    """Return the instructions of a kernel's body that are needed to compute ``wanted``."""
    needed = set(wanted)
    for each in reversed(body):
        if each in needed:
            needed.update(each.args)
    return [each for each in body if each in needed]


class Reason(NamedTuple):
    """The reason why a guard may fail.

    Attributes
    ----------
    text
        A clause for the user, which ``npgrad.explain`` prints after "because".
    assumption
        If the guard only protects an optimisation, a key for the assumption behind it. The loop can
        then be compiled again without that assumption.
    """

    text: str
    assumption: Any = None


OVERFLOW = Reason("an integer overflows its dtype")
ZERO_DIVISOR = Reason("it divides by zero")


class Callback(Protocol):
    """Python code that a program calls. The arguments of the ``call`` instruction are ints."""

    @property
    def reads(self) -> Sequence[Buffer]: ...

    @property
    def writes(self) -> Sequence[Buffer]: ...

    def run(self, machine: Any, words: list[int]) -> bool:
        """Make the call. Return False to stop the run, as a failed guard does."""


@dataclass(eq=False)
class Block:
    """A basic block.

    Control passes to ``targets[condition]``, or to the only target if there is no condition.
    ``Program`` describes blocks without targets.
    """

    instructions: list[Instruction] = field(default_factory=list)
    targets: list[Block] = field(default_factory=list)
    condition: Instruction | None = None
    starts_loop: bool = False


class Control(IntEnum):
    """The positions of the words in the control buffer, which Python and a program share."""

    ITERATION = 0  # How many iterations of the outermost loop have begun.
    LIMIT = 1  # The loop exits before it would begin more iterations than this.
    RESUME = 2  # Where the next run starts: 0 for the beginning, or else a suspended iteration.
    EXIT = 3  # The number of the exit that was taken, or ``SUSPENDED``.
    # The run is suspended at the first iteration that finds more words on the tape.
    TAPE_BUDGET = 4
    STRICT = 5  # The floating-point errors that stop the run, as a bit mask.
    REPEATING = 6  # The run is known to succeed, so derivative guards are switched off.
    STRICT_IN_CALLS = 7  # The floating-point errors that stop the run inside a call into Python.

    DRAWN = 8  # How many scalar random numbers have been drawn.
    LOGGED = 9  # How many draws an earlier run has left in ``DRAWS``, or -1 in a first run.
    DISCARDS = 10  # The tape is not kept: each iteration overwrites it, but still uses up budget.


# For each scalar random draw: the number drawn, and the position in ``SAMPLERS`` of the function
# that gave it.
DRAWS = Buffer(FLOAT64, None, "temporary")
SAMPLERS = Buffer(INT64, None, "temporary")  # The ids of Python functions without arguments.
SUSPENDED = -1


@dataclass(eq=False)
class Program:
    """A control-flow graph, with its input and output buffers.

    Each value is defined before its uses in the order of ``blocks``. The last block returns. Any
    other block without targets ends in a guard that always fails. A block that branches is the only
    predecessor of each of its targets.
    """

    blocks: list[Block]
    inputs: list[Buffer]
    outputs: list[Buffer]
    control: Buffer

    def walk(self) -> Iterator[Instruction]:
        """Yield all instructions, including those in the bodies of kernels."""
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
        """Map each buffer that is swapped to all buffers whose memory it may come to have."""
        groups: dict[Buffer, list[Buffer]] = {}
        for swap in (each for each in self.walk() if each.op == "swap"):
            joined = [other for x in swap.data for other in groups.get(x, [x])]
            groups.update(dict.fromkeys(joined, list(dict.fromkeys(joined))))
        return groups
