"""The standard's ``linalg`` extension."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.array_api._results import call, standard


@standard
def cholesky(x: Any, /, *, upper: bool = False) -> Any:
    return np.linalg.cholesky(x, upper=upper)


@standard
def cross(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    return np.linalg.cross(x1, x2, axis=axis)


@standard
def det(x: Any, /) -> Any:
    return np.linalg.det(x)


@standard
def diagonal(x: Any, /, *, offset: int = 0) -> Any:
    return np.linalg.diagonal(x, offset=offset)


@standard
def eig(x: Any, /) -> Any:
    """The results are always complex; NumPy's are real if all eigenvalues are."""
    result: Any = np.linalg.eig(x)
    return result._make(part.astype(np.result_type(part, 1j), copy=False) for part in result)


@standard
def eigh(x: Any, /) -> Any:
    return np.linalg.eigh(x)


@standard
def eigvals(x: Any, /) -> Any:
    """The result is always complex; NumPy's is real if all eigenvalues are."""
    values = np.linalg.eigvals(x)
    return values.astype(np.result_type(values, 1j), copy=False)


@standard
def eigvalsh(x: Any, /) -> Any:
    return np.linalg.eigvalsh(x)


@standard
def inv(x: Any, /) -> Any:
    return np.linalg.inv(x)


@standard
def matmul(x1: Any, x2: Any, /) -> Any:
    return np.matmul(x1, x2)


@standard
def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    return np.linalg.matrix_norm(x, keepdims=keepdims, ord=ord)


@standard
def matrix_power(x: Any, n: int, /) -> Any:
    return np.linalg.matrix_power(x, n)


@standard
def matrix_rank(x: Any, /, *, rtol: Any = None) -> Any:
    return np.linalg.matrix_rank(x, rtol=rtol)


@standard
def matrix_transpose(x: Any, /) -> Any:
    return np.matrix_transpose(x)


@standard
def outer(x1: Any, x2: Any, /) -> Any:
    return np.linalg.outer(x1, x2)


@standard
def pinv(x: Any, /, *, rtol: Any = None) -> Any:
    return np.linalg.pinv(x, rtol=rtol)


@standard
def qr(x: Any, /, *, mode: Any = "reduced") -> Any:
    return np.linalg.qr(x, mode)


@standard
def slogdet(x: Any, /) -> Any:
    return np.linalg.slogdet(x)


@standard
def solve(x1: Any, x2: Any, /) -> Any:
    return np.linalg.solve(x1, x2)


@standard
def svd(x: Any, /, *, full_matrices: bool = True) -> Any:
    return np.linalg.svd(x, full_matrices)


@standard
def svdvals(x: Any, /) -> Any:
    return np.linalg.svdvals(x)


@standard
def tensordot(x1: Any, x2: Any, /, *, axes: Any = 2) -> Any:
    return np.tensordot(x1, x2, axes)


@standard
def trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> Any:
    return np.linalg.trace(x, offset=offset, dtype=dtype)


@standard
def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    return call(np.linalg.vecdot, x1, x2, axis=axis)


@standard
def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    return np.linalg.vector_norm(x, axis=axis, keepdims=keepdims, ord=ord)


__all__ = [name for name, value in globals().items() if getattr(value, "__module__", 0) == __name__]


def __dir__() -> list[str]:
    return __all__
