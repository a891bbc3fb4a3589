"""Compiles a graph to a function of raw data, by combining the back ends."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from npgrad.compiler.backends.cpu import Declined
from npgrad.compiler.fusion.support import can_lower
from npgrad.compiler.ir.faults import CompilerFault, blame
from npgrad.compiler.ir.graph import Equation, Graph
from npgrad.compiler.ir.guards import GuardFailed
from npgrad.compiler.ir.schedule import Schedule
from npgrad.compiler.passes.partition import partition
from npgrad.compiler.runtime.python_emitter import emit
from npgrad.core import forks


class Executable:
    """Maps the inputs of a graph to the list of its outputs, each in memory of its own.

    It raises ``GuardFailed`` where the graph would fail a guard or raise. Any other failure is a
    ``CompilerFault``.

    Parameters
    ----------
    native : bool
        Whether to generate native code. Otherwise every equation is a NumPy call.
    original : Graph, optional
        The graph with its guards in their original places, if a pass has moved them.
    lowers : callable
        Returns whether an equation should become native code.
    """

    def __init__(
        self,
        graph: Graph,
        native: bool,
        original: Graph | None = None,
        lowers: Callable[[Equation], bool] = can_lower,
    ) -> None:
        self._graph, self._original, self._lowers = graph, original or graph, lowers
        try:
            self._replay = self._emit(native)
        except CompilerFault:
            raise
        except Exception as error:
            raise CompilerFault(error) from error

    def _emit(self, native: bool) -> Callable[..., list[Any]]:
        graph = self._graph
        schedule = Schedule(graph.inputs, graph.equations, graph.outputs)
        try:
            return emit(
                partition(graph, self._lowers) if native else schedule,
                lambda body: Executable(body, native),
            )
        except Declined:
            return self._emit(native=False)

    @forks.cached_property
    def _by_numpy(self) -> Callable[..., list[Any]]:
        if any(equation.op.impure for equation in self._graph.walk()):
            # Spare impure primitives an extra run. The function itself is called next.
            raise GuardFailed
        return self._emit(native=False)

    def __call__(self, *inputs: Any) -> list[Any]:
        try:
            try:
                return self._replay(*inputs)
            except Declined:
                pass
            return self._by_numpy(*inputs)
        except (GuardFailed, CompilerFault):
            raise
        except Exception as error:
            raise blame(error, self._original, inputs) from error
