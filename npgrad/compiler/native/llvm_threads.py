"""Prints a large kernel as a separate function, so that the thread pool can run it in parts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from npgrad.compiler.native import fission, pool
from npgrad.compiler.native.builder import difference, static_size
from npgrad.compiler.native.fission import Loops, constant
from npgrad.compiler.native.llvm_kernel import KernelWriter
from npgrad.compiler.native.llvm_memory import Value, identity, stored_type
from npgrad.compiler.native.llvm_text import FUNCTION_TRAITS
from npgrad.compiler.native.loop_order import steps_along, weight
from npgrad.compiler.native.program import ACCUMULATES, LOADS, WRITES, Buffer, Instruction, Level

# The work that the average large kernel needs, in vector instructions times elements.
MIN_WORK = 50_000
MIN_PART = 4096  # The fewest elements in a part.
_STEP = 16  # Words between the totals of two parts, so that they share no cache line.


class Split(NamedTuple):
    """How the range of one index is divided among threads.

    Attributes
    ----------
    rounds
        1, or 2 if neighbouring pieces of the range add to the same addresses. Each part then has
        two pieces, and all first pieces run before any second piece.
    totals
        The accumulations into a single address. Each part has a private copy of them.
    """

    along: Instruction
    length: int
    parts: int
    rounds: int
    totals: list[Instruction]


def find_splits(kernels: Sequence[Loops]) -> dict[Loops, Split]:
    """Return the splits of the large kernels, or none if too much of the work would stay serial.

    Alternating between serial and parallel kernels moves arrays between the cores' caches.
    """
    sizes = {x: static_size(x.extents) or 0 for x in kernels}
    large = [x for x in kernels if sizes[x] >= 2 * MIN_PART]
    splits = {x: split for x in large if (split := _find_split(x))}
    work = {x: sizes[x] * sum(weight(each) for each in x.kernel.body) for x in large}
    serial = sum(work[x] for x in large if x not in splits)
    return splits if sum(map(work.__getitem__, splits)) > MIN_WORK * len(large) + serial else {}


def _find_split(loops: Loops) -> Split | None:
    kernel, body, lengths = loops.kernel, loops.kernel.body, [n.value for n in loops.extents]
    effects = [x for x in body if not x.type or x.op == "sample"]
    if None in lengths or kernel.ordered or any(x.op not in WRITES - {"reserve"} for x in effects):
        return None
    steps = {index: steps_along(index, body) for index in kernel.indices}
    sums, loaded = (
        [x for x in effects if x.op in ACCUMULATES],
        {x.data for x in body if x.op in LOADS},
    )
    totals = [x for x in sums if all(x.args[0] not in steps[i] for i in kernel.indices)]
    sums = [x for x in sums if x not in totals]
    if len(totals) > _STEP or any(x.data in loaded or x.data.dtype.itemsize != 8 for x in totals):
        return None

    def distance(index: Instruction) -> int:
        return max(
            (abs(steps[index].get(x.args[0]) or 0) for x in body if x.op in LOADS or x in effects),
            default=0,
        )

    def overlap(index: Instruction) -> float:
        """Return how far apart in an index two iterations can be and add to the same address."""
        most = 0.0
        for x in sums:
            own = [steps[i].get(x.args[0], 0) for i in kernel.indices]
            gaps = [difference(x.args[0], other.args[0]) for other in sums if other.data is x.data]
            if None in own or None in gaps or not (step := steps[index].get(x.args[0])):
                return math.inf
            reach = sum(
                abs(s or 0) * (n - 1)
                for i, s, n in zip(kernel.indices, own, lengths, strict=True)
                if i is not index
            )
            most = max(most, (reach + max(abs(gap or 0) for gap in gaps)) // abs(step))
        return most

    candidates = sorted(kernel.indices, key=distance, reverse=True)
    # Threads slow each other down if they share the rows of a matrix, or store to the same
    # addresses.
    for index in candidates[:1] if len(candidates) == 2 else candidates:
        if any(x.op == "store" and x.args[0] not in steps[index] for x in effects):
            continue
        length, reach = lengths[kernel.indices.index(index)], overlap(index)
        rounds, least = 1 + bool(reach), max(reach, 64 / max(distance(index), 1), 1)
        parts = int(min(pool.CORES, math.prod(lengths) // MIN_PART, length / rounds // least))
        if parts > 1:
            return Split(index, length, parts, rounds, totals)
    return None


class _PartWriter(KernelWriter):
    """Emits ``function(words, totals, part, thread)``, which runs one part of a kernel.

    The function returns the floating-point flags that it has set. ``words`` holds the round,
    followed by the values and pointers that the kernel takes from the enclosing program.
    """

    keeps_flags = True

    def __init__(self, loops: Loops, split: Split) -> None:
        super().__init__()
        body, inside = loops.kernel.body, {*loops.kernel.body, *loops.kernel.indices}
        given = [arg for x in body for arg in x.args if arg not in inside and arg.op != "constant"]
        self.values = list(dict.fromkeys(given))
        accesses = [x for x in body if (x.op in LOADS or x.op in WRITES) and x not in split.totals]
        self.buffers = list(dict.fromkeys(x.data for x in accesses))
        self._pointers: dict[Buffer, str] = {}
        for i, x in enumerate(self.values, 1):
            self.names[x] = self.emit(
                f"load {self.element(x.type)}, {word(self, '%words', i, self.element(x.type))}"
            )
        for i, buffer in enumerate(self.buffers, 1 + len(self.values)):
            pointer = f"{stored_type(buffer)}*"
            self._pointers[buffer] = self.emit(
                f"load {pointer}, {word(self, '%words', i, pointer)}"
            )
        changes = {}
        for i, x in enumerate(split.totals):
            own = Buffer(x.data.dtype)
            place = word(
                self,
                "%totals",
                self.emit(f"add i64 {self.emit(f'mul i64 %part, {_STEP}')}, {i}"),
                stored_type(own),
            )
            self._pointers[own] = place.split()[-1]
            changes[x] = Instruction(x.op, "", (constant(0), x.args[1]), own, x.level)
        loops = Loops(loops.kernel._replace(body=fission.substituted(body, changes)), loops.extents)
        is_worker, clear, run = (
            self.emit("icmp ne i64 %thread, 0"),
            self.fresh("b"),
            self.fresh("b"),
        )
        self.lines.append(f"br i1 {is_worker}, label %{clear}, label %{run}")
        self.start_block(clear)
        self.call("i32", "feclearexcept", ("-1", "i32"))
        self.lines.append(f"br label %{run}")
        self.start_block(run)
        self.kernel(fission.restricted(loops, split.along, *self._range(split)))
        flags = self.cast("zext", self.call("i32", "fetestexcept", ("-1", "i32")), "i32", "i")
        self.lines.append(f"ret i64 {flags}")

    def _range(self, split: Split) -> tuple[Instruction, Instruction]:
        pieces, turn = split.parts * split.rounds, self.emit("load i64, i64* %words")
        piece = self.binary("add", self.binary("mul", "%part", split.rounds, "i"), turn, "i")
        low, high = (
            self.binary(
                "udiv",
                self.binary("mul", self.binary("add", piece, i, "i"), split.length, "i"),
                pieces,
                "i",
            )
            for i in (0, 1)
        )
        start, count = (Instruction("parameter", "i", level=Level.BLOCK) for _ in range(2))
        self.names |= {start: low, count: self.binary("sub", high, low, "i")}
        return start, constant(split.length // pieces) if split.length % pieces == 0 else count

    def pointer(self, buffer: Buffer) -> str:
        return self._pointers[buffer]


def word(w: KernelWriter, words: str, position: int | str, kind: str) -> str:
    """Return a typed pointer to one word of an array, as an operand with its type."""
    at = w.emit(f"getelementptr i64, i64* {words}, i64 {position}")
    return f"{kind}* {w.emit(f'bitcast i64* {at} to {kind}*')}"


def write_shared(w: KernelWriter, loops: Loops, split: Split) -> str:
    """Emit the calls that run a kernel on the pool, and return the floating-point flags it sets."""
    part, name = _PartWriter(loops, split), w.fresh("@part")
    head = f"define internal i64 {name}(i64* %words, i64* %totals, i64 %part, i64 %thread)"
    w.declarations |= {**part.declarations, "npgrad.share": pool.DECLARATION}
    w.declarations[name] = "\n".join(
        [f"{head} {FUNCTION_TRAITS} {{", "entry:", *part.allocas, *part.lines, "}"]
    )
    w.symbols |= part.symbols | pool.shared().symbols
    pool.shared().start_workers()
    given = [(w.element(x.type), w.name(x)) for x in part.values]
    given += [(f"{stored_type(x)}*", w.pointer(x)) for x in part.buffers]
    words, totals = (
        w.alloca(f"i64, i32 {1 + len(given)}"),
        w.alloca(f"i64, i32 {_STEP * split.parts}"),
    )
    for i, (kind, value) in enumerate(given, 1):
        w.lines.append(f"store {kind} {value}, {word(w, words, i, kind)}")
    places = [
        (x, word(w, totals, _STEP * p + i, stored_type(x.data)))
        for p in range(split.parts)
        for i, x in enumerate(split.totals)
    ]
    for x, place in places:
        w.lines.append(
            f"store {stored_type(x.data)} "
            f"{w.operand(identity(x.op, x.data.type), x.data.type)}, {place}"
        )
    flags = "0"
    for turn in range(split.rounds):
        w.lines.append(f"store i64 {turn}, i64* {words}")
        arguments = f"{pool.JOB}* {name}, i64* {words}, i64* {totals}, i64 {split.parts}"
        flags = w.binary("or", flags, w.emit(f"call i64 @npgrad.share({arguments})"), "i")
    for x, place in places:
        term = w.emit(f"load {stored_type(x.data)}, {place}")
        w.accumulate(x.op, x.data, Value(w.name(x.args[0])), term, False)
    return flags
