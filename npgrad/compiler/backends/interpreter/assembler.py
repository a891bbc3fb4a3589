"""Instructions for the interpreter, and the memory that they run on.

While assembling, a value is the address of each of its elements: an int, or an array of them. An
address is a block's number and an offset in it. Blocks are placed at the end, reusing dead ones.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from npgrad.compiler.backends.interpreter.machine import OPCODES, Opcode

_SHIFT = 32
_OFFSET = (1 << _SHIFT) - 1


class Assembled(NamedTuple):
    code: Any
    table: Any
    memory: Any
    places: list[int]  # Where each of the addresses that were asked for has come to lie.


def only(addresses: Any) -> int | None:
    """The one address that all elements share, if they do."""
    if type(addresses) is int:
        return addresses
    first = int(addresses.flat[0])
    return first if addresses.size == 1 or not any(addresses.strides) else None


def start_of_run(addresses: Any) -> int | None:
    """The first address, if the elements follow each other in C order."""
    flat = addresses.ravel()
    first = int(flat[0])
    if flat[-1] - first != flat.size - 1 or (flat.size > 2 and (flat[1:] - flat[:-1] != 1).any()):
        return None
    return first


class Assembler:
    def __init__(self) -> None:
        self._sizes: list[int] = [1]  # Block 0 is what an unused operand points to.
        self._contents: dict[int, Any] = {0: 0.0}  # Blocks that no instruction writes.
        self._numbers: dict[str, int] = {}
        self._instructions: list[tuple[Any, ...]] = []

    def _block(self, size: int) -> int:
        self._sizes.append(size)
        return (len(self._sizes) - 1) << _SHIFT

    @staticmethod
    def spread(start: int, shape: tuple[int, ...]) -> Any:
        """The addresses of a contiguous array."""
        return np.arange(start, start + math.prod(shape)).reshape(shape) if shape else start

    def preset(self, size: int, contents: Any = 0.0) -> int:
        """A block for an input or a constant."""
        start = self._block(size)
        self._contents[start >> _SHIFT] = contents
        return start

    def number(self, value: Any) -> int:
        """The address of a scalar constant."""
        key = repr(float(value))
        if key not in self._numbers:
            self._numbers[key] = self.preset(1, float(value))
        return self._numbers[key]

    def emit(self, name: Opcode, length: int, a: int = 0, b: int = 0) -> int:
        """Add an instruction whose result has ``length`` elements, and give their address."""
        out = 0 if name in ("expect", "expect_finite") else self._block(length)
        self._instructions.append((OPCODES[name] + (length << 8), out, a, b, None))
        return out

    def emit_long(
        self, name: Opcode, length: int, a: int, numbers: Any, addresses: Any = ()
    ) -> int:
        """As ``emit``, for an instruction that has entries in the table."""
        out = self._block(length)
        # Copied, since a later write changes an array of addresses in place.
        extra = np.array(numbers, np.int64), np.array(addresses, np.int64)
        self._instructions.append((OPCODES[name] + (length << 8), out, a, 0, extra))
        return out

    def contiguous(self, addresses: Any, size: int) -> int:
        """The address of ``size`` consecutive elements with these values, copied if need be."""
        single = only(addresses)
        if single is not None:
            return single if size == 1 else self.emit("fill", size, single)
        start = start_of_run(addresses)
        return self.emit_long("gather", size, 0, (), addresses.ravel()) if start is None else start

    def finish(self, kept: Sequence[int]) -> Assembled:
        """Place the blocks. Those that hold the ``kept`` addresses last to the end."""
        # Backwards, so that a block is born at its last use, and dead code is never placed.
        sizes, starts = self._sizes, [-1] * len(self._sizes)
        free: defaultdict[int, list[int]] = defaultdict(list)
        top = 0

        def place(block: int) -> None:
            nonlocal top
            size = sizes[block]
            if free[size] and block not in self._contents:
                starts[block] = free[size].pop()
            else:
                top += -top % 8 if size >= 8 else 0  # On a cache line.
                starts[block], top = top, top + size

        for block in dict.fromkeys([0, *(address >> _SHIFT for address in kept)]):
            place(block)
        live = []
        for instruction in reversed(self._instructions):
            _, out, a, b, extra = instruction
            if starts[out >> _SHIFT] < 0:
                continue
            live.append(instruction)
            blocks = [a >> _SHIFT, b >> _SHIFT]
            if extra is not None:
                blocks += set((extra[1] >> _SHIFT).tolist())
            for block in blocks:
                if starts[block] < 0:
                    place(block)
            if out:
                free[sizes[out >> _SHIFT]].append(starts[out >> _SHIFT])
        return self._link(live[::-1], np.array(starts), top, kept)

    def _link(self, live: list[Any], starts: Any, size: int, kept: Sequence[int]) -> Assembled:
        def placed(addresses: Any) -> Any:
            return starts[addresses >> _SHIFT] + (addresses & _OFFSET)

        code = np.array([instruction[:4] for instruction in live], np.int64).reshape(-1, 4)
        code[:, 1:] = placed(code[:, 1:])
        table, position = [np.zeros(0, np.int64)], 0
        for row, (*_, extra) in enumerate(live):
            if extra is not None:
                code[row, 3] = position
                table += [extra[0], placed(extra[1])]
                position += extra[0].size + extra[1].size
        memory = np.zeros(size + 8)
        memory = memory[-memory.ctypes.data % 64 // 8 :]
        for block, contents in self._contents.items():
            if starts[block] >= 0:
                memory[starts[block] : starts[block] + self._sizes[block]] = contents
        places = placed(np.array(kept, np.int64)).tolist()
        return Assembled(code.astype(np.uint32), np.concatenate(table), memory, places)
