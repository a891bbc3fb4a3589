"""The statistical and utility functions."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.array_api._results import standard


@standard
def all(x: Any, /, *, axis: Any = None, keepdims: bool = False) -> Any:
    """Test whether every element is nonzero.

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
        Booleans, which are True for an empty axis.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.all(xp.asarray([True, False]))
    Array(False)
    """
    return np.all(x, axis, keepdims=keepdims)


@standard
def any(x: Any, /, *, axis: Any = None, keepdims: bool = False) -> Any:
    """Test whether at least one element is nonzero.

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
        Booleans, which are False for an empty axis.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.any(xp.asarray([True, False]))
    Array(True)
    """
    return np.any(x, axis, keepdims=keepdims)


@standard
def max(x: Any, /, *, axis: Any = None, keepdims: bool = False) -> Any:
    """Return the largest element.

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
        The maxima.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> x = xp.asarray([[1.0, 2.0], [3.0, 4.0]])
    >>> xp.max(x, axis=0)
    Array([3., 4.])
    """
    return np.max(x, axis, keepdims=keepdims)


@standard
def mean(x: Any, /, *, axis: Any = None, keepdims: bool = False) -> Any:
    """Compute the average of the elements.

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
        The means.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> x = xp.asarray([[1.0, 2.0], [3.0, 4.0]])
    >>> xp.mean(x, axis=0)
    Array([2., 3.])
    """
    return np.mean(x, axis, keepdims=keepdims)


@standard
def min(x: Any, /, *, axis: Any = None, keepdims: bool = False) -> Any:
    """Return the smallest element.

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
        The minima.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> x = xp.asarray([[1.0, 2.0], [3.0, 4.0]])
    >>> xp.min(x, axis=0)
    Array([1., 2.])
    """
    return np.min(x, axis, keepdims=keepdims)


@standard
def prod(x: Any, /, *, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Any:
    """Multiply the elements together.

    Parameters
    ----------
    x : Array or ndarray
        The input array.
    axis : int or tuple of int, optional
        The axes to reduce. The default is all of them.
    dtype : dtype, optional
        The data type in which to compute. By default it is that of `x`, except that small integers
        are widened.
    keepdims : bool, default False
        Whether each reduced axis stays in the result, with length 1.

    Returns
    -------
    Array
        The products.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> x = xp.asarray([[1.0, 2.0], [3.0, 4.0]])
    >>> xp.prod(x, axis=0)
    Array([3., 8.])
    """
    return np.prod(x, axis, dtype, keepdims=keepdims)


@standard
def sum(x: Any, /, *, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Any:
    """Add the elements together.

    Parameters
    ----------
    x : Array or ndarray
        The input array.
    axis : int or tuple of int, optional
        The axes to reduce. The default is all of them.
    dtype : dtype, optional
        The data type in which to compute. By default it is that of `x`, except that small integers
        are widened.
    keepdims : bool, default False
        Whether each reduced axis stays in the result, with length 1.

    Returns
    -------
    Array
        The sums.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> x = xp.asarray([[1.0, 2.0], [3.0, 4.0]])
    >>> xp.sum(x, axis=0)
    Array([4., 6.])
    """
    return np.sum(x, axis, dtype, keepdims=keepdims)


@standard
def std(x: Any, /, *, axis: Any = None, correction: float = 0.0, keepdims: bool = False) -> Any:
    """Compute the standard deviation of the elements.

    Parameters
    ----------
    x : Array or ndarray
        The input array.
    axis : int or tuple of int, optional
        The axes to reduce. The default is all of them.
    correction : float, default 0.0
        The divisor is the number of elements minus this. Pass 1 for the sample estimate.
    keepdims : bool, default False
        Whether each reduced axis stays in the result, with length 1.

    Returns
    -------
    Array
        The standard deviations.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> x = xp.asarray([[1.0, 2.0], [3.0, 4.0]])
    >>> xp.std(x, axis=0)
    Array([1., 1.])
    """
    return np.std(x, axis, ddof=correction, keepdims=keepdims)


@standard
def var(x: Any, /, *, axis: Any = None, correction: float = 0.0, keepdims: bool = False) -> Any:
    """Compute the variance of the elements.

    Parameters
    ----------
    x : Array or ndarray
        The input array.
    axis : int or tuple of int, optional
        The axes to reduce. The default is all of them.
    correction : float, default 0.0
        The divisor is the number of elements minus this. Pass 1 for the sample estimate.
    keepdims : bool, default False
        Whether each reduced axis stays in the result, with length 1.

    Returns
    -------
    Array
        The variances.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> x = xp.asarray([[1.0, 2.0], [3.0, 4.0]])
    >>> xp.var(x, axis=0)
    Array([1., 1.])
    """
    return np.var(x, axis, ddof=correction, keepdims=keepdims)


@standard
def cumulative_prod(
    x: Any, /, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
) -> Any:
    """Compute the running products along an axis.

    Parameters
    ----------
    x : Array or ndarray
        The input array.
    axis : int, optional
        The axis to accumulate along. It can be omitted only for a vector.
    dtype : dtype, optional
        The data type in which to compute. By default it is that of `x`, except that small integers
        are widened.
    include_initial : bool, default False
        Whether the result starts with an extra 1.

    Returns
    -------
    Array
        The running products.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.cumulative_prod(xp.asarray([2.0, 3.0, 4.0]), include_initial=True)
    Array([ 1.,  2.,  6., 24.])
    """
    return np.cumulative_prod(x, axis=axis, dtype=dtype, include_initial=include_initial)


@standard
def cumulative_sum(
    x: Any, /, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
) -> Any:
    """Compute the running sums along an axis.

    Parameters
    ----------
    x : Array or ndarray
        The input array.
    axis : int, optional
        The axis to accumulate along. It can be omitted only for a vector.
    dtype : dtype, optional
        The data type in which to compute. By default it is that of `x`, except that small integers
        are widened.
    include_initial : bool, default False
        Whether the result starts with an extra 0.

    Returns
    -------
    Array
        The running sums.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.cumulative_sum(xp.asarray([2.0, 3.0, 4.0]), include_initial=True)
    Array([0., 2., 5., 9.])
    """
    return np.cumulative_sum(x, axis=axis, dtype=dtype, include_initial=include_initial)


@standard
def diff(x: Any, /, *, axis: int = -1, n: int = 1, prepend: Any = None, append: Any = None) -> Any:
    """Subtract each element from the next one along an axis.

    Parameters
    ----------
    x : Array or ndarray
        The input array.
    axis : int, default -1
        The axis along which to subtract.
    n : int, default 1
        How many times to take differences.
    prepend : Array or ndarray, optional
        Values to put before `x` first.
    append : Array or ndarray, optional
        Values to put after `x` first.

    Returns
    -------
    Array
        The differences. Each round of differencing shortens the axis by 1.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.diff(xp.asarray([1.0, 4.0, 9.0]))
    Array([3., 5.])
    """
    ends = {"prepend": prepend, "append": append}
    return np.diff(x, n, axis, **{name: end for name, end in ends.items() if end is not None})
