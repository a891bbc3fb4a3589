"""A primitive for a linear map that is given only by its products with vectors."""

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
    """A linear map and its transpose, as two functions that each take a stack of real arrays."""

    forward: Product
    backward: Product
    ndim: int  # The number of dimensions of one array in the stack that ``forward`` takes.
    result_ndim: int

    def transposed(self) -> MatrixFree:
        return MatrixFree(self.backward, self.forward, self.result_ndim, self.ndim)

    def change(self, x: Any, shape: tuple[int, ...]) -> Any:
        """Return zeros with the derivatives of the product with ``x``, without computing it."""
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
    label="a SciPy ODE solver",
    host_only=True,
)


def real_vector(values: list[Any]) -> Any:
    """Concatenate tracked values into one real vector.

    A complex value contributes its real part and then its imaginary part.
    """
    parts = []
    for x in values:
        parts += [x.real, x.imag] if np.iscomplexobj(raw(x)) else [x]
    if all(not np.shape(raw(part)) for part in parts):
        return np.stack(parts) if parts else np.zeros(0)
    return np.concatenate([part if np.ndim(raw(part)) == 1 else np.ravel(part) for part in parts])
