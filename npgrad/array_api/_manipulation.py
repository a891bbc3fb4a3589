"""The functions that select, move and join elements."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.array_api._results import call, standard


@standard
def broadcast_arrays(*arrays: Any) -> Any:
    """Broadcast several arrays to their common shape.

    Parameters
    ----------
    *arrays : Array or ndarray
        The arrays to broadcast.

    Returns
    -------
    tuple of Array
        One array for each argument.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> a, b = xp.broadcast_arrays(xp.ones((2, 1)), xp.ones(3))
    >>> a.shape, b.shape
    ((2, 3), (2, 3))
    """
    return np.broadcast_arrays(*arrays)


@standard
def broadcast_to(x: Any, /, shape: Any) -> Any:
    """Broadcast an array to a given shape.

    Parameters
    ----------
    x : Array or ndarray
        The input array.
    shape : int or tuple of int
        The shape of the result.

    Returns
    -------
    Array
        A read-only view of `x`.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.broadcast_to(xp.asarray([1.0, 2.0]), (2, 2))
    Array([[1., 2.],
           [1., 2.]])
    """
    return np.broadcast_to(x, shape)


@standard
def concat(arrays: Any, /, *, axis: int | None = 0) -> Any:
    """Join arrays end to end along one of their axes.

    Parameters
    ----------
    arrays : list or tuple of arrays
        Arrays whose shapes differ only along `axis`.
    axis : int or None, default 0
        The axis to join along. None flattens the arrays first.

    Returns
    -------
    Array
        The joined array.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.concat([xp.zeros(2), xp.ones(1)])
    Array([0., 0., 1.])
    """
    return np.concatenate(arrays, axis)


@standard
def expand_dims(x: Any, /, axis: int | tuple[int, ...] = 0) -> Any:
    """Insert axes of length 1.

    Parameters
    ----------
    x : Array or ndarray
        The input array.
    axis : int or tuple of int, default 0
        The positions of the new axes in the result.

    Returns
    -------
    Array
        A view of `x`.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.expand_dims(xp.ones(3), axis=1).shape
    (3, 1)
    """
    return np.expand_dims(x, axis)


@standard
def flip(x: Any, /, *, axis: Any = None) -> Any:
    """Reverse an array along some of its axes.

    Parameters
    ----------
    x : Array or ndarray
        The input array.
    axis : int or tuple of int, optional
        The axes to reverse. The default is all of them.

    Returns
    -------
    Array
        A view of `x`.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.flip(xp.arange(3.0))
    Array([2., 1., 0.])
    """
    return np.flip(x, axis)


@standard
def moveaxis(x: Any, source: Any, destination: Any, /) -> Any:
    """Put some axes in new positions, keeping the order of the others.

    Parameters
    ----------
    x : Array or ndarray
        The input array.
    source : int or tuple of int
        The axes to move.
    destination : int or tuple of int
        Their positions in the result.

    Returns
    -------
    Array
        A view of `x`.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.moveaxis(xp.ones((2, 3, 4)), 0, -1).shape
    (3, 4, 2)
    """
    return np.moveaxis(x, source, destination)


@standard
def pad(x: Any, /, pad_width: Any, mode: Any = "constant", **kwargs: Any) -> Any:
    """Add elements around the edges of an array, as `numpy.pad` does.

    This function is not in the standard, but xarray looks for it.

    Parameters
    ----------
    x : Array or ndarray
        The input array.
    pad_width : int or sequence
        How many elements to add: one number, a pair ``(before, after)``, or a pair for each axis.
    mode : str, default "constant"
        How to fill the new elements.
    **kwargs
        The options that `numpy.pad` takes for that mode.

    Returns
    -------
    Array
        The padded array.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.pad(xp.ones(2), (1, 2))
    Array([0., 1., 1., 0., 0.])
    """
    return call(np.pad, x, pad_width, mode, **kwargs)


@standard
def permute_dims(x: Any, /, axes: Any) -> Any:
    """Reorder the axes of an array.

    Parameters
    ----------
    x : Array or ndarray
        The input array.
    axes : tuple of int
        For each axis of the result, the axis of `x` that it comes from.

    Returns
    -------
    Array
        A view of `x`.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.permute_dims(xp.ones((2, 3, 4)), (2, 0, 1)).shape
    (4, 2, 3)
    """
    return np.transpose(x, axes)


@standard
def repeat(x: Any, repeats: Any, /, *, axis: Any = None) -> Any:
    """Repeat each element several times in a row.

    Parameters
    ----------
    x : Array or ndarray
        The input array.
    repeats : int or array of int
        One count for all elements, or a count for each position along `axis`.
    axis : int, optional
        The axis to repeat along. By default `x` is flattened first.

    Returns
    -------
    Array
        The array with the repetitions.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.repeat(xp.asarray([1.0, 2.0]), 2)
    Array([1., 1., 2., 2.])
    """
    return call(np.repeat, x, repeats, axis)


@standard
def reshape(x: Any, /, shape: Any, *, copy: bool | None = None) -> Any:
    """Arrange the elements of an array in another shape, in row-major order.

    Parameters
    ----------
    x : Array or ndarray
        The input array.
    shape : tuple of int
        The shape of the result. One length may be -1, and is then inferred.
    copy : bool, optional
        True always copies, False raises `ValueError` if a copy is needed, and None copies only if
        it has to.

    Returns
    -------
    Array
        A view of `x`, or a copy.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.reshape(xp.arange(4.0), (2, -1))
    Array([[0., 1.],
           [2., 3.]])
    """
    return np.reshape(x, shape, copy=copy)


@standard
def roll(x: Any, /, shift: Any, *, axis: Any = None) -> Any:
    """Shift the elements cyclically, so that those at the end come back at the start.

    Parameters
    ----------
    x : Array or ndarray
        The input array.
    shift : int or tuple of int
        How many places to shift towards higher indices, along each of the axes.
    axis : int or tuple of int, optional
        The axes to shift along. By default the elements are shifted in flattened order.

    Returns
    -------
    Array
        The result, with the shape of `x`.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.roll(xp.arange(4.0), 1)
    Array([3., 0., 1., 2.])
    """
    return np.roll(x, shift, axis)


@standard
def squeeze(x: Any, /, axis: Any) -> Any:
    """Remove axes of length 1.

    Parameters
    ----------
    x : Array or ndarray
        The input array.
    axis : int or tuple of int
        The axes to remove.

    Returns
    -------
    Array
        A view of `x`.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.squeeze(xp.ones((1, 3, 1)), axis=0).shape
    (3, 1)
    """
    return np.squeeze(x, axis)


@standard
def stack(arrays: Any, /, *, axis: int = 0) -> Any:
    """Combine arrays of one shape into an array with one more axis.

    Parameters
    ----------
    arrays : list or tuple of arrays
        The arrays to combine.
    axis : int, default 0
        The position of the new axis in the result.

    Returns
    -------
    Array
        The stacked arrays.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.stack([xp.zeros(2), xp.ones(2)])
    Array([[0., 0.],
           [1., 1.]])
    """
    return np.stack(arrays, axis)


@standard
def take(x: Any, indices: Any, /, *, axis: Any = None) -> Any:
    """Select positions along one axis.

    Parameters
    ----------
    x : Array or ndarray
        The input array.
    indices : array of int
        The positions to select. They may repeat.
    axis : int, optional
        The axis to select along. By default `x` is flattened first.

    Returns
    -------
    Array
        The selected elements.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.take(xp.asarray([10.0, 20.0, 30.0]), xp.asarray([2, 0]))
    Array([30., 10.])
    """
    return call(np.take, x, indices, axis)


@standard
def take_along_axis(x: Any, indices: Any, /, *, axis: int = -1) -> Any:
    """Select positions along one axis, separately for each row or column.

    Parameters
    ----------
    x : Array or ndarray
        The input array.
    indices : array of int
        The positions to select, with as many axes as `x`.
    axis : int, default -1
        The axis to select along.

    Returns
    -------
    Array
        The selected elements.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> x = xp.asarray([[1.0, 2.0], [3.0, 4.0]])
    >>> xp.take_along_axis(x, xp.asarray([[1], [0]]))
    Array([[2.],
           [3.]])
    """
    return np.take_along_axis(x, indices, axis)


@standard
def tile(x: Any, repetitions: Any, /) -> Any:
    """Lay copies of a whole array next to each other.

    Parameters
    ----------
    x : Array or ndarray
        The input array.
    repetitions : tuple of int
        The number of copies along each axis.

    Returns
    -------
    Array
        The tiled array.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.tile(xp.asarray([1.0, 2.0]), (2,))
    Array([1., 2., 1., 2.])
    """
    return np.tile(x, repetitions)


@standard
def unstack(x: Any, /, *, axis: int = 0) -> Any:
    """Split an array into its slices along one axis.

    Parameters
    ----------
    x : Array or ndarray
        The input array.
    axis : int, default 0
        The axis to split.

    Returns
    -------
    tuple of Array
        The slices, each with one axis fewer than `x`.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> x = xp.asarray([[1.0, 2.0], [3.0, 4.0]])
    >>> xp.unstack(x)
    (Array([1., 2.]), Array([3., 4.]))
    """
    return np.unstack(x, axis=axis)


def broadcast_shapes(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape that arrays of the given shapes broadcast to.

    Parameters
    ----------
    *shapes : tuple of int
        The shapes to combine.

    Returns
    -------
    tuple of int
        The common shape.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.broadcast_shapes((2, 1), (3,))
    (2, 3)
    """
    return np.broadcast_shapes(*shapes)
