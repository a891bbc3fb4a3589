"""Finds the addresses of NumPy's vectorised inner loops, which generated code calls."""

from __future__ import annotations

import ctypes
from functools import cache
from typing import NamedTuple

import numpy as np


class _UFuncHead(ctypes.Structure):
    """The start of ``PyUFuncObject``, from NumPy's public header ``ufuncobject.h``."""

    _fields_ = (
        ("head", ctypes.c_byte * object.__basicsize__),
        ("nin", ctypes.c_int),
        ("nout", ctypes.c_int),
        ("nargs", ctypes.c_int),
        ("identity", ctypes.c_int),
        ("functions", ctypes.POINTER(ctypes.c_void_p)),
        ("data", ctypes.POINTER(ctypes.c_void_p)),
        ("ntypes", ctypes.c_int),
    )


class InnerLoop(NamedTuple):
    """A ufunc's inner loop for operands and a result of one dtype."""

    name: str  # The symbol for the loop, which is the same in every process.
    function: int
    data: int


@cache
def inner_loop(ufunc: np.ufunc, char: str) -> InnerLoop | None:
    """Return a ufunc's inner loop for the dtype with this character code, or ``None``."""
    types, head = f"{char * ufunc.nin}->{char}", _UFuncHead.from_address(id(ufunc))
    is_as_expected = (head.nin, head.nargs, head.ntypes) == (ufunc.nin, ufunc.nargs, ufunc.ntypes)
    if types not in ufunc.types or ufunc.signature or not is_as_expected:
        return None
    index = ufunc.types.index(types)
    function, data = head.functions[index], (head.data[index] if head.data else None) or 0
    library = "numpy" if getattr(np, ufunc.__name__, None) is ufunc else "other"
    return InnerLoop(f"{library}.{ufunc.__name__}.{char}", function, data) if function else None
