"""A graph made runnable: straight-line Python that calls kernels and NumPy."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from npgrad import regions
from npgrad.compiler.fusion import Group, schedule
from npgrad.compiler.memory import Unit, plan_memory, reads
from npgrad.compiler.steps import GuardFailed, Step
from npgrad.compiler.trace import Trace, is_input
from npgrad.device import named
from npgrad.dispatch import private
from npgrad.storage import write
from npgrad.tree import Tree, extras, skeleton, unflatten
from npgrad.values import SCALAR_TYPES, Value, is_array, raw, wrap

_INFIX: dict[Any, str] = {
    operator.add: "{} + {}",
    operator.sub: "{} - {}",
    operator.mul: "{} * {}",
    operator.truediv: "{} / {}",
    operator.neg: "-{}",
}
_LARGE = 1024  # Elements from which an array is freed as soon as it is dead.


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
        self._function = _Writer(trace.inputs, units, outputs).compile()
        self._tree, self._fixed = skeleton(trace.tree), trace.fixed
        self._wrapped, self._written = trace.wrapped, trace.written

    def run(self, leaves: Sequence[Any], outside: Sequence[Any] = ()) -> Any:
        """Replay on the leaves of the arguments. Nothing is changed if a guard fails."""
        inputs = [leaf for leaf in leaves if is_input(leaf)]
        if self._written and self.writes_to_alias(inputs, outside):
            raise GuardFailed
        with np.errstate(all="ignore"):
            values = iter(self._function(*map(raw, inputs)))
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


def _own(x: Any) -> Any:
    """A copy that can be written to. Of a broadcast array, ``"K"`` would give a strange layout."""
    return x.copy("C" if 0 in x.strides else "K")


def _private(result: Any, operands: list[Any]) -> Any:
    if isinstance(result, tuple | list):
        return [private(part, operands) for part in result]
    return private(result, operands)


class _Writer:
    """Writes the source of a program. All names are generated, and values are passed beside it."""

    def __init__(self, inputs: list[Step], units: Sequence[Unit], outputs: list[Step]) -> None:
        self.scope: dict[str, Any] = {"own": _own, "private": _private}
        self._constant_names: dict[int, str] = {}
        self.names = {step: f"x{i}" for i, step in enumerate(inputs)}
        self.lines = [f"def replay({', '.join(self.names.values())}):"]
        self.plan = plan = plan_memory(units, outputs)
        self._free: list[str] = []
        for position, unit in enumerate(units):
            if isinstance(unit, Step) and unit.op is None:
                self.names[unit] = self.constant(unit.value)
                continue
            expression = self._group(unit) if isinstance(unit, Group) else self._step(unit)
            dead = [s for s in dict.fromkeys(reads(unit)) if plan.last_use[s] == position and s.op]
            if isinstance(unit, Group):
                targets = "".join(f"{self._name(step)}, " for step in unit.outputs)
            else:
                targets = self._name(unit) if unit in plan.last_use else "_"
            self.lines.append(f" {targets} = {expression}")
            for step in dead:
                self._free.append(self.names[step])
                if step.kind is tuple or (step.shape and np.prod(step.shape) >= _LARGE):
                    self.lines.append(f" del {self.names[step]}")
        returned = [
            f"own({self.names[step]})" if copied else self.names[step]
            for step, copied in zip(outputs, plan.copied_outputs, strict=True)
        ]
        self.lines.append(f" return [{', '.join(returned)}]")

    def compile(self) -> Callable[..., list[Any]]:
        exec(compile("\n".join(self.lines), "<npgrad.jit>", "exec"), self.scope)
        return self.scope.pop("replay")

    def constant(self, value: Any) -> str:
        name = self._constant_names.setdefault(id(value), f"c{len(self._constant_names)}")
        self.scope[name] = value
        return name

    def _name(self, step: Step) -> str:
        name = self.names[step] = self._free.pop() if self._free else f"v{len(self.names)}"
        return name

    def _group(self, group: Group) -> str:
        from npgrad.compiler.launch import Launcher  # Imports numba, which takes a while.

        arguments = ", ".join(self.names[step] for step in group.inputs)
        return f"{self.constant(Launcher(group))}({arguments})"

    def _step(self, step: Step) -> str:
        op, operands = step.op, [self.names[parent] for parent in step.parents]
        if step in self.plan.copied_targets:
            operands[0] = f"own({operands[0]})"
        if op.product:  # BLAS cannot take the broadcast form in which constants are stored.
            for i, parent in enumerate(step.parents):
                if type(parent.value) is np.ndarray and 0 in parent.strides:
                    operands[i] = self.constant(parent.value.copy())
        device = next((p.device for p in step.parents if p.device != "cpu"), None)
        region: Any = step.options.get("region")
        if device is not None:
            run, options = self.constant(named(device).run), self.constant(step.options)
            call = f"{run}({self.constant(op)}, [{', '.join(operands)}], {options})"
        elif op.fn in _INFIX:
            call = _INFIX[op.fn].format(*operands)
        elif op is regions.take and len(operands) == 1 and region == regions.Region(region.index):
            call = f"{operands[0]}[{self.constant(region.index)}]"
        else:
            options = f", **{self.constant(step.options)}" if step.options else ""
            call = f"{self.constant(op.fn)}({', '.join(operands)}{options})"
        if step in self.plan.copied_views:
            return f"own({call})"
        if (step.is_array or op.multiple) and not (op.view or op.mutates or op.ufunc):
            return f"private({call}, [{', '.join(operands)}])"
        return call
