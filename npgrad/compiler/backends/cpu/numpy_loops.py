"""The addresses of NumPy's own vectorised loops, which generated code calls."""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Any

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


@cache
def inner_loop(ufunc: np.ufunc, dtype: np.dtype[Any]) -> tuple[int, int] | None:
    """The addresses of a ufunc's vectorised loop and of its data, once checked against the ufunc.

    These are as fast as any implementation of exp, log or tanh, and give NumPy's own values.
    """
    types = f"{dtype.char * ufunc.nin}->{dtype.char}"
    # Other libraries' loops may need the GIL.
    if getattr(np, ufunc.__name__, None) is not ufunc or types not in ufunc.types or ufunc.nin > 2:
        return None
    found = loop_address(ufunc, types)
    if found is None:
        return None
    arrays = [np.linspace(0.1 + i, 1.9, 9, dtype=dtype) for i in range(ufunc.nargs)]
    _call_loop(found, arrays, [9], [dtype.itemsize] * ufunc.nargs)
    with np.errstate(all="ignore"):
        return found if np.array_equal(arrays[-1], ufunc(*arrays[:-1]), equal_nan=True) else None


@cache
def matmul_loop() -> tuple[int, int] | None:
    """The same for float64 ``matmul``, whose loop calls NumPy's own BLAS."""
    found = loop_address(np.matmul, "dd->d")
    a, b, out = np.arange(6.0).reshape(2, 3), np.arange(12.0).reshape(3, 4), np.zeros((2, 4))
    if found is not None:
        _call_loop(
            found, [a, b, out], [1, 2, 3, 4], [0, 0, 0, *a.strides, *b.strides, *out.strides]
        )
    return found if np.array_equal(out, a @ b) else None


def loop_address(ufunc: np.ufunc, types: str) -> tuple[int, int] | None:
    head = _UFuncHead.from_address(id(ufunc))
    if (head.nin, head.nargs, head.ntypes) != (ufunc.nin, ufunc.nargs, ufunc.ntypes):
        return None
    index = ufunc.types.index(types)
    function, data = head.functions[index], (head.data[index] if head.data else None) or 0
    return (function, data) if function else None


def _call_loop(
    loop: tuple[int, int], arrays: list[Any], lengths: list[int], steps: list[int]
) -> None:
    pointers = [array.ctypes.data for array in arrays]
    tables = [np.array(words, np.intp) for words in (pointers, lengths, steps)]
    call = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)(loop[0])
    call(*[table.ctypes.data for table in tables], loop[1])
