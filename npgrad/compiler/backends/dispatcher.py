"""The machine code that runs a table of kernels. It is the same for every graph.

A table is an array of int64 words. It starts with ``HEADER`` words: its length, the position of its
first stage, and whether to release the GIL. Next comes a description of each object that a call has
to pass (see ``expectation``), and then the stages.

A stage starts with ``STAGE_HEADER`` words: its length, its number of parts, its extent, its block
size, and the length of its setup rows. The setup rows follow, which run at the start of each part,
and then the rows that run for each block.

A row is one call of a kernel: the kernel's address, the row's length, and a pair of words for each
argument. A pair is a position in the array of *bases*, the base addresses of the call, and an
offset to add to that base.

A length that varies is also stored among the bases. An expectation or an extent refers to it by the
negative of its position.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from npgrad.compiler.native import pool
from npgrad.compiler.native.llvm_module import Module
from npgrad.compiler.native.llvm_text import DATA_OFFSET, read_word

HEADER, STAGE_HEADER = 3, 5
# The status bits. A kernel declines where NumPy would raise or give another result.
OTHER_BRANCH, DECLINED, OTHER_OBJECTS = 1, 2, 4
ZERO, ARENA, FIRST_OBJECT = range(3)  # The positions of the bases.
KERNEL_PARAMETERS = "i64* %row, i64* %bases, i64 %part, i64 %thread, i64 %start, i64 %count"
_KERNEL = "i64 (i64*, i64*, i64, i64, i64, i64)"
_HEAD = DATA_OFFSET // 8  # The words of an object's header, of which the last is its type.
# After its data pointer, an ndarray stores its rank, shape, strides, base and dtype.
_SHAPE, _STRIDES, _DTYPE = _HEAD + 2, _HEAD + 3, _HEAD + 5


def expectation(kind: type, dtype: Any, shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """Return the words that describe the expected type and layout of one object.

    A number has no dtype or rank, and its base is the address of the value inside the object.
    """
    if kind is not np.ndarray:
        return [id(kind), 0, 0, 0]
    pairs = [word for pair in zip(shape, strides, strict=True) for word in pair]
    return [id(kind), id(np.dtype(dtype.type)), dtype.alignment - 1, len(shape), *pairs]


def _read_pointer(name: str, pointer: str, position: int | str, kind: str = "i64") -> str:
    word = read_word(f"{name}.word", pointer, position)
    return f"{word}\n  %{name} = inttoptr i64 %{name}.word to {kind}*"


_SOURCE = f"""
{pool.DECLARATION}
declare i8* @PyEval_SaveThread()
declare void @PyEval_RestoreThread(i8*)

define internal i64 @length(i64 %word, i64* %bases) {{
  %varies = icmp slt i64 %word, 0
  %negated = sub i64 0, %word
  %position = select i1 %varies, i64 %negated, i64 0
  {read_word("given", "bases", "%position")}
  %length = select i1 %varies, i64 %given, i64 %word
  ret i64 %length
}}

define internal i64 @rows(i64* %first, i64* %end, i64* %bases,
    i64 %part, i64 %thread, i64 %start, i64 %count) {{
entry:
  br label %test
test:
  %row = phi i64* [%first, %entry], [%next, %call]
  %any = icmp ult i64* %row, %end
  br i1 %any, label %call, label %return
call:
  {_read_pointer("kernel", "row", 0, _KERNEL)}
  {read_word("length", "row", 1)}
  %next = getelementptr i64, i64* %row, i64 %length
  %status = call i64 %kernel({KERNEL_PARAMETERS})
  %is_fine = icmp eq i64 %status, 0
  br i1 %is_fine, label %test, label %return
return:
  %result = phi i64 [0, %test], [%status, %call]
  ret i64 %result
}}

