"""Prints a program as one function of LLVM IR, with its memory, loops and calls into Python.

The function takes a *frame*, an array of int64 words that it shares with Python, and a *service*,
the Python callable that handles its requests. It returns 0 on success, the number of the guard or
call that failed, or -1 if the service raised an exception.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache

from npgrad.compiler.native.fission import Loops, by_effect
from npgrad.compiler.native.llvm_kernel import KernelWriter
from npgrad.compiler.native.llvm_memory import stored_type
from npgrad.compiler.native.llvm_text import DATA_OFFSET, FUNCTION_TRAITS, LIKELY, literal
from npgrad.compiler.native.llvm_threads import find_splits, write_shared
from npgrad.compiler.native.llvm_values import ValueWriter
from npgrad.compiler.native.program import (
    FLOAT64,
    SMALL,
    WRITES,
    Block,
    Buffer,
    Instruction,
    Program,
)
from npgrad.core.large_arrays import CACHE_LINE

# The frame starts with these words. Two words for each buffer follow: the address of its ndarray,
# and its capacity.
FLOAT_FLAGS, WORK, FIRST_BUFFER = range(3)
POLL, RESERVE = -1, -2  # Requests to the service. A positive request is the number of a call.
# The floats passed by ``call_if_not_finite``: two for its result, four for its operands.
REPORTED = 6
POLL_INTERVAL = 1 << 24  # Instructions between checks for Ctrl-C, which take some milliseconds.
_MAX_PACKED = 8192  # Elements. Temporaries up to this size share an allocation.
_ITERATION = 32  # The estimated cost of one iteration, in instructions.
_IS_TRUE = "icmp eq i64 {}, ptrtoint (i8* @npgrad.true to i64)"
_LIKELY, _ALIAS_ROOT = "!0", "!1"


@dataclass
class Layout:
    """What Python needs to know about the frame and the results of the generated function."""

    buffers: dict[Buffer, int] = field(default_factory=dict)  # The position of each in the frame.
    arguments: int = 0  # The position at which the arguments of a request start.
    size: int = 0
    stops: list[Instruction] = field(default_factory=list)  # The guards and calls, numbered from 1.
    moving: list[Buffer] = field(default_factory=list)  # The buffers that are swapped.
    has_calls: bool = False


def generate(program: Program) -> tuple[str, dict[str, int], Layout]:
    """Return the source of a module that defines ``run``, its external symbols, and its layout."""
    writer = _FunctionWriter(program)
    return writer.module(), {**writer.symbols, "npgrad.true": id(True)}, writer.layout


class _FunctionWriter(KernelWriter):
    keeps_flags = True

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
        # For a buffer on the stack, a pointer to its data. For any other, a pointer to that
        # pointer.
        self._pointers: dict[Buffer, str] = {}
        self._on_stack: dict[Buffer, None] = {}
        self._tags: dict[Buffer, str] = {}
        self._metadata = [LIKELY, '!1 = !{!"buffers"}']
        # For each packed buffer: the buffer that contains it, and its position there.
        self._packed: dict[Buffer, tuple[Buffer, int]] = {}
        self._blocks: dict[str, Buffer] = {}
        for buffer in dict.fromkeys((*accessed, *shared)):
            is_small = buffer.size is not None and buffer.size <= SMALL and buffer not in shared
            if is_small and buffer.contents is None:
                if buffer.role == "temporary" or buffer in self._written:
                    self._on_stack[buffer] = None
            if buffer not in self._on_stack or buffer.role != "temporary":
                holder = buffer if buffer in shared else self._pack(buffer)
                self.layout.buffers.setdefault(holder, FIRST_BUFFER + 2 * len(self.layout.buffers))
                self._tag(groups.get(buffer, [buffer]))
        self.layout.arguments = FIRST_BUFFER + 2 * len(self.layout.buffers)
        self.layout.size = self.layout.arguments + max(
            [REPORTED, *(len(each.args) for each in calls)]
        )
        self._capacities: dict[Buffer, str] = {}
        self._labels = {block: self.fresh("b") for block in program.blocks}
        self._cold: list[str] = []
        self._kernels = {
            x: by_effect(Loops(x.data, x.args)) for x in instructions if x.op == "kernel"
        }
        self._splits = find_splits([x for parts in self._kernels.values() for x in parts])

    def _pack(self, buffer: Buffer) -> Buffer:
        """Return the buffer whose allocation contains ``buffer``, which may be ``buffer`` itself.

        Small temporaries share an allocation, since Python has to make each one.
        """
        is_small = buffer.size is not None and buffer.size <= _MAX_PACKED
        if not is_small or buffer.role != "temporary" or buffer.contents is not None:
            return buffer
        if buffer.fill is not None and stored_type(buffer) != "double":
            return buffer
        block = self._blocks.setdefault(repr(buffer.fill), Buffer(FLOAT64, 0))
        block.fill, start = buffer.fill, block.size or 0
        lines = (buffer.size or 0) * buffer.dtype.itemsize // CACHE_LINE + 1
        self._packed[buffer], block.size = (block, start), start + lines * CACHE_LINE // 8
        return block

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
        head = f"define i64 @run(i64* %frame, i8* %service) {FUNCTION_TRAITS} {{"
        return "\n".join(
            [
                '@format = private constant [2 x i8] c"L\\00"',
                "declare i8* @PyObject_CallFunction(i8*, i8*, ...)",
                "declare void @Py_DecRef(i8*)",
                "@npgrad.true = external global i8",
                *self.declarations.values(),
                *(head, "entry:", *self.allocas, *self.lines, *self._cold, "}"),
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
        kind = stored_type(buffer)
        address = self.emit(f"add i64 {self._frame(self.layout.buffers[buffer])}, {DATA_OFFSET}")
        return self._get(f"{kind}*", self.emit(f"inttoptr i64 {address} to {kind}**"))

    def _refresh(self, buffer: Buffer) -> None:
        self._set(f"{stored_type(buffer)}*", self._pointers[buffer], self._data_of(buffer))
        if buffer.size is None:
            self._set("i64", self._capacities[buffer], self._frame(self.layout.buffers[buffer] + 1))

    def _copy(self, buffer: Buffer, source: str, target: str) -> None:
        kind = stored_type(buffer)
        for i in range((buffer.size or 0) * buffer.width):
            at = [
                self.emit(f"getelementptr {kind}, {kind}* {p}, i64 {i}") for p in (source, target)
            ]
            self._set(kind, at[1], self._get(kind, at[0]))

    def _prologue(self) -> None:
        for buffer in self._on_stack:
            kind, count = stored_type(buffer), (buffer.size or 0) * buffer.width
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
        for buffer, (block, start) in self._packed.items():
            kind = f"{stored_type(buffer)}*"
            at = self.emit(f"getelementptr double, double* {self._data_of(block)}, i64 {start}")
            self._pointers[buffer] = self.alloca(kind)
            self._set(kind, self._pointers[buffer], self.emit(f"bitcast double* {at} to {kind}"))
        for buffer in [x for x in self.layout.buffers if x not in self._on_stack]:
            self._pointers[buffer] = self.alloca(f"{stored_type(buffer)}*")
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
        self._note_flags(flags)
        if self._releases_lock:
            self.call("void", "PyEval_RestoreThread", (self._get("i8*", self._thread), "i8*"))

    def _note_flags(self, flags: str) -> None:
        self._set_frame(FLOAT_FLAGS, self.emit(f"or i64 {flags}, {self._frame(FLOAT_FLAGS)}"))

    def _count_work(self) -> None:
        used = self.emit(f"sub i64 {POLL_INTERVAL}, {self._get('i64', self._fuel)}")
        self._set_frame(WORK, self.emit(f"add i64 {used}, {self._frame(WORK)}"))
        self._set("i64", self._fuel, POLL_INTERVAL)

    def _require(self, condition: str, status: object) -> None:
        fine, failed = self.fresh("b"), self.fresh("b")
        self.lines.append(f"br i1 {condition}, label %{fine}, label %{failed}, !prof {_LIKELY}")
        self.start_block(fine)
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
        self.lines.append(f"br i1 {condition}, label %{after}, label %{rare}, !prof {_LIKELY}")
        self.start_block(rare)
        yield
        self.lines.append(f"br label %{after}")
        self.start_block(after)

    def _spend(self, work: object) -> str:
        left = self.emit(f"sub i64 {self._get('i64', self._fuel)}, {work}")
        self._set("i64", self._fuel, left)
        return left

    def _block(self, block: Block) -> None:
        self.start_block(self._labels[block])
        if block.starts_loop:
            with self._unless(self.emit(f"icmp sgt i64 {self._spend(_ITERATION)}, 0")):
                self._count_work()
                self._request(POLL, [])
        for instruction in block.instructions:
            (self._kernel if instruction.op == "kernel" else self.instruction)(instruction)
        labels = [f"label %{self._labels[target]}" for target in block.targets]
        if block.condition is None:
            is_last = block is self._program.blocks[-1]
            self.lines += [f"br {labels[0]}"] if labels else [] if is_last else ["unreachable"]
        elif block.condition.type == "b":
            self.lines.append(f"br i1 {self.name(block.condition)}, {labels[1]}, {labels[0]}")
        else:
            cases = " ".join(f"i64 {i}, {label}" for i, label in enumerate(labels) if i)
            self.lines.append(f"switch i64 {self.name(block.condition)}, {labels[0]} [{cases}]")

    def other_effect(self, x: Instruction, args: list[str]) -> str:
        op = x.op
        if op == "sample":
            return self._sample(args[0])
        if op == "call_if_not_finite":
            self._call_if_not_finite(x, args)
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
        else:
            assert op == "call", op
            self._request(self._stop_number(x), args)
            for buffer in (y for y in x.data.writes if y.size is None):
                self._refresh(buffer)
        return ""

    def _call_if_not_finite(self, x: Instruction, args: list[str]) -> None:
        """Emit a request to the service that is made only if a result is not finite.

        The first argument says whether to test at all. The others are the result and its operands.
        """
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

    def pointer(self, buffer: Buffer) -> str:
        pointer = self._pointers[buffer]
        return (
            pointer if buffer in self._on_stack else self._get(f"{stored_type(buffer)}*", pointer)
        )

    def tag(self, buffer: Buffer) -> str:
        return "" if buffer in self._on_stack else self._tags[buffer]

    def require(self, condition: str, guard: Instruction) -> None:
        self._require(condition, self._stop_number(guard))

    def _kernel(self, x: Instruction) -> None:
        count = "1"
        for extent in x.args:
            count = self.emit(f"mul i64 {count}, {self.name(extent)}")
        self._spend(self.emit(f"mul i64 {count}, {len(x.data.body)}"))
        body, after = self.fresh("b"), self.fresh("b")
        has_elements = self.emit(f"icmp sgt i64 {count}, 0")
        self.lines.append(f"br i1 {has_elements}, label %{body}, label %{after}")
        self.start_block(body)
        for loops in self._kernels[x]:
            if (split := self._splits.get(loops)) is None:
                self.kernel(loops)
            else:
                self._note_flags(write_shared(self, loops, split))
        self.lines.append(f"br label %{after}")
        self.start_block(after)


@cache
def _reporter() -> str:
    """Return the source of ``report``, which tells the service of a new inf or NaN in a result."""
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
    """Emit a call of the service, and return the address of its answer.

    The answer is ``True`` or ``False``. The address is 0 if the service raised an exception.
    """
    text = w.emit("bitcast [2 x i8]* @format to i8*")
    arguments = f"i8* %service, i8* {text}, i64 {number}"
    answer = w.emit(f"call i8* (i8*, i8*, ...) @PyObject_CallFunction({arguments})")
    w.lines.append(f"call void @Py_DecRef(i8* {answer})")
    return w.emit(f"ptrtoint i8* {answer} to i64")
