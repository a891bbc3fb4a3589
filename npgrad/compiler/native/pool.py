"""The thread pool, which runs the parts of a job. Workers run only machine code, without the GIL.

The caller takes parts from the front and the workers from the back, so a worker that wakes late or
gets no core delays only the parts that it has begun. A worker spins for a while after a job, since
waking it takes longer than many jobs do.

numba's ``parallel=True`` is avoided: its OpenMP layer kills a forked child, and its workqueue layer
aborts when two threads call it.
"""

from __future__ import annotations

import ctypes
import os
import sys
from functools import cache
from typing import Any

from npgrad.compiler.native.llvm_module import Module
from npgrad.compiler.native.target import target
from npgrad.core import forks


def _usable_cores() -> int:
    """Return the number of cores that this process may use.

    joblib, Dask and job schedulers limit each of their processes by ``OMP_NUM_THREADS``.
    """
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cores, int(limit) or cores) if limit.isdecimal() else cores


CORES = _usable_cores()
_SPINS = 600  # Each spin yields to other threads, and takes a fraction of a microsecond.
_MAX_WORKERS = 1024

# A job is ``function(a, b, part, thread)``. The results of its parts are combined by ``or``.
JOB = "i64 (i64*, i64*, i64, i64)"
# ``npgrad.share`` runs a job, given its function, ``a``, ``b`` and the number of parts.
DECLARATION = f"declare i64 @npgrad.share({JOB}*, i64*, i64*, i64)"

# The words of the pool's state. Each worker has two more: whether it sleeps, and the lock that it
# waits on.
_TAKEN, _FUNCTION, _A, _B, _WORKERS = range(5)
_RANGE, _DONE, _RESULT, _FIRST_WORKER = 16, 32, 33, 48  # These are on separate cache lines.


def _word(name: str, position: int | str) -> str:
    return f"%{name} = getelementptr i64, i64* @npgrad.pool, i64 {position}"


