"""Tracing and compiling the internal functions that the rules of solvers evaluate many times."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from npgrad.compiler.ir.faults import CompilerFault, warn_of
from npgrad.compiler.ir.graph import Graph
from npgrad.compiler.ir.schedule import Schedule
from npgrad.compiler.native.slopes import isolated
from npgrad.compiler.passes.simplify import simplify
from npgrad.compiler.policy import Policy, replays_before_native_code
from npgrad.compiler.runtime.executable import Executable
from npgrad.compiler.runtime.python_emitter import emit
from npgrad.compiler.tracing.trace import Trace
from npgrad.core import gc_pause
from npgrad.core.context import context
from npgrad.core.values import raw, snapshot, wrap

Function = Callable[..., Sequence[Any]]
# Calls before the first trace. A function that is called more often than this is usually called
# very often.
FIRST_CALLS = 2
MAX_VARIANTS = 4


@gc_pause.paused
def traced(f: Function, args: Sequence[Any]) -> tuple[Graph | None, list[Any]]:
    """Trace ``f`` at plain data. Return its graph (``None`` if not replayable) and its results."""
    trace = Trace()
    try:
        with isolated(trace), np.errstate(all="ignore"):
            results = f(*[wrap(snapshot(x), (trace.new_input(x),)) for x in args])
        is_whole = trace.active and trace.reusable
        graph = trace.graph(list(map(trace.var_of, results))) if is_whole else None
        return graph, list(map(raw, results))
    finally:
        trace.release()


def by_numpy(graph: Graph) -> Callable[..., list[Any]]:
    """Compile a graph to bare NumPy calls, which warn and raise as the original calls did."""
    schedule = Schedule(graph.inputs, graph.equations, graph.outputs)
    return inspect.unwrap(emit(schedule, lambda body: Executable(body, native=False)))


class _Variant:
    """A graph that is replayed by NumPy calls at first, and as native code after enough calls."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._run: Callable[..., list[Any]] = by_numpy(graph)
        self._left = int(replays_before_native_code(graph.work(), len(graph.equations))) + 1

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        self._left -= 1
        if not self._left and context.compiles_loops:
            self._run = Executable(self._graph, native=True)
        return self._run(*args)


class Repeated:
    """A pure function that is traced and compiled once it has been called a few times.

    It maps plain data of fixed types to a list of arrays. The caller sets ``np.errstate``.
    """

    def __init__(self, f: Function) -> None:
        self._f, self._policy = f, Policy(asked=True)
        self._variants: list[_Variant] = []
        self._may_compile = True

    def __call__(self, *args: Any) -> Sequence[Any]:
        policy = self._policy
        policy.calls += 1
        for variant in self._variants if context.compiles else ():
            try:
                return variant(args)
            except CompilerFault as fault:
                self._variants, self._may_compile = [], False
                warn_of(fault)
            except Exception:  # noqa: BLE001 - a real error is raised again by the call below.
                continue
        if not (self._may_compile and policy.calls > FIRST_CALLS and policy.wants_trace):
            with isolated():
                return list(map(raw, self._f(*args)))
        graph, results = traced(self._f, args)
        if graph is None:
            self._may_compile = False
        else:
            policy.note_trace(graph.work)
            self._variants = [_Variant(simplify(graph)), *self._variants[: MAX_VARIANTS - 1]]
        return results
