"""Rules for linear systems, inverses and powers of square matrices."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from npgrad.autodiff.masked_pass import Masked
from npgrad.core.operands import as_array
from npgrad.core.registry import register
from npgrad.core.structures import Stacked
from npgrad.core.values import raw
from npgrad.dispatch import Op
from npgrad.numpy_api.define import composite
from npgrad.vjp_rules.linalg import lapack, pivoted, triangular
from npgrad.vjp_rules.linalg.matrices import require_square
from npgrad.vjp_rules.matmul import times


def _by_columns(x: Any, g: Any) -> Any:
    """Mask the solution ``x`` so that a column that is unused in ``g`` stays unused."""
    if isinstance(g, Masked):
        return g.restricted(x.value, np.any(g.used, axis=-2, keepdims=True))
    return x


def solve_cotangent(a: Any, g: Any) -> Any:
    """Return ``solve(a, g)`` for a cotangent that is a matrix."""
    return _by_columns(_solve(a, g), g)


def solve_vjp(g: Any, a: Any, out: Any, b_shape: Any, wanted: Any) -> tuple[Any, Any]:
    if len(b_shape) == 1:
        gb = solve_cotangent(a.mT, g[..., None])
        return -gb * out[..., None, :] if wanted[0] else None, gb[..., 0]
    gb = solve_cotangent(a.mT, g)
    return times(-gb, out.mT) if wanted[0] else None, gb


def _factored_vjp(g: Any, a: Any, factors: Any, out: Any, wanted: Any, transposed: bool) -> Any:
    gb = _solved_by_factors(a, g, factors, transposed=not transposed)
    if g.ndim == 2:
        gb = _by_columns(gb, g)
    if not wanted[0]:
        return None, gb, None
    left, right = (-gb).reshape(len(a), -1), out.reshape(len(a), -1)
    return times(right, left.T) if transposed else times(left, right.T), gb, None


def inverse_vjp(g: Any, out: Any) -> Any:
    """Return the cotangent of A, from d(A^-1) = -A^-1 dA A^-1."""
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


def _solve_stacks(a: Any, b: Any) -> Any:
    if type(a) is not np.ndarray and min(a.ndim, b.ndim) > 1:  # Only NumPy broadcasts the stacks.
        stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (np.broadcast_to(x, stack + x.shape[-2:]) for x in (a, b))
    return np.linalg.solve(a, b)


solved = Op(
    "np.linalg.solve", _solve_stacks, structure=Stacked("(n,n),(n,k?)->(n,k?)"), joint=solve_vjp
)
# The factors have no derivative. Each operation that takes them also takes the matrix, and its rule
# puts the whole derivative there.
factors_of = Op(
    "pivoted_factors",
    pivoted.factorise,
    None,
    label="lu_factor",
    never_raises=True,
    host_only=True,
)
_solved_by_factors: Op = Op(
    "solve_by_factors",
    pivoted.solve,
    joint=_factored_vjp,
    label="np.linalg.solve",
    host_only=True,
)
inverted = Op(
    "np.linalg.inv", lambda a: np.linalg.inv(a), inverse_vjp, structure=Stacked("(n,n)->(n,n)")
)
# Rules use this so that a singular matrix gives NaN and a warning, rather than an exception that
# would stop the rest of the stack.
inverse_or_nan = Op(
    "inverse_or_nan",
    _inverse_or_nan,
    inverse_vjp,
    structure=Stacked("(n,n)->(n,n)"),
    label="np.linalg.inv",
)


def _solve(a: Any, b: Any) -> Any:
    if triangular.is_large(raw(a)) and lapack.takes(raw(b)) and b.ndim in (1, 2):
        if len(b) == len(a):
            return _solved_by_factors(a, b, factors_of(a), transposed=False)
    return solved(a, b)


@composite(np.linalg.solve)
def solve(a: Any, b: Any) -> Any:
    return _solve(as_array(a), as_array(b))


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
    return _solve(a.reshape(size, size), b.ravel()).reshape(shape)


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
