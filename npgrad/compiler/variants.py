"""One recorded way through a function, with the guards under which it can be replayed."""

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
    """Replays a recording.

    Args:
        constants: The outside arrays that are no inputs.
        unused: The positions of the arguments that are another input too.
        run: Maps the inputs of the graph to the function's result.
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
        self._outside_inputs, self._identities = recording.outside_inputs, recording.identities
        self._constants, self._unused = constants, unused
        self._takes_only_arguments = not (self._outside_inputs or self._identities or self.written)
        self._run = run

    def replay(self, arguments: Sequence[Any]) -> Any:
        """The function's result. Raises ``GuardFailed``, and changes nothing, if a guard fails."""
        if self._takes_only_arguments:
            return self._run(arguments)
        for i, array, is_same in self._identities:
            if (arguments[i] is array) != is_same:
                raise GuardFailed
        inputs, distinct = list(arguments), list(arguments)
        for i in self._unused:
            distinct[i] = None
        for source in self._outside_inputs:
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
    """For replays inside a transform. It compiles at the first one."""
    graph_call, differentiated = GraphCall(recording.graph), recording.differentiated

    def run(inputs: Sequence[Any]) -> Any:
        inputs = [resolve(x, depth=0) for x in inputs]
        # Rules have taken shortcuts for the inputs that had no gradient.
        if tuple(map(is_differentiated, inputs)) != differentiated:
            raise GuardFailed
        return replay_tracked(recording, graph_call, inputs)

    return run
