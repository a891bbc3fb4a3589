"""Compiles LLVM IR to machine code, by way of llvmlite."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from functools import cache
from typing import Any

from npgrad.compiler.native.object_cache import ObjectFile
from npgrad.compiler.native.target import Target, target
from npgrad.core import forks

# Characters of source. A shorter module compiles in a few milliseconds, and is not cached on disk.
MIN_STORED = 20_000
_OF_PYTHON = (
    "PyObject_CallFunction PyObject_CallNoArgs PyFloat_AsDouble Py_DecRef PyEval_SaveThread "
    "PyEval_RestoreThread PyGILState_Ensure PyGILState_Release PyThread_acquire_lock "
    "PyThread_release_lock"
).split()
# This lock guards every use of llvmlite, even freeing its objects, because a forked child could not
# release llvmlite's own lock.
_compiling = forks.lock(awaited=True)


@cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    for name in _OF_PYTHON:
        llvm.add_symbol(name, ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value)
    return llvm


class Module:
    """Compiled machine code, which stays valid as long as this object lives.

    Parameters
    ----------
    symbols
        The addresses of the external symbols in the source, other than those of the C library and
        of Python.
    optimizes
        Whether to run LLVM's optimisation passes. Source that keeps its variables in memory needs
        them.
    """

    def __init__(self, source: str, symbols: Mapping[str, int], optimizes: bool) -> None:
        cpu = target()  # This takes the import lock, which a fork takes before ``_compiling``.
        with _compiling:
            self._compile(source, symbols, optimizes, cpu)

    def _compile(
        self, source: str, symbols: Mapping[str, int], optimizes: bool, cpu: Target
    ) -> None:
        llvm = _llvm()
        for name, address in symbols.items():
            llvm.add_symbol(name, address)
        machine = llvm.Target.from_triple(cpu.triple).create_target_machine(
            cpu=cpu.cpu, features=cpu.features, opt=2, jit=True
        )
        module = llvm.parse_assembly(source)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        file = None
        if len(source) >= MIN_STORED:
            file = ObjectFile(repr((cpu, llvm.llvm_version_info, optimizes, source)))
        stored = file and file.load()
        self.was_stored = stored is not None
        if optimizes and not stored:
            options = llvm.create_pipeline_tuning_options(speed_level=2)
            options.loop_vectorization = options.slp_vectorization = False
            options.loop_unrolling = False
            passes = llvm.create_pass_builder(machine, options)
            passes.getModulePassManager().run(module, passes)
        self._engine = llvm.create_mcjit_compiler(module, machine)  # It owns the code.
        made: list[bytes] = []  # Saved afterwards, since a callback would swallow Ctrl-C.
        if file is not None:
            self._engine.set_object_cache(lambda _, code: made.append(code), lambda _: stored)
        self._engine.finalize_object()
        if file is not None and made:
            file.save(made.pop())

    def address(self, function: str) -> int:
        with _compiling:
            return int(self._engine.get_function_address(function))

    def __del__(self, lock: Any = _compiling) -> None:
        with lock:
            vars(self).pop("_engine", None)
