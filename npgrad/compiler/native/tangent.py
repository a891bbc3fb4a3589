"""Forward mode: builds a program that carries a tangent beside each active value.

The result is an ordinary program, so it has an adjoint and a tangent program of its own. That gives
derivatives of every order.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from npgrad.compiler.native.activity import prepare, smooth_slots
from npgrad.compiler.native.marks import UNUSED, passed_on
from npgrad.compiler.native.optimize import remove_dead_code
from npgrad.compiler.native.program import Buffer, Instruction, Program
from npgrad.compiler.native.rewriter import Rewriter
from npgrad.compiler.native.slopes import times_derivative


def with_tangents(
    program: Program, inputs: Sequence[Buffer]
) -> tuple[Program, dict[Buffer, Buffer]]:
    """Return the program with a tangent input for each of ``inputs``, and its tangent buffers."""
    rewriter = _Tangents(program, inputs)
    new, tangents = rewriter.run(), rewriter.buffers
    new.inputs = [*program.inputs, *(tangents[x] for x in inputs)]
    new.outputs = [tangents[y] for y in program.outputs if y in tangents]
    remove_dead_code(new)
    return new, tangents


class _Tangents(Rewriter):
    def __init__(self, program: Program, inputs: Sequence[Buffer]) -> None:
        program, self._active = prepare(program, inputs)
        self.buffers = {x: x.derivative(UNUSED) for x in self._active if isinstance(x, Buffer)}
        for x in inputs:
            self.buffers[x].role = "input"
        read_only = set(program.inputs) - program.written()
        super().__init__(program, read_only | {self.buffers[x] for x in inputs if x in read_only})
        self._tangents: dict[Instruction, Instruction] = {}

    def _of(self, old: Instruction) -> Instruction:
        return self._tangents.get(old) or self.builder.constant(UNUSED)

    def instruction(self, old: Instruction, args: list[Instruction]) -> Instruction | None:
        b, op = self.builder, old.op
        if op == "derivative_guard":
            return None
        if op == "call" and old in self._active:
            call = old.data
            moving = zip(call.views, call.split(args), strict=True)
            words = [
                word for view, place in moving if view.buffer in self.buffers for word in place
            ]
            b.call(call.with_tangents(self.buffers), args + words)
            return None
        result = super().instruction(old, args)
        if op == "load" and old in self._active:
            self._tangents[old] = b.load(self.buffers[old.data], args[0])
        elif old in self._active:
            assert result is not None
            self._tangents[old] = self._push(old, args, result)
        elif op == "swap" and old.data[0] in self.buffers:
            b.swap(*[self.buffers[x] for x in old.data])
        elif op == "store" and old.data in self.buffers:
            b.store(self.buffers[old.data], args[0], self._of(old.args[1]))
        elif op == "add_to" and old.args[1] in self._active:
            b.accumulate(op, self.buffers[old.data], args[0], self._of(old.args[1]))
        elif op == "reserve" and old.data in self.buffers:
            b.reserve(self.buffers[old.data], args[0])
        return result

    def _push(self, old: Instruction, args: list[Instruction], y: Instruction) -> Instruction:
        b = self.builder
        if old.op == "select":
            return b.op("select", args[0], self._of(old.args[1]), self._of(old.args[2]))
        terms = []
        for slot in (i for i in smooth_slots(old) if old.args[i] in self._active):
            g = self._of(old.args[slot])
            term = times_derivative(b, old.data, slot, g, args, y) if old.op == "apply" else g
            if term is not None:
                terms.append(passed_on(b, g, term))
        return reduce(lambda p, q: b.apply("np.add", p, q), terms, b.constant(UNUSED))
