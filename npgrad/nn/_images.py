"""Convolution and pooling of images with shape ``(batch, channels, height, width)``.

Internally the channels come last, so that a patch is a few long runs of memory. The results are
transposed views of arrays in that layout.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from npgrad.nn._functions import as_floats
from npgrad.vjp_rules.conv2d import Geometry, correlate
from npgrad.vjp_rules.reductions import largest_of

Pair = int | Sequence[int]


def as_pair(value: Any, name: str, least: int = 1) -> tuple[int, ...]:
    pair = tuple(map(operator.index, value if np.iterable(value) else (value, value)))
    if len(pair) != 2 or min(pair) < least:
        raise ValueError(f"{name} has to be one or two integers of at least {least}, not {value!r}")
    return pair


def _channels_last(x: Any) -> Any:
    if x.ndim not in (3, 4):
        raise ValueError(
            f"images need the shape ([batch,] channels, height, width), but x has shape {x.shape}"
        )
    return (x if x.ndim == 4 else x[None]).transpose(0, 2, 3, 1)


def _as_given(result: Any, x: Any) -> Any:
    result = result.transpose(0, 3, 1, 2)
    return result if x.ndim == 4 else result[0]


def _check_fit(x: Any, extent: Sequence[int], padding: Sequence[Sequence[int]]) -> None:
    if any(n + sum(p) < k for n, p, k in zip(x.shape[-2:], padding, extent, strict=True)):
        raise ValueError(
            f"a window of size {tuple(extent)} does not fit in images of size {x.shape[-2:]}"
        )


def conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
) -> Any:
    """Apply a bank of two-dimensional filters to images, as a convolutional layer does.

    As in PyTorch, this is a cross-correlation: the filters are not flipped.

    Parameters
    ----------
    x : array_like
        Images of shape ``(batch, channels, height, width)``, or one image without the batch axis.
    weight : array_like
        The filters, with shape ``(out_channels, channels, filter_height, filter_width)``.
    bias : array_like, optional
        A number to add to each output channel, with shape ``(out_channels,)``.
    stride : int or pair of ints, default 1
        The step between positions of the filter. A pair is for the height and the width.
    padding : int, pair of ints, 'valid' or 'same', default 0
        The number of zeros to add on each side. ``'valid'`` adds none. ``'same'`` keeps the size
        of the images, and needs a stride of 1.
    dilation : int or pair of ints, default 1
        The spacing between the pixels that a filter reads.

    Returns
    -------
    array
        Images with ``out_channels`` channels. For a filter of length ``k``, a side of length ``n``
        becomes ``(n + 2 * padding - dilation * (k - 1) - 1) // stride + 1``.

    See Also
    --------
    Conv2d : A layer that holds its own filters.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> image = np.arange(9.0).reshape(1, 3, 3)
    >>> print(npgrad.nn.conv2d(image, np.ones((1, 1, 2, 2))))
    [[[ 8. 12.]
      [20. 24.]]]
    """
    x, weight = as_floats(x), as_floats(weight)
    images = _channels_last(x)
    if weight.ndim != 4 or weight.shape[1] != images.shape[-1]:
        raise ValueError(
            f"filters of shape {weight.shape} do not fit images of shape {x.shape}. The filters "
            f"need the shape (out_channels, {images.shape[-1]}, height, width)."
        )
    steps, gaps = as_pair(stride, "stride"), as_pair(dilation, "dilation")
    geometry = Geometry(x.shape[-2:], weight.shape[2:], steps, gaps, ())
    extent = geometry.extent
    if not isinstance(padding, str) or padding == "valid":
        sides = tuple(
            (p, p) for p in as_pair(0 if isinstance(padding, str) else padding, "padding", 0)
        )
    elif padding == "same" and steps == (1, 1):
        sides = tuple(((n - 1) // 2, n // 2) for n in extent)
    else:
        raise ValueError(f"padding can be 'valid', or 'same' with a stride of 1; not {padding!r}")
    _check_fit(x, extent, sides)
    geometry = geometry._replace(padding=sides)
    result = _as_given(correlate(images, weight.transpose(2, 3, 1, 0), geometry=geometry), x)
    return result if bias is None else result + as_floats(bias)[:, None, None]


def _shifts(
    x: Any, kernel_size: Pair, stride: Pair | None, padding: Pair, fill: float
) -> list[Any]:
    """Return a view for each position in the window, with that element of every window."""
    images, size = _channels_last(x), as_pair(kernel_size, "kernel_size")
    steps = size if stride is None else as_pair(stride, "stride")
    sides = tuple((p, p) for p in as_pair(padding, "padding", 0))
    _check_fit(x, size, sides)
    if any(2 * p > k for (p, _), k in zip(sides, size, strict=True)):
        raise ValueError(f"a padding of {padding} is more than half of the window, {size}")
    if any(map(any, sides)):
        images = np.pad(images, [(0, 0), *sides, (0, 0)], constant_values=fill)
    geometry = Geometry(x.shape[-2:], size, steps, (1, 1), sides)
    return [images[:, *geometry.spans(place)] for place in np.ndindex(*size)]


def max_pool2d(x: Any, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0) -> Any:
    """Shrink images by taking the largest value in each window.

    If several elements of a window share the largest value, they share its gradient equally.

    Parameters
    ----------
    x : array_like
        Images of shape ``(batch, channels, height, width)``, or one image without the batch axis.
    kernel_size : int or pair of ints
        The height and the width of the window.
    stride : int or pair of ints, optional
        The step between windows. The default is `kernel_size`, so that they do not overlap.
    padding : int or pair of ints, default 0
        The number of ``-inf`` values to add on each side, at most half of the window.

    Returns
    -------
    array
        The pooled images. A side of length ``n`` becomes
        ``(n + 2 * padding - kernel_size) // stride + 1``.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> image = np.arange(16.0).reshape(1, 4, 4)
    >>> print(npgrad.nn.max_pool2d(image, 2))
    [[[ 5.  7.]
      [13. 15.]]]
    """
    x = as_floats(x)
    return _as_given(largest_of(*_shifts(x, kernel_size, stride, padding, -np.inf)), x)


def avg_pool2d(x: Any, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0) -> Any:
    """Shrink images by taking the mean of each window.

    The zeros of the padding count towards the mean.

    Parameters
    ----------
    x : array_like
        Images of shape ``(batch, channels, height, width)``, or one image without the batch axis.
    kernel_size : int or pair of ints
        The height and the width of the window.
    stride : int or pair of ints, optional
        The step between windows. The default is `kernel_size`, so that they do not overlap.
    padding : int or pair of ints, default 0
        The number of zeros to add on each side, at most half of the window.

    Returns
    -------
    array
        The pooled images. A side of length ``n`` becomes
        ``(n + 2 * padding - kernel_size) // stride + 1``.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> image = np.arange(16.0).reshape(1, 4, 4)
    >>> print(npgrad.nn.avg_pool2d(image, 2))
    [[[ 2.5  4.5]
      [10.5 12.5]]]
    """
    x = as_floats(x)
    shifts = _shifts(x, kernel_size, stride, padding, 0)
    return _as_given(sum(shifts[1:], shifts[0]) / len(shifts), x)
