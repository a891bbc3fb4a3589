"""The base class of the passes, each of which rebuilds a program through a builder."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

from npgrad.compiler.native.builder import OPERATIONS, Builder
from npgrad.compiler.native.program import ACCUMULATES, Block, Buffer, Instruction, Program


class Rewriter:
    """Copies a program without its unreachable blocks. Subclasses change what is emitted."""

    def __init__(self, program: Program, read_only: Container[Buffer] | None = None) -> None:
        self.program = program
        if read_only is None:
            read_only = set(program.inputs) - program.written()
        self.builder = Builder(read_only)
        self.values: dict[Instruction, Instruction] = {}

    def new(self, old: Instruction) -> Instruction:
        """Return the value that stands for ``old`` in the new program."""
        return self.builder.constant(old.data) if old.op == "constant" else self.values[old]

    def run(self) -> Program:
        b, old = self.builder, self.program
        sources = old.predecessors()
        starts, ends = {old.blocks[0]: b.entry}, dict[Block, Block]()
        for block in old.blocks:
            if block not in starts and block is not old.blocks[-1]:
                continue
            start = starts.setdefault(block, Block())
            start.starts_loop = block.starts_loop
            if start is not b.entry:
                b.start(start, ends.get(sources[block][0]) if len(sources[block]) == 1 else None)
            self.block(block)
            condition: Any = self.new(block.condition) if block.condition else None
            targets = block.targets
            if condition is not None and condition.op == "constant":
                condition, targets = None, [targets[condition.data]]
            ends[block], b.block.condition = b.block, condition
            b.block.targets = [starts.setdefault(target, Block()) for target in targets]
        return Program(b.blocks, old.inputs, old.outputs, old.control)

    def block(self, old: Block) -> None:
        self.instructions(old.instructions)

    def instructions(self, old: Sequence[Instruction]) -> None:
        for instruction in old:
            self.builder.site = instruction.site
            result = self.instruction(instruction, list(map(self.new, instruction.args)))
            if result is not None:
                self.values[instruction] = result

    def instruction(self, old: Instruction, args: list[Instruction]) -> Instruction | None:
        """Emit the replacement for an instruction, and return its value if it has one."""
        if old.op != "kernel":
            return copy(self.builder, old, args)
        with self.builder.kernel(args, old.data.ordered) as indices:
            self.values.update(zip(old.data.indices, indices, strict=True))
            self.instructions(old.data.body)
        return None


def copy(b: Builder, old: Instruction, args: Sequence[Instruction]) -> Instruction | None:
    """Emit a copy of an instruction, with new arguments. It must not be a kernel."""
    op = old.op
    if op == "apply":
        return b.apply(old.data, *args, kind=old.type)
    if op in OPERATIONS:
        return b.op(op, *args)
    if op == "load":
        return b.load(old.data, args[0])
    if op == "store":
        b.store(old.data, args[0], args[1])
    elif op in ACCUMULATES:
        b.accumulate(op, old.data, args[0], args[1])
    elif op == "guard":
        b.guard(args[0], old.data)
    elif op == "swap":
        b.swap(*old.data)
    elif op == "call":
        b.call(old.data, args)
    else:
        return b.effect(op, args, old.data, old.type)
    return None
