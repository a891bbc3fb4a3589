"""Compiles and caches the machine code of templates, which ``dispatcher.py`` calls."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from npgrad.compiler.backends.dispatcher import DECLINED, KERNEL_PARAMETERS, OTHER_BRANCH
from npgrad.compiler.fusion.nests import BRANCH
from npgrad.compiler.fusion.templates import Template, write_kernel
from npgrad.compiler.native.builder import Builder, Operand
from npgrad.compiler.native.llvm_kernel import KernelWriter
from npgrad.compiler.native.llvm_memory import stored_type
from npgrad.compiler.native.llvm_module import Module
from npgrad.compiler.native.llvm_text import FUNCTION_TRAITS, LIKELY
from npgrad.compiler.native.program import Buffer, Instruction, Level
from npgrad.core import forks

MAX_REMEMBERED = 512


class Signature(NamedTuple):
    """Everything that determines the code of a kernel.

    The kernel's row in the table holds its arguments, followed by the lengths that are given at run
    time.

    Attributes
    ----------
    steps
        For each argument, the bytes between the copies of two parts, and of two threads.
    block
        The number of slices in a block, if it is the same for all blocks.
    """

    template: Template
    steps: tuple[tuple[int, int], ...]
    block: int | None


class Kernel(NamedTuple):
    address: int
    module: Module  # It owns the code.


class _Writer(KernelWriter):
    def __init__(self, signature: Signature) -> None:
        super().__init__()
        template, b = signature.template, Builder(wraps=True)
        self._pointers: dict[Buffer, str] = {}

        def given(name: str) -> Instruction:
            made = Instruction("parameter", "i", level=Level.BLOCK)
            self.names[made] = name
            return made

        words = len(template.arguments)
        lengths: list[Operand] = []
        for axis, n in enumerate(template.shape):
            if axis == template.axis:
                lengths.append(b.op("mul", signature.block or given("%count"), template.factor))
            else:
                lengths.append(n if n > 0 else b.op("mul", given(self._word(words)), -n))
                words += n < 0
        buffers = write_kernel(b, template, lengths, given("%start"))
        for i, (buffer, steps) in enumerate(zip(buffers, signature.steps, strict=True)):
            address = self._word(i)
            for name, step in zip(("%part", "%thread"), steps, strict=True):
                if step:
                    address = self.binary("add", address, self.binary("mul", name, step, "i"), "i")
            self._pointers[buffer] = self.emit(f"inttoptr i64 {address} to {stored_type(buffer)}*")
        for instruction in b.entry.instructions:
            self.instruction(instruction)

    def _word(self, i: int) -> str:
        def read(pointer: str, position: int | str) -> str:
            return self.emit(
                f"load i64, i64* {self.emit(f'getelementptr i64, i64* {pointer}, i64 {position}')}"
            )

        return self.binary(
            "add", read("%bases", read("%row", 2 + 2 * i)), read("%row", 3 + 2 * i), "i"
        )

    def pointer(self, buffer: Buffer) -> str:
        return self._pointers[buffer]

    def require(self, condition: str, guard: Instruction) -> None:
        fine, failed = self.fresh("b"), "branched" if guard.data is BRANCH else "declined"
        self.lines.append(f"br i1 {condition}, label %{fine}, label %{failed}, !prof !0")
        self.start_block(fine)

    def function(self, name: str) -> list[str]:
        head = f"define i64 @{name}({KERNEL_PARAMETERS}) {FUNCTION_TRAITS} {{"
        ends = (
            "ret i64 0",
            "branched:",
            f"ret i64 {OTHER_BRANCH}",
            "declined:",
            f"ret i64 {DECLINED}",
        )
        return [head, "entry:", *self.allocas, *self.lines, *ends, "}"]


_kernels: OrderedDict[Signature, Kernel] = OrderedDict()
_lock = forks.lock()


def compiled(signatures: Sequence[Signature]) -> list[Kernel]:
    """Return the kernels for some distinct signatures. All new ones are compiled in one module."""
    with _lock:
        found = {x: _kernels.pop(x) for x in signatures if x in _kernels}
    if new := [x for x in signatures if x not in found]:
        writers = list(map(_Writer, new))
        declarations = {name: text for w in writers for name, text in w.declarations.items()}
        functions = [line for i, w in enumerate(writers) for line in w.function(f"kernel{i}")]
        symbols = {name: address for w in writers for name, address in w.symbols.items()}
        module = Module("\n".join([*declarations.values(), *functions, LIKELY]), symbols, False)
        found |= {x: Kernel(module.address(f"kernel{i}"), module) for i, x in enumerate(new)}
    with _lock:
        _kernels.update(found)
        while len(_kernels) > MAX_REMEMBERED:
            _kernels.popitem(last=False)
    return [found[x] for x in signatures]
