"""Helpers for the argument ``output``, which is an array to fill, a dtype or ``None``."""

from __future__ import annotations

from typing import Any

from npgrad.core.values import is_array, raw
from npgrad.memory.indexing import write


def dtype_of(output: Any) -> Any:
    """Return what to pass to SciPy in place of ``output``, so that it makes a new array."""
    return output.dtype if is_array(raw(output)) else output


def delivered(result: Any, output: Any) -> Any:
    if not is_array(raw(output)):
        return result
    if output.shape != result.shape:
        raise RuntimeError("output shape not correct")
    write(output, ..., result)
    return output
