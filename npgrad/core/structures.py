"""The six structures of a primitive: how the elements of its result depend on its operands.

Result types, the masks of the backward pass and the compiler's kernels are derived from the
structure, so that none of them needs to know single functions.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

Shape = tuple[int, ...]
Options = Mapping[str, Any]


@dataclass(frozen=True)
class Structure:
    """The base of the six structures."""

    def result_shapes(self, shapes: Sequence[Shape], options: Options) -> list[Shape] | None:
        """Return the shape of each result, or ``None`` if the structure does not determine them."""
        return None


@dataclass(frozen=True)
class Elementwise(Structure):
    """Each element of the result depends on the same element of each broadcast operand.

    Attributes
    ----------
    ufunc
        The ufunc that the primitive computes on arrays, which also gives its dtypes.
    formula
        The same value as an expression in ``x``, ``y`` and ``z``, from which every back
        end generates code. ``compiler/native/formulas.py`` lists what it may use.
    kinds
        The kinds of dtype for which the formula holds.
    selects
        The first operand chooses which of the others an element is taken from.
    on_floats
        For a function of Python's floats, the ufunc that has the same finite values.
    """

    ufunc: np.ufunc | None = None
    formula: str | None = None
    kinds: str = "f"
    selects: bool = False
    on_floats: np.ufunc | None = None

    def result_shapes(self, shapes: Sequence[Shape], options: Options) -> list[Shape]:
        return [np.broadcast_shapes(*shapes)]


@dataclass(frozen=True)
class Reduction(Structure):
    """Each element of the result depends on all elements of the first operand along some axes.

    Attributes
    ----------
    combine
        The name of the elementwise primitive that folds them, if there is one.
    axis
        The name of the option that holds the axes.
    """

    combine: str | None = None
    axis: str = "axis"

    def result_shapes(self, shapes: Sequence[Shape], options: Options) -> list[Shape]:
        shape, axis = shapes[0], options[self.axis]
        is_total = axis is None or not shape
        axes = range(len(shape)) if is_total else normalize_axis_tuple(axis, len(shape))
        if options.get("keepdims"):
            return [tuple(1 if i in axes else n for i, n in enumerate(shape))]
        return [tuple(n for i, n in enumerate(shape) if i not in axes)]


@dataclass(frozen=True)
class Movement(Structure):
    """Elements are copied or added to other places, whatever their values are.

    The primitive can therefore run on a mask, or on an array of addresses.

    Attributes
    ----------
    indexed
        The places are those of its option ``region``, and of its last operands.
    """

    indexed: bool = False


@dataclass(frozen=True)
class Contraction(Structure):
    """The result is a sum of products with one factor from each operand.

    Attributes
    ----------
    signature
        The signature of a generalised ufunc, if one describes the product.
    """

    signature: str | None = None

    def result_shapes(self, shapes: Sequence[Shape], options: Options) -> list[Shape] | None:
        return _apply_signature(self.signature, shapes) if self.signature else None


@dataclass(frozen=True)
class Stacked(Structure):
    """A function of matrices or vectors, applied to each one of a stack: a generalised ufunc."""

    signature: str

    def result_shapes(self, shapes: Sequence[Shape], options: Options) -> list[Shape] | None:
        return _apply_signature(self.signature, shapes)

    def core_ndims(self) -> list[list[int]]:
        """Return the number of core axes of each operand, and that of each result."""
        return [list(map(len, side)) for side in _core_axes(self.signature)]


@dataclass(frozen=True)
class Opaque(Structure):
    """Any element of the result may depend on any element of an operand. NumPy computes it.

    Attributes
    ----------
    axis
        If it acts along some axes of its one operand, and treats the others as a stack: the
        name of the option that holds those axes.
    """

    axis: str | None = None


ALONG_AXIS = Opaque("axis")


def _core_axes(signature: str) -> list[list[list[str]]]:
    """Return the names of the core axes of each operand, and those of each result."""
    return [
        [re.findall(r"\w+\??", core) for core in re.findall(r"\((.*?)\)", side)]
        for side in signature.split("->")
    ]


def _apply_signature(signature: str, shapes: Sequence[Shape]) -> list[Shape] | None:
    """Return the result shapes of a generalised ufunc, or ``None`` if a length is unknown."""
    operands, results = _core_axes(signature)
    lengths: dict[str, Shape] = {}  # An optional axis that is left out has ().
    stacks = []
    for names, shape in zip(operands, shapes, strict=True):
        if len(shape) < len(names):
            lengths |= {name: () for name in names if name.endswith("?")}
            names = [name for name in names if not name.endswith("?")]
        stacks.append(shape[: len(shape) - len(names)])
        for name, length in zip(names, shape[len(stacks[-1]) :], strict=True):
            if lengths.setdefault(name, (length,)) != (length,):
                raise ValueError(f"shapes {list(shapes)} do not fit the signature {signature}")
    if not all(name in lengths for names in results for name in names):
        return None
    stack = np.broadcast_shapes(*stacks)
    return [sum((lengths[name] for name in names), stack) for names in results]
