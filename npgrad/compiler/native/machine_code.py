"""The machine code of a program."""

from __future__ import annotations

import ctypes

from npgrad.compiler.native.llvm_module import Module
from npgrad.compiler.native.llvm_source import generate
from npgrad.compiler.native.program import Program

# It keeps the interpreter's lock and raises what the service has raised.
_SIGNATURE = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.py_object)


class MachineCode:
    """``run(address of a frame, service)``, and the layout of that frame."""

    def __init__(self, program: Program) -> None:
        source, symbols, self.layout = generate(program)
        self._module = Module(source, symbols, optimizes=True)
        self.run = _SIGNATURE(self._module.address("run"))
