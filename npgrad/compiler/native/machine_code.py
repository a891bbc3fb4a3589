"""Compiles a program with LLVM, by way of llvmlite."""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Any

from npgrad.compiler.native.llvm_source import generate
from npgrad.compiler.native.program import Program
from npgrad.core import forks

# It keeps the interpreter's lock and raises what the service has raised.
_SIGNATURE = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.py_object)
_OF_PYTHON = (
    "PyObject_CallFunction PyObject_CallNoArgs PyFloat_AsDouble Py_DecRef PyEval_SaveThread "
    "PyEval_RestoreThread PyGILState_Ensure PyGILState_Release"
).split()
_compiling = forks.lock(awaited=True)


@cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    for name in _OF_PYTHON:
        llvm.add_symbol(name, ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value)
    return llvm


class MachineCode:
    """``run(address of a frame, service)``, and the layout of that frame."""

    def __init__(self, program: Program) -> None:
        source, self.layout = generate(program)
        with _compiling:
            llvm = _llvm()
            machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
                cpu=llvm.get_host_cpu_name(),
                features=llvm.get_host_cpu_features().flatten(),
                opt=2,
                jit=True,
            )
            module = llvm.parse_assembly(source)
            module.triple, module.data_layout = machine.triple, str(machine.target_data)
            module.verify()
            options = llvm.create_pipeline_tuning_options(speed_level=2)
            options.loop_vectorization, options.slp_vectorization = True, False
            options.loop_unrolling = False
            passes = llvm.create_pass_builder(machine, options)
            passes.getModulePassManager().run(module, passes)
            self._engine = llvm.create_mcjit_compiler(module, machine)  # It owns the code.
            self._engine.finalize_object()
            self.run = _SIGNATURE(self._engine.get_function_address("run"))
