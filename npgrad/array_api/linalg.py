"""Linear algebra: the ``linalg`` extension of the array API standard."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.array_api._results import call, standard


@standard
def cholesky(x: Any, /, *, upper: bool = False) -> Any:
    """Factorise a positive definite matrix into a triangular matrix times its adjoint.

    Parameters
    ----------
    x : Array or ndarray
        A symmetric or Hermitian positive definite matrix, or a stack of them.
    upper : bool, default False
        Whether to return the upper triangular factor.

    Returns
    -------
    Array
        The lower triangular ``L`` with ``L @ conj(L).mT == x``, or its conjugate transpose if
        `upper` is True.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.linalg.cholesky(xp.asarray([[4.0, 2.0], [2.0, 10.0]]))
    Array([[2., 0.],
           [1., 3.]])
    """
    return np.linalg.cholesky(x, upper=upper)


@standard
def cross(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    """Compute the cross product of vectors with three components.

    Parameters
    ----------
    x1 : Array or ndarray
        The first operand.
    x2 : Array or ndarray
        The second operand.
    axis : int, default -1
        The axis that holds the components of the vectors.

    Returns
    -------
    Array
        The products, with their components along `axis`.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.linalg.cross(xp.asarray([1, 0, 0]), xp.asarray([0, 1, 0]))
    Array([0, 0, 1])
    """
    return np.linalg.cross(x1, x2, axis=axis)


@standard
def det(x: Any, /) -> Any:
    """Compute the determinant of a matrix.

    Parameters
    ----------
    x : Array or ndarray
        A square matrix, or a stack of them in the last two axes.

    Returns
    -------
    Array
        One determinant for each matrix.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> x = xp.asarray([[1.0, 2.0], [3.0, 4.0]])
    >>> xp.linalg.det(x)
    Array(-2.)
    """
    return np.linalg.det(x)


@standard
def diagonal(x: Any, /, *, offset: int = 0) -> Any:
    """Return one diagonal of a matrix.

    Parameters
    ----------
    x : Array or ndarray
        A matrix, or a stack of matrices in the last two axes.
    offset : int, default 0
        The number of the diagonal: 0 for the main one, positive above it and negative below.

    Returns
    -------
    Array
        The diagonal of each matrix, along the last axis.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> x = xp.asarray([[1.0, 2.0], [3.0, 4.0]])
    >>> xp.linalg.diagonal(x)
    Array([1., 4.])
    """
    return np.linalg.diagonal(x, offset=offset)


@standard
def eig(x: Any, /) -> Any:
    """Compute the eigenvalues and right eigenvectors of a matrix, as a named tuple.

    The results are always complex. Before version 2.5, NumPy's are real if all eigenvalues are.

    Parameters
    ----------
    x : Array or ndarray
        A square matrix, or a stack of them in the last two axes.

    Returns
    -------
    eigenvalues : Array
        The eigenvalues, in no particular order.
    eigenvectors : Array
        The eigenvectors, as columns of unit length.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> x = xp.asarray([[0.0, -2.0], [2.0, 0.0]])
    >>> values, vectors = xp.linalg.eig(x)
    >>> xp.sort(xp.imag(values))
    Array([-2.,  2.])
    """
    result: Any = np.linalg.eig(x)
    return result._make(part.astype(np.result_type(part, 1j), copy=False) for part in result)


@standard
def eigh(x: Any, /) -> Any:
    """Compute the eigenvalues and eigenvectors of a Hermitian matrix, as a named tuple.

    Parameters
    ----------
    x : Array or ndarray
        A symmetric or Hermitian matrix, or a stack of them. Only the lower triangle is read.

    Returns
    -------
    eigenvalues : Array
        The real eigenvalues, in ascending order.
    eigenvectors : Array
        The eigenvectors, as columns of unit length.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> x = xp.asarray([[2.0, 1.0], [1.0, 2.0]])
    >>> values, vectors = xp.linalg.eigh(x)
    >>> values
    Array([1., 3.])
    """
    return np.linalg.eigh(x)


@standard
def eigvals(x: Any, /) -> Any:
    """Compute the eigenvalues of a matrix.

    The result is always complex. Before version 2.5, NumPy's is real if all eigenvalues are.

    Parameters
    ----------
    x : Array or ndarray
        A square matrix, or a stack of them in the last two axes.

    Returns
    -------
    Array
        The eigenvalues, in no particular order.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> x = xp.asarray([[0.0, -2.0], [2.0, 0.0]])
    >>> xp.sort(xp.imag(xp.linalg.eigvals(x)))
    Array([-2.,  2.])
    """
    values = np.linalg.eigvals(x)
    return values.astype(np.result_type(values, 1j), copy=False)


@standard
def eigvalsh(x: Any, /) -> Any:
    """Compute the eigenvalues of a Hermitian matrix.

    Parameters
    ----------
    x : Array or ndarray
        A symmetric or Hermitian matrix, or a stack of them. Only the lower triangle is read.

    Returns
    -------
    Array
        The real eigenvalues, in ascending order.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> x = xp.asarray([[2.0, 1.0], [1.0, 2.0]])
    >>> xp.linalg.eigvalsh(x)
    Array([1., 3.])
    """
    return np.linalg.eigvalsh(x)


@standard
def inv(x: Any, /) -> Any:
    """Invert a matrix.

    Parameters
    ----------
    x : Array or ndarray
        A square matrix, or a stack of them in the last two axes.

    Returns
    -------
    Array
        The inverse of each matrix.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> x = xp.asarray([[1.0, 2.0], [3.0, 4.0]])
    >>> xp.linalg.inv(x)
    Array([[-2. ,  1. ],
           [ 1.5, -0.5]])
    """
    return np.linalg.inv(x)


@standard
def matmul(x1: Any, x2: Any, /) -> Any:
    """Multiply matrices, as ``x1 @ x2`` does.

    Parameters
    ----------
    x1 : Array or ndarray
        A matrix, a stack of matrices, or a vector that counts as a row.
    x2 : Array or ndarray
        A matrix, a stack of matrices, or a vector that counts as a column.

    Returns
    -------
    Array
        The products. The axes before the last two are broadcast.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> x = xp.asarray([[1.0, 2.0], [3.0, 4.0]])
    >>> xp.matmul(x, xp.ones(2))
    Array([3., 7.])
    """
    return np.matmul(x1, x2)


@standard
def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    """Compute a norm of a matrix.

    Parameters
    ----------
    x : Array or ndarray
        A matrix, or a stack of matrices in the last two axes.
    keepdims : bool, default False
        Whether each reduced axis stays in the result, with length 1.
    ord : {"fro", "nuc", 1, 2, inf, -1, -2, -inf}, default "fro"
        Which norm to compute: the Frobenius norm, the sum of the singular values, or the largest
        absolute column sum (1), singular value (2) or absolute row sum (inf). A negative order
        takes the smallest instead.

    Returns
    -------
    Array
        One norm for each matrix.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> x = xp.asarray([[3.0, 0.0], [0.0, 4.0]])
    >>> xp.linalg.matrix_norm(x)
    Array(5.)
    """
    return np.linalg.matrix_norm(x, keepdims=keepdims, ord=ord)


@standard
def matrix_power(x: Any, n: int, /) -> Any:
    """Multiply a matrix by itself `n` times.

    Parameters
    ----------
    x : Array or ndarray
        A square matrix, or a stack of them in the last two axes.
    n : int
        The exponent. 0 gives the identity, and a negative exponent gives a power of the inverse.

    Returns
    -------
    Array
        The power of each matrix.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> x = xp.asarray([[1.0, 2.0], [3.0, 4.0]])
    >>> xp.linalg.matrix_power(x, 2)
    Array([[ 7., 10.],
           [15., 22.]])
    """
    return np.linalg.matrix_power(x, n)


@standard
def matrix_rank(x: Any, /, *, rtol: Any = None) -> Any:
    """Count the singular values of a matrix that are not negligible.

    Parameters
    ----------
    x : Array or ndarray
        A matrix, or a stack of matrices in the last two axes.
    rtol : float or array, optional
        Singular values up to this fraction of the largest count as zero. The default is the machine
        epsilon times the longer side of the matrix.

    Returns
    -------
    Array
        One rank for each matrix.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.linalg.matrix_rank(xp.ones((2, 2)))
    Array(1)
    """
    return np.linalg.matrix_rank(x, rtol=rtol)


@standard
def matrix_transpose(x: Any, /) -> Any:
    """Swap the last two axes of an array.

    Parameters
    ----------
    x : Array or ndarray
        A matrix, or a stack of matrices in the last two axes.

    Returns
    -------
    Array
        A view of `x`.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> x = xp.asarray([[1.0, 2.0], [3.0, 4.0]])
    >>> xp.matrix_transpose(x)
    Array([[1., 3.],
           [2., 4.]])
    """
    return np.matrix_transpose(x)


@standard
def outer(x1: Any, x2: Any, /) -> Any:
    """Multiply every element of one vector by every element of another.

    Parameters
    ----------
    x1 : Array or ndarray
        The first vector.
    x2 : Array or ndarray
        The second vector.

    Returns
    -------
    Array
        The matrix with the elements ``x1[i] * x2[j]``.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.linalg.outer(xp.asarray([1.0, 2.0]), xp.asarray([3.0, 4.0]))
    Array([[3., 4.],
           [6., 8.]])
    """
    return np.linalg.outer(x1, x2)


@standard
def pinv(x: Any, /, *, rtol: Any = None) -> Any:
    """Compute the Moore-Penrose pseudo-inverse of a matrix.

    Parameters
    ----------
    x : Array or ndarray
        A matrix, or a stack of matrices in the last two axes.
    rtol : float or array, optional
        Singular values up to this fraction of the largest count as zero. The default is the machine
        epsilon times the longer side of the matrix.

    Returns
    -------
    Array
        The pseudo-inverse of each matrix, with the shape of its transpose.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.linalg.pinv(xp.asarray([[3.0, 4.0]]))
    Array([[0.12],
           [0.16]])
    """
    return np.linalg.pinv(x, rtol=rtol)


@standard
def qr(x: Any, /, *, mode: Any = "reduced") -> Any:
    """Factorise a matrix as ``Q @ R``, and return the factors as a named tuple.

    Parameters
    ----------
    x : Array or ndarray
        A matrix, or a stack of matrices in the last two axes.
    mode : {"reduced", "complete"}, default "reduced"
        For a matrix of shape ``(m, n)``, whether ``Q`` has ``min(m, n)`` columns or ``m``.

    Returns
    -------
    Q : Array
        The factor with orthonormal columns.
    R : Array
        The upper triangular factor.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> x = xp.asarray([[1.0, 2.0], [3.0, 4.0]])
    >>> q, r = xp.linalg.qr(x)
    >>> q @ r
    Array([[1., 2.],
           [3., 4.]])
    """
    return np.linalg.qr(x, mode)


@standard
def slogdet(x: Any, /) -> Any:
    """Compute a determinant as a sign and a logarithm, which avoids overflow.

    Parameters
    ----------
    x : Array or ndarray
        A square matrix, or a stack of them in the last two axes.

    Returns
    -------
    sign : Array
        The determinant divided by its magnitude, or 0 for a singular matrix.
    logabsdet : Array
        The natural logarithm of the magnitude.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> x = xp.asarray([[1.0, 2.0], [3.0, 4.0]])
    >>> sign, logabsdet = xp.linalg.slogdet(x)
    >>> sign * xp.exp(logabsdet)
    Array(-2.)
    """
    return np.linalg.slogdet(x)


@standard
def solve(x1: Any, x2: Any, /) -> Any:
    """Find the ``x`` for which ``x1 @ x == x2``.

    Parameters
    ----------
    x1 : Array or ndarray
        A square matrix, or a stack of them in the last two axes.
    x2 : Array or ndarray
        The right-hand side: a vector, or matrices with one right-hand side in each column.

    Returns
    -------
    Array
        The solution.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> x = xp.asarray([[2.0, 1.0], [1.0, 2.0]])
    >>> xp.linalg.solve(x, xp.asarray([4.0, 5.0]))
    Array([1., 2.])
    """
    return np.linalg.solve(x1, x2)


@standard
def svd(x: Any, /, *, full_matrices: bool = True) -> Any:
    """Compute the singular value decomposition of a matrix, as a named tuple.

    Parameters
    ----------
    x : Array or ndarray
        A matrix, or a stack of matrices in the last two axes.
    full_matrices : bool, default True
        Whether ``U`` and ``Vh`` are square. Otherwise they have one vector for each singular value.

    Returns
    -------
    U : Array
        The left singular vectors, as columns.
    S : Array
        The singular values, in descending order.
    Vh : Array
        The conjugated right singular vectors, as rows.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> x = xp.asarray([[1.0, 2.0], [3.0, 4.0]])
    >>> u, s, vh = xp.linalg.svd(x)
    >>> (u * s) @ vh
    Array([[1., 2.],
           [3., 4.]])
    """
    return np.linalg.svd(x, full_matrices)


@standard
def svdvals(x: Any, /) -> Any:
    """Compute the singular values of a matrix.

    Parameters
    ----------
    x : Array or ndarray
        A matrix, or a stack of matrices in the last two axes.

    Returns
    -------
    Array
        The singular values, in descending order.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> x = xp.asarray([[3.0, 0.0], [0.0, 4.0]])
    >>> xp.linalg.svdvals(x)
    Array([4., 3.])
    """
    return np.linalg.svdvals(x)


@standard
def tensordot(x1: Any, x2: Any, /, *, axes: Any = 2) -> Any:
    """Multiply two arrays and sum over pairs of their axes.

    Parameters
    ----------
    x1 : Array or ndarray
        The first operand.
    x2 : Array or ndarray
        The second operand.
    axes : int or pair of sequences of int, default 2
        A number ``n`` pairs the last ``n`` axes of `x1` with the first ``n`` of `x2`. Two sequences
        list the paired axes of each array.

    Returns
    -------
    Array
        The result, with the remaining axes of `x1` and then those of `x2`.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> x = xp.asarray([[1.0, 2.0], [3.0, 4.0]])
    >>> xp.tensordot(x, x)
    Array(30.)
    """
    return np.tensordot(x1, x2, axes)


@standard
def trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> Any:
    """Add up one diagonal of a matrix.

    Parameters
    ----------
    x : Array or ndarray
        A matrix, or a stack of matrices in the last two axes.
    offset : int, default 0
        The number of the diagonal: 0 for the main one, positive above it and negative below.
    dtype : dtype, optional
        The data type in which to compute. By default it is that of `x`, except that small integers
        are widened.

    Returns
    -------
    Array
        One sum for each matrix.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> x = xp.asarray([[1.0, 2.0], [3.0, 4.0]])
    >>> xp.linalg.trace(x)
    Array(5.)
    """
    return np.linalg.trace(x, offset=offset, dtype=dtype)


@standard
def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    """Compute the inner product of vectors, conjugating those in `x1`.

    Parameters
    ----------
    x1 : Array or ndarray
        The first operand.
    x2 : Array or ndarray
        The second operand.
    axis : int, default -1
        The axis that holds the components of the vectors.

    Returns
    -------
    Array
        The products. The axes other than `axis` are broadcast.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.vecdot(xp.asarray([1.0, 2.0]), xp.asarray([3.0, 4.0]))
    Array(11.)
    """
    return call(np.linalg.vecdot, x1, x2, axis=axis)


@standard
def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    """Compute a norm of a vector.

    Parameters
    ----------
    x : Array or ndarray
        The input array.
    axis : int or tuple of int, optional
        The axes to reduce. The default is all of them.
    keepdims : bool, default False
        Whether each reduced axis stays in the result, with length 1.
    ord : int or float, default 2
        The ``p`` in ``sum(abs(x) ** p) ** (1 / p)``. ``inf`` and ``-inf`` give the largest and
        smallest magnitude, and 0 counts the nonzero elements.

    Returns
    -------
    Array
        The norms.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.linalg.vector_norm(xp.asarray([3.0, 4.0]))
    Array(5.)
    """
    return np.linalg.vector_norm(x, axis=axis, keepdims=keepdims, ord=ord)


__all__ = [name for name, value in globals().items() if getattr(value, "__module__", 0) == __name__]


def __dir__() -> list[str]:
    return __all__
