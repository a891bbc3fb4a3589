"""Dense results of sparse operations, which are ``np.matrix`` for the ``*_matrix`` classes."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse


def dense_result(like: Any, array: Any) -> Any:
    """Return ``array`` as an ``np.matrix`` if ``like`` is of a ``*_matrix`` class."""
    if not isinstance(like, sparse.spmatrix) or not array.ndim:
        return array
    return array.view(np.matrix)
