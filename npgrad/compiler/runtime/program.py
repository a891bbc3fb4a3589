"""Runs a recording's graph on the inputs of a call, makes its writes and builds its result."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from npgrad.capture.call_hooks import call
from npgrad.compiler.ir.graph import Graph
from npgrad.compiler.ir.guards import GuardFailed
from npgrad.compiler.passes.defer_guards import defer_guards
from npgrad.compiler.runtime.executable import Executable
from npgrad.compiler.tracing.recording import Recording
from npgrad.core.parts import holds_parts, unflatten_and_join
from npgrad.core.pytree import builder
from npgrad.core.values import live_nodes, on_host, raw, wrap
from npgrad.device.registry import device_of
from npgrad.memory.indexing import overwrite


class Program:
    """Replays one recording, outside any transform."""

    def __init__(self, recording: Recording, graph: Graph, native: bool) -> None:
        """Prepare to run ``graph``, which is the recording's graph after any passes."""
        overwritten = {output: graph.inputs[i] for i, output in recording.written.items()}
        deferred = defer_guards(graph, overwritten) if native else graph
        self._has_flag = deferred is not graph
        self._executable = Executable(deferred, native, graph)
        self._fixed, self._wrapped = recording.fixed, recording.wrapped
        self._written, self._gradients = recording.written, recording.gradients
        self._takes_arrays = recording.takes_arrays
        self._is_flat = not (self._fixed or self._written or self._gradients or self._has_flag)
        self._is_flat &= not any(self._wrapped)
        tree = recording.tree
        self._build = partial(unflatten_and_join, tree) if holds_parts(tree) else builder(tree)

    def run(self, inputs: Sequence[Any]) -> Any:
        """Replay on the inputs. Nothing is changed if a guard fails."""
        values = self._executable(*map(raw, inputs) if self._takes_arrays else inputs)
        if self._is_flat:
            return self._build(values)
        writes = [(inputs[i], values[output]) for i, output in self._written.items()]
        if self._has_flag:
            writes = _write_before_reading(values[-1], writes)
        for target, contents in writes:
            overwrite(target, contents)
        for leaf, position in self._gradients:
            leaf.grad = None if position is None else wrap(values[position])
        rest = iter(values)
        results = [
            self._fixed[i] if i in self._fixed else wrap(next(rest)) if wrapped else next(rest)
            for i, wrapped in enumerate(self._wrapped)
        ]
        return self._build(results)


def _write_before_reading(flag: Any, writes: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """Launch the writes on the flag's device, check the flag, and return the other writes.

    The writes on that device are safe to launch first, since they keep the old values if a guard
    has failed.
    """
    device = device_of(flag)
    for target, contents in writes:
        if device_of(contents) is device:
            overwrite(target, contents)
    if not on_host(flag):
        raise GuardFailed
    return [write for write in writes if device_of(write[1]) is not device]


def replay_tracked(
    recording: Recording, run: Callable[[Sequence[Any]], list[Any]], inputs: Sequence[Any]
) -> Any:
    """Replay inside a transform. ``run`` maps the inputs to the outputs, and keeps them tracked."""
    values = run(inputs)
    for i, output in recording.written.items():
        call(operator.setitem, inputs[i], ..., values[output])
    rest, results = iter(values), list[Any]()
    for i, wrapped in enumerate(recording.wrapped):
        if i in recording.fixed:
            results.append(recording.fixed[i])
            continue
        y = next(rest)
        if i in recording.same_objects:
            y = [*inputs, *results][recording.same_objects[i]]
        elif not live_nodes(y):
            y = wrap(raw(y)) if wrapped else raw(y)
        results.append(y)
    return unflatten_and_join(recording.tree, results)