define internal i64 @part(i64* %stage, i64* %bases, i64 %part, i64 %thread) {{
entry:
  {read_word("length", "stage", 0)}
  {read_word("parts", "stage", 1)}
  {read_word("extent.word", "stage", 2)}
  %extent = call i64 @length(i64 %extent.word, i64* %bases)
  {read_word("block", "stage", 3)}
  {read_word("setup", "stage", 4)}
  %first = getelementptr i64, i64* %stage, i64 {STAGE_HEADER}
  %rows = getelementptr i64, i64* %first, i64 %setup
  %end = getelementptr i64, i64* %stage, i64 %length
  %last = sub i64 %extent, 1
  %rounded = add i64 %last, %block
  %blocks = udiv i64 %rounded, %block
  %before = mul i64 %blocks, %part
  %after = add i64 %before, %blocks
  %low = udiv i64 %before, %parts
  %high = udiv i64 %after, %parts
  %begun = call i64 @rows(i64* %first, i64* %rows, i64* %bases,
    i64 %part, i64 %thread, i64 0, i64 0)
  br label %test
test:
  %number = phi i64 [%low, %entry], [%next, %run]
  %any = icmp ult i64 %number, %high
  br i1 %any, label %run, label %return
run:
  %start = mul i64 %number, %block
  %left = sub i64 %extent, %start
  %is_short = icmp ult i64 %left, %block
  %count = select i1 %is_short, i64 %left, i64 %block
  %status = call i64 @rows(i64* %rows, i64* %end, i64* %bases,
    i64 %part, i64 %thread, i64 %start, i64 %count)
  %next = add i64 %number, 1
  %is_fine = icmp eq i64 %status, 0
  br i1 %is_fine, label %test, label %return
return:
  %result = phi i64 [0, %test], [%status, %run]
  ret i64 %result
}}

define internal i64 @stages(i64* %first, i64* %end, i64* %bases) {{
entry:
  br label %test
test:
  %stage = phi i64* [%first, %entry], [%next, %ended]
  %any = icmp ult i64* %stage, %end
  br i1 %any, label %run, label %return
run:
  {read_word("length", "stage", 0)}
  {read_word("parts", "stage", 1)}
  %next = getelementptr i64, i64* %stage, i64 %length
  %is_shared = icmp ugt i64 %parts, 1
  br i1 %is_shared, label %together, label %alone
together:
  %all = call i64 @npgrad.share({pool.JOB}* @part, i64* %stage, i64* %bases, i64 %parts)
  br label %ended
alone:
  %one = call i64 @part(i64* %stage, i64* %bases, i64 0, i64 0)
  br label %ended
ended:
  %status = phi i64 [%all, %together], [%one, %alone]
  %is_fine = icmp eq i64 %status, 0
  br i1 %is_fine, label %test, label %return
return:
  %result = phi i64 [0, %test], [%status, %ended]
  ret i64 %result
}}

