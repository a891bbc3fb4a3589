"""Routines: programs with their compiled code, which run forward, and backward in bounded memory.

A run whose tape exceeds a budget is suspended between two iterations. It checkpoints its state, and
continues with an empty tape. The backward pass then recomputes one such *segment* at a time.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from npgrad.autodiff.backward import caveat_message
from npgrad.autodiff.masked_pass import AT_A_KINK
from npgrad.compiler.native import taping
from npgrad.compiler.native.activity import find_active
from npgrad.compiler.native.callbacks import Log, Mode
from npgrad.compiler.native.machine import Findings, Machine, Memory, allocate
from npgrad.compiler.native.machine_code import MachineCode
from npgrad.compiler.native.program import (
    DRAWS,
    SAMPLERS,
    SUSPENDED,
    Buffer,
    Control,
    Instruction,
    Program,
)
from npgrad.compiler.native.tangent import with_tangents
from npgrad.compiler.native.taping import TAPE, TOP
from npgrad.core import forks
from npgrad.core.values import SCALAR_TYPES
from npgrad.errors import describe_site

TAPE_BYTES = 1 << 27  # The budget of one segment, unless the checkpoints already take more.
# The budget of all tapes that await a backward pass. Runs beyond it keep no tape.
KEPT_TAPE_BYTES = 1 << 28
NO_LIMIT = 2**62
Slots = frozenset[int]  # Positions among the inputs.


class Derivative:
    """The taped forward code and the backward code, for derivatives with respect to some inputs."""

    def __init__(self, program: Program, slots: Slots, mode: Mode) -> None:
        self.slots, self.mode = slots, mode
        forward, self.adjoint = taping.taped(program, [program.inputs[i] for i in slots], mode)
        self.forward, self.groups = MachineCode(forward), forward.swap_groups()
        self.tape_size = 0  # The number of words to allocate, judged from the last run.
        self.has_segments = False  # Whether the last run had several segments.

    @forks.cached_property
    def backward(self) -> MachineCode:
        return MachineCode(self.adjoint.program)


class _Segment(NamedTuple):
    state: Memory | None  # The checkpoint at its start. The first segment starts from the inputs.
    log_position: int


class _Tape:
    """The tape and the recorded calls that one segment has left."""

    waiting = 0  # The total bytes of all tapes that are kept.
    size = 0

    def __init__(self, words: Any, top: int, records: list[Any], size: int) -> None:
        self.words, self.top, self.records = words, top, records
        _Tape.waiting += size
        self.size = size

    def __del__(self) -> None:
        type(self).waiting -= self.size


@dataclass
class Run:
    """A forward run, with what its backward pass needs apart from the inputs."""

    memory: Memory
    control: Any
    log: Log
    derivative: Derivative | None
    borrowed: Container[Buffer]  # The buffers that use an operand's memory without a copy.
    failure: Instruction | None = None  # The guard or call that stopped the run.
    float_flags: int = 0
    float_errors: Iterable[Any] = ()
    work: int = 0
    segments: list[_Segment] = field(default_factory=list)
    tape: _Tape | None = None
    capacities: dict[Buffer, int] = field(default_factory=dict)

    def release_memory(self) -> None:
        """Drop the run's arrays, once the caller has taken the results."""
        if self.derivative is not None:
            self.capacities = {x: len(data) for x, data in self.memory.items() if x.size is None}
        self.memory = {}


@lru_cache(maxsize=32)
def _control_words(limit: int, strict: tuple[int, int], repeating: bool, tape_bytes: int) -> Any:
    control = np.zeros(len(Control), np.int64)
    control[Control.LIMIT], control[Control.TAPE_BUDGET] = limit, tape_bytes // 8
    control[Control.STRICT], control[Control.STRICT_IN_CALLS] = strict
    control[Control.REPEATING] = repeating
    return control


