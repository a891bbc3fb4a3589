"""Activity analysis: finds the values and buffers that depend differentiably on some inputs.

Those are called *active*, and only they get tangents or adjoints.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from npgrad.compiler.native.callbacks import NumPyCall, Result, View
from npgrad.compiler.native.program import FLOAT64, Buffer, Instruction, Program
from npgrad.compiler.native.rewriter import Rewriter
from npgrad.compiler.native.slopes import has_native_derivative
from npgrad.dispatch import apply

Active = set[Instruction | Buffer]
_PASSED_ON = {"select": (1, 2), "to_single": (0,), "graft": (1,)}


def smooth_slots(instruction: Instruction) -> Sequence[int]:
    """Return the positions of the arguments in which an instruction's derivative may be nonzero."""
    if instruction.type != "f":
        return ()
    if instruction.op != "apply":
        return _PASSED_ON.get(instruction.op, ())
    primitive = instruction.data.primitive
    slots = range(0 if primitive.constant else len(instruction.args))
    return [i for i in slots if i not in primitive.flat_slots]


def find_active(program: Program, inputs: Iterable[Buffer]) -> Active:
    """Return what is active. A buffer is active if it ever holds an active value."""
    users: defaultdict[Instruction | Buffer, list[Instruction | Buffer]] = defaultdict(list)
    for each in program.walk():
        if each.op == "load":
            users[each.data].append(each)
        elif each.op in ("store", "add_to"):
            users[each.args[1]].append(each.data)
        elif each.op == "swap":
            for buffer in each.data:
                users[buffer] += each.data
        elif each.op == "call" and isinstance(each.data, NumPyCall):
            inexact = [y for y in each.data.writes if y.type == "f"]
            for buffer in (*each.data.reads, *inexact):  # A call also clears old derivatives.
                users[buffer] += [each, *inexact]
        else:
            for slot in smooth_slots(each):
                users[each.args[slot]].append(each)
    active: Active = set()
    todo: list[Instruction | Buffer] = list(inputs)
    while todo:
        item = todo.pop()
        if item not in active:
            active.add(item)
            todo += users[item]
    return active


def prepare(program: Program, inputs: Iterable[Buffer]) -> tuple[Program, Active]:
    """Return a program that can be differentiated, and its active values and buffers.

    Each active function whose derivative rule has no native code becomes a call into Python.
    """
    active = find_active(program, inputs)
    slow = {
        each for each in program.walk() if each in active and _lacks_native_derivative(each, active)
    }
    if not slow:
        return program, active
    program = _CallInserter(program, slow).run()
    return program, find_active(program, inputs)


def _lacks_native_derivative(each: Instruction, active: Active) -> bool:
    if each.op != "apply":
        return False
    slots = [i for i in smooth_slots(each) if each.args[i] in active]
    return not all(has_native_derivative(each.data, len(each.args), i) for i in slots)


class _CallInserter(Rewriter):
    """Replaces the ``slow`` instructions by calls into Python."""

    def __init__(self, program: Program, slow: set[Instruction]) -> None:
        super().__init__(program, read_only=())  # A hoisted call might raise needlessly.
        self._slow = slow

    def instruction(self, old: Instruction, args: list[Instruction]) -> Instruction | None:
        b = self.builder
        if old.op == "kernel" and not self._slow.isdisjoint(old.data.body):
            ordered = Instruction("kernel", "", old.args, old.data._replace(ordered=True))
            return super().instruction(ordered, args)
        if old not in self._slow:
            return super().instruction(old, args)
        views, result = [View(Buffer(FLOAT64), 0, np.float64) for _ in args], Buffer(FLOAT64)
        for view, arg in zip(views, args, strict=True):
            b.store(view.buffer, 0, arg)
        primitive, options = old.data.primitive, dict(old.data.options)
        call = NumPyCall(lambda *xs: [apply(primitive, xs, options)], views, [Result(result, ())])
        b.call(call, [0] * len(views))
        return b.load(result)
