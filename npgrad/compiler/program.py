"""A graph made runnable, from the leaves of the arguments to the nest of results."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from npgrad.compiler.fusion import schedule
from npgrad.compiler.steps import GuardFailed, Step, Unit
from npgrad.compiler.trace import Trace, is_input
from npgrad.compiler.writer import write_replay
from npgrad.storage import write
from npgrad.tree import Tree, extras, skeleton, unflatten
from npgrad.values import SCALAR_TYPES, Value, is_array, raw, wrap


def signature(leaves: Sequence[Any], tree: Tree | None, layout: bool = True) -> Hashable:
    """All that a trace depends on in the arguments, apart from the values of its inputs."""
    parts: list[Any] = [_structure(tree)]
    for leaf in leaves:
        data = raw(leaf)
        if is_input(leaf):
            kind = type(data), isinstance(leaf, Value)
            if is_array(data):
                memory = (data.strides, getattr(data.flags, "writeable", True)) if layout else ()
                parts.append((kind, data.shape, data.dtype, memory))
            else:
                parts.append(kind)
        elif type(data) in SCALAR_TYPES or isinstance(data, str | bytes):
            parts.append((type(data), data))
        else:
            parts.append(_Identity(data))
    return tuple(parts)


class _Identity:
    """Compares by ``is``, and keeps the object alive so that its id is not reused."""

    def __init__(self, obj: Any) -> None:
        self.obj = obj

    def __hash__(self) -> int:
        return id(self.obj)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.obj is self.obj


def _structure(tree: Tree | None) -> Hashable:
    if tree is None:
        return None
    kind: Any = type(tree.container)
    held = () if kind in (tuple, list, dict) else extras(tree).items()
    others = [(name, _Identity(value)) for name, value in held]
    return kind, tree.keys, *map(_structure, tree.children), *others


class Program:
    """Replays one trace."""

    def __init__(self, trace: Trace, steps: list[Step], outputs: list[Step], fuse: bool) -> None:
        units: Sequence[Unit] = schedule(steps, outputs) if fuse else steps
        self._write = partial(write_replay, trace.inputs, units, outputs, fuse)
        self._idle = [self._write()]  # More are written if threads call at the same time.
        self._tree, self._fixed = skeleton(trace.tree), trace.fixed
        self._wrapped, self._written = trace.wrapped, trace.written

    def run(self, leaves: Sequence[Any], outside: Sequence[Any] = ()) -> Any:
        """Replay on the leaves of the arguments. Nothing is changed if a guard fails."""
        inputs = [leaf for leaf in leaves if is_input(leaf)]
        if self._written and self.writes_to_alias(inputs, outside):
            raise GuardFailed
        try:
            replay = self._idle.pop()
        except IndexError:
            replay = self._write()
        try:
            values = iter(replay(*map(raw, inputs)))
        except Exception:  # After Ctrl-C a thread may still be writing to its buffers.
            self._idle.append(replay)
            raise
        self._idle.append(replay)
        results = [
            self._fixed[i] if i in self._fixed else wrap(next(values)) if wrapped else next(values)
            for i, wrapped in enumerate(self._wrapped)
        ]
        for i, contents in zip(self._written, values, strict=True):
            write(inputs[i] if type(inputs[i]) is np.ndarray else _handle(inputs[i]), ..., contents)
        return unflatten(self._tree, results)

    def writes_to_alias(self, inputs: Sequence[Any], outside: Sequence[Any]) -> bool:
        """Whether a written input overlaps another array, which the graph takes to be separate."""
        arrays = [raw(x) for x in (*inputs, *outside)]
        return any(
            i != j and type(other) is type(arrays[i]) and np.may_share_memory(arrays[i], other)
            for i in self._written
            for j, other in enumerate(arrays)
        )


def _handle(x: Any) -> Value:
    return x if isinstance(x, Value) else wrap(x)
