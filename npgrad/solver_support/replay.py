"""Replaying a function that one solve evaluates many times, from inside a transform."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from npgrad.compiler.ir.faults import CompilerFault, warn_of
from npgrad.compiler.ir.guards import GuardFailed, same_bits
from npgrad.compiler.passes.dead_code import without_dead_code
from npgrad.compiler.passes.simplify import simplify
from npgrad.compiler.policy import Policy
from npgrad.compiler.runtime.program import Program
from npgrad.compiler.tracing.call_trace import CallTrace
from npgrad.compiler.tracing.outside_state import Outside, global_random_state
from npgrad.compiler.tracing.recording import Recording
from npgrad.compiler.tracing.unseen_reads import Walk
from npgrad.core.context import refusal_undoer
from npgrad.core.forks import cached_property
from npgrad.core.pytree import flatten
from npgrad.core.values import snapshot

MAX_VARIANTS = 6
MAX_WATCHED = 1000  # Objects; they are looked at anew in each solve.


def _trace(
    f: Callable[..., Any], args: Sequence[Any], policy: Policy
) -> tuple[Recording | None, Any]:
    """The recording of a call and its result, or ``None`` if it cannot be replayed."""
    trace, undo_refusal = CallTrace(), refusal_undoer()
    try:
        result = trace.run(f, [snapshot(x) for x in args], {})
    except Exception:  # noqa: BLE001 - the plain call decides whether it is an error.
        undo_refusal()
        return None, None
    recording = trace.recording
    if recording is None or recording.written or not trace.reusable:
        return None, result
    policy.note_trace(recording.graph.work)
    return recording, result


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
        self._f, self._policy = f, Policy(expected_calls=expected)
        self._programs: list[Program] = []
        self._possible = True

    def __call__(self, *args: Any) -> Any:
        try:
            return self._call(args)
        except CompilerFault as fault:
            self._programs, self._possible = [], False
            warn_of(fault)
        return self._f(*args)

    def _call(self, args: tuple[Any, ...]) -> Any:
        self._policy.calls += 1
        result = _replay(self._programs, args)
        if result is not None and math.isfinite(np.add.reduce(result[0])):
            return result  # Else it needs the masked pass.
        if self._possible and self._policy.wants_trace:
            recording, result = _trace(self._f, args, self._policy)
            if recording is not None:
                native = self._policy.wants_native_code
                self._programs.insert(0, Program(recording, simplify(recording.graph), native))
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
        self._policy, self._possible = Policy(), True

    @cached_property
    def _outside(self) -> Outside:
        outside = Outside(MAX_WATCHED)
        outside.reach("an argument", *self._roots)
        outside.obstacle = Walk(outside, MAX_WATCHED).from_code(self._roots).obstacle
        return outside

    def __call__(self, *args: Any) -> Any:
        self._policy.calls += 1
        try:
            return self._call(args) if self._possible and self._policy.has_begun else self._f(*args)
        except CompilerFault as fault:
            self._possible = False
            warn_of(fault)
        return self._f(*args)

    def _call(self, args: tuple[Any, ...]) -> Any:
        key = tuple([(x.shape, x.strides) if type(x) is np.ndarray else type(x) for x in args])
        programs = self._programs.setdefault(key, [])
        result = _replay(programs, args)
        if result is not None:
            return result
        if not self._policy.wants_trace:
            return self._f(*args)
        self._possible = False
        outside, before, draws = self._outside, list(map(snapshot, args)), global_random_state()
        result = self._f(*args)
        pure = not (outside.obstacle or outside.watch.changes()) and global_random_state() == draws
        if pure and all(map(same_bits, args, before)):
            recording, _ = _trace(self._f, args, self._policy)
            if recording is not None:
                graph = without_dead_code(recording.graph)
                programs.insert(0, Program(recording, graph, native=False))
                del programs[MAX_VARIANTS:]
                got, want = flatten(_replay(programs[:1], args))[0], flatten(result)[0]
                self._possible = len(got) == len(want) and all(map(same_bits, got, want))
        return result
