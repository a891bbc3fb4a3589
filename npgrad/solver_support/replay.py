"""Compiling a function of npgrad's own that solvers evaluate many times."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from npgrad.compiler.ir.faults import CompilerFault, warn_of
from npgrad.compiler.ir.graph import Graph
from npgrad.compiler.ir.guards import GuardFailed
from npgrad.compiler.native.slopes import isolated
from npgrad.compiler.passes.simplify import simplify
from npgrad.compiler.policy import Policy, replays_before_native_code
from npgrad.compiler.runtime.executable import Executable
from npgrad.compiler.tracing.trace import Trace
from npgrad.core import gc_pause
from npgrad.core.context import context
from npgrad.core.values import raw, snapshot, wrap

Function = Callable[..., Sequence[Any]]
FIRST_CALLS = 3  # Few callbacks are used so often without being used far more often.
MAX_VARIANTS = 4


@gc_pause.paused
def traced(f: Function, args: Sequence[Any]) -> tuple[Graph | None, list[Any]]:
    """Call ``f`` on plain data. Return its graph, if that can be replayed, and its results."""
    trace = Trace()
    try:
        with isolated(trace), np.errstate(all="ignore"):
            results = f(*[wrap(snapshot(x), (trace.new_input(x),)) for x in args])
        is_whole = trace.active and trace.reusable
        graph = trace.graph(list(map(trace.var_of, results))) if is_whole else None
        return graph, list(map(raw, results))
    finally:
        trace.release()


class _Variant:
    """A graph that is replayed by NumPy calls, and as native code once that has been earned."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._run = graph, Executable(graph, native=False)
        self._left = int(replays_before_native_code(graph.work(), len(graph.equations))) + 1

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        self._left -= 1
        if not self._left and context.compiles_loops:
            self._run = Executable(self._graph, native=True)
        return self._run(*args)


class Repeated:
    """A pure function from plain data of fixed types to a list of arrays."""

    def __init__(self, f: Function) -> None:
        self._f, self._policy = f, Policy(asked=True)
        self._variants: list[_Variant] = []
        self._may_compile = True

    def __call__(self, *args: Any) -> Sequence[Any]:
        self._policy.calls += 1
        try:
            if context.compiles and (results := self._compiled(args)) is not None:
                return results
        except CompilerFault as fault:
            self._variants, self._may_compile = [], False
            warn_of(fault)
        with isolated(), np.errstate(all="ignore"):
            return list(map(raw, self._f(*args)))

    def _compiled(self, args: Sequence[Any]) -> Sequence[Any] | None:
        for variant in self._variants:
            try:
                return variant(args)
            except GuardFailed:
                continue
        policy = self._policy
        if not self._may_compile or policy.calls <= FIRST_CALLS or policy.is_in_debt:
            return None
        graph, results = traced(self._f, args)
        if graph is None:
            self._may_compile = False
        else:
            policy.note_trace(graph.work)
            self._variants = [_Variant(simplify(graph)), *self._variants[: MAX_VARIANTS - 1]]
        return results
