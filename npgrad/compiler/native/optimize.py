"""Unrolls small kernels and removes dead code, so that small arrays become scalar values.

LLVM would do both, but only after the backward pass has decided what to keep on its tape.
"""

from __future__ import annotations

import itertools
from collections import defaultdict

from npgrad.compiler.native.builder import static_size
from npgrad.compiler.native.program import DRAWS, SMALL, WRITES, Block, Buffer, Instruction, Program
from npgrad.compiler.native.rewriter import Rewriter

_MAX_UNROLLED = 1600  # Instructions, for one kernel.
_MAX_UNROLLED_ON_LARGE = 20  # Iterations, for a kernel that accesses part of a large array.
_ALWAYS_KEPT = ("guard", "derivative_guard", "call", "sample", "call_if_not_finite")


def optimize(program: Program) -> Program:
    remove_dead_code(program)
    program = _Unroller(program).run()
    remove_dead_code(program)
    _merge_blocks(program)
    return program


class _Unroller(Rewriter):
    def instruction(self, old: Instruction, args: list[Instruction]) -> Instruction | None:
        count = static_size(args) if old.op == "kernel" else None
        if count is None or count > SMALL or count * len(old.data.body) > _MAX_UNROLLED:
            return super().instruction(old, args)
        buffers = [each.data for each in old.data.body if isinstance(each.data, Buffer)]
        if count > _MAX_UNROLLED_ON_LARGE and any(
            x.size is None or x.size > SMALL for x in buffers
        ):
            return super().instruction(old, args)
        for position in itertools.product(*[range(n.data) for n in args]):
            indices = map(self.builder.constant, position)
            self.values.update(zip(old.data.indices, indices, strict=True))
            self.instructions(old.data.body)
        return None


def remove_dead_code(program: Program) -> None:
    """Remove, in place, the instructions that no output, guard, call or branch depends on."""
    writers: defaultdict[Buffer, list[Instruction]] = defaultdict(list)
    kernel_of: dict[Instruction, Instruction] = {}
    todo: list[Instruction | Buffer] = [*program.outputs, program.control, DRAWS]
    todo += [block.condition for block in program.blocks if block.condition]
    for each in program.walk():
        if each.op == "kernel":
            kernel_of.update(dict.fromkeys(each.data.body, each))
        elif each.op in _ALWAYS_KEPT:
            todo.append(each)
        elif each.op in WRITES or each.op == "swap":
            for buffer in each.written():
                writers[buffer].append(each)
    live: set[Instruction | Buffer] = set()
    while todo:
        item = todo.pop()
        if item in live:
            continue
        live.add(item)
        if isinstance(item, Buffer):
            todo += writers[item]
            continue
        todo += item.args
        if item in kernel_of:
            todo.append(kernel_of[item])
        if item.op == "load":
            todo.append(item.data)
        elif item.op == "swap":
            todo += item.data
        elif item.op == "call":
            todo += (*item.data.reads, *item.data.writes)
    for block in program.blocks:
        block.instructions = [each for each in block.instructions if each in live]
        for each in block.instructions:
            if each.op == "kernel":
                each.data.body[:] = [inner for inner in each.data.body if inner in live]


def _merge_blocks(program: Program) -> None:
    """Merge each block into its only predecessor, if that predecessor has no other successor."""
    sources, merged = program.predecessors(), set[Block]()
    for block in program.blocks[1:]:
        while block not in merged and len(block.targets) == 1:
            [target] = block.targets
            if len(sources[target]) > 1 or target.starts_loop or target is program.blocks[-1]:
                break
            block.instructions += target.instructions
            block.targets, block.condition = target.targets, target.condition
            merged.add(target)
    program.blocks = [block for block in program.blocks if block not in merged]
