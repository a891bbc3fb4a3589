"""The functions that search, sort and find distinct values."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.array_api._results import standard


@standard
def argmax(x: Any, /, *, axis: Any = None, keepdims: bool = False) -> Any:
    """Return the index of the largest element.

    Parameters
    ----------
    x : Array or ndarray
        The input array.
    axis : int, optional
        The axis to search along. By default the index refers to the flattened array.
    keepdims : bool, default False
        Whether each reduced axis stays in the result, with length 1.

    Returns
    -------
    Array
        The indices. Among equal elements, the first is chosen.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.argmax(xp.asarray([2.0, 9.0, 1.0]))
    Array(1)
    """
    return np.argmax(x, axis, keepdims=keepdims)


@standard
def argmin(x: Any, /, *, axis: Any = None, keepdims: bool = False) -> Any:
    """Return the index of the smallest element.

    Parameters
    ----------
    x : Array or ndarray
        The input array.
    axis : int, optional
        The axis to search along. By default the index refers to the flattened array.
    keepdims : bool, default False
        Whether each reduced axis stays in the result, with length 1.

    Returns
    -------
    Array
        The indices. Among equal elements, the first is chosen.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.argmin(xp.asarray([2.0, 9.0, 1.0]))
    Array(2)
    """
    return np.argmin(x, axis, keepdims=keepdims)


@standard
def count_nonzero(x: Any, /, *, axis: Any = None, keepdims: bool = False) -> Any:
    """Count the elements that are not zero.

    Parameters
    ----------
    x : Array or ndarray
        The input array.
    axis : int or tuple of int, optional
        The axes to reduce. The default is all of them.
    keepdims : bool, default False
        Whether each reduced axis stays in the result, with length 1.

    Returns
    -------
    Array
        The counts.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.count_nonzero(xp.asarray([0.0, 2.0, 3.0]))
    Array(2)
    """
    return np.sum(x != 0, axis, keepdims=keepdims)


@standard
def nonzero(x: Any, /) -> Any:
    """Find the positions of the elements that are not zero.

    Parameters
    ----------
    x : Array or ndarray
        The input array.

    Returns
    -------
    tuple of Array
        One vector of indices for each axis of `x`.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.nonzero(xp.asarray([0.0, 2.0, 3.0]))
    (Array([1, 2]),)
    """
    return np.nonzero(x)


@standard
def searchsorted(x1: Any, x2: Any, /, *, side: Any = "left", sorter: Any = None) -> Any:
    """Find where values would have to be inserted to keep a vector sorted.

    Parameters
    ----------
    x1 : Array or ndarray
        A vector in ascending order, unless `sorter` is given.
    x2 : Array, ndarray or scalar
        The values to insert.
    side : {"left", "right"}, default "left"
        Whether a value goes before or after the elements that equal it.
    sorter : array of int, optional
        The indices that sort `x1`.

    Returns
    -------
    Array
        The indices, with the shape of `x2`.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.searchsorted(xp.asarray([1.0, 2.0, 3.0]), xp.asarray([0.5, 2.5]))
    Array([0, 2])
    """
    return np.searchsorted(x1, x2, side, sorter)


@standard
def where(condition: Any, x1: Any, x2: Any, /) -> Any:
    """Choose each element from `x1` or `x2`, depending on a condition.

    Parameters
    ----------
    condition : array of bool
        Where to choose `x1`.
    x1 : Array, ndarray or scalar
        The values where `condition` is True.
    x2 : Array, ndarray or scalar
        The values where `condition` is False.

    Returns
    -------
    Array
        The chosen elements, with the broadcast shape of the arguments.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> x = xp.asarray([-1.0, 2.0])
    >>> xp.where(x > 0, x, 0.0)
    Array([0., 2.])
    """
    return np.where(condition, x1, x2)


@standard
def argsort(x: Any, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Any:
    """Return the indices that put an array in order.

    Parameters
    ----------
    x : Array or ndarray
        The input array.
    axis : int, default -1
        The axis to sort along.
    descending : bool, default False
        Whether the largest element comes first.
    stable : bool, default True
        Whether equal elements keep their order.

    Returns
    -------
    Array
        The indices, with the shape of `x`.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.argsort(xp.asarray([2.0, 9.0, 1.0]), descending=True)
    Array([1, 0, 2])
    """
    if not descending:
        return np.argsort(x, axis, stable=stable)
    # Reverse before and after sorting, so that equal elements keep their order.
    order = np.argsort(np.flip(x, axis), axis, stable=stable)
    return x.shape[axis] - 1 - np.flip(order, axis)


@standard
def sort(x: Any, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Any:
    """Return a copy of an array with its elements in order.

    Parameters
    ----------
    x : Array or ndarray
        The input array.
    axis : int, default -1
        The axis to sort along.
    descending : bool, default False
        Whether the largest element comes first.
    stable : bool, default True
        Whether equal elements keep their order.

    Returns
    -------
    Array
        The result, with the shape of `x`.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.sort(xp.asarray([2.0, 9.0, 1.0]), descending=True)
    Array([9., 2., 1.])
    """
    if not descending:
        return np.sort(x, axis, stable=stable)
    return np.flip(np.sort(np.flip(x, axis), axis, stable=stable), axis)


@standard
def isin(x1: Any, x2: Any, /, *, invert: bool = False) -> Any:
    """Test which elements of `x1` occur anywhere in `x2`.

    Parameters
    ----------
    x1 : Array, ndarray or scalar
        The values to look for.
    x2 : Array, ndarray or scalar
        The values to look among.
    invert : bool, default False
        Whether to test for absence instead.

    Returns
    -------
    Array
        Booleans, with the shape of `x1`.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.isin(xp.asarray([1, 2, 3]), xp.asarray([3, 1]))
    Array([ True, False,  True])
    """
    return np.isin(x1, x2, invert=invert)


@standard
def unique_all(x: Any, /) -> Any:
    """Find the distinct values, with their positions and counts, as a named tuple.

    Parameters
    ----------
    x : Array or ndarray
        The input array.

    Returns
    -------
    values : Array
        The distinct values, in no guaranteed order.
    indices : Array
        Where each value first occurs in the flattened `x`.
    inverse_indices : Array
        For each element of `x`, its position in `values`.
    counts : Array
        How often each value occurs.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> x = xp.asarray([5.0, 3.0, 5.0])
    >>> found = xp.unique_all(x)
    >>> found.values, found.indices, found.counts
    (Array([3., 5.]), Array([1, 0]), Array([1, 2]))
    """
    return np.unique_all(x)


@standard
def unique_counts(x: Any, /) -> Any:
    """Find the distinct values and count them, as a named tuple.

    Parameters
    ----------
    x : Array or ndarray
        The input array.

    Returns
    -------
    values : Array
        The distinct values, in no guaranteed order.
    counts : Array
        How often each value occurs.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> x = xp.asarray([5.0, 3.0, 5.0])
    >>> values, counts = xp.unique_counts(x)
    >>> values, counts
    (Array([3., 5.]), Array([1, 2]))
    """
    return np.unique_counts(x)


@standard
def unique_inverse(x: Any, /) -> Any:
    """Find the distinct values and the indices that rebuild `x`, as a named tuple.

    Parameters
    ----------
    x : Array or ndarray
        The input array.

    Returns
    -------
    values : Array
        The distinct values, in no guaranteed order.
    inverse_indices : Array
        For each element of `x`, its position in `values`.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> x = xp.asarray([5.0, 3.0, 5.0])
    >>> values, inverse = xp.unique_inverse(x)
    >>> values[inverse]
    Array([5., 3., 5.])
    """
    return np.unique_inverse(x)


@standard
def unique_values(x: Any, /) -> Any:
    """Find the distinct values of an array.

    Parameters
    ----------
    x : Array or ndarray
        The input array.

    Returns
    -------
    Array
        A vector of the values, in no guaranteed order.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> x = xp.asarray([5.0, 3.0, 5.0])
    >>> xp.sort(xp.unique_values(x))
    Array([3., 5.])
    """
    return np.unique_values(x)
