"""Linear systems, inverses and powers of square matrices."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from npgrad.autodiff.masked_pass import Masked
from npgrad.core.operands import as_array
from npgrad.core.registry import register
from npgrad.core.structures import Stacked
from npgrad.dispatch import Op
from npgrad.numpy_api.define import composite
from npgrad.vjp_rules.linalg import triangular
from npgrad.vjp_rules.linalg.matrices import require_square


def solve_cotangent(a: Any, g: Any) -> Any:
    """``solve(a, g)`` for a matrix ``g``, in which a column that is not used stays so."""
    x = solved(a, g)
    if isinstance(g, Masked):
        return g.restricted(x.value, np.any(g.used, axis=-2, keepdims=True))
    return x


def solve_vjp(g: Any, a: Any, out: Any, b_shape: Any, wanted: Any) -> tuple[Any, Any]:
    if len(b_shape) == 1:
        gb = solve_cotangent(a.mT, g[..., None])
        return -gb * out[..., None, :] if wanted[0] else None, gb[..., 0]
    gb = solve_cotangent(a.mT, g)
    return -gb @ out.mT if wanted[0] else None, gb


def inverse_vjp(g: Any, out: Any) -> Any:
    """From d(A^-1) = -A^-1 dA A^-1."""
    transposed = out.mT
    return -(transposed @ g @ transposed)


def _inverse_or_nan(a: Any) -> Any:
    try:
        return np.linalg.inv(a)
    except np.linalg.LinAlgError:
        require_square(a)
    if a.ndim == 2:
        return a * np.nan
    return np.stack([_inverse_or_nan(matrix) for matrix in a])


solved = Op(
    "np.linalg.solve", triangular.solve, structure=Stacked("(n,n),(n,k?)->(n,k?)"), joint=solve_vjp
)
inverted = Op(
    "np.linalg.inv", lambda a: np.linalg.inv(a), inverse_vjp, structure=Stacked("(n,n)->(n,n)")
)
# For rules: a derivative that does not exist is a warning, and spares the rest of the stack.
inverse_or_nan = Op(
    "inverse_or_nan",
    _inverse_or_nan,
    inverse_vjp,
    structure=Stacked("(n,n)->(n,n)"),
    label="np.linalg.inv",
)


@composite(np.linalg.solve)
def solve(a: Any, b: Any) -> Any:
    return solved(as_array(a), as_array(b))


register(np.linalg.inv, "primitive", lambda a: inverted(a))


@composite(np.linalg.tensorinv)
def tensorinv(a: Any, ind: int = 2) -> Any:
    a = as_array(a)
    if ind <= 0:
        raise ValueError("Invalid ind argument.")
    inverse = inverted(a.reshape(math.prod(a.shape[ind:]), -1))
    return inverse.reshape(a.shape[ind:] + a.shape[:ind])


@composite(np.linalg.tensorsolve)
def tensorsolve(a: Any, b: Any, axes: Any = None) -> Any:
    a, b = as_array(a), as_array(b)
    if axes is not None:
        a = a.transpose([*(i for i in range(a.ndim) if i not in axes), *axes])
    shape = a.shape[b.ndim - a.ndim :]
    size = math.prod(shape)
    if a.size != size * size:
        raise np.linalg.LinAlgError(
            "np.linalg.tensorsolve needs prod(a.shape[b.ndim:]) == prod(a.shape[:b.ndim])"
        )
    return solved(a.reshape(size, size), b.ravel()).reshape(shape)


@composite(np.linalg.matrix_power)
def matrix_power(a: Any, n: int) -> Any:
    a = as_array(a)
    require_square(a)
    try:
        n = operator.index(n)
    except TypeError as error:
        raise TypeError("exponent must be an integer") from error
    if n == 0:
        return np.zeros_like(a) + np.eye(a.shape[-1], dtype=a.dtype)
    result = base = a if n > 0 else inverted(a)
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result
        if bit == "1":
            result = result @ base
    return result
