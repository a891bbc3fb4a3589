"""Reverse mode: builds the adjoint of a program, with placeholders for the forward values.

The adjoint has the program's basic blocks with the edges reversed. ``taping.py`` then decides which
forward values are saved on the tape, and which are recomputed.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce

import numpy as np

from npgrad.compiler.native.activity import Active, smooth_slots
from npgrad.compiler.native.builder import Builder
from npgrad.compiler.native.callbacks import Mode, ReverseCall
from npgrad.compiler.native.marks import UNUSED, is_unused, passed_on
from npgrad.compiler.native.optimize import remove_dead_code
from npgrad.compiler.native.program import INT64, Block, Buffer, Instruction, Program
from npgrad.compiler.native.slopes import times_derivative


@dataclass
class Adjoint:
    """An adjoint program, in which each ``primal`` instruction stands for a forward value.

    Attributes
    ----------
    buffers
        The adjoint of each active buffer.
    blocks
        For each block of the adjoint, the forward block that it reverses.
    kernels
        For each kernel of the adjoint, the forward kernel that it reverses.
    suspects
        The instructions that ``findings`` refers to, numbered from 1.
    findings
        Two numbers that a masked pass sets: that of the first instruction whose derivative was not
        finite, and that of the last one that was differentiated at a kink.
    """

    program: Program
    buffers: dict[Buffer, Buffer]
    blocks: dict[Block, Block] = field(default_factory=dict)
    kernels: dict[Instruction, Instruction] = field(default_factory=dict)
    suspects: list[Instruction] = field(default_factory=list)
    findings: Buffer = field(default_factory=lambda: Buffer(INT64, 2, "state"))


def reverse(program: Program, active: Active, inputs: Sequence[Buffer], mode: Mode) -> Adjoint:
    return _Reverser(program, active, mode).run(inputs)


class _Reverser:
    def __init__(self, program: Program, active: Active, mode: Mode) -> None:
        self._program, self._active, self._mode = program, active, mode
        self._b = Builder()
        self._zero = UNUSED  # Adding -0.0 changes nothing, so LLVM can drop the addition.
        buffers = {x: x.derivative(self._zero) for x in active if isinstance(x, Buffer)}
        self._result = Adjoint(Program([], [], [], program.control), buffers)
        # Buffers for the adjoints of values that are used in another block or kernel.
        self._slots: dict[Instruction, Buffer] = {}
        self._pending: dict[Instruction, Instruction] = {}

    def run(self, inputs: Sequence[Buffer]) -> Adjoint:
        b, old, result = self._b, self._program, self._result
        sources, backward_of = old.predecessors(), {block: Block() for block in old.blocks}
        b.jump(backward_of[old.blocks[-1]])
        order = _reverse_postorder(old.blocks[-1], sources)
        for block in filter(set(order).__contains__, reversed(old.blocks)):
            backward = b.start(backward_of[block])
            result.blocks[backward], backward.starts_loop = block, block.starts_loop
            self._scope(block.instructions)
            backward.targets = [backward_of[source] for source in sources[block]]
            if len(backward.targets) > 1:
                backward.condition = b.effect("came_from", [], None, "i")
        first = old.blocks[0]
        blocks = [b.entry, *(backward_of[x] for x in order if x is not first), backward_of[first]]
        outputs = [*(result.buffers[x] for x in inputs), result.findings]
        result.program = Program(blocks, [], outputs, old.control)
        remove_dead_code(result.program)
        return result

    def _primal(self, old: Instruction) -> Instruction:
        b = self._b
        if old.op == "constant":
            return b.constant(old.data)
        return b.placeholder("primal", old.type, old, old.level)

    def _send(self, to: Instruction, g: Instruction | None) -> None:
        if g is not None and to in self._active:
            known = self._pending.get(to)
            self._pending[to] = g if known is None else self._b.apply("np.add", known, g)

    def _scope(self, instructions: Sequence[Instruction]) -> None:
        """Reverse a block or the body of a kernel."""
        b, outer, self._pending = self._b, self._pending, {}
        for old in reversed(instructions):
            b.site = old.site
            self._step(old)
        for value, g in self._pending.items():
            if value not in self._slots:
                self._slots[value] = Buffer(np.dtype(np.float64))
                self._slots[value].fill = self._zero
            b.accumulate("add_to", self._slots[value], 0, g)
        self._pending = outer

    def _take(self, buffer: Buffer, address: Instruction | int) -> Instruction:
        g = self._b.load(buffer, address)
        self._b.store(buffer, address, self._zero)
        return g

    def _step(self, old: Instruction) -> None:
        b, op, adjoints = self._b, old.op, self._result.buffers
        if op == "kernel":
            self._kernel(old)
        elif op == "call" and old in self._active:
            of_views = [adjoints.get(view.buffer) for view in old.data.views]
            of_results = [adjoints.get(result.buffer) for result in old.data.results]
            b.call(ReverseCall(old.data, of_views, of_results, self._mode), [])
        elif old in self._active:
            if old in self._slots:
                self._send(old, self._take(self._slots[old], 0))
            if (g := self._pending.pop(old, None)) is not None:
                self._pull(old, g)
        elif op == "swap" and old.data[0] in adjoints:
            b.swap(*[adjoints[x] for x in old.data])
        elif op == "store" and old.data in adjoints:
            self._send(old.args[1], self._take(adjoints[old.data], self._primal(old.args[0])))
        elif op == "add_to" and old.args[1] in self._active:
            self._send(old.args[1], b.load(adjoints[old.data], self._primal(old.args[0])))

    def _kernel(self, old: Instruction) -> None:
        b, kernel = self._b, old.data
        extents = list(map(self._primal, old.args))
        with b.kernel(extents, kernel.ordered):
            self._scope(kernel.body)
        self._result.kernels[b.block.instructions[-1]] = old

    def _pull(self, old: Instruction, g: Instruction) -> None:
        b = self._b
        if old.op == "load":
            b.accumulate("add_to", self._result.buffers[old.data], self._primal(old.args[0]), g)
        elif old.op == "select":
            condition = self._primal(old.args[0])
            self._send(old.args[1], b.op("select", condition, g, self._zero))
            self._send(old.args[2], b.op("select", condition, self._zero, g))
        elif old.op != "apply":
            self._send(old.args[-1], g)
        elif old.data.primitive.name == "kink":
            self._pull_kink(old, g)
        else:
            slots = [i for i in smooth_slots(old) if old.args[i] in self._active]
            args, y = list(map(self._primal, old.args)), self._primal(old)
            if self._mode.nudges and not old.data.primitive.linear:
                args, y = self._nudged(args, y, slots)
            for slot in slots:
                term = times_derivative(b, old.data, slot, g, args, y)
                self._send(old.args[slot], term and self._finished(old, g, term))

    def _pull_kink(self, old: Instruction, g: Instruction) -> None:
        """Reverse a ``kink`` instruction.

        At the kink, an ordinary pass sends NaN. That triggers the masked pass, which warns if the
        element is used.
        """
        b = self._b
        at = b.test("np.not_equal", self._primal(old.args[1]), 0.0)
        self._send(old.args[0], g)
        if self._mode.masked:
            self._note(1, old, b.op("and", at, b.op("not", is_unused(b, g))))
        elif not self._mode.probes:
            self._send(old.args[2], b.op("select", at, float("nan"), self._zero))

    def _nudged(
        self, args: list[Instruction], y: Instruction, slots: list[int]
    ) -> tuple[list[Instruction], Instruction]:
        """Replace the active operands by 1 where all of them are 0, as a probe does.

        See ``Mode``.
        """
        b = self._b
        zeros = [b.test("np.equal", args[i], 0.0) for i in slots]
        at_zero = reduce(lambda p, q: b.op("and", p, q), zeros)
        moved = [b.op("select", at_zero, 1.0, x) if i in slots else x for i, x in enumerate(args)]
        return moved, b.op("select", b.op("and", at_zero, b.test("np.equal", y, 0.0)), 1.0, y)

    def _finished(self, old: Instruction, g: Instruction, term: Instruction) -> Instruction:
        b = self._b
        if self._mode.probes:
            size = b.apply("np.absolute", term) if self._mode.bounds else term
            return b.op("select", b.test("np.isfinite", term), size, 0.0)
        if not self._mode.masked:
            return term
        term = passed_on(b, g, term)
        if not old.data.primitive.linear:
            is_new = b.op("and", b.test("np.isfinite", g), b.op("not", b.test("np.isfinite", term)))
            self._note(0, old, is_new)
        return term

    def _note(self, which: int, old: Instruction, condition: Instruction) -> None:
        self._result.suspects.append(old)
        number = self._b.op("select", condition, len(self._result.suspects), 0)
        self._b.accumulate("max_to", self._result.findings, which, number)


def _reverse_postorder(start: Block, edges: dict[Block, list[Block]]) -> list[Block]:
    order, seen, stack = [], {start}, [(start, iter(edges[start]))]
    while stack:
        following = next((block for block in stack[-1][1] if block not in seen), None)
        if following is None:
            order.append(stack.pop()[0])
        else:
            seen.add(following)
            stack.append((following, iter(edges[following])))
    return order[::-1]
