"""Prints loads, stores and accumulations as LLVM IR, for scalars and for vectors."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from npgrad.compiler.native.llvm_text import Number, listed, suffix, vector_type
from npgrad.compiler.native.llvm_values import ValueWriter
from npgrad.compiler.native.loop_order import MAX_SHUFFLED_STEP
from npgrad.compiler.native.program import Buffer

_ZEROS = "@zeros = private constant [512 x i64] zeroinitializer"


class Value(NamedTuple):
    """An LLVM value in a kernel.

    Attributes
    ----------
    step
        ``None`` if ``name`` is a vector. Otherwise ``name`` is a scalar, the value of the first
        vector lane, and each further lane is larger by ``step``.
    """

    name: str
    step: int | None = 0
    is_single: bool = False


def stored_type(buffer: Buffer) -> str:
    bits = 8 * buffer.dtype.itemsize // buffer.width
    return {32: "float", 64: "double"}[bits] if buffer.type == "f" else f"i{bits}"


def identity(op: str, kind: str) -> Number:
    """Return the value from which an accumulation starts."""
    if kind == "b":
        return op == "min_to"
    if op == "add_to":
        return -0.0 if kind == "f" else 0
    if kind == "f":
        return math.inf if op == "min_to" else -math.inf
    return 2**63 - 1 if op == "min_to" else -(2**63)


class MemoryWriter(ValueWriter):
    """Emits memory accesses. Floats are loaded and stored in the precision of their buffer.

    Attributes
    ----------
    mask
        Which vector lanes are in use, in the last vector of a loop. The first lane always is.
    keeps_flags
        Whether unused lanes must set no floating-point flag. They then repeat the first lane.
    """

    mask: str | None = None
    keeps_flags = False

    def pointer(self, buffer: Buffer) -> str:
        """Return a pointer to the first element of a buffer."""
        raise NotImplementedError

    def tag(self, buffer: Buffer) -> str:
        """Return the metadata for an access to a buffer, which tells LLVM what it may alias."""
        return ""

    @contextmanager
    def with_lanes(self, lanes: int) -> Iterator[None]:
        before, self.lanes = self.lanes, lanes
        yield
        self.lanes = before

    def spread(self, x: Value, kind: str) -> str:
        """Expand a value to a full vector."""
        if x.step is None or self.lanes == 1:
            return x.name
        first = self.splat(x.name, kind)
        if not x.step:
            return first
        offsets = listed("i64", [_wrapped(x.step * i) for i in range(self.lanes)])
        if self.mask and self.keeps_flags:
            offsets = self.select(self.mask, offsets, 0, "i")
        return self.binary("add", first, offsets, "i")

    def _or_first(self, x: str, kind: str) -> str:
        """Return a vector whose unused lanes repeat the first lane."""
        if self.mask is None:
            return x
        return self.select(self.mask, x, self.splat(self.lane(x, 0, kind), kind), kind)

    def _at(self, kind: str, pointer: str, offset: str | int) -> str:
        return self.emit(f"getelementptr {kind}, {kind}* {pointer}, i64 {offset}")

    def _as_vector(self, kind: str, pointer: str, lanes: int) -> str:
        return self.emit(f"bitcast {kind}* {pointer} to {vector_type(kind, lanes)}*")

    def _read(self, buffer: Buffer, pointer: str, lanes: int = 1) -> str:
        kind = stored_type(buffer)
        of, at = (
            vector_type(kind, lanes),
            self._as_vector(kind, pointer, lanes) if lanes > 1 else pointer,
        )
        return self.emit(f"load {of}, {of}* {at}, align {_size(buffer)}{self.tag(buffer)}")

    def _write(self, buffer: Buffer, pointer: str, x: str, lanes: int = 1) -> None:
        kind = stored_type(buffer)
        of, at = (
            vector_type(kind, lanes),
            self._as_vector(kind, pointer, lanes) if lanes > 1 else pointer,
        )
        self.lines.append(f"store {of} {x}, {of}* {at}, align {_size(buffer)}{self.tag(buffer)}")

    def _reversed(self, x: str, kind: str) -> str:
        return self.shuffle(self.type(kind), x, "poison", range(self.lanes)[::-1])

    def _lane_pointers(self, buffer: Buffer, address: Value) -> Iterator[str]:
        """Yield a pointer for each lane. Unused lanes get the pointer of the first lane."""
        kind, base = stored_type(buffer), self.pointer(buffer)
        if address.step is not None and self.mask is None:
            first = self._at(kind, base, address.name)
            return (self._at(kind, first, address.step * i) for i in range(self.lanes))
        offsets = self._or_first(self.spread(address, "i"), "i")
        return (self._at(kind, base, self.lane(offsets, i, "i")) for i in range(self.lanes))

    def load(self, buffer: Buffer, address: Value, condition: Value | None = None) -> Value:
        """Emit a load. Where ``condition`` is false, nothing is read and the result is 0."""
        is_uniform = address.step == 0 and (condition is None or condition.step == 0)
        with self.with_lanes(1 if is_uniform else self.lanes):
            kind, x = stored_type(buffer), self._load(buffer, address, condition)
            if buffer.type == "b":
                x = self.binary("icmp ne", x, 0, kind)
            elif buffer.type == "i" and kind != "i64":
                x = self.cast("sext" if buffer.dtype.kind == "i" else "zext", x, kind, "i")
        return Value(x, 0 if is_uniform else None, kind == "float")

    def _load(self, buffer: Buffer, address: Value, condition: Value | None) -> str:
        kind, lanes, step = stored_type(buffer), self.lanes, address.step
        mask, is_plain = self.mask if lanes > 1 else None, lanes == 1 or step in (1, -1)
        is_chosen = condition is not None and condition.step == 0 and is_plain
        if condition is not None and not is_chosen:
            holds = self.spread(condition, "b")
            mask = self.binary("and", mask, holds, "b") if mask else holds
        if is_plain:
            start = self._at(kind, self.pointer(buffer), address.name)
            is_backward = step == -1 and lanes > 1
            first = self._at(kind, start, 1 - lanes) if is_backward else start
            if condition is not None and is_chosen:
                self.declarations["zeros"] = _ZEROS
                zeros = f"bitcast ([512 x i64]* @zeros to {kind}*)"
                first = self.emit(f"select i1 {condition.name}, {kind}* {first}, {kind}* {zeros}")
            if mask is None:
                x = self._read(buffer, first, lanes)
            else:
                rest = self.splat(self._read(buffer, start), kind) if self.keeps_flags else None
                mask = self._reversed(mask, "b") if is_backward else mask
                x = self._masked_load(buffer, first, mask, rest or "zeroinitializer")
            return self._reversed(x, kind) if is_backward else x
        if condition is not None and mask is not None:
            return self._gather(buffer, address, mask)
        if mask is None and step is not None and 1 < step <= MAX_SHUFFLED_STEP and lanes > 2:
            return self._load_with_gaps(buffer, address.name, step)
        pointers = self._lane_pointers(buffer, address)
        return self.assembled(lambda i: self._read(buffer, next(pointers)), kind)

    def _masked_load(self, buffer: Buffer, pointer: str, mask: str, rest: str) -> str:
        kind = stored_type(buffer)
        of, name = self.type(kind), suffix(kind, self.lanes)
        at, alignment = (
            (self._as_vector(kind, pointer, self.lanes), f"{of}*"),
            (str(_size(buffer)), "i32"),
        )
        args = at, alignment, (mask, self.type("b")), (rest, of)
        x = self.call(of, f"llvm.masked.load.{name}.p0{name}", *args)
        # Without the freeze, LLVM 22 merges the load with a later select on the same mask, and so
        # moves it past stores.
        return self.emit(f"freeze {of} {x}")

    def _gather(self, buffer: Buffer, address: Value, mask: str) -> str:
        kind, offsets = stored_type(buffer), f"{self.type('i')} {self.spread(address, 'i')}"
        pointers = self.emit(f"getelementptr {kind}, {kind}* {self.pointer(buffer)}, {offsets}")
        of, name = self.type(kind), f"{suffix(kind, self.lanes)}.v{self.lanes}p0{suffix(kind, 1)}"
        args = (
            (pointers, self.type(f"{kind}*")),
            (str(_size(buffer)), "i32"),
            (mask, self.type("b")),
        )
        return self.call(of, f"llvm.masked.gather.{name}", *args, ("zeroinitializer", of))

    def _load_with_gaps(self, buffer: Buffer, address: str, step: int) -> str:
        """Emit a strided load as two wide loads and a shuffle.

        The second load ends at the last element that is wanted, so nothing beyond it is read.
        """
        kind, lanes = stored_type(buffer), self.lanes
        first, half = self._at(kind, self.pointer(buffer), address), lanes // 2 * step
        second = self._at(kind, first, half - step + 1)
        low, high = (self._read(buffer, pointer, half) for pointer in (first, second))
        picks = [i * step + (step - 1) * (2 * i >= lanes) for i in range(lanes)]
        return self.shuffle(vector_type(kind, half), low, high, picks)

    def _narrowed(self, buffer: Buffer, x: str) -> str:
        kind = stored_type(buffer)
        if buffer.type == "f" or kind == "i64":
            return x
        return self.cast("zext" if buffer.type == "b" else "trunc", x, buffer.type, kind)

    def store(self, buffer: Buffer, address: Value, x: Value) -> None:
        kind, lanes, step = stored_type(buffer), self.lanes, address.step
        value_kind = kind if buffer.type == "f" else buffer.type
        if step == 0:  # All lanes have the same value.
            first = self.lane(x.name, 0, value_kind) if x.step is None else x.name
            with self.with_lanes(1):
                first = self._narrowed(buffer, first)
            self._write(buffer, self._at(kind, self.pointer(buffer), address.name), first)
            return
        values, mask = self._narrowed(buffer, self.spread(x, value_kind)), self.mask
        if step not in (1, -1):
            values = self._or_first(values, kind)
            for i, pointer in enumerate(self._lane_pointers(buffer, address)):
                self._write(buffer, pointer, self.lane(values, i, kind))
            return
        first = self._at(kind, self.pointer(buffer), address.name)
        if step == -1:
            first, values = self._at(kind, first, 1 - lanes), self._reversed(values, kind)
            mask = mask and self._reversed(mask, "b")
        if mask is None:
            self._write(buffer, first, values, lanes)
            return
        of, name = self.type(kind), suffix(kind, lanes)
        args = (
            (values, of),
            (self._as_vector(kind, first, lanes), f"{of}*"),
            (str(_size(buffer)), "i32"),
        )
        self.call("void", f"llvm.masked.store.{name}.p0{name}", *args, (mask, self.type("b")))

    def fold(self, op: str, kind: str, total: str, term: str) -> str:
        """Combine the total of an accumulation with one more term."""
        if kind == "b":
            return self.binary("and" if op == "min_to" else "or", total, term, "b")
        if op == "add_to":
            return self.binary("fadd" if kind == "f" else "add", total, term, kind)
        if kind == "f":
            return self.formula(f"{op[:3]}imum(x, y)", [total, term])
        return self.intrinsic(f"s{op[:3]}", total, term, kind="i")

    def fold_lanes(self, op: str, kind: str, terms: str) -> str:
        """Reduce the lanes that are in use to one scalar, in a fixed order."""
        if self.mask and self.lanes > 1:
            terms = self.select(self.mask, terms, identity(op, kind), kind)
        with self.with_lanes(self.lanes):
            while self.lanes > 1:
                of, half = self.type(kind), self.lanes // 2
                if half > 1:
                    parts = [
                        self.shuffle(of, terms, "poison", range(i, i + half)) for i in (0, half)
                    ]
                else:
                    parts = [self.lane(terms, i, kind) for i in (0, 1)]
                self.lanes = half
                terms = self.fold(op, kind, *parts)
        return terms

    def accumulate(
        self, op: str, buffer: Buffer, address: Value, terms: str, is_first: bool
    ) -> None:
        """Accumulate a term from each lane. With ``is_first``, ignore the buffer's old contents."""
        kind = buffer.type

        def update(address: Value, term: str) -> None:
            step = None if self.lanes > 1 else 0
            if not is_first:
                term = self.fold(op, kind, self.load(buffer, address).name, term)
            elif op == "add_to" and kind == "f":
                term = self.binary("fadd", term, 0.0)  # NumPy's sums are never -0.0.
            self.store(buffer, address, Value(term, step))

        if address.step == 0:
            total = self.fold_lanes(op, kind, terms)
            with self.with_lanes(1):
                update(address, total)
        elif address.step is not None:
            update(address, terms)
        else:  # Two lanes may have the same address.
            places = self._or_first(address.name, "i")
            terms = self.select(self.mask, terms, identity(op, kind), kind) if self.mask else terms
            for i in range(self.lanes):
                place, term = self.lane(places, i, "i"), self.lane(terms, i, kind)
                with self.with_lanes(1):
                    update(Value(place), term)


def _size(buffer: Buffer) -> int:
    return buffer.dtype.itemsize // buffer.width


def _wrapped(n: int) -> int:
    return (n + 2**63) % 2**64 - 2**63
