"""A graph made runnable, from the leaves of the arguments to the nest of results."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from npgrad.compiler.ir.graph import GuardFailed, Step
from npgrad.compiler.passes.defer_guards import defer_guards
from npgrad.compiler.runtime.python_emitter import Replays
from npgrad.compiler.tracing.trace import Trace, is_input
from npgrad.core.pytree import Tree, builder, extras, skeleton
from npgrad.core.tape import AMBIENT, node_on
from npgrad.core.values import SCALAR_TYPES, Value, is_array, on_host, raw, wrap
from npgrad.device.registry import device_of
from npgrad.memory.indexing import overwrite


def signature(leaves: Sequence[Any], tree: Tree | None, layout: bool = True) -> Hashable:
    """All that a trace depends on in the arguments, apart from the values of its inputs."""
    parts: list[Any] = [_structure(tree)]
    for leaf in leaves:
        data = raw(leaf)
        if is_input(leaf):
            kind = type(data), isinstance(leaf, Value), node_on(AMBIENT, leaf) is None
            if is_array(data):
                memory = (data.strides, getattr(data.flags, "writeable", True)) if layout else ()
                parts.append((kind, data.shape, data.dtype, memory, device_of(data)))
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
        overwritten = {output: trace.inputs[i] for i, output in trace.written.items()}
        self._has_flag = False
        if trace.fault is not None:
            raise trace.fault
        in_order = steps
        if fuse:
            steps, outputs, self._has_flag = defer_guards(steps, outputs, overwritten)
        self._replay = Replays(trace.inputs, steps, outputs, fuse, in_order)
        self._fixed, self._wrapped = trace.fixed, trace.wrapped
        self._written, self._gradients = trace.written, trace.gradients
        self._takes_arrays = trace.takes_arrays
        self._is_flat = not (self._fixed or self._written or self._gradients or self._has_flag)
        self._is_flat &= not any(self._wrapped)
        self._build = builder(skeleton(trace.tree))

    @property
    def writes(self) -> bool:
        """Whether it changes any of its inputs."""
        return bool(self._written)

    def run(self, inputs: Sequence[Any]) -> Any:
        """Replay on the inputs. Nothing is changed if a guard fails."""
        values: Any = self._replay(*map(raw, inputs) if self._takes_arrays else inputs)
        if self._is_flat:
            return self._build(values)
        writes = [(inputs[i], values[output]) for i, output in self._written.items()]
        if self._has_flag:
            writes = _commit_beside(values[-1], writes)
        for target, contents in writes:
            overwrite(target, contents)
        for leaf, position in self._gradients:
            leaf.grad = None if position is None else wrap(values[position])
        values = iter(values)
        results = [
            self._fixed[i] if i in self._fixed else wrap(next(values)) if wrapped else next(values)
            for i, wrapped in enumerate(self._wrapped)
        ]
        return self._build(results)

    def writes_to_alias(self, inputs: Sequence[Any], outside: Sequence[Any] = ()) -> bool:
        """Whether a written input overlaps another array, which the graph takes to be separate."""
        if not self._written:
            return False
        arrays = [raw(x) for x in (*inputs, *outside)]
        by_owner: defaultdict[int | None, list[int]] = defaultdict(list)
        owners = list(map(_owner, arrays))
        for i, owner in enumerate(owners):
            by_owner[owner].append(i)
        for i in self._written:
            owner = owners[i]
            for j in range(len(arrays)) if owner is None else by_owner[owner] + by_owner[None]:
                if i != j and type(arrays[j]) is type(arrays[i]):
                    if np.may_share_memory(arrays[i], arrays[j]):
                        return True
        return False


def _owner(data: Any) -> int | None:
    return device_of(data).allocation(data) if is_array(data) else id(data)


def _commit_beside(flag: Any, writes: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """Launch the writes that have taken the flag into account, read it, and give the others."""
    device = device_of(flag)
    for target, contents in writes:
        if device_of(contents) is device:
            overwrite(target, contents)
    if not on_host(flag):
        raise GuardFailed
    return [write for write in writes if device_of(write[1]) is not device]
