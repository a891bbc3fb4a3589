"""Decides what a forward run saves for the backward pass, and makes the programs for both.

A program's tape is a stack of words. Each basic block pushes the values that its adjoint needs and
cannot cheaply recompute. Before a block with several predecessors, the predecessor also pushes its
own number. Overwritten memory is never restored, since the values that were loaded from it are on
the tape.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from npgrad.compiler.native.activity import Active, prepare
from npgrad.compiler.native.builder import Builder
from npgrad.compiler.native.callbacks import Mode
from npgrad.compiler.native.optimize import remove_dead_code
from npgrad.compiler.native.program import (
    FLOAT64,
    INT64,
    Block,
    Buffer,
    Control,
    Instruction,
    Level,
    Program,
)
from npgrad.compiler.native.reverse import Adjoint, reverse
from npgrad.compiler.native.rewriter import Rewriter, copy

TAPE = Buffer(FLOAT64, None, "temporary")
TOP = Buffer(INT64, 1, "state")
_CHEAP = frozenset(
    "np.add np.subtract np.multiply np.negative np.square np.absolute np.maximum np.minimum "
    "np.sign share slope kink at_kink".split()
)
# In a kernel these are vector instructions, which cost less than a trip through memory.
_CHEAP_IN_KERNELS = frozenset({"np.divide", "np.sqrt", "np.reciprocal"})
_MAX_RECOMPUTED = 24  # Instructions, for one value.


@dataclass
class _Saved:
    """The values that one block saves: scalars, and for each of its kernels, arrays."""

    values: list[Instruction] = field(default_factory=list)
    arrays: dict[Instruction, list[Instruction]] = field(default_factory=dict)


def untaped(program: Program) -> Program:
    """Return the program for a run that is not followed by a backward pass."""
    result = _Forward(program, set(), None).run()
    remove_dead_code(result)
    return result


def taped(program: Program, inputs: Sequence[Buffer], mode: Mode) -> tuple[Program, Adjoint]:
    """Return the forward program that writes the tape, and the adjoint that reads it."""
    program, active = prepare(program, inputs)
    adjoint = reverse(program, active, inputs, mode)
    read_only = set(program.inputs) - program.written()
    saved = {
        block: _Planner(read_only).plan(backward, adjoint)
        for backward, block in adjoint.blocks.items()
    }
    forward = _Forward(program, active, saved).run()
    forward.outputs = [*forward.outputs, TAPE, TOP]
    adjoint.program = _Backward(adjoint, saved, read_only).run()
    remove_dead_code(forward)
    remove_dead_code(adjoint.program)
    return forward, adjoint


def _asked_for(instructions: Iterable[Instruction]) -> list[Instruction]:
    return [each.data for each in instructions if each.op == "primal"]


class _Planner:
    def __init__(self, read_only: set[Buffer]) -> None:
        self._read_only = read_only
        self._saved = _Saved()
        self._kept: set[Instruction] = set()

    def plan(self, backward: Block, adjoint: Adjoint) -> _Saved:
        for each in backward.instructions:
            if each.op == "kernel":
                kernel = adjoint.kernels[each]
                self._choose(_asked_for(each.data.body), self._saved.arrays.setdefault(kernel, []))
        self._choose(_asked_for(backward.instructions), self._saved.values)
        return self._saved

    def _choose(self, wanted: list[Instruction], arrays: list[Instruction]) -> None:
        for value in sorted(wanted, key=lambda x: self._missing(x, set())[1]):
            missing, cost = self._missing(value, set())
            # Addresses depend on a few shared values, such as loop counters, so save those.
            is_address = value.type == "i" and all(x.type == "i" for x in missing)
            from_outside = value.level is Level.ELEMENT and all(
                x.level < value.level for x in missing
            )
            if cost > _MAX_RECOMPUTED * (1 + 3 * is_address):
                missing = [value]
            elif len(missing) > 1 and not (is_address or from_outside):
                missing = [value]
            for x in missing:
                self._kept.add(x)
                (arrays if x.level is Level.ELEMENT else self._saved.values).append(x)

    def _missing(self, x: Instruction, seen: set[Instruction]) -> tuple[list[Instruction], int]:
        """Return the values to save so that ``x`` can be recomputed, and the cost of that."""
        if x.level is Level.RUN or x.op == "index" or x in self._kept or x in seen:
            return [], 0
        seen.add(x)
        if not self._is_cheap(x) or len(seen) > 5 * _MAX_RECOMPUTED:
            return [x], 0
        found = [self._missing(arg, seen) for arg in x.args]
        return [leaf for leaves, _ in found for leaf in leaves], 1 + sum(n for _, n in found)

    def _is_cheap(self, x: Instruction) -> bool:
        if x.op == "load":
            return x.data in self._read_only or x.data.contents is not None
        if x.op != "apply" or x.type == "b":
            return True
        name = x.data.primitive.name
        return name in _CHEAP or (x.level is Level.ELEMENT and name in _CHEAP_IN_KERNELS)


def _axes_of(value: Instruction, indices: Sequence[Instruction]) -> list[int]:
    """Return the positions of the kernel's indices on which a value depends."""
    seen, todo = set(), [value]
    while todo:
        x = todo.pop()
        if x.level is Level.ELEMENT and x not in seen:
            seen.add(x)
            todo += x.args
    return [axis for axis, index in enumerate(indices) if index in seen]


