"""Replaying a function that one solve evaluates many times, from inside a transform."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from npgrad.compiler.program import Program
from npgrad.compiler.simplify import simplify
from npgrad.compiler.trace import Trace
from npgrad.tape import state

MIN_CALLS = 30  # A trace costs about as much as ten calls.
MIN_FUSED_CALLS = 150  # Translating for the interpreter costs about as much as this many replays.
MAX_VARIANTS = 6


class Repeated:
    """``f``, which maps arrays of fixed shapes to a tuple of arrays and is called about so often.

    What ``f`` reads from outside is taken to stay as it is: that holds for the length of a solve.
    """

    def __init__(self, f: Callable[..., Any], expected: int) -> None:
        self._f, self._expected = f, expected
        self._programs: list[Program] = []
        self._calls = self._traces = 0

    def __call__(self, *args: Any) -> Any:
        self._calls += 1
        for i, program in enumerate(self._programs):
            try:
                result = program.run(args)
            except Exception:  # noqa: BLE001 - if it is no failed guard, f will raise it too.
                continue
            if math.isfinite(np.add.reduce(result[0])):  # Else it needs the careful pass.
                if i:
                    self._programs.insert(0, self._programs.pop(i))
                return result
        earned = MAX_VARIANTS + self._calls // 200
        if max(self._calls, self._expected) >= MIN_CALLS and self._traces < earned:
            if (result := self._trace(args)) is not None:
                return result
        return self._f(*args)

    def _trace(self, args: Any) -> Any:
        """Record a call and give its result, or ``None`` if it cannot be replayed."""
        trace, outer, refusal = Trace(), state.trace, state.capture.refusal
        self._traces += 1
        try:
            result = trace.run(self._f, [np.copy(x)[()] for x in args], {})
        except Exception:  # noqa: BLE001 - the plain call decides whether it is an error.
            trace.abandon("it raised")
            state.capture.refusal = refusal
        finally:
            state.trace = outer
        if trace.obstacle:
            self._traces = 1 << 60
        elif trace.reusable:
            fuse = max(self._calls, self._expected) >= MIN_FUSED_CALLS
            program = Program(trace, *simplify(trace.steps, trace.outputs), fuse=fuse)
            self._programs = [program, *self._programs[: MAX_VARIANTS - 1]]
            return result
        return None
