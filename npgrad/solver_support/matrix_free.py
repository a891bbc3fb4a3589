"""A linear map that is known by its products, as one operation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from npgrad.batching.calls import BatchCall
from npgrad.core.primitive import Unlisted
from npgrad.core.values import raw
from npgrad.dispatch import Op, record

Product = Callable[[Any], Any]


class MatrixFree(NamedTuple):
    """Two functions that take a stack of real arrays, and are each other's transposes."""

    forward: Product
    backward: Product
    ndim: int  # Of one argument of ``forward``.
    result_ndim: int

    def transposed(self) -> MatrixFree:
        return MatrixFree(self.backward, self.forward, self.result_ndim, self.ndim)

    def change(self, x: Any, shape: tuple[int, ...]) -> Any:
        """Return zeros that have the derivatives of the product with ``x``, not computing it."""
        options = {"by": Unlisted(self)}
        return record(_product, [x], options, [np.zeros(shape)])[0]


def _multiply(x: Any, *, by: Unlisted[MatrixFree]) -> Any:
    split = x.ndim - by.value.ndim
    with np.errstate(all="ignore"):
        stack = by.value.forward(x.reshape(-1, *x.shape[split:]))
    return stack.reshape(*x.shape[:split], *stack.shape[1:])


def _on_batch(call: BatchCall) -> Any:
    return call.run(*call.operands)


_product: Op = Op(
    "linear_map",
    _multiply,
    lambda g, by: _product(g, by=Unlisted(by.value.transposed())),
    push=lambda node, tangents: _product(tangents[0], by=node.options["by"]),
    batch=_on_batch,
    label="a solver",
    host_only=True,
)


def real_vector(values: list[Any]) -> Any:
    """Join tracked values in one vector. A complex one gives its real and its imaginary parts."""
    parts = []
    for x in values:
        parts += [x.real, x.imag] if np.iscomplexobj(raw(x)) else [x]
    if all(not np.shape(raw(part)) for part in parts):
        return np.stack(parts) if parts else np.zeros(0)
    return np.concatenate([part if np.ndim(raw(part)) == 1 else np.ravel(part) for part in parts])
