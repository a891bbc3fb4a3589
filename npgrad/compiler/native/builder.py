"""The builder, which emits the instructions of the low-level form.

It simplifies as it goes, by constant folding, common subexpression elimination and store-to-load
forwarding.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from npgrad.compiler.native.program import (
    Block,
    Buffer,
    Callback,
    Function,
    Instruction,
    Kernel,
    Level,
    Type,
)
from npgrad.core.primitive import PRIMITIVES
from npgrad.errors import Site

Operand = Instruction | float
INT_RANGE = range(-(2**63), 2**63)

# For each operation: its result type (None for that of its last argument), and a Python function
# that evaluates it on constants.
OPERATIONS: dict[str, tuple[Type | None, Callable[..., Any]]] = {
    "add": (None, operator.add),
    "sub": (None, operator.sub),
    "mul": (None, operator.mul),
    "floordiv": (None, lambda x, y: x // y if y else 0),
    "mod": (None, lambda x, y: x % y if y else 0),
    "min": (None, min),
    "max": (None, max),
    "and": (None, operator.and_),
    "or": (None, operator.or_),
    "xor": (None, operator.xor),
    "shl": (None, lambda x, y: x << (y & 63)),
    "shr": (None, lambda x, y: x >> (y & 63)),
    "lt": ("b", operator.lt),
    "le": ("b", operator.le),
    "eq": ("b", operator.eq),
    "below": ("b", lambda x, y: 0 <= x < y),
    "not": ("b", operator.not_),
    "add_fits": ("b", lambda x, y: x + y in INT_RANGE),
    "sub_fits": ("b", lambda x, y: x - y in INT_RANGE),
    "mul_fits": ("b", lambda x, y: x * y in INT_RANGE),
    "select": (None, lambda condition, x, y: x if condition else y),
    "widen": ("i", int),
    "to_float": ("f", float),
    "truncate": ("i", lambda x: int(x) if abs(x) < 2**63 else 0),
    "bits": ("i", lambda x: int(np.float64(x).view(np.int64))),
    "from_bits": ("f", lambda x: float(np.int64(x).view(np.float64))),
    "to_single": ("f", lambda x: float(np.float32(x))),
    "detach": ("f", float),  # Returns its argument, without a derivative.
    "graft": ("f", lambda x, y: x),  # The first argument's value, the second's derivative.
}
_IDENTITIES = {"add": 0, "sub": 0, "mul": 1, "floordiv": 1, "or": 0, "xor": 0}
_COMMUTATIVE = {"add", "mul", "or", "xor", "and"}


def function(name: str) -> Function:
    return Function(PRIMITIVES[name])


class Builder:
    """Appends instructions to one basic block at a time.

    Values that are invariant during a run are hoisted to the entry block.

    Parameters
    ----------
    read_only
        The buffers that the program never writes to, as far as they are known.
    wraps
        Whether integers wrap around on overflow, as those in NumPy's arrays do.
    """

    def __init__(self, read_only: Container[Buffer] = (), wraps: bool = False) -> None:
        self.wraps = wraps
        self.entry = self.block = Block()
        self.blocks = [self.entry]
        self.read_only = read_only
        self.site: Site | None = None
        self.writes = 0  # Incremented whenever existing memory may have changed.
        self._constants: dict[Any, Instruction] = {}
        self._invariants: dict[Any, Instruction] = {}
        self._values: dict[Any, Instruction] = {}
        self._memory: dict[Buffer, dict[Instruction, Instruction]] = {}
        self._known_at_end: dict[Block, Any] = {}
        self._body: list[Instruction] | None = None
        self._in_body: dict[Any, Instruction] = {}

    def constant(self, value: Operand) -> Instruction:
        if isinstance(value, Instruction):
            return value
        if type(value) is int and value not in INT_RANGE:
            value = (value + 2**63) % 2**64 - 2**63
        key = repr(value)
        if key not in self._constants:
            kind: Type = "b" if type(value) is bool else "i" if type(value) is int else "f"
            self._constants[key] = Instruction("constant", kind, (), value, Level.RUN)
        return self._constants[key]

    def new_block(self, after: Block | None = None) -> Block:
        """Continue in a new block.

        If ``after`` is its only predecessor, the values known at the end of ``after`` are reused.
        """
        return self.start(Block(), after)

    def start(self, block: Block, after: Block | None = None) -> Block:
        """Continue in ``block``, to which other blocks may already jump.

        If ``after`` is its only predecessor, the values known at the end of ``after`` are reused.
        """
        self.blocks.append(block)
        self._switch(block, after)
        return block

    def resume(self, block: Block) -> None:
        """Continue at the end of an earlier block that has no targets yet."""
        if block is not self.block:
            self._switch(block, block)

    def _switch(self, block: Block, like: Block | None) -> None:
        self._known_at_end[self.block] = self._values, self._memory
        values, memory = self._known_at_end.get(like, ({}, {})) if like else ({}, {})
        self._values, self._memory = dict(values), {x: dict(at) for x, at in memory.items()}
        self.block = block
        self.writes += 1

    def _place(self, key: Any, make: Callable[[Level], Instruction], level: Level) -> Instruction:
        table = (self._invariants, self._values, self._in_body)[level]
        found = table.get(key)
        if found is None:
            found = table[key] = make(level)
            (self.entry.instructions, self.block.instructions, self._body or [])[level].append(
                found
            )
        return found

    def _pure(self, op: str, kind: Type, args: tuple[Instruction, ...], data: Any) -> Instruction:
        level = max([x.level for x in args])
        return self._place(
            (op, args, data), lambda at: Instruction(op, kind, args, data, at, self.site), level
        )

    def placeholder(self, op: str, kind: Type, data: Any, level: Level) -> Instruction:
        """Emit a placeholder for a value that a later pass supplies."""
        return self._place((op, data), lambda at: Instruction(op, kind, (), data, at), level)

    def effect(self, op: str, args: Sequence[Operand], data: Any, kind: Type = "") -> Instruction:
        """Emit an instruction that is neither hoisted nor merged with an equal one."""
        level = Level.BLOCK if self._body is None else Level.ELEMENT
        made = Instruction(op, kind, tuple(map(self.constant, args)), data, level, self.site)
        (self.block.instructions if self._body is None else self._body).append(made)
        return made

    def op(self, op: str, *operands: Operand) -> Instruction:
        """Emit one of ``OPERATIONS``, or return a simpler value that is equal to its result."""
        args = tuple(map(self.constant, operands))
        kind, meaning = OPERATIONS[op]
        if all(x.op == "constant" for x in args):
            with np.errstate(all="ignore"):
                return self.constant(meaning(*[x.data for x in args]))
        if op in _COMMUTATIVE and args[0].op == "constant":
            args = args[::-1]
        return self._simpler(op, args) or self._pure(op, kind or args[-1].type, args, None)

    def _simpler(self, op: str, args: tuple[Instruction, ...]) -> Instruction | None:
        first, last = args[0], args[-1]
        if op == "select":
            if first.op == "constant" or args[1] is last:
                return args[1] if first.value else last
        elif op == "not" and first.op == "not":
            return first.args[0]
        elif op in ("sub", "lt", "le", "eq") and first.type == "i":
            if (gap := difference(first, last)) is not None:
                return self.constant(OPERATIONS[op][1](gap, 0))
        elif op in ("min", "max") and (gap := difference(first, last)) is not None:
            return first if (gap < 0) == (op == "min") else last
        elif op in ("or", "and") and first is last:
            return first
        if last.op != "constant" or op == "select":
            return None
        if last.data == _IDENTITIES.get(op) or (op == "and" and last.data is True):
            return first
        is_absorbing = (op in ("mul", "and") and not last.data) or (
            op == "or" and last.data is True
        )
        return last if is_absorbing else None

    def apply(self, f: Function | str, *operands: Operand, kind: Type = "f") -> Instruction:
        """Emit a function of floats. ``f`` may be the name of its primitive."""
        f = function(f) if isinstance(f, str) else f
        args = tuple([self.constant(x if type(x) is not int else float(x)) for x in operands])
        ufunc = f.primitive.ufunc
        if ufunc is not None and all(x.op == "constant" for x in args):
            with np.errstate(all="ignore"):
                return self.constant(ufunc(*[float(x.data) for x in args]).item())
        if len(args) == 2 and f.primitive.name in _NEUTRAL:
            neutral, either_side = _NEUTRAL[f.primitive.name]
            for x, y in (args, args[::-1])[: 1 + either_side]:
                if y.op == "constant" and repr(y.data) == neutral:
                    return x
        return self._pure("apply", kind, args, f)

    def test(self, name: str, *operands: Operand) -> Instruction:
        """Emit a function of floats whose result is a bool."""
        return self.apply(name, *operands, kind="b")

    def sum(self, terms: Sequence[Operand]) -> Instruction:
        """Emit the sum of some ints."""
        total = self.constant(0)
        for term in terms:
            total = self.op("add", total, term)
        return total

    def product(self, factors: Sequence[Operand]) -> Instruction:
        """Emit the product of some ints."""
        total = self.constant(1)
        for factor in factors:
            total = self.op("mul", total, factor)
        return total

    def load(self, buffer: Buffer, address: Operand = 0) -> Instruction:
        at = self.constant(address)
        is_inside = at.op == "constant" and 0 <= at.data < (buffer.size or 0) * buffer.width
        if is_inside and buffer.contents is not None:
            return self.constant(buffer.contents.view(buffer.contents.real.dtype)[at.data].item())
        if is_inside and buffer in self.read_only:
            args = (at,)
            return self._place(
                (buffer, at),
                lambda to: Instruction("load", buffer.type, args, buffer, to),
                at.level,
            )
        known = self._memory.setdefault(buffer, {})
        if at not in known:
            known[at] = self.effect("load", [at], buffer, buffer.type)
        return known[at]

    def load_if(self, buffer: Buffer, address: Operand, condition: Instruction) -> Instruction:
        """Emit a conditional load, which reads nothing and gives 0 where the condition is false."""
        args, kind = (self.constant(address), condition), buffer.type
        level = Level.BLOCK if self._body is None else Level.ELEMENT
        return self._place(
            (buffer, args), lambda at: Instruction("load_if", kind, args, buffer, at), level
        )

    def store(self, buffer: Buffer, address: Operand, value: Operand) -> None:
        at, value = self.constant(address), self.constant(value)
        self.effect("store", [at, value], buffer)
        known = self._memory.setdefault(buffer, {})
        for other in [x for x in known if x.op != "constant" or at.op != "constant"]:
            if not difference(other, at):
                del known[other]
        known[at] = value

    def accumulate(self, op: str, buffer: Buffer, address: Operand, value: Operand) -> None:
        """Emit ``add_to``, ``max_to`` or ``min_to``. In a kernel, terms may come in any order."""
        if self._body is not None:
            self.effect(op, [address, value], buffer)
            self._memory.pop(buffer, None)
            return
        old = self.load(buffer, address)
        if buffer.type == "f":
            new = self.apply(FOLDS[op][0], old, value)
            new = new if op == "add_to" else self.op("detach", new)
        else:
            new = self.op(FOLDS[op][1 + (buffer.type == "b")], old, value)
        self.store(buffer, address, new)

    def guard(self, condition: Operand, reason: Any) -> None:
        """Emit a guard, which stops the run unless the condition holds."""
        holds = self.constant(condition)
        if holds.value is not True and ("guard", holds) not in self._values:
            guard = self.effect("guard", [holds], reason)
            if self._body is None:
                self._values["guard", holds] = guard

    def reserve(self, buffer: Buffer, size: Operand) -> None:
        """Grow a buffer to at least ``size`` elements, keeping its contents."""
        self.effect("reserve", [size], buffer)

    def swap(self, a: Buffer, b: Buffer) -> None:
        self._forget(self.effect("swap", [], (a, b)))

    def call(self, callback: Callback, words: Sequence[Operand]) -> None:
        self._forget(self.effect("call", words, callback))

    def _forget(self, instruction: Instruction) -> None:
        for buffer in instruction.written():
            self._memory.pop(buffer, None)

    @property
    def in_kernel(self) -> bool:
        return self._body is not None

    @contextmanager
    def kernel(
        self, extents: Sequence[Operand], ordered: bool = False, fresh: Iterable[Buffer] = ()
    ) -> Iterator[list[Instruction]]:
        """Emit a kernel whose body is the ``with`` block, and yield its induction variables."""
        lengths = list(map(self.constant, extents))
        indices = [Instruction("index", "i", level=Level.ELEMENT) for _ in lengths]
        used = [index for index, n in zip(indices, lengths, strict=True) if n.value != 1]
        given = [index if index in used else self.constant(0) for index in indices]
        if not used:
            yield given
            return
        memory, self._memory, self._body, self._in_body = self._memory, {}, list(used), {}
        try:
            yield given
        finally:
            body, self._memory, self._body = self._body[len(used) :], memory, None
        counts = [n for n in lengths if n.value != 1]
        self._forget(self.effect("kernel", counts, Kernel(used, body, ordered, frozenset(fresh))))

    def jump(self, target: Block) -> None:
        self.block.targets = [target]

    def branch(self, condition: Instruction) -> tuple[Block, Block]:
        """End the current block with a branch, and return its false and its true successor."""
        source = self.block
        source.condition, source.targets = condition, [self.new_block(source) for _ in range(2)]
        return source.targets[0], source.targets[1]

    @contextmanager
    def when(self, condition: Instruction) -> Iterator[None]:
        """Make the instructions emitted in the ``with`` block run only if the condition holds."""
        skipped, after = self.branch(condition)[0], Block()
        skipped.targets = [after]
        yield
        self.jump(after)
        self.start(after)


# The operation behind each accumulation: on floats, on ints and on bools.
FOLDS = {
    "add_to": ("np.add", "add", "or"),
    "max_to": ("np.maximum", "max", "or"),
    "min_to": ("np.minimum", "min", "and"),
}
_NEUTRAL = {
    "np.add": ("-0.0", True),
    "np.subtract": ("0.0", False),
    "np.multiply": ("1.0", True),
    "np.divide": ("1.0", False),
    "np.power": ("1.0", False),
}


def linear_form(x: Instruction, depth: int = 12) -> dict[Instruction | None, int]:
    """Return an int as a linear combination, mapping each term to its constant coefficient.

    The constant term has the key ``None``.
    """
    if x.op == "constant":
        return {None: x.data}
    if depth and x.op == "mul" and x.args[1].op == "constant":
        return {term: n * x.args[1].data for term, n in linear_form(x.args[0], depth - 1).items()}
    if not depth or x.op not in ("add", "sub"):
        return {x: 1}
    form, sign = linear_form(x.args[0], depth - 1), 1 if x.op == "add" else -1
    for term, factor in linear_form(x.args[1], min(depth - 1, 6)).items():
        form[term] = form.get(term, 0) + sign * factor
    return form


def difference(x: Instruction, y: Instruction) -> int | None:
    """Return ``x - y`` for two ints if it is known to be a constant, or else ``None``."""
    if x is y:
        return 0
    left, right = linear_form(x), linear_form(y)
    gap = left.pop(None, 0) - right.pop(None, 0)
    is_constant = all(left.get(term, 0) == right.get(term, 0) for term in left.keys() | right)
    return gap if is_constant else None


def static_size(extents: Sequence[Instruction]) -> int | None:
    """Return the product of some extents if all are constants, or else ``None``."""
    values = [n.value for n in extents]
    return None if None in values else math.prod(values)