def _source() -> str:
    give_way = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
    pause = "call void @llvm.x86.sse2.pause()" if target().triple.startswith("x86") else ""
    words = "\n".join(
        _word(name, position)
        for name, position in dict(
            taken=_TAKEN,
            function=_FUNCTION,
            a=_A,
            b=_B,
            workers=_WORKERS,
            range=_RANGE,
            done=_DONE,
            result=_RESULT,
        ).items()
    )
    return f"""
@npgrad.pool = external global i64
declare i32 @{give_way}()
declare i32 @PyThread_acquire_lock(i64, i32)
declare void @PyThread_release_lock(i64)
{"declare void @llvm.x86.sse2.pause()" if pause else ""}

; Runs parts until none is left. The range has the next one in its low half, and the end above.
define internal void @take_parts(i64 %thread) {{
entry:
{words}
  %is_caller = icmp eq i64 %thread, 0
  %change = select i1 %is_caller, i64 1, i64 {-(1 << 32)}
  br label %look
look:
  %seen = load atomic i64, i64* %range seq_cst, align 8
  %front = and i64 %seen, {(1 << 32) - 1}
  %end = lshr i64 %seen, 32
  %any = icmp ult i64 %front, %end
  br i1 %any, label %claim, label %return
claim:
  %rest = add i64 %seen, %change
  %swap = cmpxchg i64* %range, i64 %seen, i64 %rest seq_cst seq_cst
  %won = extractvalue {{i64, i1}} %swap, 1
  br i1 %won, label %run, label %look
run:
  %back = sub i64 %end, 1
  %part = select i1 %is_caller, i64 %front, i64 %back
  %f.word = load i64, i64* %function
  %f = inttoptr i64 %f.word to {JOB}*
  %a.word = load i64, i64* %a
  %a.pointer = inttoptr i64 %a.word to i64*
  %b.word = load i64, i64* %b
  %b.pointer = inttoptr i64 %b.word to i64*
  %status = call i64 %f(i64* %a.pointer, i64* %b.pointer, i64 %part, i64 %thread)
  %unused.0 = atomicrmw or i64* %result, i64 %status seq_cst
  %unused.1 = atomicrmw add i64* %done, i64 1 seq_cst
  br label %look
return:
  ret void
}}

define internal i1 @has_parts() {{
{words}
  %seen = load atomic i64, i64* %range seq_cst, align 8
  %front = and i64 %seen, {(1 << 32) - 1}
  %end = lshr i64 %seen, 32
  %any = icmp ult i64 %front, %end
  ret i1 %any
}}

; The word that says whether a worker sleeps. That of its lock follows.
define internal i64* @sleeps(i64 %thread) {{
  %twice = shl i64 %thread, 1
  %position = add i64 %twice, {_FIRST_WORKER}
  {_word("word", "%position")}
  ret i64* %word
}}

define void @work(i64 %thread) {{
entry:
  %sleeps = call i64* @sleeps(i64 %thread)
  %lock.word = getelementptr i64, i64* %sleeps, i64 1
  %lock = load i64, i64* %lock.word
  br label %run
run:
  call void @take_parts(i64 %thread)
  br label %spin
spin:
  %spins = phi i64 [0, %run], [%more, %wait]
  %any = call i1 @has_parts()
  br i1 %any, label %run, label %wait
wait:
  %unused.0 = call i32 @{give_way}()
  %more = add i64 %spins, 1
  %is_patient = icmp ult i64 %more, {_SPINS}
  br i1 %is_patient, label %spin, label %sleep
sleep:
  store atomic i64 1, i64* %sleeps seq_cst, align 8
  %unused.1 = call i32 @PyThread_acquire_lock(i64 %lock, i32 1)
  br label %run
}}

define i64 @share({JOB}* %f, i64* %a.pointer, i64* %b.pointer, i64 %parts) {{
entry:
{words}
  %swap = cmpxchg i64* %taken, i64 0, i64 1 seq_cst seq_cst
  %is_free = extractvalue {{i64, i1}} %swap, 1
  br i1 %is_free, label %offer, label %alone
alone:
  %part = phi i64 [0, %entry], [%next.part, %alone]
  %so.far = phi i64 [0, %entry], [%all, %alone]
  %one = call i64 %f(i64* %a.pointer, i64* %b.pointer, i64 %part, i64 0)
  %all = or i64 %so.far, %one
  %next.part = add i64 %part, 1
  %goes.on = icmp ult i64 %next.part, %parts
  br i1 %goes.on, label %alone, label %finished
finished:
  ret i64 %all
offer:
  %f.word = ptrtoint {JOB}* %f to i64
  store i64 %f.word, i64* %function
  %a.word = ptrtoint i64* %a.pointer to i64
  store i64 %a.word, i64* %a
  %b.word = ptrtoint i64* %b.pointer to i64
  store i64 %b.word, i64* %b
  store i64 0, i64* %done
  store i64 0, i64* %result
  %whole = shl i64 %parts, 32
  store atomic i64 %whole, i64* %range seq_cst, align 8
  %count = load atomic i64, i64* %workers seq_cst, align 8
  br label %next
next:
  %thread = phi i64 [1, %offer], [%following, %rouse], [%following, %wake]
  %exists = icmp ule i64 %thread, %count
  %is_needed = icmp ult i64 %thread, %parts
  %is_wanted = and i1 %exists, %is_needed
  br i1 %is_wanted, label %rouse, label %run
rouse:
  %following = add i64 %thread, 1
  %sleeps = call i64* @sleeps(i64 %thread)
  %slept = atomicrmw xchg i64* %sleeps, i64 0 seq_cst
  %has_slept = icmp ne i64 %slept, 0
  br i1 %has_slept, label %wake, label %next
wake:
  %lock.word = getelementptr i64, i64* %sleeps, i64 1
  %lock = load i64, i64* %lock.word
  call void @PyThread_release_lock(i64 %lock)
  br label %next
run:
  call void @take_parts(i64 0)
  br label %join
join:
  %spins = phi i64 [0, %run], [%more, %wait], [%more, %yield]
  %ended = load atomic i64, i64* %done seq_cst, align 8
  %is_done = icmp eq i64 %ended, %parts
  br i1 %is_done, label %return, label %wait
wait:
  {pause}
  %more = add i64 %spins, 1
  %is_patient = icmp ult i64 %more, {_SPINS}
  br i1 %is_patient, label %join, label %yield
yield:
  %unused.0 = call i32 @{give_way}()
  br label %join
return:
  %status = load i64, i64* %result
  store atomic i64 0, i64* %taken seq_cst, align 8
  ret i64 %status
}}
"""


def _python_function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


class _Pool:
    def __init__(self) -> None:
        self._state = (ctypes.c_int64 * (_FIRST_WORKER + 2 * (_MAX_WORKERS + 1)))()
        self._module = Module(_source(), {"npgrad.pool": ctypes.addressof(self._state)}, False)
        self.symbols = {"npgrad.share": self._module.address("share")}
        # A worker may still be running this code while Python shuts down.
        _python_function("Py_IncRef", None, ctypes.py_object)(self)
        forks.in_child(self._forget_workers)

    def _forget_workers(self) -> None:
        ctypes.memset(self._state, 0, ctypes.sizeof(self._state))

    def start_workers(self) -> None:
        """Start a worker for each core but the caller's. Jobs also finish without workers."""
        state, pointer = self._state, ctypes.c_void_p
        if state[_WORKERS] >= min(CORES - 1, _MAX_WORKERS):
            return
        with _starting:
            for thread in range(state[_WORKERS] + 1, min(CORES - 1, _MAX_WORKERS) + 1):
                lock = state[_FIRST_WORKER + 2 * thread + 1] = _python_function(
                    "PyThread_allocate_lock", pointer
                )()
                _python_function("PyThread_acquire_lock", ctypes.c_int, pointer, ctypes.c_int)(
                    lock, 1
                )
                state[_WORKERS] = thread
                start = _python_function(
                    "PyThread_start_new_thread", ctypes.c_ulong, pointer, pointer
                )
                start(self._module.address("work"), thread)

    @property
    def threads(self) -> int:
        """An exclusive upper bound on the number of any thread that may take a part."""
        return max(CORES, int(self._state[_WORKERS]) + 1)


_starting = forks.lock()
_made = cache(_Pool)


def shared() -> _Pool:
    """Return the pool of this process."""
    with _starting:
        return _made()
