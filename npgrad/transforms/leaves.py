"""The leaves of arguments and results, as the columns and rows of a Jacobian."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from npgrad.autodiff.cotangents import dtype_of
from npgrad.core.values import raw
from npgrad.transforms.linearize import is_numeric


def is_complex(x: Any) -> bool:
    return is_numeric(x) and dtype_of(x).kind == "c"


def size_of(x: Any) -> int:
    """Return how many rows or columns a leaf has in a Jacobian."""
    return math.prod(np.shape(raw(x))) if is_numeric(x) else 0


def parts_of(stack: Any, leaves: Sequence[Any]) -> list[Any]:
    """Cut an array along its first axis into one part for each leaf. An empty part is ``None``."""
    bounds = pairwise(accumulate(map(size_of, leaves), initial=0))
    return [None if stack is None or start == end else stack[start:end] for start, end in bounds]


def split(flat: Any, leaves: Sequence[Any]) -> list[Any]:
    """Cut a vector into parts with the shapes of the leaves. An empty part is ``None``."""
    pairs = zip(parts_of(flat, leaves), leaves, strict=True)
    return [part if part is None else part.reshape(np.shape(raw(x))) for part, x in pairs]
