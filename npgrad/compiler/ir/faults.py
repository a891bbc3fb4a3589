"""Tells a fault in generated code from an error that the function itself would raise."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from npgrad.compiler.ir.evaluate import run_plain
from npgrad.compiler.ir.graph import Graph
from npgrad.compiler.ir.guards import GuardFailed
from npgrad.errors import warn


class CompilerFault(RuntimeError):
    """Generated code could not be compiled or run, although the operations themselves can."""

    def __init__(self, cause: Exception) -> None:
        super().__init__(
            f"npgrad's generated code failed with {type(cause).__name__}: {cause}. This is a "
            "fault in npgrad or in its installation, and not in your function"
        )


def warn_of(fault: CompilerFault) -> None:
    """Warn that the computation goes on without the generated code."""
    warn(f"{fault}. It runs uncompiled.", RuntimeWarning)


def blame(error: Exception, graph: Graph, data: Sequence[Any]) -> GuardFailed | CompilerFault:
    """Return ``GuardFailed`` if NumPy also fails on the graph, and otherwise a fault."""
    try:
        with np.errstate(all="ignore"):
            run_plain(graph, data)
    except Exception:  # noqa: BLE001 - whatever it is, the function itself will meet it too.
        return GuardFailed()
    return CompilerFault(error)