; The address of an object's elements, or 0 if it is not as expected.
define internal i64 @base(i64* %object, i64* %expected, i64* %bases) {{
entry:
  {read_word("type", "object", _HEAD - 1)}
  {read_word("wanted.type", "expected", 0)}
  {read_word("wanted.dtype", "expected", 1)}
  %is_kind = icmp eq i64 %type, %wanted.type
  br i1 %is_kind, label %known, label %other
known:
  %is_array = icmp ne i64 %wanted.dtype, 0
  br i1 %is_array, label %array, label %number
number:
  %value = getelementptr i64, i64* %object, i64 {_HEAD}
  %address = ptrtoint i64* %value to i64
  ret i64 %address
array:
  {read_word("data", "object", _HEAD)}
  %rank.word = getelementptr i64, i64* %object, i64 {_HEAD + 1}
  %rank.at = bitcast i64* %rank.word to i32*
  %short.rank = load i32, i32* %rank.at
  %rank = sext i32 %short.rank to i64
  {_read_pointer("shape", "object", _SHAPE)}
  {_read_pointer("strides", "object", _STRIDES)}
  {read_word("dtype", "object", _DTYPE)}
  {read_word("alignment", "expected", 2)}
  {read_word("wanted.rank", "expected", 3)}
  %misfit = and i64 %data, %alignment
  %dtype.gap = xor i64 %dtype, %wanted.dtype
  %rank.gap = xor i64 %rank, %wanted.rank
  %gaps = or i64 %dtype.gap, %rank.gap
  %faults = or i64 %gaps, %misfit
  %fits = icmp eq i64 %faults, 0
  br i1 %fits, label %test, label %other
test:
  %axis = phi i64 [0, %array], [%next, %compare]
  %any = icmp slt i64 %axis, %rank
  br i1 %any, label %compare, label %found
compare:
  %twice = shl i64 %axis, 1
  %pair = getelementptr i64, i64* %expected, i64 %twice
  {read_word("n", "shape", "%axis")}
  {read_word("stride", "strides", "%axis")}
  {read_word("wanted.word", "pair", 4)}
  %wanted.n = call i64 @length(i64 %wanted.word, i64* %bases)
  {read_word("wanted.stride", "pair", 5)}
  %is_as_long = icmp eq i64 %n, %wanted.n
  %is_single = icmp eq i64 %n, 1
  %is_as_far = icmp eq i64 %stride, %wanted.stride
  %walks_alike = or i1 %is_single, %is_as_far
  %agrees = and i1 %is_as_long, %walks_alike
  %next = add i64 %axis, 1
  br i1 %agrees, label %test, label %other
found:
  ret i64 %data
other:
  ret i64 0
}}

define i64 @run(i64* %table, i64* %bases, i64* %objects) {{
entry:
  {read_word("length", "table", 0)}
  {read_word("offset", "table", 1)}
  {read_word("releases", "table", 2)}
  %first = getelementptr i64, i64* %table, i64 {HEADER}
  %stages = getelementptr i64, i64* %table, i64 %offset
  %end = getelementptr i64, i64* %table, i64 %length
  %items = getelementptr i64, i64* %objects, i64 {tuple.__basicsize__ // 8}
  %own.bases = getelementptr i64, i64* %bases, i64 {FIRST_OBJECT}
  br label %test
test:
  %i = phi i64 [0, %entry], [%next.i, %bind]
  %expected = phi i64* [%first, %entry], [%next, %bind]
  %any = icmp ult i64* %expected, %stages
  br i1 %any, label %bind, label %run
bind:
  {_read_pointer("object", "items", "%i")}
  %base = call i64 @base(i64* %object, i64* %expected, i64* %bases)
  %place = getelementptr i64, i64* %own.bases, i64 %i
  store i64 %base, i64* %place
  {read_word("rank", "expected", 3)}
  %twice = shl i64 %rank, 1
  %words = add i64 %twice, 4
  %next = getelementptr i64, i64* %expected, i64 %words
  %next.i = add i64 %i, 1
  %is_bound = icmp ne i64 %base, 0
  br i1 %is_bound, label %test, label %other
other:
  ret i64 {OTHER_OBJECTS}
run:
  %is_long = icmp ne i64 %releases, 0
  br i1 %is_long, label %unlocked, label %locked
locked:
  %status = call i64 @stages(i64* %stages, i64* %end, i64* %bases)
  ret i64 %status
unlocked:
  %state = call i8* @PyEval_SaveThread()
  %result = call i64 @stages(i64* %stages, i64* %end, i64* %bases)
  call void @PyEval_RestoreThread(i8* %state)
  ret i64 %result
}}
"""


@cache
def dispatcher() -> Callable[[int, int, tuple[Any, ...]], int]:
    """Return the function ``run(table_address, bases_address, objects)``, which gives a status."""
    module = Module(_SOURCE, pool.shared().symbols, False)
    signature = ctypes.PYFUNCTYPE(
        ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.py_object
    )
    run: Any = signature(module.address("run"))
    run.module = module  # It owns the code.
    return run
