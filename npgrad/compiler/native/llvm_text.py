"""Helpers that build the text of a function in LLVM IR, on scalars or on vectors."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from npgrad.compiler.native.numpy_loops import InnerLoop

Number = bool | int | float
Operand = str | Number  # The name of a value, or a constant.
Typed = tuple[str, str]  # The name of a value, and its type.
_SUFFIXES = {"double": "f64", "float": "f32"}
DATA_OFFSET = object.__basicsize__  # An ndarray's data pointer follows the object header.
# Without these attributes, LLVM spills registers across cache lines, and on some processors it
# splits wide vectors.
FUNCTION_TRAITS = 'nounwind alignstack(64) "probe-stack"="inline-asm" "prefer-vector-width"="512"'


def literal(value: Number) -> str:
    if type(value) is float:
        return f"0x{struct.unpack('<Q', struct.pack('<d', value))[0]:016X}"
    return str(value).lower()


def vector_type(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def suffix(element: str, lanes: int) -> str:
    """Return a type as it appears in the names of intrinsics."""
    return f"v{lanes}" * (lanes > 1) + _SUFFIXES.get(element, element)


def listed(element: str, values: Iterable[Number]) -> str:
    """Return the text of a constant vector."""
    return f"<{', '.join(f'{element} {literal(value)}' for value in values)}>"


def read_word(name: str, pointer: str, position: int | str) -> str:
    """Return the lines that load one element of an int64 array, for use in handwritten IR."""
    at = f"%{name}.at = getelementptr i64, i64* %{pointer}, i64 {position}"
    return f"{at}\n  %{name} = load i64, i64* %{name}.at"


class Text:
    """The lines of one LLVM function, with methods that append instructions.

    Attributes
    ----------
    lanes
        The number of vector lanes of the operations that are emitted next.
    real
        The LLVM type in which those operations compute floats.
    symbols
        The addresses of the functions that the text calls, apart from those of the C library.
    """

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.allocas: list[str] = []
        self.declarations: dict[str, str] = {}
        self.symbols: dict[str, int] = {}
        self.lanes, self.real, self.label = 1, "double", "entry"
        self._count = 0

    def fresh(self, prefix: str = "%v") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def emit(self, text: str) -> str:
        name = self.fresh()
        self.lines.append(f"{name} = {text}")
        return name

    def alloca(self, kind: str) -> str:
        name = self.fresh()
        self.allocas.append(f"{name} = alloca {kind}")
        return name

    def start_block(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.label = label

    def element(self, kind: str) -> str:
        """Return the LLVM type for ``"f"``, ``"i"`` or ``"b"``. Other text is already a type."""
        return self.real if kind == "f" else "i64" if kind == "i" else "i1" if kind == "b" else kind

    def type(self, kind: str) -> str:
        return vector_type(self.element(kind), self.lanes)

    def operand(self, x: Operand, kind: str = "f") -> str:
        if isinstance(x, str):
            return x
        element = self.element(kind)
        if element == "float":
            x = float(np.float32(x))
        text = literal(float(x) if element == "double" else x)
        return text if self.lanes == 1 else f"<{', '.join([f'{element} {text}'] * self.lanes)}>"

    def binary(self, op: str, x: Operand, y: Operand, kind: str = "f") -> str:
        return self.emit(f"{op} {self.type(kind)} {self.operand(x, kind)}, {self.operand(y, kind)}")

    def select(self, condition: str, x: Operand, y: Operand, kind: str = "f") -> str:
        of, x, y = self.type(kind), self.operand(x, kind), self.operand(y, kind)
        return self.emit(f"select {self.type('b')} {condition}, {of} {x}, {of} {y}")

    def cast(self, op: str, x: str, source: str, result: str) -> str:
        return self.emit(f"{op} {self.type(source)} {x} to {self.type(result)}")

    def call(self, result: str, function: str, *args: Typed, traits: str = "") -> str:
        types = ", ".join(kind for _, kind in args)
        self.declarations.setdefault(function, f"declare {result} @{function}({types}) {traits}")
        text = f"call {result} @{function}({', '.join(f'{kind} {x}' for x, kind in args)})"
        if result != "void":
            return self.emit(text)
        self.lines.append(text)
        return ""

    def intrinsic(self, name: str, *xs: Operand, kind: str = "f") -> str:
        """Call an LLVM intrinsic whose operands and result have the same type."""
        of, function = self.type(kind), f"llvm.{name}.{suffix(self.element(kind), self.lanes)}"
        return self.call(of, function, *[(self.operand(x, kind), of) for x in xs])

    def shuffle(self, of: str, x: str, y: str, picks: Sequence[int]) -> str:
        mask = f"<{len(picks)} x i32> {listed('i32', picks)}"
        return self.emit(f"shufflevector {of} {x}, {of} {y}, {mask}")

    def splat(self, x: str, kind: str) -> str:
        """Return a vector that has the scalar ``x`` in every lane."""
        of = self.type(kind)
        first = self.emit(f"insertelement {of} poison, {self.element(kind)} {x}, i32 0")
        zeros = f"<{self.lanes} x i32> zeroinitializer"
        return self.emit(f"shufflevector {of} {first}, {of} poison, {zeros}")

    def lane(self, x: str, i: int, kind: str) -> str:
        return x if self.lanes == 1 else self.emit(f"extractelement {self.type(kind)} {x}, i32 {i}")

    def assembled(self, element_at: Callable[[int], str], kind: str) -> str:
        """Build a vector from a function that emits the code for one lane."""
        if self.lanes == 1:
            return element_at(0)
        of, element, vector = self.type(kind), self.element(kind), "poison"
        for i in range(self.lanes):
            vector = self.emit(f"insertelement {of} {vector}, {element} {element_at(i)}, i32 {i}")
        return vector

    def in_all_lanes(self, condition: str) -> str:
        if self.lanes == 1:
            return condition
        bits = self.emit(f"bitcast {self.type('b')} {condition} to i{self.lanes}")
        return self.emit(f"icmp eq i{self.lanes} {bits}, -1")

    def from_libm(self, name: str, *xs: str) -> str:
        """Call a function of the C library once for each lane."""
        name += "f" * (self.real == "float")

        def element_at(i: int) -> str:
            args = [(self.lane(x, i, "f"), self.real) for x in xs]
            return self.call(self.real, name, *args, traits="nounwind readnone")

        return self.assembled(element_at, "f")

    def from_loop(self, loop: InnerLoop, xs: Sequence[str], uniform: Sequence[bool] = ()) -> str:
        """Call a ufunc's inner loop on the lanes.

        Operands that are ``uniform`` across the lanes get a stride of 0, for which it has fast
        paths.
        """
        of, count = self.type("f"), len(xs) + 1
        cells, size = [self.alloca(of) for _ in range(count)], 4 if self.real == "float" else 8
        pointers, words = self.alloca(f"{of}*, i32 {count}"), self.alloca(f"i64, i32 {count + 1}")
        for i, cell in enumerate(cells):
            at = self.emit(f"getelementptr {of}*, {of}** {pointers}, i64 {i}")
            self.lines.append(f"store {of}* {cell}, {of}** {at}")
        steps = [0 if i < len(uniform) and uniform[i] else size for i in range(count)]
        for i, word in enumerate([*steps, self.lanes]):
            length = self.emit(f"getelementptr i64, i64* {words}, i64 {i}")
            self.lines.append(f"store i64 {word}, i64* {length}")
        self.lines += [f"store {of} {x}, {of}* {at}" for x, at in zip(xs, cells, strict=False)]
        self.symbols[loop.name], data = loop.function, "null"
        if loop.data:
            data = f"@{loop.name}.data"
            self.symbols[data[1:]] = loop.data
            self.declarations[data] = f"{data} = external global i8"
        operands = self.emit(f"bitcast {of}** {pointers} to i8*")
        self.call(
            "void", loop.name, (operands, "i8*"), (length, "i64*"), (words, "i64*"), (data, "i8*")
        )
        return self.emit(f"load {of}, {of}* {cells[-1]}")

    def either(self, condition: str, usual: str, rare: Callable[[], str]) -> str:
        """Return ``usual`` in the lanes where the condition holds, and ``rare()`` in the others.

        The code of ``rare`` runs only if the condition fails in some lane.
        """
        holds, before, slow, after = (
            self.in_all_lanes(condition),
            self.label,
            *map(self.fresh, "bb"),
        )
        self.lines.append(f"br i1 {holds}, label %{after}, label %{slow}, !prof !0")
        self.start_block(slow)
        mended = self.select(condition, usual, rare())
        self.lines.append(f"br label %{after}")
        slow = self.label
        self.start_block(after)
        return self.emit(f"phi {self.type('f')} [{usual}, %{before}], [{mended}, %{slow}]")


LIKELY = '!0 = !{!"branch_weights", i32 100000, i32 1}'  # Every module defines it.
