"""Dense results. The ``*_matrix`` classes give an ``np.matrix``."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse


def dense_result(like: Any, array: Any) -> Any:
    """A dense result of the kind that the class of ``like`` gives."""
    if not isinstance(like, sparse.spmatrix) or not array.ndim:
        return array
    return array.view(np.matrix)
