"""Common subexpressions, constants, dead code, and identities that hold for inf and NaN too."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from npgrad.compiler.ir.graph import GUARDS, Step
from npgrad.core.registry import handlers
from npgrad.core.values import PYTHON_NUMBERS, SCALAR_TYPES
from npgrad.device.registry import named
from npgrad.memory import regions
from npgrad.vjp_rules import basics

_NEVER_RAISE = {
    "pick", "stop_gradient", "last_writers", "a slope", "np.all", "np.any", "np.max", "np.min",
    "np.prod", "np.cumprod", "np.argmax", "np.argmin", "np.sort", "np.argsort", "np.sign",
    "np.round", "np.imag", "np.linalg.norm", "np.linalg.det", "np.linalg.slogdet", "np.fft.fft",
    "np.fft.ifft", "np.fft.rfft", "np.fft.irfft", "scipy.special.logsumexp",
    "scipy.special.softmax", "scipy.special.log_softmax",
}  # fmt: skip


def simplify(steps: Sequence[Step], outputs: Sequence[Step]) -> tuple[list[Step], list[Step]]:
    """Equivalent steps and outputs. The given ones are left as they are."""
    rewriter = _Rewriter(live(steps, outputs), outputs)
    outputs = [rewriter.replaced.get(step, step) for step in outputs]
    return live(rewriter.steps, outputs), outputs


def live(steps: Sequence[Step], outputs: Sequence[Step]) -> list[Step]:
    """The steps that the outputs depend on, and those that may fail a guard or raise."""
    needed, kept = set(outputs), []
    for step in reversed(steps):
        if step in needed or (step.op is not None and _may_raise(step)):
            needed.update(step.parents)
            kept.append(step)
    return kept[::-1]


def _may_raise(step: Step) -> bool:
    """Whether some values of its operands may make a step raise. Unknown means yes."""
    op = step.op
    if op.opaque or op in GUARDS:
        return True
    if op.ufunc is not None:
        if step.kind in PYTHON_NUMBERS:  # Python raises where NumPy gives inf or NaN.
            return op.ufunc in (np.divide, np.floor_divide, np.remainder, np.power)
        return op.ufunc is np.power and step.dtype.kind == "i"
    if op.pull is not None:  # An index may be out of range.
        return any(index.value is None for index in step.parents[1 + op.mutates :])
    return not (op.masking or op.product or op.converts or op.name in _NEVER_RAISE)


def _key(obj: Any) -> Any:
    """A hashable stand-in for options, equal only if they are interchangeable."""
    if type(obj) in (int, str, type(None)):
        return obj
    if isinstance(obj, tuple | list):
        return (type(obj), *map(_key, obj))
    if isinstance(obj, dict):
        return (dict, *[(name, _key(value)) for name, value in obj.items()])
    if isinstance(obj, slice):
        return slice, obj.start, obj.stop, obj.step
    return (type(obj), repr(obj)) if type(obj) in SCALAR_TYPES else (object, id(obj))


def _scalar(step: Step) -> Any:
    """The one number that a constant holds everywhere, if there is one."""
    value = step.value
    if value is None:
        return None
    if type(value) is np.ndarray:
        return value.flat[0] if value.size and not any(value.strides) else None
    return value if type(value) in SCALAR_TYPES else None


def _same_type(a: Step, b: Step) -> bool:
    return a.kind is b.kind and (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)


class _Rewriter:
    def __init__(self, steps: Sequence[Step], outputs: Sequence[Step]) -> None:
        self.steps: list[Step] = []
        self.replaced: dict[Step, Step] = {}
        self._seen: dict[Hashable, Step] = {}
        self._shared = _used_twice(steps, outputs)
        for step in steps:
            if step.op is None:
                self.steps.append(step)
                continue
            parents = tuple([self.replaced.get(parent, parent) for parent in step.parents])
            same = parents == step.parents
            new = self.emit(step if same else step.derive(step.op, parents, step.options))
            if new is not step:
                self.replaced[step] = new
            if step in self._shared:
                self._shared.add(new)

    def emit(self, step: Step) -> Step:
        """Add a step, or give a simpler one that has the same value."""
        simpler = self._rewrite(step)
        if simpler is not None:
            return simpler
        if not step.op.opaque:
            key = step.op.fn, step.parents, _key(step.options) if step.options else None
            if key in self._seen:
                self._shared.add(self._seen[key])
                return self._seen[key]
            self._seen[key] = step
        self.steps.append(step)
        return step

    def _constant(self, value: Any) -> Step:
        key = _key(value) if type(value) in SCALAR_TYPES else id(value)
        if key not in self._seen:
            self._seen[key] = Step.constant(value)
            self.steps.append(self._seen[key])
        return self._seen[key]

    def _rewrite(self, step: Step) -> Step | None:
        op, parents = step.op, step.parents
        first = parents[0]
        if op.ufunc is not None or op is basics.select:
            if first.value is not None and all(parent.value is not None for parent in parents):
                values = [parent.value for parent in parents]
                with np.errstate(all="ignore"):
                    return self._constant(named(step.device).run(op, values, {}))
            return self._drop_broadcasts(step) or self._arithmetic(step)
        if op.converts or op is basics.broadcast:
            alike = _same_type(step, first) and step.axis_order() == first.axis_order()
            return first if alike and (0 in step.strides or 0 not in first.strides) else None
        if op is regions.put and step.options["region"] == regions.Region((...,)):
            return parents[1] if _same_type(step, parents[1]) else None
        if op is regions.add:
            return self._merge_adds(step)
        return None

    def _drop_broadcasts(self, step: Step) -> Step | None:
        """Let an elementwise step broadcast its operands by itself, where it would anyway."""
        if step.kind is not np.ndarray:
            return None
        for i, parent in enumerate(step.parents):
            if not parent.shape:
                continue
            if parent.op is basics.broadcast:
                source = parent.parents[0]
            elif (number := _scalar(parent)) is not None:
                source = self._constant(number)
            else:
                continue
            parents = [*step.parents[:i], source, *step.parents[i + 1 :]]
            shape = np.broadcast_shapes(*[parent.shape for parent in parents])
            if shape == step.shape:
                # In NumPy 2.2, ** with some scalar exponents does not promote.
                op = handlers[np.power] if step.op.ufunc is np.power else step.op
                return self.emit(step.derive(op, parents, step.options))
            if step.op.ufunc is not None:
                example = np.empty(shape, step.dtype)[()]
                small = self.emit(Step(step.op.computed_by(step.op.ufunc), parents, {}, example))
                return self.emit(step.derive(basics.broadcast, (small,), {"shape": step.shape}))
        return None

    def _arithmetic(self, step: Step) -> Step | None:
        ufunc = step.op.ufunc
        if step.dtype.kind != "f" or step.kind in PYTHON_NUMBERS:
            return None  # A complex inf times 1 is NaN.
        first, last = step.parents[0], step.parents[-1]
        if ufunc in (np.multiply, np.divide, np.power) and _scalar(last) == 1:
            return first if _same_type(step, first) else None
        if ufunc is np.multiply and _scalar(first) == 1:
            return last if _same_type(step, last) else None
        if ufunc is np.power and _scalar(last) == 2 and _same_type(step, first) and step.shape:
            return self.emit(step.derive(handlers[operator.mul], (first, first), {}))
        if ufunc is np.negative and first.op is not None and first.op.ufunc is np.negative:
            return first.parents[0] if _same_type(step, first.parents[0]) else None
        return None

    def _merge_adds(self, step: Step) -> Step | None:
        """The first two contributions to one region of an adjoint buffer cost one pass over it."""
        before, value, *indices = step.parents
        if before.op is not regions.add or indices or before in self._shared or not value.shape:
            return None
        buffer, earlier = before.parents[:2]
        # On zeros, so that the order of the additions stays as it was.
        if _scalar(buffer) != 0 or _key(before.options) != _key(step.options):
            return None
        if not _same_type(earlier, value) or value.dtype != step.dtype:
            return None
        total = self.emit(value.derive(handlers[operator.add], (earlier, value), {}))
        return self.emit(step.derive(regions.add, (buffer, total), step.options))


def _used_twice(steps: Sequence[Step], outputs: Sequence[Step]) -> set[Step]:
    once, twice = set(outputs), set(outputs)
    for step in steps:
        for parent in step.parents:
            (twice if parent in once else once).add(parent)
    return twice
