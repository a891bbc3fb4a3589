"""Compiles a program to a function that Python can call."""

from __future__ import annotations

import ctypes

from npgrad.compiler.native.llvm_module import Module
from npgrad.compiler.native.llvm_source import generate
from npgrad.compiler.native.program import Program

# PYFUNCTYPE keeps the GIL during the call, and raises any exception that the service has raised.
_SIGNATURE = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.py_object)


class MachineCode:
    """A compiled program. Call ``run(frame_address, service)``; ``layout`` describes the frame."""

    def __init__(self, program: Program) -> None:
        source, symbols, self.layout = generate(program)
        self._module = Module(source, symbols, optimizes=True)
        self.run = _SIGNATURE(self._module.address("run"))
