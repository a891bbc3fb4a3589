"""Large gathers of whole rows, and the scattered additions that are their gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from npgrad.compiler.backends.cpu import kernel_cache
from npgrad.compiler.backends.formulas import FLOATS
from npgrad.compiler.ir.graph import Equation
from npgrad.core.region import ROWS, Region
from npgrad.core.summation import is_crowded

_SOURCE = """\
def kernel(x, terms, rows, count, length, width):
    for i in range(count):
        if not -length <= load(np.int64, rows, i, 0) < length:
            return False
    for i in range(count):
        row = load(np.int64, rows, i, 0)
        start = (row + length if row < 0 else row) * width
        for j in range(width):
            term = load(np.{0}, terms, i * width + j, 1)
            store(load(np.{0}, x, start + j, 2) + term, x, start + j, 2)
    return True"""
_PLAIN: Any = "C_CONTIGUOUS", "ALIGNED"
_SIGNATURE = "boolean(int64, int64, int64, int64, int64, int64)"


def _picks_rows(equation: Equation, name: str) -> bool:
    if equation.op.name != name or equation.options["region"]._replace(wide=False) != ROWS:
        return False
    return equation.inputs[-1].dtype.kind == "i"


def is_gather(equation: Equation) -> bool:
    """Whether ``gather`` can compute an equation."""
    out = equation.out
    return _picks_rows(equation, "take") and out.axis_order() == list(range(len(out.shape)))


def gather(x: Any, index: Any, out: Any) -> None:
    """``x[index]``, without fresh memory. ``take`` would copy a strided ``x``, and ``out`` too if
    it had to check the indices.
    """
    if x.flags.c_contiguous and -len(x) <= index.min() and index.max() < len(x):
        x.take(index, 0, out, "wrap")
    else:
        out[...] = x[index]


def function_for(equation: Equation, min_elements: int) -> Callable[..., Any]:
    """What to call for a write: the primitive's own function, or a quicker one."""
    if not _picks_rows(equation, "add_at"):
        return equation.op.fn
    _, value, index = equation.inputs
    whole_rows = value.shape == index.shape + equation.out.shape[1:]
    floats = equation.out.dtype in FLOATS and value.dtype == equation.out.dtype
    if not (whole_rows and floats and np.prod(value.shape) >= min_elements):
        return equation.op.fn
    kernel = kernel_cache.compiled(_SOURCE.format(equation.out.dtype.name), _SIGNATURE)

    def add_rows(x: Any, value: Any, index: Any, *, region: Region) -> Any:
        crowded = region.wide and is_crowded(x.dtype, (index,))
        if x.flags.carray and not crowded and not np.may_share_memory(x, value):
            terms, rows = np.require(value, None, _PLAIN), np.require(index, np.int64, _PLAIN)
            addresses = x.ctypes.data, terms.ctypes.data, rows.ctypes.data
            if kernel(*addresses, rows.size, len(x), terms.size // rows.size):
                return x
        return equation.op.fn(x, value, index, region=region)  # It also names a bad index.

    return add_rows
