"""Compiles kernel source with numba, once per structure, in memory and on disk.

numba's own files are not used. They have no checksum, and the CPU is only in an index, so two kinds
of machine that write at the same time can end up with each other's code.
"""

from __future__ import annotations

import hashlib
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from npgrad.core import forks

_SIGNATURE = "void(int64[::1], float64[::1], int64, int64)"
_OPTIONS = {"nogil": True, "error_model": "numpy"}
_HEADER = """\
import math
import numpy as np
from npgrad.compiler.backends.cpu.intrinsics import (
    accumulate, call_loop, load, scratch, select, store
)

"""
# Those of numba's settings that change the machine code, or the symbols that it needs.
_SETTINGS = (
    "BOUNDSCHECK", "DEBUGINFO_DEFAULT", "DEBUG_NRT", "LOOP_VECTORIZE", "OPT", "SLP_VECTORIZE",
    "USING_SVML",
)  # fmt: skip
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_compiling = forks.lock(awaited=True)  # A child would find numba's and LLVM's locks taken.


def _folder() -> Path:
    import platformdirs

    return Path(os.environ.get("NPGRAD_CACHE_DIR") or platformdirs.user_cache_dir("npgrad"))


def _toolchain(context: Any) -> tuple[Any, ...]:
    """All that decides what machine code comes of a source, and where that code can run."""
    import llvmlite
    import numba
    import numpy

    from npgrad.compiler.backends.cpu import intrinsics

    return (
        context.codegen().magic_tuple(),  # The platform, the CPU and its features, as targeted.
        sys.implementation.cache_tag,
        getattr(sys, "abiflags", ""),
        [library.__version__ for library in (llvmlite, numba, numpy)],
        [getattr(numba.config, name, None) for name in _SETTINGS],
        _OPTIONS,
        Path(intrinsics.__file__).read_bytes(),
    )


class _File:
    """One kernel on disk, with what a numba dispatcher needs of its cache."""

    def __init__(self, name: str, context: Any) -> None:
        self._key = hashlib.sha256(repr((name, _toolchain(context))).encode())
        self._path = _folder() / f"{self._key.hexdigest()[:40]}.nbc"
        self.cache_path = str(self._path.parent)

    def _checksum(self, contents: bytes) -> bytes:
        """It covers the key too, so that a sound file under the wrong name does not pass."""
        checksum = self._key.copy()
        checksum.update(contents)
        return checksum.digest()

    def load_overload(self, signature: Any, context: Any) -> Any:
        """The compiled kernel. After ``None``, numba compiles it and has the file replaced."""
        from numba.core.compiler import CompileResult

        try:
            stored = self._path.read_bytes()
        except OSError:
            return None
        checksum, contents = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if checksum != self._checksum(contents):
            return None
        context.refresh()
        return CompileResult._rebuild(context, *pickle.loads(contents))

    def save_overload(self, signature: Any, result: Any) -> None:
        """Other processes may be writing the same file, so it appears whole or not at all."""
        from numba.core.serialize import dumps

        if result.library.has_dynamic_globals:  # It holds addresses of this process.
            return
        contents = dumps(result._reduce())
        draft = self._path.with_suffix(f".{os.urandom(8).hex()}.tmp")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(self._checksum(contents) + contents)
            draft.replace(self._path)
        except OSError:  # The folder is read-only or full, and the kernel works without it.
            with suppress(OSError):
                draft.unlink()


@cache
def compiled(source: str, signature: str = _SIGNATURE) -> Callable[..., Any]:
    """The machine code for the function ``kernel`` in ``source``. It releases the GIL."""
    text = _HEADER + source + "\n"
    name = f"npgrad_kernel_{hashlib.sha256((text + signature).encode()).hexdigest()[:32]}"
    with _compiling:
        import numba  # It takes a while, so it waits for the first kernel.

        if numba.config.DISABLE_JIT:
            raise RuntimeError("kernels need numba's compiler, but NUMBA_DISABLE_JIT is set")
        module = sys.modules[name] = ModuleType(name)  # A stored kernel finds its globals by name.
        exec(compile(text, f"<{name}>", "exec"), vars(module))
        kernel = numba.njit(**_OPTIONS)(module.kernel)
        kernel._cache = _File(name, kernel.targetctx)
        kernel.compile(signature)
        kernel.disable_compile()
    return kernel
