"""The memory of a running program, and the Python service that handles its requests."""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field
from itertools import filterfalse
from typing import Any

import numpy as np

from npgrad.autodiff.backward import MaskedSweep
from npgrad.compiler.native.callbacks import Log
from npgrad.compiler.native.llvm_source import (
    FIRST_BUFFER,
    FLOAT_FLAGS,
    POLL,
    REPORTED,
    RESERVE,
    WORK,
)
from npgrad.compiler.native.machine_code import MachineCode
from npgrad.compiler.native.program import Buffer, Control, Instruction
from npgrad.compiler.native.slopes import isolated
from npgrad.core.large_arrays import aligned
from npgrad.core.primitive import Primitive
from npgrad.errors import Site

Memory = dict[Buffer, Any]
_MIN_ALIGNED = 4096  # Elements.


@dataclass
class Findings:
    """What a masked pass has to report."""

    # The operation at which a derivative first became inf or NaN.
    culprit: tuple[Primitive, Site | None] | None = None
    warnings: dict[str, None] = field(default_factory=dict)

    def take_from(self, sweep: MaskedSweep) -> None:
        self.culprit = self.culprit or sweep.culprit
        self.warnings |= sweep.warnings


def allocate(buffer: Buffer, size: int) -> Any:
    """Return a flat array for a buffer, with at least one element."""
    size = size or 1
    if buffer.role != "temporary" and buffer.fill is None:
        return np.zeros(size, buffer.dtype)
    is_large = size >= _MIN_ALIGNED and buffer.role == "temporary"
    memory = aligned(size, buffer.dtype) if is_large else np.empty(size, buffer.dtype)
    if buffer.fill is not None:
        (memory.view(np.float64) if buffer.width == 2 else memory).fill(buffer.fill)
    return memory


class Machine:
    """Runs machine code on flat arrays, and allocates the arrays that it is not given."""

    def __init__(self, memory: Memory, control: Buffer, log: Log) -> None:
        self.memory, self.log, self.control = memory, log, memory[control]
        self.records: list[Any] = []  # The recorded calls, which a backward pass has to reverse.
        self.findings = Findings()
        self.float_errors: dict[Any, None] = {}  # The floating-point errors to warn of.
        self.float_flags = self.work = self.errors_in_calls = 0

    def prepare(self, code: MachineCode) -> None:
        """Allocate the missing arrays, and fill in the frame."""
        layout, memory = code.layout, self.memory
        for buffer in filterfalse(memory.__contains__, layout.buffers):
            memory[buffer] = self._new(buffer)
        given = list(map(memory.__getitem__, layout.buffers))
        words, addresses = [0] * layout.size, list(map(id, given))
        words[FIRST_BUFFER : layout.arguments : 2] = addresses
        words[FIRST_BUFFER + 1 : layout.arguments : 2] = map(len, given)
        self._frame, self._layout = array("q", words), layout
        self._arrays = dict(zip(addresses, given, strict=True))

    @property
    def arguments(self) -> tuple[int, Any]:
        """The arguments with which to call the code that was passed to ``prepare``."""
        return self._frame.buffer_info()[0], self._serve

    def run(self, code: MachineCode) -> Instruction | None:
        """Run the code. Return the guard or call at which it stopped, or ``None`` if it ended."""
        self.prepare(code)
        layout, memory, frame, arrays = code.layout, self.memory, self._frame, self._arrays
        if layout.has_calls:
            with isolated(), np.errstate(all="call", under="ignore", call=self._note_error):
                status = code.run(*self.arguments)
        else:
            status = code.run(*self.arguments)
        for buffer in layout.moving:
            memory[buffer] = arrays[frame[layout.buffers[buffer]]]
        self.float_flags |= frame[FLOAT_FLAGS]
        self.work += frame[WORK]
        return layout.stops[status - 1] if status else None

    def _note_error(self, text: str, flags: int) -> None:
        """Note a floating-point error in a call into Python.

        Unless such errors are ignored, the run stops and Python repeats the iteration.
        """
        self.errors_in_calls |= {"divide by zero": 1, "overflow": 2}.get(text, 4)

    def _new(self, buffer: Buffer) -> Any:
        if buffer.contents is not None:
            return buffer.contents
        if buffer.size is not None:
            return allocate(buffer, buffer.size)
        like = buffer.like
        while like is not None and like not in self.memory:  # The buffer holds a higher derivative.
            like = like.like
        return allocate(buffer, 0 if like is None else len(self.memory[like]))

    def _serve(self, request: int) -> bool:
        # Running any Python code is enough to raise a pending KeyboardInterrupt.
        if request == POLL:
            return True
        start = self._layout.arguments
        if request == RESERVE:
            position, size = self._frame[start : start + 2]
            self.reserve(next(x for x, at in self._layout.buffers.items() if at == position), size)
            return True
        call = self._layout.stops[request - 1]
        count = len(call.args) if call.op == "call" else REPORTED
        self.errors_in_calls = 0
        has_worked = call.data.run(self, self._frame[start : start + count].tolist())
        if self.errors_in_calls and has_worked:
            return not self.errors_in_calls & int(self.control[Control.STRICT_IN_CALLS])
        return bool(has_worked)

    def array(self, buffer: Buffer) -> Any:
        """Return the array that currently backs a buffer, while the program runs."""
        return self._arrays[self._frame[self._layout.buffers[buffer]]]

    def reserve(self, buffer: Buffer, size: int) -> None:
        old, position = self.array(buffer), self._layout.buffers[buffer]
        if size > len(old):
            new = allocate(buffer, max(size, 2 * len(old), 1024))
            new[: len(old)] = old
            del self._arrays[id(old)]
            self._arrays[id(new)] = self.memory[buffer] = new
            self._frame[position], self._frame[position + 1] = id(new), len(new)

    def push(self, record: Any, size: int) -> None:
        """Keep the record of a call, and charge ``size`` bytes to the tape's budget."""
        self.records.append(record)
        self.control[Control.TAPE_BUDGET] -= size // 8

    def pop(self) -> Any:
        return self.records.pop()
