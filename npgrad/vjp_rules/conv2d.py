"""Correlation of images with filters, computed as matrix products on image patches.

Images have axes (batch, row, column, channel), and filters (row, column, channel, filter). The
three bilinear primitives are each other's derivatives.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from npgrad.core.structures import Contraction
from npgrad.dispatch import Op
from npgrad.memory.view_geometry import restrided
from npgrad.vjp_rules.matmul import as_rows

_CHUNK = 1 << 16  # Patches are processed in chunks of this many elements, to stay in the cache.
Pair = tuple[int, ...]


class Geometry(NamedTuple):
    image: Pair
    kernel: Pair
    stride: Pair
    dilation: Pair
    padding: tuple[Pair, ...]  # Before and after, for each axis.

    @property
    def extent(self) -> Pair:
        return tuple((k - 1) * gap + 1 for k, gap in zip(self.kernel, self.dilation, strict=True))

    @property
    def padded(self) -> Pair:
        return tuple(n + sum(sides) for n, sides in zip(self.image, self.padding, strict=True))

    @property
    def result(self) -> Pair:
        axes = zip(self.padded, self.extent, self.stride, strict=True)
        return tuple((n - extent) // step + 1 for n, extent, step in axes)

    @property
    def interior(self) -> tuple[slice, ...]:
        pairs = zip(self.image, self.padding, strict=True)
        return slice(None), *(slice(before, before + n) for n, (before, _) in pairs)

    def spans(self, place: Pair) -> list[slice]:
        """Return the rows and columns of the padded image that one kernel position multiplies."""
        axes = zip(place, self.dilation, self.stride, self.result, strict=True)
        return [slice(i * gap, i * gap + (n - 1) * step + 1, step) for i, gap, step, n in axes]


def _chunks(x: Any, channels: int, geometry: Geometry) -> list[slice]:
    size = math.prod(geometry.result + geometry.kernel) * channels
    count = max(1, _CHUNK // max(size, 1) if type(x) is np.ndarray else len(x))
    return [slice(start, start + count) for start in range(0, len(x), count)]


def _patches(x: Any, geometry: Geometry) -> Iterator[tuple[slice, Any]]:
    """Yield a slice of a few images at a time, and a matrix with one patch in each row."""
    channels = x.shape[-1]
    if geometry.padded != geometry.image:
        padded = np.zeros_like(x, order="C", shape=(len(x), *geometry.padded, channels))
        padded[geometry.interior] = x
        x = padded
    x = x if x.flags.c_contiguous else x.copy()
    image, row, column, channel = (x.itemsize * math.prod(x.shape[i + 1 :]) for i in range(4))
    (down, across), (gap_down, gap_across) = geometry.stride, geometry.dilation
    strides = image, row * down, column * across, row * gap_down, column * gap_across, channel
    windows = restrided(x, (len(x), *geometry.result, *geometry.kernel, channels), strides)
    for chunk in _chunks(x, channels, geometry):
        part = windows[chunk]
        shape = math.prod(part.shape[:3]), math.prod(part.shape[3:])
        if channels * geometry.kernel[1] < geometry.result[1]:  # Copy along the longer runs.
            yield chunk, part.transpose(3, 4, 5, 0, 1, 2).reshape(shape[::-1]).T
        else:
            yield chunk, part.reshape(shape)


def _correlate(x: Any, filters: Any, *, geometry: Geometry) -> Any:
    shape = len(x), *geometry.result, filters.shape[-1]
    result = np.empty_like(x, np.result_type(x, filters), "C", shape=shape)
    matrix = as_rows(filters)
    for chunk, patches in _patches(x, geometry):
        np.matmul(patches, matrix, out=as_rows(result[chunk]))
    return result


def _to_filters(x: Any, g: Any, *, geometry: Geometry) -> Any:
    shape = *geometry.kernel, x.shape[-1], g.shape[-1]
    total = np.zeros_like(x, np.result_type(x, g), "C", shape=shape)
    for chunk, patches in _patches(x, geometry):
        total += (patches.T @ as_rows(g[chunk])).reshape(shape)
    return total


def _to_images(g: Any, filters: Any, *, geometry: Geometry) -> Any:
    axes = zip(geometry.extent, geometry.padding, strict=True)
    rest = tuple((n - 1 - before, n - 1 - after) for n, (before, after) in axes)
    channels, count = filters.shape[2:]
    # Where possible, use a correlation with flipped filters, which avoids scattered additions.
    if geometry.stride == (1, 1) and min(map(min, rest)) >= 0 and count <= 4 * channels:
        back = geometry._replace(image=geometry.result, padding=rest)
        return _correlate(g, filters[::-1, ::-1].swapaxes(2, 3), geometry=back)
    shape = len(g), *geometry.padded, channels
    total = np.zeros_like(g, np.result_type(g, filters), "C", shape=shape)
    for chunk in _chunks(g, channels, geometry):
        rows = as_rows(g[chunk])
        for place in np.ndindex(*geometry.kernel):
            target = total[chunk, *geometry.spans(place)]
            target += (rows @ filters[place].T).reshape(target.shape)
    return total[geometry.interior].copy()


correlate: Op = Op(
    "conv2d",
    _correlate,
    lambda g, filters, geometry: to_images(g, filters, geometry=geometry),
    lambda g, x, geometry: to_filters(x, g, geometry=geometry),
    structure=Contraction(),
)
to_filters: Op = Op(
    "conv2d_to_filters",
    lambda x, y, *, geometry: _to_filters(x, y, geometry=geometry),
    lambda g, y, geometry: to_images(y, g, geometry=geometry),
    lambda g, x, geometry: correlate(x, g, geometry=geometry),
    structure=Contraction(),
    label="conv2d",
)
to_images: Op = Op(
    "conv2d_to_images",
    lambda y, filters, *, geometry: _to_images(y, filters, geometry=geometry),
    lambda g, filters, geometry: correlate(g, filters, geometry=geometry),
    lambda g, y, geometry: to_filters(g, y, geometry=geometry),
    structure=Contraction(),
    label="conv2d",
)
