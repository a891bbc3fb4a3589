"""A graph as a function of raw data. This is where the back ends are put together."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from npgrad.compiler.backends.cpu import expressions
from npgrad.compiler.backends.cpu.source import SHORT_ROW
from npgrad.compiler.backends.cuda import source as cuda_source
from npgrad.compiler.backends.interpreter.support import can_interpret
from npgrad.compiler.ir.graph import Graph
from npgrad.compiler.ir.guards import GuardFailed
from npgrad.compiler.ir.schedule import Schedule
from npgrad.compiler.passes.fusion import Targets, fuse
from npgrad.compiler.runtime.faults import CompilerFault, blame
from npgrad.compiler.runtime.python_emitter import emit

TARGETS = Targets(expressions.can_compute, cuda_source.can_compute, can_interpret, SHORT_ROW)


class Executable:
    """Maps the inputs of a graph to the list of its outputs, each in memory of its own.

    It raises ``GuardFailed`` where the graph would fail a guard or raise. Any other failure is a
    ``CompilerFault``.

    Args:
        native: Use kernels and the interpreter, and not only NumPy calls.
        original: The graph with its guards in place, if a pass has moved them.
    """

    def __init__(self, graph: Graph, native: bool, original: Graph | None = None) -> None:
        self._original, self._native = original or graph, native
        try:
            unfused = Schedule(graph.inputs, graph.equations, graph.outputs)
            self._schedule = fuse(graph, TARGETS) if native else unfused
            # Each has its own buffers, so more are written if threads call at the same time.
            self._idle = [self._emit()]
        except CompilerFault:
            raise
        except Exception as error:
            raise CompilerFault(error) from error

    def _emit(self) -> Callable[..., list[Any]]:
        return emit(self._schedule, self._native, lambda body: Executable(body, self._native))

    def __call__(self, *inputs: Any) -> list[Any]:
        try:
            replay = self._idle.pop()
        except IndexError:
            replay = self._emit()
        try:
            outputs = replay(*inputs)
        except Exception as error:  # After Ctrl-C a thread may still be writing to its buffers.
            self._idle.append(replay)
            if isinstance(error, GuardFailed | CompilerFault):
                raise
            raise blame(error, self._original, inputs) from error
        self._idle.append(replay)
        return outputs
