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
    registers: int  # The number of vector registers.


# The x86-64 levels that ``NPGRAD_CPU`` can name, with the size in bytes and the number of their
# vector registers.
_LEVELS = {"x86-64": (16, 16), "x86-64-v2": (16, 16), "x86-64-v3": (32, 16), "x86-64-v4": (64, 32)}


@cache
def target() -> Target:
    """Return this machine's processor, or the older level that ``NPGRAD_CPU`` names."""
    with forks.importing:  # A forked child could not release llvmlite's own lock.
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
            others = f", or set it to one of {', '.join(allowed)}" if allowed else ""
            raise ValueError(
                f"the environment variable NPGRAD_CPU is {name!r}, which is not an x86-64 level "
                f"that this processor supports. Unset it{others}."
            )
        return Target(triple, name, "", *_LEVELS[name])
    return Target(triple, cpu, features.flatten(), *sizes)
