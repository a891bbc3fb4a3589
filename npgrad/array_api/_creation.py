"""The functions that make arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.array_api._results import call, create, fresh, standard
from npgrad.autodiff import backward_style
from npgrad.core.context import context
from npgrad.core.values import Value
from npgrad.numpy_api.protocols import call_function

Shape = int | tuple[int, ...]


def asarray(obj: Any, /, *, dtype: Any = None, device: Any = None, copy: bool | None = None) -> Any:
    """Convert data to an array.

    Parameters
    ----------
    obj : array_like
        An array, a number, or nested sequences of numbers.
    dtype : dtype, optional
        The data type of the result. By default it is inferred from the arguments.
    device : str, optional
        Where to place the result, such as ``"cpu"`` or ``"cuda"``.
    copy : bool, optional
        True always copies, False raises `ValueError` if a copy is needed, and None copies only if
        it has to.

    Returns
    -------
    Array
        The data, which keeps its gradient if it is being differentiated.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.asarray([1, 2], dtype=xp.float64)
    Array([1., 2.])
    """
    if context.capture is not None and type(obj) is np.ndarray and device in (None, "cpu"):
        return np.asarray(obj, dtype, copy=copy)  # Capture follows writes to it and its aliases.
    if isinstance(obj, Value):
        return backward_style.as_value(obj, dtype, device=device, copy=copy)
    return create(np.asarray, obj, dtype, device=device, copy=copy)


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Any:
    # An Array needs no export, which would drop its gradient.
    """Convert an array of another library through the DLPack protocol.

    An `npgrad.Array` is not exported, so it keeps its gradient.

    Parameters
    ----------
    x : object
        An array that has a ``__dlpack__`` method.
    device : str, optional
        Where to place the result, such as ``"cpu"`` or ``"cuda"``.
    copy : bool, optional
        True always copies, False raises `ValueError` if a copy is needed, and None copies only if
        it has to.

    Returns
    -------
    Array
        The data of `x`, in the same memory where that is possible.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad.array_api as xp
    >>> xp.from_dlpack(np.array([1.0, 2.0]))
    Array([1., 2.])
    """
    shared = x if isinstance(x, Value) else np.from_dlpack(x, copy=False if copy is False else None)
    return asarray(shared, device=device, copy=copy)


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: Any = None,
    device: Any = None,
) -> Any:
    """Return the numbers from `start` up to `stop`, in steps of `step`.

    Parameters
    ----------
    start : int or float
        The first number. If `stop` is omitted, this is the end instead and the first number is 0.
    stop : int or float, optional
        The end of the range.
    step : int or float, default 1
        The difference between neighbours.
    dtype : dtype, optional
        The data type of the result. By default it is inferred from the arguments.
    device : str, optional
        Where to place the result, such as ``"cpu"`` or ``"cuda"``.

    Returns
    -------
    Array
        A vector that does not include `stop`.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.arange(1.0, 2.0, 0.25)
    Array([1.  , 1.25, 1.5 , 1.75])
    """
    if stop is None:
        start, stop = 0, start
    return create(np.arange, start, stop, step, dtype=dtype, device=device)


def linspace(
    start: complex,
    stop: complex,
    /,
    num: int,
    *,
    dtype: Any = None,
    device: Any = None,
    endpoint: bool = True,
) -> Any:
    """Return `num` equally spaced numbers from `start` to `stop`.

    Parameters
    ----------
    start : scalar
        The first number.
    stop : scalar
        The end of the range.
    num : int
        How many numbers to return.
    dtype : dtype, optional
        The data type of the result. By default it is inferred from the arguments.
    device : str, optional
        Where to place the result, such as ``"cpu"`` or ``"cuda"``.
    endpoint : bool, default True
        Whether the last number is `stop`, rather than one step before it.

    Returns
    -------
    Array
        A vector of length `num`.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.linspace(0.0, 1.0, 3)
    Array([0. , 0.5, 1. ])
    """
    spaced = call(np.linspace, start, stop, num, endpoint=endpoint, dtype=dtype)
    return fresh(backward_style.as_value(spaced, device=device))


def eye(
    n_rows: int, n_cols: int | None = None, /, *, k: int = 0, dtype: Any = None, device: Any = None
) -> Any:
    """Create a matrix that is 1 on one diagonal and 0 elsewhere.

    Parameters
    ----------
    n_rows : int
        The number of rows.
    n_cols : int, optional
        The number of columns. The default is `n_rows`.
    k : int, default 0
        The number of the diagonal: 0 for the main one, positive above it and negative below.
    dtype : dtype, optional
        The data type of the result. The default is float64.
    device : str, optional
        Where to place the result, such as ``"cpu"`` or ``"cuda"``.

    Returns
    -------
    Array
        The new matrix.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.eye(2, 3, k=1)
    Array([[0., 1., 0.],
           [0., 0., 1.]])
    """
    return create(np.eye, n_rows, n_cols, k=k, dtype=dtype, device=device)


def empty(shape: Shape, *, dtype: Any = None, device: Any = None) -> Any:
    """Create an array without setting its elements.

    Parameters
    ----------
    shape : int or tuple of int
        The shape of the result.
    dtype : dtype, optional
        The data type of the result. The default is float64.
    device : str, optional
        Where to place the result, such as ``"cpu"`` or ``"cuda"``.

    Returns
    -------
    Array
        The new array, whose elements are arbitrary until they are written.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.empty((2, 3)).shape
    (2, 3)
    """
    return create(np.empty, shape, dtype=dtype, device=device)


def zeros(shape: Shape, *, dtype: Any = None, device: Any = None) -> Any:
    """Create an array of zeros.

    Parameters
    ----------
    shape : int or tuple of int
        The shape of the result.
    dtype : dtype, optional
        The data type of the result. The default is float64.
    device : str, optional
        Where to place the result, such as ``"cpu"`` or ``"cuda"``.

    Returns
    -------
    Array
        The new array.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.zeros(3)
    Array([0., 0., 0.])
    """
    return create(np.zeros, shape, dtype=dtype, device=device)


def ones(shape: Shape, *, dtype: Any = None, device: Any = None) -> Any:
    """Create an array of ones.

    Parameters
    ----------
    shape : int or tuple of int
        The shape of the result.
    dtype : dtype, optional
        The data type of the result. The default is float64.
    device : str, optional
        Where to place the result, such as ``"cpu"`` or ``"cuda"``.

    Returns
    -------
    Array
        The new array.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.ones(3)
    Array([1., 1., 1.])
    """
    return create(np.ones, shape, dtype=dtype, device=device)


def full(shape: Shape, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Any:
    """Create an array in which every element has the same value.

    Parameters
    ----------
    shape : int or tuple of int
        The shape of the result.
    fill_value : scalar
        The value of every element. It can be differentiated.
    dtype : dtype, optional
        The data type of the result. By default it is inferred from the arguments.
    device : str, optional
        Where to place the result, such as ``"cpu"`` or ``"cuda"``.

    Returns
    -------
    Array
        The new array.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.full(3, 2.5)
    Array([2.5, 2.5, 2.5])
    """
    return create(np.full, shape, fill_value, dtype=dtype, device=device)


def empty_like(x: Any, /, *, dtype: Any = None, device: Any = None) -> Any:
    """Create an array shaped like `x`, without setting its elements.

    Parameters
    ----------
    x : Array or ndarray
        The array whose shape is used.
    dtype : dtype, optional
        The data type of the result. The default is that of `x`.
    device : str, optional
        Where to place the result. The default is the device of `x`.

    Returns
    -------
    Array
        The new array, whose elements are arbitrary until they are written.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.empty_like(xp.ones((2, 3))).shape
    (2, 3)
    """
    return create(np.empty_like, x, dtype=dtype, device=device)


def zeros_like(x: Any, /, *, dtype: Any = None, device: Any = None) -> Any:
    """Create an array of zeros shaped like `x`.

    Parameters
    ----------
    x : Array or ndarray
        The array whose shape is used.
    dtype : dtype, optional
        The data type of the result. The default is that of `x`.
    device : str, optional
        Where to place the result. The default is the device of `x`.

    Returns
    -------
    Array
        The new array.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.zeros_like(xp.asarray([1.5, 2.5]))
    Array([0., 0.])
    """
    return create(np.zeros_like, x, dtype=dtype, device=device)


def ones_like(x: Any, /, *, dtype: Any = None, device: Any = None) -> Any:
    """Create an array of ones shaped like `x`.

    Parameters
    ----------
    x : Array or ndarray
        The array whose shape is used.
    dtype : dtype, optional
        The data type of the result. The default is that of `x`.
    device : str, optional
        Where to place the result. The default is the device of `x`.

    Returns
    -------
    Array
        The new array.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.ones_like(xp.asarray([1.5, 2.5]))
    Array([1., 1.])
    """
    return create(np.ones_like, x, dtype=dtype, device=device)


def full_like(x: Any, /, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Any:
    """Create an array shaped like `x` in which every element has the same value.

    Parameters
    ----------
    x : Array or ndarray
        The array whose shape is used.
    fill_value : scalar
        The value of every element. It can be differentiated.
    dtype : dtype, optional
        The data type of the result. The default is that of `x`.
    device : str, optional
        Where to place the result. The default is the device of `x`.

    Returns
    -------
    Array
        The new array.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.full_like(xp.ones(2), 7.0)
    Array([7., 7.])
    """
    result = call_function(np.empty_like, (x, dtype), {"device": device})
    result[...] = fill_value
    return fresh(result)


@standard
def meshgrid(*arrays: Any, indexing: Any = "xy") -> Any:
    """Expand one coordinate vector per axis into the coordinates of a whole grid.

    Parameters
    ----------
    *arrays : Array or ndarray
        The coordinate vectors.
    indexing : {"xy", "ij"}, default "xy"
        With ``"ij"``, the axes of the grid are in the order of the vectors. With ``"xy"``, the
        first two are swapped.

    Returns
    -------
    tuple of Array
        One array for each vector, with the shape of the grid.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> x, y = xp.meshgrid(xp.arange(3.0), xp.arange(2.0))
    >>> x
    Array([[0., 1., 2.],
           [0., 1., 2.]])
    """
    return np.meshgrid(*arrays, indexing=indexing)


@standard
def tril(x: Any, /, *, k: int = 0) -> Any:
    """Return a copy of a matrix with zeros above diagonal `k`.

    Parameters
    ----------
    x : Array or ndarray
        A matrix, or a stack of matrices in the last two axes.
    k : int, default 0
        The number of the diagonal: 0 for the main one, positive above it and negative below.

    Returns
    -------
    Array
        The lower triangle, with the shape of `x`.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> x = xp.asarray([[1.0, 2.0], [3.0, 4.0]])
    >>> xp.tril(x)
    Array([[1., 0.],
           [3., 4.]])
    """
    return np.tril(x, k)


@standard
def triu(x: Any, /, *, k: int = 0) -> Any:
    """Return a copy of a matrix with zeros below diagonal `k`.

    Parameters
    ----------
    x : Array or ndarray
        A matrix, or a stack of matrices in the last two axes.
    k : int, default 0
        The number of the diagonal: 0 for the main one, positive above it and negative below.

    Returns
    -------
    Array
        The upper triangle, with the shape of `x`.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> x = xp.asarray([[1.0, 2.0], [3.0, 4.0]])
    >>> xp.triu(x)
    Array([[1., 2.],
           [0., 4.]])
    """
    return np.triu(x, k)
