"""Splits a large ufunc call over the thread pool, running NumPy's own inner loop on each part."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from npgrad.compiler.ir.faults import CompilerFault, warn_of
from npgrad.compiler.native import pool
from npgrad.compiler.native.llvm_module import Module
from npgrad.compiler.native.llvm_text import DATA_OFFSET, read_word
from npgrad.compiler.native.numpy_loops import inner_loop
from npgrad.core import large_arrays
from npgrad.core.context import context

STARTUP_ELEMENTS = 20_000_000  # This many cheap elements take about as long as starting the pool.
_COST_OF_A_FUNCTION = 16  # The cost of a function such as exp, relative to one addition.
_SHORT_ROW = 8
# These ufuncs give the same bits whatever the strides are.
_EXACT = (np.add, np.subtract, np.multiply, np.divide, np.negative, np.square, np.sqrt)

# The words of a job: the inner loop and its data, the number of parts, the lengths of three axes,
# and the strides of each of three arrays. The inner loop runs along the last axis, and the first
# axis is split into parts.
_LOOP, _DATA, _PARTS, _LENGTHS, _STRIDES = 0, 1, 2, 3, 6


def _source() -> str:
    def for_each_array(text: Callable[[int], str]) -> str:
        return "\n  ".join(map(text, range(3)))

    def strides(i: int) -> str:
        return "\n  ".join(
            read_word(f"stride{i}.{axis}", "job", _STRIDES + 3 * i + axis) for axis in range(3)
        )

    def place(i: int) -> str:
        return f"""%outer{i} = mul i64 %stride{i}.0, %i
  %inner{i} = mul i64 %stride{i}.1, %j
  %offset{i} = add i64 %outer{i}, %inner{i}
  %address{i} = add i64 %base{i}, %offset{i}
  %pointer{i} = getelementptr i64, i64* %pointers, i64 {i}
  store i64 %address{i}, i64* %pointer{i}
  %step{i} = getelementptr i64, i64* %steps, i64 {i}
  store i64 %stride{i}.2, i64* %step{i}"""

    def base(i: int) -> str:
        return f"""{read_word(f"object{i}", "objects", tuple.__basicsize__ // 8 + i)}
  %array{i} = inttoptr i64 %object{i} to i64*
  {read_word(f"base{i}", f"array{i}", DATA_OFFSET // 8)}"""

    return f"""
{pool.DECLARATION}
declare i32 @feclearexcept(i32)
declare i32 @fetestexcept(i32)
declare i8* @PyEval_SaveThread()
declare void @PyEval_RestoreThread(i8*)

define internal i64 @part(i64* %job, i64* %objects, i64 %part, i64 %thread) {{
entry:
  %pointers = alloca i64, i32 3
  %steps = alloca i64, i32 3
  %length = alloca i64
  {read_word("function", "job", _LOOP)}
  %loop = inttoptr i64 %function to void (i64*, i64*, i64*, i64)*
  {read_word("data", "job", _DATA)}
  {read_word("parts", "job", _PARTS)}
  {read_word("rows", "job", _LENGTHS)}
  {read_word("columns", "job", _LENGTHS + 1)}
  {read_word("n", "job", _LENGTHS + 2)}
  {for_each_array(strides)}
  {for_each_array(base)}
  %before = mul i64 %rows, %part
  %after = add i64 %before, %rows
  %low = udiv i64 %before, %parts
  %high = udiv i64 %after, %parts
  %count = sub i64 %high, %low
  %is.flat = icmp eq i64 %columns, 0
  %inner.length = select i1 %is.flat, i64 %count, i64 %n
  %cleared = call i32 @feclearexcept(i32 -1)
  br label %call
call:
  %i = phi i64 [%low, %entry], [%next.i, %call]
  %j = phi i64 [0, %entry], [%next.j, %call]
  %flags = phi i32 [0, %entry], [%all.flags, %call]
  {for_each_array(place)}
  store i64 %inner.length, i64* %length
  call void %loop(i64* %pointers, i64* %length, i64* %steps, i64 %data)
  %new.flags = call i32 @fetestexcept(i32 -1)
  %all.flags = or i32 %flags, %new.flags
  %following = add i64 %j, 1
  %row.ends = icmp uge i64 %following, %columns
  %next.j = select i1 %row.ends, i64 0, i64 %following
  %carry = zext i1 %row.ends to i64
  %next.i = add i64 %i, %carry
  %is.last = icmp uge i64 %next.i, %high
  %ends = or i1 %is.last, %is.flat
  br i1 %ends, label %return, label %call
return:
  %result = zext i32 %all.flags to i64
  ret i64 %result
}}

define i64 @run(i64* %job, i64* %objects) {{
  {read_word("parts", "job", _PARTS)}
  %state = call i8* @PyEval_SaveThread()
  %flags = call i64 @npgrad.share({pool.JOB}* @part, i64* %job, i64* %objects, i64 %parts)
  call void @PyEval_RestoreThread(i8* %state)
  ret i64 %flags
}}
"""


class _Job(NamedTuple):
    shape: tuple[int, ...]
    cost: int
    words: bytes


@lru_cache(maxsize=256)
def _job(ufunc: np.ufunc, char: str, layouts: tuple[Any, ...]) -> _Job | None:
    """Plan a call on operands with these shapes and strides.

    Return ``None`` if the call is left to NumPy, as when its result would not be in C order.
    """
    loop, size = inner_loop(ufunc, char), np.dtype(char).itemsize
    if loop is None or getattr(np, ufunc.__name__, None) is not ufunc:
        return None
    try:
        shape = np.broadcast_shapes(*[shape for shape, _ in layouts])
    except ValueError:
        return None
    strides = [
        [0] * (len(shape) - len(own)) + [s * (n != 1) for n, s in zip(own, steps, strict=True)]
        for own, steps in layouts
    ]
    if any(
        (moving := [s for s in steps if s]) != sorted(moving, reverse=True)
        or min(steps, default=0) < 0
        for steps in strides
    ):
        return None
    strides.append([size * math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
    axes: list[tuple[int, list[int]]] = []  # Each axis's length, and each array's stride on it.
    for n, *steps in zip(shape, *strides, strict=True):
        if axes and axes[-1][1] == [n * step for step in steps]:
            axes[-1] = axes[-1][0] * n, steps
        elif n != 1:
            axes.append((n, steps))
    cost = math.prod(shape) * (1 if ufunc in _EXACT else _COST_OF_A_FUNCTION)
    is_dense = len(axes) == 1 and set(axes[0][1]) <= {0, size}
    if (
        not 0 < len(axes) <= 3
        or cost < large_arrays.MIN_RECYCLED
        or not (is_dense or ufunc in _EXACT)
    ):
        return None
    if len(axes) == 3 and axes[2][0] <= _SHORT_ROW < axes[1][0]:
        axes[1:] = axes[2], axes[1]  # NumPy would pay for a call on each short row.
    if len(axes) == 1:
        axes += (0, axes[0][1]), axes[0]
    elif axes[-1][0] <= _SHORT_ROW:
        return None
    elif len(axes) == 2:
        axes.insert(1, (1, axes[0][1]))
    by_array = [steps[i] if i < len(steps) else 0 for i in range(3) for _, steps in axes]
    words = [
        loop.function,
        loop.data,
        min(2 * pool.CORES, axes[0][0], max(cost >> 16, 2)),
        *(n for n, _ in axes),
        *by_array,
    ]
    return _Job(shape, cost, np.array(words, np.int64).tobytes())


@cache
def _start() -> tuple[Any, int] | None:
    """Return the result of ``_compile``. If that fails, warn once and return ``None``."""
    try:
        return _compile()
    except Exception as error:  # noqa: BLE001 - NumPy can do the work without the pool.
        warn_of(CompilerFault(error))
        return None


def _compile() -> tuple[Any, int]:
    """Return the function that runs a job, and the flags of an underflow, which NumPy ignores."""
    module = Module(_source(), pool.shared().symbols, optimizes=False)
    run: Any = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.py_object)(
        module.address("run")
    )
    run.module, tiny = module, np.full(large_arrays.MIN_RECYCLED, 1e-200)
    job = _job(np.square, "d", ((tiny.shape, tiny.strides),))
    assert job is not None
    return run, run(job.words, (tiny, tiny, tiny))


_cost_so_far = [0]  # The total cost of the calls that were left to NumPy before the pool started.


def call(ufunc: np.ufunc, operands: Sequence[Any], dtype: np.dtype[Any]) -> Any:
    """Apply a ufunc to numbers and arrays of one float dtype. ``None`` leaves the call to NumPy.

    The result is also ``None`` after a floating-point error, so that NumPy repeats the call and
    warns.
    """
    if pool.CORES == 1 or not context.compiles_loops or ufunc.nin > 2:
        return None
    layouts = tuple([(x.shape, x.strides) if type(x) is np.ndarray else ((), ()) for x in operands])
    job = _job(ufunc, dtype.char, layouts)
    if job is None or np.geterr()["under"] != "ignore":
        return None
    if _cost_so_far[0] < STARTUP_ELEMENTS:
        _cost_so_far[0] += job.cost
        return None
    if (started := _start()) is None:
        return None
    run, harmless = started
    pool.shared().start_workers()  # A forked child has none.
    arrays, out = [np.asarray(x, dtype) for x in operands], large_arrays.recycled(job.shape, dtype)
    return None if run(job.words, (*arrays, out, out)) & ~harmless else out


large_arrays.quicker_ways.append(call)
