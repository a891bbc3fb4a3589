"""Replaying a function that one solve evaluates many times, from inside a transform."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from npgrad.compiler.ir.graph import GuardFailed, same_bits
from npgrad.compiler.passes.simplify import live, simplify
from npgrad.compiler.runtime.faults import CompilerFault, warn_of
from npgrad.compiler.runtime.program import Program
from npgrad.compiler.tracing.outside_state import Outside, global_random_state
from npgrad.compiler.tracing.trace import Trace
from npgrad.compiler.tracing.unseen_reads import Walk
from npgrad.core.forks import cached_property
from npgrad.core.pytree import flatten
from npgrad.core.tape import state
from npgrad.core.values import snapshot

MIN_CALLS = 30  # A trace costs about as much as ten calls.
MIN_FUSED_CALLS = 150  # Translating for the interpreter costs about as much as this many replays.
MAX_VARIANTS = 6
MAX_WATCHED = 1000  # Objects; they are looked at anew in each solve.
CALLS_PER_TRACE = 200  # After the first few, each trace has to be earned.


def _trace(f: Callable[..., Any], args: Sequence[Any]) -> tuple[Trace | None, Any]:
    """The record of a call and its result, or ``None`` if it cannot be replayed."""
    trace, outer, refusal = Trace(), state.trace, state.capture.refusal
    try:
        result = trace.run(f, [snapshot(x) for x in args], {})
    except Exception:  # noqa: BLE001 - the plain call decides whether it is an error.
        state.capture.refusal = refusal
        return None, None
    finally:
        state.trace = outer
    return (trace if trace.reusable and not (trace.obstacle or trace.written) else None), result


def _replay(programs: list[Program], args: Sequence[Any]) -> Any:
    """The result of the first program whose guards hold, which moves to the front."""
    for i, program in enumerate(programs):
        try:
            result = program.run(args)
        except GuardFailed:
            continue
        if i:
            programs.insert(0, programs.pop(i))
        return result
    return None


class Repeated:
    """``f``, which maps arrays of fixed shapes to a tuple of arrays and is called about so often.

    What ``f`` reads from outside is taken to stay as it is: that holds for the length of a solve.
    """

    def __init__(self, f: Callable[..., Any], expected: int) -> None:
        self._f, self._expected = f, expected
        self._programs: list[Program] = []
        self._calls, self._traces, self._possible = 0, 0, True

    def __call__(self, *args: Any) -> Any:
        try:
            return self._call(args)
        except CompilerFault as fault:
            self._programs, self._possible = [], False
            warn_of(fault)
        return self._f(*args)

    def _call(self, args: tuple[Any, ...]) -> Any:
        self._calls += 1
        result = _replay(self._programs, args)
        if result is not None and math.isfinite(np.add.reduce(result[0])):
            return result  # Else it needs the careful pass.
        calls = max(self._calls, self._expected)
        earned = self._traces < MAX_VARIANTS + self._calls // CALLS_PER_TRACE
        if self._possible and earned and calls >= MIN_CALLS:
            self._traces += 1
            trace, result = _trace(self._f, args)
            if trace is not None:
                steps = simplify(trace.steps, trace.outputs)
                self._programs.insert(0, Program(trace, *steps, fuse=calls >= MIN_FUSED_CALLS))
                del self._programs[MAX_VARIANTS:]
                return result
            self._possible = False
        return self._f(*args)


class Verbatim:
    """``f``, replayed as the same NumPy calls so that no bit of the result changes.

    That ends as soon as a call is seen to change anything that can be reached from ``roots``.
    """

    def __init__(self, f: Callable[..., Any], roots: Sequence[Any]) -> None:
        self._f, self._roots = f, roots
        self._programs: dict[Any, list[Program]] = {}
        self._traces_left = MAX_VARIANTS

    @cached_property
    def _outside(self) -> Outside:
        outside = Outside(MAX_WATCHED)
        outside.reach("an argument", *self._roots)
        outside.obstacle = Walk(outside, MAX_WATCHED).from_code(self._roots).obstacle
        return outside

    def __call__(self, *args: Any) -> Any:
        try:
            return self._f(*args) if self._traces_left < 0 else self._call(args)
        except CompilerFault as fault:
            self._traces_left = -1
            warn_of(fault)
        return self._f(*args)

    def _call(self, args: tuple[Any, ...]) -> Any:
        key = tuple([(x.shape, x.strides) if type(x) is np.ndarray else type(x) for x in args])
        programs = self._programs.setdefault(key, [])
        result = _replay(programs, args)
        if result is not None:
            return result
        traces_left, self._traces_left = self._traces_left, -1
        outside, before, draws = self._outside, list(map(snapshot, args)), global_random_state()
        result = self._f(*args)
        pure = not (outside.obstacle or outside.watch.changes()) and global_random_state() == draws
        if pure and all(map(same_bits, args, before)):
            trace, _ = _trace(self._f, args)
            if trace is not None:
                steps = live(trace.steps, trace.outputs)
                programs.insert(0, Program(trace, steps, trace.outputs, fuse=False))
                got, want = flatten(_replay(programs[:1], args))[0], flatten(result)[0]
                if len(got) == len(want) and all(map(same_bits, got, want)):
                    self._traces_left = traces_left - 1
        return result
