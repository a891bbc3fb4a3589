"""Long sums of float32 or float16 cotangents, which lose accuracy unless taken in float64.

Similar terms all round the same way, so a million of them in float32 come out 1% off.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from npgrad.core.large_arrays import sum_over

# How many terms may be added one by one, by the dtype's character. In float32 the relative error
# then stays under 1e-4.
MAX_TERMS = {"e": 4, "f": 2048, "F": 2048}


def drifts(dtype: np.dtype[Any], terms: int) -> bool:
    """Return whether a sum of this many terms needs a wider dtype."""
    return terms > MAX_TERMS.get(dtype.char, terms)


def wide(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype in which to add up many terms."""
    return np.promote_types(dtype, np.float64)


def for_sum(g: Any, terms: int) -> Any:
    """Cast ``g`` to a dtype in which this many of its elements can be added up accurately."""
    return g.astype(wide(g.dtype)) if drifts(g.dtype, terms) else g


def wide_sum(g: Any, axes: tuple[int, ...]) -> Any:
    """Return ``g.sum(axes)``, in a wider dtype if there are many terms."""
    terms = math.prod([g.shape[i] for i in axes]) if g.dtype.char in MAX_TERMS else 0
    if type(g) is np.ndarray:
        return sum_over(g, axes, wide(g.dtype) if drifts(g.dtype, terms) else None)
    return for_sum(g, terms).sum(axis=axes)


def is_crowded(dtype: np.dtype[Any], indices: Sequence[Any]) -> bool:
    """Return whether these indices may pick one element so often that its sum needs float64."""
    integers = [index for index in indices if np.result_type(index).kind in "iu"]
    picks = math.prod(np.broadcast_shapes(*map(np.shape, integers)))
    if not drifts(dtype, picks):
        return False
    for index in integers:
        if type(index) is np.ndarray:  # On a GPU, counting would wait for the device.
            # Indices that share a bin can only raise the count.
            most = np.bincount(index.ravel().astype(np.uint16)).max()
            if not drifts(dtype, most * (picks // index.size)):
                return False
    return True
