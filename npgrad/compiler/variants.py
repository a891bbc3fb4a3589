"""A variant: one recorded path through a function, with the guards that a replay checks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from npgrad.capture.shadow_buffers import resolve
from npgrad.compiler.ir.guards import GuardFailed
from npgrad.compiler.runtime.aliasing import writes_to_alias
from npgrad.compiler.runtime.graph_call import GraphCall
from npgrad.compiler.runtime.program import replay_tracked
from npgrad.compiler.tracing.closed_over_parameters import ClosedOverParameters
from npgrad.compiler.tracing.recording import Recording
from npgrad.compiler.tracing.watch import Watch
from npgrad.core.values import is_differentiated


class Variant:
    """Checks the guards of a recording, and replays it.

    Parameters
    ----------
    constants : list
        The closed-over arrays that are constants of the graph, and not inputs.
    unused : set of int
        The positions of the arguments that are the same array as another input.
    run : callable
        Maps the inputs of the graph to the function's result.
    """

    def __init__(
        self,
        watch: Watch,
        recording: Recording,
        constants: list[Any],
        unused: set[int],
        run: Callable[[Sequence[Any]], Any],
    ) -> None:
        self.changes, self.written = watch.changes, recording.written
        self._closed_over_inputs, self._identities = (
            recording.closed_over_inputs,
            recording.identities,
        )
        self._constants, self._unused = constants, unused
        self._takes_only_arguments = not (
            self._closed_over_inputs or self._identities or self.written
        )
        self._run = run

    def replay(self, arguments: Sequence[Any]) -> Any:
        """Return the function's result, or raise ``GuardFailed`` without changing anything."""
        if self._takes_only_arguments:
            return self._run(arguments)
        for i, array, is_same in self._identities:
            if (arguments[i] is array) != is_same:
                raise GuardFailed
        inputs, distinct = list(arguments), list(arguments)
        for i in self._unused:
            distinct[i] = None
        for source in self._closed_over_inputs:
            inputs += (
                (*source.roots, *source.gradients())
                if type(source) is ClosedOverParameters
                else (source,)
            )
        distinct += inputs[len(arguments) :]
        if writes_to_alias(self.written, distinct, self._constants):
            raise GuardFailed
        return self._run(inputs)


def tracked_runner(recording: Recording) -> Callable[[Sequence[Any]], Any]:
    """Return a function that replays inside a transform, and compiles at its first call."""
    graph_call, differentiated = GraphCall(recording.graph), recording.differentiated

    def run(inputs: Sequence[Any]) -> Any:
        inputs = [resolve(x, depth=0) for x in inputs]
        # The recorded rules took shortcuts for the inputs that were not differentiated.
        if tuple(map(is_differentiated, inputs)) != differentiated:
            raise GuardFailed
        return replay_tracked(recording, graph_call, inputs)

    return run