class _Region:
    """The layout on the tape of the arrays that one kernel saves."""

    def __init__(
        self, b: Builder, kernel: Instruction, values: list[Instruction], extents: list[Instruction]
    ) -> None:
        self._b, self._extents = b, extents
        self._places: dict[Instruction, tuple[Instruction, list[int]]] = {}
        self.size = b.constant(0)
        for value in values:
            axes = _axes_of(value, kernel.data.indices)
            self._places[value] = self.size, axes
            self.size = b.op("add", self.size, b.product([extents[axis] for axis in axes]))

    def address(
        self, start: Instruction, value: Instruction, indices: Sequence[Instruction]
    ) -> Instruction:
        b, (offset, axes) = self._b, self._places[value]
        position = b.constant(0)
        for axis in axes:
            position = b.op("add", b.op("mul", position, self._extents[axis]), indices[axis])
        return b.op("add", b.op("add", start, offset), position)


def _push(b: Builder, address: Instruction, x: Instruction) -> None:
    x = b.op("widen", x) if x.type == "b" else x
    b.effect("store", [address, b.op("from_bits", x) if x.type == "i" else x], TAPE)


def _read(b: Builder, address: Instruction, kind: str) -> Instruction:
    word = b.effect("load", [address], TAPE, "f")
    if kind == "f":
        return word
    return b.op("bits", word) if kind == "i" else b.op("eq", b.op("bits", word), 1)


