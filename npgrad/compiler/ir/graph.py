"""A graph: typed variables, and equations that define each of them once.

Every value is immutable, so a write defines a new variable. The options of an equation may hold
graphs, which have no variables in common with the graph around them.
"""

from __future__ import annotations

import builtins
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from npgrad.core.primitive import Primitive
from npgrad.core.values import SCALAR_TYPES
from npgrad.core.work import work_of
from npgrad.device.registry import device_of
from npgrad.errors import Site

_SCALAR_DTYPES = {kind: np.dtype(kind) for kind in SCALAR_TYPES}


class Type(NamedTuple):
    """The properties of a value that are the same on every run of a graph."""

    kind: type  # A Python or NumPy scalar type, ``np.ndarray``, or the array type of a GPU.
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    device: str

    @staticmethod
    def of(data: Any) -> Type:
        return Var.like(data).type


class Var:
    """An input, a result of an equation, or a constant, which has a ``value``.

    The fields of its type are its own attributes, since long traces have millions of variables.
    """

    __slots__ = ("device", "dtype", "kind", "shape", "strides", "value")

    def __init__(
        self,
        kind: builtins.type,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        device: str,
        strides: tuple[int, ...],
    ) -> None:
        self.kind, self.shape, self.dtype, self.device = kind, shape, dtype, device
        self.strides = strides  # As traced. Code is tuned to these, but works for any strides.
        self.value: Any = None

    @staticmethod
    def like(data: Any) -> Var:
        """Return a new variable with the type of some raw data."""
        kind = type(data)
        if kind is np.ndarray:
            return Var(kind, data.shape, data.dtype, "cpu", data.strides)
        if kind in _SCALAR_DTYPES:
            return Var(kind, (), _SCALAR_DTYPES[kind], "cpu", ())
        return Var(kind, data.shape, data.dtype, device_of(data).name, data.strides)

    @staticmethod
    def constant(value: Any) -> Var:
        var = Var.like(value)
        var.value = value
        return var

    def fresh(self) -> Var:
        """Return a new variable of the same type."""
        return Var(self.kind, self.shape, self.dtype, self.device, self.strides)

    @property
    def type(self) -> Type:
        return Type(self.kind, self.shape, self.dtype, self.device)

    @property
    def is_array(self) -> bool:
        return self.kind is np.ndarray or self.device != "cpu"

    def axis_order(self) -> list[int]:
        """Return the axes in the memory order that was traced, largest stride first."""
        return sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis]))


class Equation:
    """The operation ``outputs = op(*inputs, **options)``. A guard on a value has no outputs."""

    __slots__ = ("inputs", "op", "options", "outputs", "site")

    def __init__(
        self,
        op: Primitive,
        inputs: tuple[Var, ...],
        options: dict[str, Any],
        outputs: tuple[Var, ...],
        site: Site | None = None,
    ) -> None:
        self.op, self.inputs, self.options, self.outputs = op, inputs, options, outputs
        self.site = site  # The user's line, in a graph that may be differentiated.

    @property
    def out(self) -> Var:
        """The result of an equation that has one."""
        return self.outputs[0]

    @property
    def is_view(self) -> bool:
        """Whether the result may be a view of the first operand."""
        op = self.op
        return op.view and self.outputs[0].is_array and not (op.indexed and len(self.inputs) > 1)

    @property
    def indices(self) -> tuple[Var, ...]:
        """The operands that are index arrays of a read or a write."""
        return self.inputs[1 + self.op.mutates :] if self.op.indexed else ()

    def subgraphs(self) -> dict[str, Graph]:
        """Return the options that are graphs."""
        return {name: x for name, x in self.options.items() if type(x) is Graph}


@dataclass(frozen=True, eq=False)
class Graph:
    """A function from ``inputs`` to ``outputs``. Passes make new graphs, and never change one."""

    inputs: list[Var]
    equations: list[Equation]
    outputs: list[Var]

    def walk(self) -> Iterator[Equation]:
        """Yield the equations, including those of the graphs in their options."""
        for equation in self.equations:
            yield equation
            for graph in equation.subgraphs().values() if equation.options else ():
                yield from graph.walk()

    def work(self) -> float:
        """Return the cost of running the equations one by one, in units of ``core/work.py``."""
        shapes = [var.shape for equation in self.equations for var in equation.outputs]
        return work_of(len(self.equations), sum(map(math.prod, filter(None, shapes))))
