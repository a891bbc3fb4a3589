"""Long sums of float32 or float16 cotangents, which drift unless they are taken in float64.

Like terms all round the same way, so a million of them in float32 come out 1% off.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from npgrad.core.large_arrays import sum_over

# By a dtype's character: how many terms it may add one by one. In float32 that costs under 1e-4.
MAX_TERMS = {"e": 4, "f": 2048, "F": 2048}


def drifts(dtype: np.dtype[Any], terms: int) -> bool:
    """Whether a sum of this many terms needs a wider dtype."""
    return terms > MAX_TERMS.get(dtype.char, terms)


def wide(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype in which to add up many terms."""
    return np.promote_types(dtype, np.float64)


def for_sum(g: Any, terms: int) -> Any:
    """``g``, in a dtype in which this many of its elements can be added up."""
    return g.astype(wide(g.dtype)) if drifts(g.dtype, terms) else g


def wide_sum(g: Any, axes: tuple[int, ...]) -> Any:
    """``g.sum(axes)``, in a wider dtype if it would drift."""
    terms = math.prod([g.shape[i] for i in axes]) if g.dtype.char in MAX_TERMS else 0
    if type(g) is np.ndarray:
        return sum_over(g, axes, wide(g.dtype) if drifts(g.dtype, terms) else None)
    return for_sum(g, terms).sum(axis=axes)


def is_crowded(dtype: np.dtype[Any], indices: Sequence[Any]) -> bool:
    """Whether these index arrays may pick one element so often that its sum drifts."""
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
