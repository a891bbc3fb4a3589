"""A graph made runnable, from the leaves of the arguments to the nest of results."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from npgrad.compiler.steps import GuardFailed, Step
from npgrad.compiler.trace import Trace, is_input
from npgrad.compiler.writer import Replays
from npgrad.storage import write
from npgrad.tree import Tree, builder, extras, skeleton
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


def flat_signature(args: tuple[Any, ...]) -> Hashable | None:
    """``signature`` at a tenth of the cost, for arguments that are all ndarrays or floats."""
    parts: list[Any] = []
    for arg in args:
        kind = type(arg)
        if kind is np.ndarray and arg.dtype.kind in "fibcu":
            parts.append((arg.shape, arg.dtype, arg.strides, arg.flags.writeable))
        elif kind is float or kind is np.float64:
            parts.append(kind)
        else:
            return None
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
        self._replay = Replays(trace.inputs, steps, outputs, compiles=fuse)
        self._tree, self._fixed = skeleton(trace.tree), trace.fixed
        self._wrapped, self._written = trace.wrapped, trace.written
        self._takes_arrays = trace.takes_arrays
        self._is_flat = not (self._fixed or self._written or any(self._wrapped))
        self._build = builder(self._tree)

    def run(self, inputs: Sequence[Any], outside: Sequence[Any] = ()) -> Any:
        """Replay on the inputs. Nothing is changed if a guard fails."""
        if self._written and self.writes_to_alias(inputs, outside):
            raise GuardFailed
        values: Any = self._replay(*map(raw, inputs) if self._takes_arrays else inputs)
        if self._is_flat:
            return self._build(values)
        values = iter(values)
        results = [
            self._fixed[i] if i in self._fixed else wrap(next(values)) if wrapped else next(values)
            for i, wrapped in enumerate(self._wrapped)
        ]
        for i, contents in zip(self._written, values, strict=True):
            write(inputs[i] if type(inputs[i]) is np.ndarray else _handle(inputs[i]), ..., contents)
        return self._build(results)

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
