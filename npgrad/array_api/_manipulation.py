"""The functions that select, move and join elements."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.array_api._results import call, standard


@standard
def broadcast_arrays(*arrays: Any) -> Any:
    return np.broadcast_arrays(*arrays)


@standard
def broadcast_to(x: Any, /, shape: Any) -> Any:
    return np.broadcast_to(x, shape)


@standard
def concat(arrays: Any, /, *, axis: int | None = 0) -> Any:
    return np.concatenate(arrays, axis)


@standard
def expand_dims(x: Any, /, axis: int | tuple[int, ...] = 0) -> Any:
    return np.expand_dims(x, axis)


@standard
def flip(x: Any, /, *, axis: Any = None) -> Any:
    return np.flip(x, axis)


@standard
def moveaxis(x: Any, source: Any, destination: Any, /) -> Any:
    return np.moveaxis(x, source, destination)


@standard
def pad(x: Any, /, pad_width: Any, mode: Any = "constant", **kwargs: Any) -> Any:
    """As ``numpy.pad``. It is not in the standard, but xarray looks for it."""
    return call(np.pad, x, pad_width, mode, **kwargs)


@standard
def permute_dims(x: Any, /, axes: Any) -> Any:
    return np.transpose(x, axes)


@standard
def repeat(x: Any, repeats: Any, /, *, axis: Any = None) -> Any:
    return call(np.repeat, x, repeats, axis)


@standard
def reshape(x: Any, /, shape: Any, *, copy: bool | None = None) -> Any:
    return np.reshape(x, shape, copy=copy)


@standard
def roll(x: Any, /, shift: Any, *, axis: Any = None) -> Any:
    return np.roll(x, shift, axis)


@standard
def squeeze(x: Any, /, axis: Any) -> Any:
    return np.squeeze(x, axis)


@standard
def stack(arrays: Any, /, *, axis: int = 0) -> Any:
    return np.stack(arrays, axis)


@standard
def take(x: Any, indices: Any, /, *, axis: Any = None) -> Any:
    return call(np.take, x, indices, axis)


@standard
def take_along_axis(x: Any, indices: Any, /, *, axis: int = -1) -> Any:
    return np.take_along_axis(x, indices, axis)


@standard
def tile(x: Any, repetitions: Any, /) -> Any:
    return np.tile(x, repetitions)


@standard
def unstack(x: Any, /, *, axis: int = 0) -> Any:
    return np.unstack(x, axis=axis)


def broadcast_shapes(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    return np.broadcast_shapes(*shapes)
