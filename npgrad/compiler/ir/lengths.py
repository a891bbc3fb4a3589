"""Lengths that are values at run time, such as that of ``x[mask]``, and their primitives.

In these primitives a ``pattern`` is a shape with ``None`` in the place of each length operand.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from npgrad.compiler.ir.graph import Equation, Var
from npgrad.compiler.ir.guards import GuardFailed
from npgrad.core.primitive import Primitive

Pattern = tuple[int | None, ...]


class Length(int):
    """An entry of a shape that ``var`` gives at run time. Its int value is the traced length."""

    var: Var

    def __new__(cls, traced: int, var: Var) -> Length:
        made = super().__new__(cls, traced)
        made.var = var
        return made


def lengths_in(shape: Sequence[int]) -> list[Length]:
    return [n for n in shape if isinstance(n, Length)]


def has_lengths(equation: Equation) -> bool:
    """Return whether the shape of an operand or a result is only known at run time."""
    return any(type(n) is Length for x in (*equation.inputs, *equation.outputs) for n in x.shape)


def pattern_of(shape: Sequence[int]) -> Pattern:
    return tuple([None if isinstance(n, Length) else n for n in shape])


def _filled(pattern: Pattern, lengths: Sequence[int]) -> tuple[int, ...]:
    rest = iter(lengths)
    return tuple([next(rest) if n is None else n for n in pattern])


def _expect_shape(x: Any, *lengths: int, pattern: Pattern, dtype: np.dtype[Any]) -> Any:
    """Check a shape. Varying lengths of 0 and 1 fail, since much code treats those specially."""
    is_usual = min(lengths, default=2) >= 2
    if getattr(x, "shape", None) != _filled(pattern, lengths) or x.dtype != dtype or not is_usual:
        raise GuardFailed
    return x


length_of = Primitive("length_of", lambda x, *, axis: x.shape[axis], never_raises=True)
# It passes its operand on, so that nothing can be scheduled to read a value of another shape.
expect_shape = Primitive("expect_shape", _expect_shape, view=True)
broadcast_to_lengths = Primitive(
    "broadcast_to_lengths",
    lambda x, *lengths, pattern: np.broadcast_to(x, _filled(pattern, lengths)),
    view=True,
    never_raises=True,
)
# This returns its first operand. The second only keeps the result from being folded to a constant.
as_variable = Primitive("as_variable", lambda x, _: x, view=True, never_raises=True)