class _Forward(Rewriter):
    def __init__(self, program: Program, active: Active, saved: dict[Block, _Saved] | None) -> None:
        super().__init__(program)
        self._active, self._saved = active, saved
        self._sources = program.predecessors()
        # The tape's capacity is checked in each iteration of any loop, and this many words are
        # enough until the next check.
        self._slack = sum(len(each.values) + 1 for each in (saved or {}).values())
        self._tapes_arrays = any(any(x.arrays.values()) for x in (saved or {}).values())
        self._here = _Saved()

    def block(self, old: Block) -> None:
        b = self.builder
        if self._saved is None or old not in self._saved:
            self._here = _Saved()
            self.instructions(old.instructions)
            return
        self._here = self._saved[old]
        if old.starts_loop or old is self.program.blocks[0]:
            b.reserve(TAPE, b.op("add", b.load(TOP), self._slack))
        self.instructions(old.instructions)
        words = list(map(self.new, self._here.values))
        if len(old.targets) == 1 and len(sources := self._sources[old.targets[0]]) > 1:
            words.append(b.constant(sources.index(old)))
        if words:
            top = b.load(TOP)
            for i, word in enumerate(words):
                _push(b, b.op("add", top, i), word)
            b.store(TOP, 0, b.op("add", top, len(words)))

    def instruction(self, old: Instruction, args: list[Instruction]) -> Instruction | None:
        b, control = self.builder, self.program.control
        if old.op == "tape_is_full":
            if self._saved is None:
                return b.constant(False)
            budget, top = b.load(control, int(Control.TAPE_BUDGET)), b.load(TOP)
            if self._tapes_arrays:
                dropped = b.op("mul", top, b.load(control, int(Control.DISCARDS)))
                b.store(control, int(Control.TAPE_BUDGET), b.op("sub", budget, dropped))
                b.store(TOP, 0, b.op("sub", top, dropped))
            return b.op("lt", budget, top)
        if old.op == "derivative_guard":
            if old.args[1] in self._active:
                is_repeating = b.op("eq", b.load(control, int(Control.REPEATING)), 1)
                b.guard(b.op("or", args[0], is_repeating), old.data)
        elif old.op == "call" and old in self._active:
            tracked = [view.buffer in self._active for view in old.data.views]
            b.call(replace(old.data, tracked=tracked), args)
        elif arrays := self._here.arrays.get(old):
            region, start = _Region(b, old, arrays, args), b.load(TOP)
            end = b.op("add", start, region.size)
            b.reserve(TAPE, b.op("add", end, self._slack))
            b.store(TOP, 0, end)
            with b.kernel(args, old.data.ordered) as indices:
                self.values.update(zip(old.data.indices, indices, strict=True))
                self.instructions(old.data.body)
                for value in arrays:
                    _push(b, region.address(start, value, indices), self.new(value))
        else:
            return super().instruction(old, args)
        return None


class _Backward(Rewriter):
    def __init__(
        self, adjoint: Adjoint, saved: dict[Block, _Saved], read_only: set[Buffer]
    ) -> None:
        super().__init__(adjoint.program, read_only)
        self._adjoint, self._saved, self._here = adjoint, saved, _Saved()
        self._known: dict[Instruction, Instruction] = {}

    def _pop(self, size: Instruction | int) -> Instruction:
        top = self.builder.op("sub", self.builder.load(TOP), size)
        self.builder.store(TOP, 0, top)
        return top

    def block(self, old: Block) -> None:
        b, forward = self.builder, self._adjoint.blocks.get(old)
        self._here, self._known = self._saved[forward] if forward else _Saved(), {}
        if self._here.values:
            start = self._pop(len(self._here.values))
            for i, value in enumerate(self._here.values):
                self._known[value] = _read(b, b.op("add", start, i), value.type)
        self.instructions(old.instructions)

    def _primal(self, x: Instruction) -> Instruction:
        if x.op == "constant":
            return self.builder.constant(x.data)
        if x not in self._known:
            made = copy(self.builder, x, list(map(self._primal, x.args)))
            assert made is not None
            self._known[x] = made
        return self._known[x]

    def instruction(self, old: Instruction, args: list[Instruction]) -> Instruction | None:
        b = self.builder
        if old.op == "primal":
            return self._primal(old.data)
        if old.op == "came_from":
            return _read(b, self._pop(1), "i")
        if old.op != "kernel":
            return super().instruction(old, args)
        forward = self._adjoint.kernels[old]
        arrays = self._here.arrays[forward]
        region = _Region(b, forward, arrays, args)
        start, outside = self._pop(region.size) if arrays else args[0], dict(self._known)
        with b.kernel(args, old.data.ordered) as indices:
            if old.data.ordered:
                pairs = zip(args, indices, strict=True)
                indices = [b.op("sub", b.op("sub", n, 1), index) for n, index in pairs]
            self._known.update(zip(forward.data.indices, indices, strict=True))
            for value in arrays:
                self._known[value] = _read(b, region.address(start, value, indices), value.type)
            self.instructions(old.data.body)
        self._known = outside
        return None
