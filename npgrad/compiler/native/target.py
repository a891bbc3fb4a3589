"""The processor that code is generated for."""

from __future__ import annotations

import os
from functools import cache
from typing import NamedTuple

from npgrad.core import forks


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int  # For vectors.


# The levels of x86-64 that ``NPGRAD_CPU`` can name, with the size and the count of their registers.
_LEVELS = {"x86-64": (16, 16), "x86-64-v2": (16, 16), "x86-64-v3": (32, 16), "x86-64-v4": (64, 32)}


@cache
def target() -> Target:
    """This machine's processor, or the older one that ``NPGRAD_CPU`` names."""
    with forks.importing:  # llvmlite has a lock of its own, which a forked child could not free.
        import llvmlite.binding as llvm

        triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
        features = llvm.get_host_cpu_features()
    if triple.startswith("x86"):
        level = "-v4" if features.get("avx512vl") else "-v3" if features.get("avx2") else "-v2"
        sizes = _LEVELS[f"x86-64{level}"]
    else:
        sizes = 16, 32
    if name := os.environ.get("NPGRAD_CPU"):
        allowed = [key for key in _LEVELS if triple.startswith("x86") and _LEVELS[key] <= sizes]
        if name not in allowed:
            raise ValueError(f"NPGRAD_CPU is {name!r}, but this processor only runs {allowed}")
        return Target(triple, name, "", *_LEVELS[name])
    return Target(triple, cpu, features.flatten(), *sizes)