class Routine:
    """A program, with its forward, backward and tangent code, each compiled on first use."""

    def __init__(self, program: Program) -> None:
        self.program, self._written = program, program.written()
        self._borrowed = set(program.inputs).difference(self._written)
        self._derivatives: list[Derivative] = []
        self._tangents: dict[Slots, tuple[Routine, dict[Buffer, Buffer]]] = {}
        self._active: dict[Slots, set[Buffer]] = {}
        self.last_work = 0  # The estimated number of instructions in the latest run.

    @forks.cached_property
    def is_all_native(self) -> bool:
        """Whether the program never calls Python, and so runs without the GIL."""
        return all(each.op not in ("call", "sample") for each in self.program.walk())

    def active_buffers(self, slots: Slots) -> set[Buffer]:
        """Return the buffers that depend differentiably on the inputs at ``slots``."""
        if slots not in self._active:
            active = find_active(self.program, [self.program.inputs[i] for i in slots])
            self._active[slots] = {x for x in active if isinstance(x, Buffer)}
        return self._active[slots]

    def derivative(self, slots: Slots, mode: Mode) -> Derivative:
        """Return derivative code that covers at least the inputs at ``slots``."""
        for known in self._derivatives:
            if known.mode == mode and slots <= known.slots:
                return known
        active = self.active_buffers(slots)
        slots = frozenset(i for i, x in enumerate(self.program.inputs) if x in active)
        self._derivatives.append(Derivative(self.program, slots, mode))
        return self._derivatives[-1]

    def tangent(self, slots: Slots) -> tuple[Routine, dict[Buffer, Buffer]]:
        """Return the routine that also takes tangents of these inputs, and its tangent buffers."""
        if slots not in self._tangents:
            inputs = [self.program.inputs[i] for i in sorted(slots)]
            program, buffers = with_tangents(self.program, inputs)
            self._tangents[slots] = Routine(program), buffers
        return self._tangents[slots]

    @forks.cached_property
    def _untaped(self) -> MachineCode:
        return MachineCode(taping.untaped(self.program))

    def _memory_of(self, inputs: Sequence[Any], copies: bool = True) -> Memory:
        memory = {}
        for buffer, x in zip(self.program.inputs, inputs, strict=True):
            if type(x) in SCALAR_TYPES:
                memory[buffer] = np.array([x], buffer.dtype)
            elif buffer in self._borrowed:
                data = np.ascontiguousarray(x, buffer.dtype)
                memory[buffer] = (data if data.flags.aligned else data.copy()).ravel()
            elif copies:
                memory[buffer] = np.array(x, buffer.dtype, order="C").ravel()
        return memory

    def _control(self, limit: int, strict: tuple[int, int], repeating: bool) -> Any:
        return _control_words(limit, strict, repeating, TAPE_BYTES).copy()

    def run(
        self,
        inputs: Sequence[Any],
        derivative: Derivative | None,
        log: Log,
        limit: int = NO_LIMIT,
        strict: tuple[int, int] = (0, 0),
        repeating: bool = False,
        keeps_tape: bool = True,
    ) -> Run:
        """Run forward, for at most ``limit`` iterations. The inputs are not changed.

        Without ``keeps_tape``, a backward pass has to repeat the run.
        """
        memory, control = self._memory_of(inputs), self._control(limit, strict, repeating)
        memory[self.program.control] = control
        _add_log(memory, control, log)
        machine, run = (
            Machine(memory, self.program.control, log),
            Run(memory, control, log, derivative, self._borrowed),
        )
        if derivative is None:
            run.failure = machine.run(self._untaped)
        else:
            # A tape that the backward pass will write again is overwritten, to stay in cache.
            control[Control.DISCARDS] = derivative.has_segments or not keeps_tape
            self._run_taped(machine, run, derivative)
        if log.samplers:
            log.draws, log.drawn = memory[DRAWS], int(control[Control.DRAWN])
        run.float_flags, run.work = machine.float_flags, machine.work
        run.float_errors, self.last_work = machine.float_errors, machine.work
        return run

    def _run_taped(self, machine: Machine, run: Run, derivative: Derivative) -> None:
        memory, control, copied, budget = run.memory, run.control, 0, TAPE_BYTES // 8
        memory[TAPE] = allocate(TAPE, derivative.tape_size)
        run.segments.append(_Segment(None, 0))
        while True:
            run.failure = machine.run(derivative.forward)
            if run.failure or control[Control.EXIT] != SUSPENDED:
                break
            budget = max(TAPE_BYTES, copied) // 8
            control[Control.TAPE_BUDGET], memory[TOP][0], machine.records = budget, 0, []
            control[Control.DISCARDS] = True
            kept = [
                x for x in memory if x.role == "state" or x in self._written and x.role == "input"
            ]
            state = {x: memory[x].copy() for x in kept}
            copied += sum(data.nbytes for data in state.values())
            run.segments.append(_Segment(state, run.log.position))
        words, top = memory.pop(TAPE), int(memory[TOP][0])
        derivative.has_segments = len(run.segments) > 1
        if control[Control.DISCARDS]:
            derivative.tape_size = len(words)
            return
        # An unchanged size lets memory be reused.
        if not top < derivative.tape_size < 2048 + 2 * top:
            derivative.tape_size = min(len(words), 1024 + top * 9 // 8)
        size = 8 * (top + budget - int(control[Control.TAPE_BUDGET]))
        if _Tape.waiting + size <= KEPT_TAPE_BYTES or not _Tape.waiting:
            run.tape = _Tape(words, top, machine.records, size)

    def _adjoint_memory(self, inputs: Sequence[Any], run: Run, seeds: Memory) -> Memory:
        derivative = run.derivative
        assert derivative is not None
        adjoint, memory = derivative.adjoint, self._memory_of(inputs, copies=False)
        for buffer, of_buffer in adjoint.buffers.items():
            g, size = seeds.get(buffer), buffer.size
            if size is None:
                group = derivative.groups.get(buffer, [buffer])
                size = max(run.capacities.get(x, 0) for x in group)
            if g is not None and len(g) == size > 0:
                memory[of_buffer] = g
            elif g is not None or buffer.size is None or buffer.role == "input":
                memory[of_buffer] = allocate(of_buffer, size)
                if g is not None:
                    memory[of_buffer][: len(g)] = g
        memory[self.program.control] = self._control(0, (0, 0), True)
        return memory

    def pull_each(
        self, inputs: Sequence[Any], run: Run, seeds: Memory, slots: Sequence[int]
    ) -> list[Any] | None:
        """Run a backward pass for each row of the seeds, setting up the memory only once.

        Return the stacked adjoints of the inputs at ``slots``, or ``None`` if a pass needs more
        than one plain call of native code.
        """
        derivative, tape = run.derivative, run.tape
        assert derivative is not None
        code = derivative.backward
        if tape is None or code.layout.has_calls or code.layout.moving or derivative.mode.masked:
            return None
        memory, buffers = self._adjoint_memory(inputs, run, {}), derivative.adjoint.buffers
        for buffer in filter(buffers.__contains__, seeds):
            memory.setdefault(buffers[buffer], allocate(buffers[buffer], buffer.size or 0))
        memory[TAPE], memory[TOP] = tape.words, np.array([tape.top])
        machine, written = Machine(memory, self.program.control, Log()), {*buffers.values(), TOP}
        machine.prepare(code)
        filled = [x for x in memory if x in written or x.fill is not None]
        blanks = [(memory[x], memory[x].copy()) for x in filled]
        given = [(memory[buffers[x]][: g.shape[1]], g) for x, g in seeds.items() if x in buffers]
        sources = [memory[buffers[self.program.inputs[i]]] for i in slots]
        count = len(next(iter(seeds.values())))
        results = [np.empty((count, len(x)), x.dtype) for x in sources]
        for i in range(count):
            for data, blank in blanks:
                data[:] = blank
            for data, g in given:
                data[:] = g[i]
            code.run(*machine.arguments)
            for rows, data in zip(results, sources, strict=True):
                rows[i] = data
        return results

    def pull(
        self, inputs: Sequence[Any], run: Run, seeds: Memory, slots: Sequence[int]
    ) -> tuple[list[Any], Findings]:
        """Run the backward pass, and return the flat adjoints of some inputs and its ``Findings``.

        ``seeds`` holds the adjoints of the outputs, and is overwritten.
        """
        derivative, memory = run.derivative, self._adjoint_memory(inputs, run, seeds)
        assert derivative is not None
        adjoint = derivative.adjoint
        machine, tape = Machine(memory, self.program.control, Log()), run.tape
        for segment in reversed(run.segments):
            if run.tape is None:
                tape = self._repeat(inputs, run, segment, tape)
            assert tape is not None
            memory[TAPE], memory[TOP] = tape.words, np.array([tape.top])
            machine.records = list(tape.records)
            machine.run(derivative.backward)
        if derivative.mode.masked:
            _report(derivative, machine)
        return [memory[adjoint.buffers[self.program.inputs[i]]] for i in slots], machine.findings

    def _repeat(
        self, inputs: Sequence[Any], run: Run, segment: _Segment, old: _Tape | None
    ) -> _Tape:
        """Recompute the tape of one segment from its checkpoint, reusing the memory of ``old``."""
        assert run.derivative is not None
        memory = self._memory_of(inputs, copies=segment.state is None)
        memory[self.program.control] = self._control(run.control[Control.LIMIT], (0, 0), True)
        memory |= {x: data.copy() for x, data in (segment.state or {}).items()}
        memory[self.program.control][[Control.REPEATING, Control.DISCARDS]] = True, False
        memory[TAPE] = old.words if old else allocate(TAPE, run.derivative.tape_size)
        log = run.log.repeated(segment.log_position)
        _add_log(memory, memory[self.program.control], log)
        machine = Machine(memory, self.program.control, log)
        if stop := machine.run(run.derivative.forward):
            place = f" at {describe_site(stop.site)}" if stop.site else ""
            raise RuntimeError(
                f"npgrad ran a compiled loop again to compute its gradient, and{place} the loop "
                "did not repeat its first run. Check that nothing has changed the data that the "
                "loop reads, or run the call inside `with npgrad.no_compile():`."
            )
        return _Tape(memory[TAPE], int(memory[TOP][0]), machine.records, 0)


def _add_log(memory: Memory, control: Any, log: Log) -> None:
    if log.samplers or log.drawn:
        memory[DRAWS], control[Control.LOGGED] = log.draws, -1 if log.samplers else log.drawn
        memory[SAMPLERS] = np.array([0, *map(id, log.samplers)])


def _report(derivative: Derivative, machine: Machine) -> None:
    adjoint, findings = derivative.adjoint, machine.findings
    not_finite, kink = machine.memory.get(adjoint.findings, (0, 0))
    if not_finite:
        culprit = adjoint.suspects[not_finite - 1]
        findings.culprit = culprit.data.primitive, culprit.site
    if kink:
        place = adjoint.suspects[kink - 1]
        findings.warnings[caveat_message(place.data.primitive, place.site, AT_A_KINK)] = None
