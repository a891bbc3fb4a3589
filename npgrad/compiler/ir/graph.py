"""The nodes of a traced graph. Every value is immutable: a write makes a new one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from npgrad.core.tape import next_order
from npgrad.core.values import SCALAR_TYPES, is_array, on_host
from npgrad.device.registry import device_of
from npgrad.dispatch import Op
from npgrad.memory.regions import take

_SCALAR_DTYPES = {kind: np.dtype(kind) for kind in SCALAR_TYPES}


class GuardFailed(Exception):
    """The data takes another way through the function than the one that was traced."""


class Step:
    """An input, a constant (which has a ``value``), or the result of an ``op``."""

    __slots__ = (
        "device", "dtype", "in_array", "kind", "level", "op", "options", "order", "parents",
        "shape", "strides", "value", "varies",
    )  # fmt: skip

    def __init__(
        self, op: Any, parents: Sequence[Step], options: dict[str, Any], example: Any
    ) -> None:
        self.op, self.parents, self.options = op, tuple(parents), options
        self.order = next_order()
        self.level: Any = None
        self.value: Any = None
        self.varies = False  # While tracing: whether it depends on an argument.
        self.in_array = False  # While tracing: whether it would be an Array without the trace.
        self.kind = kind = type(example)
        self.shape: tuple[int, ...] = ()
        self.strides: tuple[int, ...] = ()
        self.dtype: Any = _SCALAR_DTYPES.get(kind)
        self.device = "cpu"
        if self.dtype is None and hasattr(example, "shape"):
            self.shape, self.strides, self.dtype = example.shape, example.strides, example.dtype
            self.device = device_of(example).name

    @classmethod
    def constant(cls, value: Any) -> Step:
        step = cls(None, (), {}, value)
        step.value = value
        return step

    def derive(self, op: Any, parents: Sequence[Step], options: dict[str, Any]) -> Step:
        """Another way to compute a value of this step's type."""
        step = Step(op, parents, options, None)
        step.kind, step.shape, step.strides = self.kind, self.shape, self.strides
        step.dtype, step.device = self.dtype, self.device
        return step

    def axis_order(self) -> list[int]:
        """Its axes as they lay in memory when it was traced, slowest first."""
        return sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis]))

    @property
    def is_array(self) -> bool:
        return self.kind is np.ndarray or self.device != "cpu"


def same_bits(a: Any, b: Any) -> bool:
    """Whether two raw values are indistinguishable, NaNs and signed zeros included."""
    if type(a) is not type(b):
        return False
    if not is_array(a):
        return bool(a == b and a != 0) or repr(a) == repr(b)
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    device = device_of(a)
    if device is not device_of(b):
        return False
    if a.nbytes < 4096 or a.itemsize not in (1, 2, 4, 8):
        return bool(on_host(a).tobytes() == on_host(b).tobytes())
    bits = f"u{a.itemsize}"
    return bool(device.download(device.call(np.array_equal, a.view(bits), b.view(bits))))


def _expect_value(x: Any, *, value: Any) -> None:
    if not same_bits(x, value):
        raise GuardFailed


def _expect_type(x: Any, *, kind: type, shape: tuple[int, ...], dtype: Any) -> Any:
    if (
        type(x) is not kind
        or getattr(x, "shape", ()) != shape
        or getattr(x, "dtype", dtype) != dtype
    ):
        raise GuardFailed
    return x


expect_value = Op("expect", _expect_value)
expect_type = Op("expect_type", _expect_type, view=True)
pick = Op("pick", lambda results, *, index: results[index])
GUARDS = (expect_value, expect_type)


@dataclass(eq=False)
class Group:
    """Steps that run as one. Its outputs are the members that something else reads."""

    shape: Any  # The index space of a kernel; ``None`` for the interpreter.
    members: list[Step]
    inputs: list[Step]
    outputs: list[Step]

    def axis_order(self) -> list[int]:
        """The order in which most of its full-sized arrays lay in memory."""
        full = [s for s in self.inputs + self.outputs if s.shape == self.shape and all(s.strides)]
        orders = [step.axis_order() for step in full] or [list(range(len(self.shape)))]
        return max(orders, key=orders.count)


Unit = Step | Group


def is_view(step: Step) -> bool:
    """Whether a step may give memory of its first operand."""
    return step.op.view and step.is_array and not (step.op is take and len(step.parents) > 1)
