"""What each primitive becomes inside a kernel: an expression, or a call of NumPy's own loop."""

from __future__ import annotations

import ctypes
from functools import cache, lru_cache
from typing import Any

import numpy as np

from npgrad.compiler.ir.graph import Step
from npgrad.vjp_rules import basics

FLOATS = (np.dtype(np.float64), np.dtype(np.float32))
COMPUTED = (*FLOATS, np.dtype(bool))
LOADED = (*COMPUTED, np.dtype(np.int64), np.dtype(np.int32))

_FOR_ANY: dict[Any, str] = {
    np.less: "{0} < {1}",
    np.less_equal: "{0} <= {1}",
    np.greater: "{0} > {1}",
    np.greater_equal: "{0} >= {1}",
    np.equal: "{0} == {1}",
    np.not_equal: "{0} != {1}",
    np.logical_and: "({0} != 0) & ({1} != 0)",
    np.logical_or: "({0} != 0) | ({1} != 0)",
    np.logical_not: "{0} == 0",
}
_FOR_BOOLS: dict[Any, str] = {
    **_FOR_ANY,
    np.bitwise_and: "{0} & {1}",
    np.bitwise_or: "{0} | {1}",
    np.bitwise_xor: "{0} ^ {1}",
    np.invert: "not {0}",
}
FOR_FLOATS: dict[Any, str] = {
    **_FOR_ANY,
    np.add: "{0} + {1}",
    np.subtract: "{0} - {1}",
    np.multiply: "{0} * {1}",
    np.divide: "{0} / {1}",
    np.negative: "-{0}",
    np.positive: "{0}",
    np.square: "{0} * {0}",
    np.absolute: "abs({0})",
    np.sqrt: "np.sqrt({0})",
    np.maximum: "select(({0} > {1}) | ({0} != {0}), {0}, {1})",
    np.minimum: "select(({0} < {1}) | ({0} != {0}), {0}, {1})",
    np.isnan: "{0} != {0}",
    np.isinf: "abs({0}) == np.inf",
    np.isfinite: "abs({0}) < np.inf",
}


def operand_dtypes(step: Step) -> tuple[np.dtype[Any], ...]:
    """The dtypes to which NumPy casts a step's operands."""
    if step.op is basics.select:
        return np.dtype(bool), step.dtype, step.dtype
    if step.op.ufunc is None:
        return (step.dtype,)
    given: list[Any] = [
        p.kind if p.kind in (int, float, complex) else p.dtype for p in step.parents
    ]
    return _resolve(step.op.ufunc, *given)


@lru_cache(maxsize=None, typed=True)
def _resolve(ufunc: np.ufunc, *given: Any) -> tuple[np.dtype[Any], ...]:
    return ufunc.resolve_dtypes((*given, None))[:-1]


def template(step: Step) -> str | None:
    """The expression for a step, with its operands as format fields."""
    if step.op is basics.select:
        return "select({0}, {1}, {2})"
    if step.op is basics.cast:
        return "{0}"
    return (FOR_FLOATS if operand_dtypes(step)[0] in FLOATS else _FOR_BOOLS).get(step.op.ufunc)


def can_lower(step: Step) -> bool:
    """Whether a numba kernel can compute this step."""
    if step.op is basics.total:
        return step.parents[0].dtype in COMPUTED
    if step.dtype not in COMPUTED:
        return False
    if step.op.ufunc is None and step.op not in (basics.select, basics.cast):
        return False
    if not all(parent.dtype in LOADED for parent in step.parents):
        return False
    dtypes = operand_dtypes(step)
    if not all(dtype in COMPUTED for dtype in dtypes):
        return False
    if template(step) is not None:
        return True
    uniform = step.dtype in FLOATS and all(dtype == step.dtype for dtype in dtypes)
    return uniform and inner_loop(step.op.ufunc, step.dtype) is not None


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
    found = _loop_address(ufunc, types)
    if found is None:
        return None
    arrays = [np.linspace(0.1 + i, 1.9, 9, dtype=dtype) for i in range(ufunc.nargs)]
    _call_loop(found, arrays, [9], [dtype.itemsize] * ufunc.nargs)
    with np.errstate(all="ignore"):
        return found if np.array_equal(arrays[-1], ufunc(*arrays[:-1]), equal_nan=True) else None


@cache
def matmul_loop() -> tuple[int, int] | None:
    """The same for float64 ``matmul``, whose loop calls NumPy's own BLAS."""
    found = _loop_address(np.matmul, "dd->d")
    a, b, out = np.arange(6.0).reshape(2, 3), np.arange(12.0).reshape(3, 4), np.zeros((2, 4))
    if found is not None:
        _call_loop(
            found, [a, b, out], [1, 2, 3, 4], [0, 0, 0, *a.strides, *b.strides, *out.strides]
        )
    return found if np.array_equal(out, a @ b) else None


def _loop_address(ufunc: np.ufunc, types: str) -> tuple[int, int] | None:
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
