"""A program as one function of LLVM IR: its memory, its loops and its calls into Python.

The function takes a frame of int64 words and a Python callable, the service. It returns 0, or the
number of the guard or the call that failed, or -1 if the service has raised.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache

from npgrad.compiler.native.builder import difference
from npgrad.compiler.native.llvm_values import TYPES, ValueWriter, literal
from npgrad.compiler.native.program import (
    ACCUMULATES,
    SMALL,
    WRITES,
    Block,
    Buffer,
    Instruction,
    Level,
    Program,
)

# The frame starts with these words. Then come two for each buffer: its ndarray, and its capacity.
FLOAT_FLAGS, WORK, FIRST_BUFFER = range(3)
POLL, RESERVE = -1, -2  # Requests for the service, beside the numbers of calls.
REPORTED = 6  # The floats of a ``call_if_not_finite``: two of its result, and four of its operands.
POLL_INTERVAL = 1 << 24  # Instructions. They take some milliseconds.
_DATA_OFFSET = object.__basicsize__  # An ndarray's pointer to its data follows the object's head.
_IS_TRUE = f"icmp eq i64 {{}}, {id(True)}"
_NEAR = 16  # Closer addresses than this may lie in one vector.
_LIKELY, _ALIAS_ROOT = "!0", "!1"


@dataclass
class Layout:
    """What Python has to know of the generated function."""

    buffers: dict[Buffer, int] = field(default_factory=dict)  # The position of each in the frame.
    arguments: int = 0  # Where those of a request start.
    size: int = 0
    stops: list[Instruction] = field(default_factory=list)  # The guards and calls, from 1.
    moving: list[Buffer] = field(default_factory=list)  # Those that are swapped.
    has_calls: bool = False


def _stored_type(buffer: Buffer) -> str:
    bits = 8 * buffer.dtype.itemsize // buffer.width
    return {32: "float", 64: "double"}[bits] if buffer.type == "f" else f"i{bits}"


def generate(program: Program) -> tuple[str, Layout]:
    """The source of a module with the function ``run``."""
    writer = _FunctionWriter(program)
    return writer.module(), writer.layout


class _FunctionWriter(ValueWriter):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self._program, self.layout = program, Layout()
        instructions = list(program.walk())
        calls = [each for each in instructions if each.op == "call"]
        self._written, groups = program.written(), program.swap_groups()
        self._releases_lock = not calls and all(each.op != "sample" for each in instructions)
        self.layout.moving, self.layout.has_calls = list(groups), bool(calls)
        shared = {x: None for each in calls for x in (*each.data.reads, *each.data.writes)}
        shared |= dict.fromkeys([*groups, program.control])
        accessed = (each.data for each in instructions if each.op == "load" or each.op in WRITES)
        self._pointers: dict[Buffer, str] = {}  # To the memory on the stack, or to the pointer.
        self._on_stack: dict[Buffer, None] = {}
        self._tags: dict[Buffer, str] = {}
        self._metadata = ['!0 = !{!"branch_weights", i32 100000, i32 1}', '!1 = !{!"buffers"}']
        for buffer in dict.fromkeys((*accessed, *shared)):
            is_small = buffer.size is not None and buffer.size <= SMALL and buffer not in shared
            if is_small and buffer.contents is None:
                if buffer.role == "temporary" or buffer in self._written:
                    self._on_stack[buffer] = None
            if buffer not in self._on_stack or buffer.role != "temporary":
                self.layout.buffers[buffer] = FIRST_BUFFER + 2 * len(self.layout.buffers)
                self._tag(groups.get(buffer, [buffer]))
        self.layout.arguments = FIRST_BUFFER + 2 * len(self.layout.buffers)
        self.layout.size = self.layout.arguments + max(
            [REPORTED, *(len(each.args) for each in calls)]
        )
        self._capacities: dict[Buffer, str] = {}
        self._labels = {block: self.fresh("b") for block in program.blocks}
        self._cold: list[str] = []

    def _tag(self, group: Sequence[Buffer]) -> None:
        """Tell LLVM that these buffers share no memory with any other."""
        if group[0] not in self._tags:
            n = len(self._metadata)
            self._metadata.append(f'!{n} = !{{!"buffer {n}", {_ALIAS_ROOT}, i64 0}}')
            self._metadata.append(f"!{n + 1} = !{{!{n}, !{n}, i64 0}}")
            self._tags.update(dict.fromkeys(group, f", !tbaa !{n + 1}"))

    def module(self) -> str:
        self._status, self._fuel, self._thread = map(self.alloca, ("i64", "i64", "i8*"))
        self._set("i64", self._fuel, POLL_INTERVAL)
        self._prologue()
        for block in self._program.blocks:
            self._block(block)
        self._epilogue()
        head = "define i64 @run(i64* %frame, i8* %service) #0 {"
        return "\n".join(
            [
                '@format = private constant [2 x i8] c"L\\00"',
                "declare i8* @PyObject_CallFunction(i8*, i8*, ...)",
                "declare void @Py_DecRef(i8*)",
                *self.declarations.values(),
                *(head, "entry:", *self.allocas, *self.lines, *self._cold, "}"),
                'attributes #0 = { nounwind "probe-stack"="inline-asm" }',
                *self._metadata,
            ]
        )

    def _get(self, kind: str, pointer: str) -> str:
        return self.emit(f"load {kind}, {kind}* {pointer}")

    def _set(self, kind: str, pointer: str, value: object) -> None:
        self.lines.append(f"store {kind} {value}, {kind}* {pointer}")

    def _word(self, position: int) -> str:
        return self.emit(f"getelementptr i64, i64* %frame, i64 {position}")

    def _frame(self, position: int) -> str:
        return self.emit(f"load volatile i64, i64* {self._word(position)}")

    def _set_frame(self, position: int, value: object) -> None:
        self.lines.append(f"store volatile i64 {value}, i64* {self._word(position)}")

    def _data_of(self, buffer: Buffer) -> str:
        kind = _stored_type(buffer)
        address = self.emit(f"add i64 {self._frame(self.layout.buffers[buffer])}, {_DATA_OFFSET}")
        return self._get(f"{kind}*", self.emit(f"inttoptr i64 {address} to {kind}**"))

    def _refresh(self, buffer: Buffer) -> None:
        self._set(f"{_stored_type(buffer)}*", self._pointers[buffer], self._data_of(buffer))
        if buffer.size is None:
            self._set("i64", self._capacities[buffer], self._frame(self.layout.buffers[buffer] + 1))

    def _copy(self, buffer: Buffer, source: str, target: str) -> None:
        kind = _stored_type(buffer)
        for i in range((buffer.size or 0) * buffer.width):
            at = [
                self.emit(f"getelementptr {kind}, {kind}* {p}, i64 {i}") for p in (source, target)
            ]
            self._set(kind, at[1], self._get(kind, at[0]))

    def _prologue(self) -> None:
        for buffer in self._on_stack:
            kind, count = _stored_type(buffer), (buffer.size or 0) * buffer.width
            array = self.alloca(f"[{count} x {kind}]")
            pointer = self._pointers[buffer] = self.emit(
                f"bitcast [{count} x {kind}]* {array} to {kind}*"
            )
            if buffer.role != "temporary":
                self._copy(buffer, self._data_of(buffer), pointer)
            elif buffer.fill is not None:
                for i in range(count):
                    at = self.emit(f"getelementptr {kind}, {kind}* {pointer}, i64 {i}")
                    self._set(kind, at, literal(buffer.fill))
        for buffer in [x for x in self.layout.buffers if x not in self._on_stack]:
            self._pointers[buffer] = self.alloca(f"{_stored_type(buffer)}*")
            if buffer.size is None:
                self._capacities[buffer] = self.alloca("i64")
            self._refresh(buffer)
        self._leave_python()
        self.lines.append(f"br label %{self._labels[self._program.blocks[0]]}")

    def _epilogue(self) -> None:
        for buffer in self._on_stack:
            if buffer.role != "temporary":
                self._copy(buffer, self._pointers[buffer], self._data_of(buffer))
        self._set("i64", self._status, 0)
        self.lines += ["br label %return", "return:"]
        self._enter_python()
        self._count_work()
        self.lines.append(f"ret i64 {self._get('i64', self._status)}")

    def _leave_python(self) -> None:
        if self._releases_lock:
            self._set("i8*", self._thread, self.call("i8*", "PyEval_SaveThread"))
        self.call("i32", "feclearexcept", ("-1", "i32"))

    def _enter_python(self) -> None:
        flags = self.emit(f"zext i32 {self.call('i32', 'fetestexcept', ('-1', 'i32'))} to i64")
        self._set_frame(FLOAT_FLAGS, self.emit(f"or i64 {flags}, {self._frame(FLOAT_FLAGS)}"))
        if self._releases_lock:
            self.call("void", "PyEval_RestoreThread", (self._get("i8*", self._thread), "i8*"))

    def _count_work(self) -> None:
        used = self.emit(f"sub i64 {POLL_INTERVAL}, {self._get('i64', self._fuel)}")
        self._set_frame(WORK, self.emit(f"add i64 {used}, {self._frame(WORK)}"))
        self._set("i64", self._fuel, POLL_INTERVAL)

    def _require(self, condition: str, status: object) -> None:
        fine, failed = self.fresh("b"), self.fresh("b")
        self.lines += [
            f"br i1 {condition}, label %{fine}, label %{failed}, !prof {_LIKELY}",
            f"{fine}:",
        ]
        self._cold += [f"{failed}:", f"store i64 {status}, i64* {self._status}", "br label %return"]

    def _stop_number(self, instruction: Instruction) -> int:
        self.layout.stops.append(instruction)
        return len(self.layout.stops)

    def _request(self, number: int, words: Sequence[object]) -> None:
        for i, word in enumerate(words):
            self._set_frame(self.layout.arguments + i, word)
        self._enter_python()
        address = _ask_service(self, number)
        self._leave_python()
        status = self.emit(
            f"select i1 {self.emit(f'icmp eq i64 {address}, 0')}, i64 -1, i64 {number}"
        )
        self._require(self.emit(_IS_TRUE.format(address)), status)

    @contextmanager
    def _unless(self, condition: str) -> Iterator[None]:
        rare, after = self.fresh("b"), self.fresh("b")
        self.lines += [
            f"br i1 {condition}, label %{after}, label %{rare}, !prof {_LIKELY}",
            f"{rare}:",
        ]
        yield
        self.lines += [f"br label %{after}", f"{after}:"]

    def _spend(self, work: object) -> str:
        left = self.emit(f"sub i64 {self._get('i64', self._fuel)}, {work}")
        self._set("i64", self._fuel, left)
        return left

    def _block(self, block: Block) -> None:
        self.lines.append(f"{self._labels[block]}:")
        if block.starts_loop:
            with self._unless(self.emit(f"icmp sgt i64 {self._spend(_NEAR * 2)}, 0")):
                self._count_work()
                self._request(POLL, [])
        for instruction in block.instructions:
            self._instruction(instruction)
        labels = [f"label %{self._labels[target]}" for target in block.targets]
        if block.condition is None:
            is_last = block is self._program.blocks[-1]
            self.lines += [f"br {labels[0]}"] if labels else [] if is_last else ["unreachable"]
        elif block.condition.type == "b":
            self.lines.append(f"br i1 {self.name(block.condition)}, {labels[1]}, {labels[0]}")
        else:
            cases = " ".join(f"i64 {i}, {label}" for i, label in enumerate(labels) if i)
            self.lines.append(f"switch i64 {self.name(block.condition)}, {labels[0]} [{cases}]")

    def _instruction(self, x: Instruction) -> None:
        op, args = x.op, [self.name(arg) for arg in x.args]
        if op == "load":
            self.names[x] = self._load(x.data, args[0])
        elif op == "store":
            self._store(x.data, *args)
        elif op in ACCUMULATES:
            self._store(x.data, args[0], self._fold(x, self._load(x.data, args[0]), args[1]))
        elif op == "guard":
            self._require(args[0], self._stop_number(x))
        elif op == "kernel":
            self._kernel(x, args)
        elif op == "call_if_not_finite":
            self._call_if_not_finite(x, args)
        elif op == "sample":
            self.names[x] = self._sample(args[0])
        elif op == "reserve":
            capacity = self._get("i64", self._capacities[x.data])
            with self._unless(self.emit(f"icmp sle i64 {args[0]}, {capacity}")):
                self._request(RESERVE, [self.layout.buffers[x.data], args[0]])
                self._refresh(x.data)
        elif op == "swap":
            for offset in range(2):
                places = [self.layout.buffers[buffer] + offset for buffer in x.data]
                for place, word in zip(places, list(map(self._frame, places))[::-1], strict=True):
                    self._set_frame(place, word)
            for buffer in x.data:
                self._refresh(buffer)
        elif op == "call":
            self._request(self._stop_number(x), args)
            for buffer in (y for y in x.data.writes if y.size is None):
                self._refresh(buffer)
        else:
            self.names[x] = self.value(x)

    def _call_if_not_finite(self, x: Instruction, args: list[str]) -> None:
        """Its first argument says whether to test. The rest are a result and its operands."""
        results, operands = args[1 : 1 + x.data.results], args[1 + x.data.results :]
        size = self.formula("abs(x)" if len(results) == 1 else "maximum(abs(x), abs(y))", results)
        with self._unless(self.emit(f"fcmp one double {size}, {literal(math.inf)}")):
            floats = [*(results * 2)[:2], *(operands * 4 or ["0.0"] * 4)[:4]]
            status = self.emit(
                f"call i64 @report(i8* %service, i64* {self._word(self.layout.arguments)}, "
                f"i1 {args[0]}, i64 {self._stop_number(x)}, "
                f"{', '.join(f'double {value}' for value in floats)})"
            )
            self._require(self.emit(f"icmp eq i64 {status}, 0"), status)
        self.declarations["report"] = _reporter()

    def _sample(self, function: str) -> str:
        pointer = self.emit(f"inttoptr i64 {function} to i8*")
        result = self.call("i8*", "PyObject_CallNoArgs", (pointer, "i8*"))
        self._require(self.emit(f"icmp ne i8* {result}, null"), -1)
        number = self.call("double", "PyFloat_AsDouble", (result, "i8*"))
        self.lines.append(f"call void @Py_DecRef(i8* {result})")
        return number

    def _place(self, buffer: Buffer, address: str) -> str:
        """The operand of a load or a store."""
        kind, pointer = _stored_type(buffer), self._pointers[buffer]
        if buffer not in self._on_stack:
            pointer = self._get(f"{kind}*", pointer)
        at = self.emit(f"getelementptr inbounds {kind}, {kind}* {pointer}, i64 {address}")
        return f"{kind}* {at}{'' if buffer in self._on_stack else self._tags[buffer]}"

    def _load(self, buffer: Buffer, address: str) -> str:
        kind = _stored_type(buffer)
        x = self.emit(f"load {kind}, {self._place(buffer, address)}")
        if buffer.type == "b":
            return self.emit(f"icmp ne i8 {x}, 0")
        widen = {"f": "fpext", "i": "sext", "u": "zext", "c": "fpext"}[buffer.dtype.kind]
        wide = TYPES[buffer.type]
        return x if kind == wide else self.emit(f"{widen} {kind} {x} to {wide}")

    def _store(self, buffer: Buffer, address: str, x: str) -> None:
        kind, wide = _stored_type(buffer), TYPES[buffer.type]
        if kind != wide:
            narrow = {"f": "fptrunc", "i": "trunc", "b": "zext"}[buffer.type]
            x = self.emit(f"{narrow} {wide} {x} to {kind}")
        self.lines.append(f"store {kind} {x}, {self._place(buffer, address)}")

    def _fold(self, x: Instruction, total: str, term: str, flags: str = "") -> str:
        kind = x.data.type
        if kind == "b":
            return self.emit(f"{'and' if x.op == 'min_to' else 'or'} i1 {total}, {term}")
        if x.op == "add_to":
            add = f"fadd {flags} double" if kind == "f" else "add i64"
            return self.emit(f"{add} {total}, {term}")
        if kind == "f":
            return self.formula(f"{x.op[:3]}imum(x, y)", [total, term])
        return self.call("i64", f"llvm.s{x.op[:3]}.i64", (total, "i64"), (term, "i64"))

    @contextmanager
    def _loop(self, index: Instruction, extent: str) -> Iterator[None]:
        """It runs at least once."""
        counter, body, after = self.alloca("i64"), self.fresh("b"), self.fresh("b")
        self._set("i64", counter, 0)
        self.lines += [f"br label %{body}", f"{body}:"]
        self.names[index] = self._get("i64", counter)
        yield
        following = self.emit(f"add nuw nsw i64 {self.names[index]}, 1")
        self._set("i64", counter, following)
        more = self.emit(f"icmp slt i64 {following}, {extent}")
        self.lines += [f"br i1 {more}, label %{body}, label %{after}", f"{after}:"]

    def _kernel(self, x: Instruction, extents: list[str]) -> None:
        count = "1"
        for extent in extents:
            count = self.emit(f"mul i64 {count}, {extent}")
        self._spend(self.emit(f"mul i64 {count}, {len(x.data.body)}"))
        body, after = self.fresh("b"), self.fresh("b")
        has_elements = self.emit(f"icmp sgt i64 {count}, 0")
        self.lines += [f"br i1 {has_elements}, label %{body}, label %{after}", f"{body}:"]
        self.is_in_kernel = True
        self._nest(x, extents, 0)
        self.is_in_kernel = False
        self.lines += [f"br label %{after}", f"{after}:"]

    def _nest(self, x: Instruction, extents: list[str], axis: int) -> None:
        indices = x.data.indices
        if axis < len(extents) - 1:
            with self._loop(indices[axis], extents[axis]):
                self._nest(x, extents, axis + 1)
            return
        for body in [x.data.body] if x.data.ordered else _without_conflicts(x.data.body):
            self._innermost(body, indices[-1], extents[-1])

    def _innermost(self, body: list[Instruction], index: Instruction, extent: str) -> None:
        """An accumulation into one place is kept in a register, and may be reordered."""
        varying, sums = {index}, dict[Instruction, str]()
        loaded = {each.data for each in body if each.op in ("load", "store")}
        for each in body:
            if each.type and each.op != "load" and varying.isdisjoint(each.args):
                self._instruction(each)
                continue
            varying.add(each)
            if each.op in ACCUMULATES and each.args[0] not in varying and each.data not in loaded:
                kind = TYPES[each.data.type]
                sums[each] = self.alloca(kind)
                start = self._load(each.data, self.name(each.args[0]))
                is_sum = each.op == "add_to" and kind != "i1"
                self._set(
                    kind,
                    sums[each],
                    (literal(-0.0) if kind == "double" else 0) if is_sum else start,
                )
        with self._loop(index, extent):
            for each in filter(varying.__contains__, body):
                if each in sums:
                    kind = TYPES[each.data.type]
                    total = self._get(kind, sums[each])
                    self._set(
                        kind,
                        sums[each],
                        self._fold(each, total, self.name(each.args[1]), "reassoc"),
                    )
                else:
                    self._instruction(each)
        for each, slot in sums.items():
            address, total = self.name(each.args[0]), self._get(TYPES[each.data.type], slot)
            self._store(each.data, address, self._fold(each, self._load(each.data, address), total))


@cache
def _reporter() -> str:
    """The function that asks the service about a result which is less finite than its operands."""
    w, floats = ValueWriter(), [f"%x{i}" for i in range(REPORTED)]

    def worst(values: list[str]) -> str:
        found = "0.0"
        for value in values:
            found = w.formula("maximum(y, where(x != x, 2, x - x != 0))", [value, found])
        return found

    is_new = w.emit(f"fcmp ogt double {worst(floats[:2])}, {worst(floats[2:])}")
    w.lines += [
        f"br i1 {w.emit(f'and i1 %heeded, {is_new}')}, label %ask, label %fine",
        "fine:",
        "ret i64 0",
        "ask:",
    ]
    for i, value in enumerate(floats):
        at = w.emit(f"getelementptr i64, i64* %words, i64 {i}")
        w.lines.append(f"store volatile i64 {w.emit(f'bitcast double {value} to i64')}, i64* {at}")
    lock = w.call("i32", "PyGILState_Ensure")
    address = _ask_service(w, "%number")
    w.call("void", "PyGILState_Release", (lock, "i32"))
    failure = w.emit(f"select i1 {w.emit(f'icmp eq i64 {address}, 0')}, i64 -1, i64 %number")
    w.lines.append(
        f"ret i64 {w.emit(f'select i1 {w.emit(_IS_TRUE.format(address))}, i64 0, i64 {failure}')}"
    )
    parameters = "i8* %service, i64* %words, i1 %heeded, i64 %number, double " + ", double ".join(
        floats
    )
    head = f"define internal i64 @report({parameters}) noinline cold {{"
    return "\n".join([*w.declarations.values(), head, *w.lines, "}"])


def _ask_service(w: ValueWriter, number: object) -> str:
    """Gives the address of its answer, which is ``True``, ``False``, or 0 if it has raised."""
    text = w.emit("bitcast [2 x i8]* @format to i8*")
    arguments = f"i8* %service, i8* {text}, i64 {number}"
    answer = w.emit(f"call i8* (i8*, i8*, ...) @PyObject_CallFunction({arguments})")
    w.lines.append(f"call void @Py_DecRef(i8* {answer})")
    return w.emit(f"ptrtoint i8* {answer} to i64")


def _without_conflicts(body: list[Instruction]) -> list[list[Instruction]]:
    """The body as several loops, none of which adds to neighbouring addresses of one buffer.

    That is what the adjoint of a stencil does, and it would keep LLVM from using vectors.
    """
    loaded = {each.data for each in body if each.op == "load"}
    passes: list[list[Instruction]] = [[]]
    for each in (x for x in body if x.op == "add_to" and x.data not in loaded):
        free = next((p for p in passes if not any(_conflict(each, other) for other in p)), None)
        if free is None:
            passes.append(free := [])
        free.append(each)
    early = {each for effects in passes[1:] for each in effects}
    last = [each for each in body if not each.type and each not in early]
    return [_needed_for(effects, body) for effects in (*passes[1:], last)]


def _conflict(a: Instruction, b: Instruction) -> bool:
    return a.data is b.data and 0 < abs(difference(a.args[0], b.args[0]) or 0) < _NEAR


def _needed_for(effects: list[Instruction], body: list[Instruction]) -> list[Instruction]:
    needed = set(effects)
    for each in reversed(body):
        if each in needed:
            needed.update(arg for arg in each.args if arg.level is Level.ELEMENT)
    return [each for each in body if each in needed]
