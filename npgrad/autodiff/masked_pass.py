"""The cotangent of the masked pass, and the helpers by which rules tell it what to mask or report.

An element that was never used contributes exactly 0, even where its derivative is inf or NaN. Which
elements are unused follows from structure alone (indexing, ``where``, overwriting), never from
``g == 0``: a zero that was computed does not cancel an infinite derivative.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from npgrad.batching.directions import Directions, stack_of
from npgrad.core.operands import as_array
from npgrad.core.primitive import Primitive
from npgrad.core.region import Region
from npgrad.core.structures import Elementwise
from npgrad.core.values import raw
from npgrad.dispatch import Op, apply
from npgrad.memory.region_primitives import add, mutate, private_buffer, take
from npgrad.numpy_api.rule_support import may_need_derivative
from npgrad.numpy_api.wrapped_cotangent import WrappedCotangent

AT_A_KINK = (
    "was taken exactly at a kink, where the first derivative jumps and no second derivative may "
    "exist. Write a smooth form, such as x**2 for abs(x) ** 2, or evaluate beside that point."
)


class Masked(WrappedCotangent):
    """A cotangent with a mask of its used elements. The others hold 0."""

    __slots__ = ("caveats", "used", "value")

    def __init__(self, value: Any, used: Any, caveats: list[str]) -> None:
        self.value, self.used, self.caveats = value, used, caveats

    @property
    def _raw(self) -> Any:
        return raw(self.value)

    @property
    def _can_be_assigned(self) -> bool:  # type: ignore[override]
        return type(self.value) is not Directions

    def restricted(self, value: Any, used: Any) -> Masked:
        """Return another cotangent of the same pass, with ``value`` zeroed where it is unused."""
        value = as_array(value)
        used = np.broadcast_to(used, value.shape).copy()
        return Masked(np.where(used, value, 0), used, self.caveats)

    def _intercept(self, op: Primitive, operands: tuple[Any, ...], options: dict[str, Any]) -> Any:
        values = [x.value if isinstance(x, Masked) else x for x in operands]
        if op.constant:
            return apply(op, values, options)
        if op.mutates:
            return self._write(op, operands, values, options["region"])
        result = apply(op, values, options)
        masks = [x.used for x in operands if isinstance(x, Masked)]
        if op is _share:
            return self.restricted(result, self.used & (operands[1] != 0))
        structure = op.structure
        if op.linear and (not isinstance(structure, Elementwise) or structure.selects):
            moved = [x if i in op.flat_slots else _used(x) for i, x in enumerate(operands)]
            if op is take:  # Both halves of a complex element have one mask.
                options = {"region": options["region"]._replace(part=None)}
            used = apply(op, moved, options)
            return Masked(result, used if used.dtype == bool else used != 0, self.caveats)
        if op.is_contraction and len(masks) == 1:
            return self._product(op, operands, options, result)
        if not isinstance(structure, Elementwise):
            masks = [np.any(mask) for mask in masks]
        used = masks[0]
        for mask in masks[1:]:
            used = used | mask
        if op.multiple:
            return type(result)(self.restricted(part, used) for part in result)
        return self.restricted(result, used)

    def _write(
        self, op: Primitive, operands: tuple[Any, ...], values: list[Any], region: Region
    ) -> Masked:
        target, value, *indices = operands
        used = as_array(_used(target))
        if not isinstance(target, Masked) or not used.ndim:
            used = private_buffer(used)
        # Overwriting half of a complex element leaves it in use.
        on_mask = op if region.part is None else add
        used = mutate(on_mask, used, _used(value), indices, region._replace(part=None))
        return Masked(mutate(op, values[0], values[1], indices, region), used, self.caveats)

    def _product(
        self, op: Primitive, operands: tuple[Any, ...], options: dict[str, Any], plain: Any
    ) -> Masked:
        """Leave out the terms in which an unused element meets an inf or a NaN."""

        def run(mine: Any, other: Callable[[Any], Any]) -> Any:
            return apply(op, [mine if x is self else other(x) for x in operands], options)

        weights = self.used.astype(np.float64)
        terms = run(weights, lambda x: np.ones_like(x, np.float64))
        finite_terms = run(weights, lambda x: np.isfinite(x).astype(np.float64))
        cleaned = run(self.value, lambda x: np.where(np.isfinite(x), x, 0))
        return self.restricted(np.where(terms == finite_terms, cleaned, plain), terms != 0)


def _used(x: Any) -> Any:
    """Return the mask of any operand. In a linear operation, an unmasked one holds only zeros."""
    if isinstance(x, Masked):
        return x.used
    return np.zeros_like(x, bool) if np.ndim(x) else np.False_


def all_finite(x: Any) -> bool:
    """Return whether an array has no inf and no NaN."""
    return bool(np.all(np.isfinite(stack_of(x))))


_share: Op = Op(
    "share",
    lambda x, weight: x * weight,
    lambda g, weight: _share(g, weight),
    lambda g, x: g * x,
    structure=Elementwise(np.multiply, "x * y"),
    linear=True,
)


def share(g: Any, weight: Any) -> Any:
    """Return ``g * weight``, where a weight of 0 marks an element as unused.

    An example is the smaller operand of a maximum.
    """
    return _share(g, weight)


def warn_if_used(g: Any, where: Any, reason: str) -> Any:
    """Return ``g``, and have a ``GradientWarning`` issued if it uses an element in ``where``.

    ``reason`` completes the sentence "the derivative of <operation> ...".
    """
    if isinstance(g, Masked):
        if np.any(stack_of(g.used & where)):
            g.caveats.append(reason)
        return g
    # The NaN makes the masked pass run, which knows whether the element matters.
    return g * np.where(where, np.nan, 1.0).astype(np.finfo(g.dtype).dtype)


def _kink_vjp(g: Any, at: Any, wanted: tuple[bool, ...]) -> tuple[Any, ...]:
    g = warn_if_used(g, at, AT_A_KINK)
    return g, None, share(np.sum(g), 0.0) if wanted[2] else None


_kink = Op(
    "kink",
    lambda slope, at, x: slope,
    label="a piecewise function",
    joint=_kink_vjp,
    converts=True,
)


def kink(slope: Any, at: Callable[[], Any], *inputs: Any) -> Any:
    """Mark a derivative that jumps where ``at()`` is true, so that a second derivative warns."""
    for x in inputs:
        if may_need_derivative(x):
            return _kink(slope, at(), np.sum(x))
    return slope
