"""Reading the constants that a sparsity pattern depends on, so that a trace guards them."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.core.escape_guards import observe
from npgrad.core.values import Value, is_differentiated, on_host


def plain(x: Any) -> Any:
    """Return the contents of an index array or a mask."""
    return np.asarray(observe(x, "decided a sparsity pattern"))


def nonzeros(x: Any) -> Any:
    """Return the mask of a constant factor's nonzeros, or ``None`` if it has no known zeros."""
    if is_differentiated(x) or on_host(x).all():
        return None
    return plain(x != 0 if isinstance(x, Value) else on_host(x) != 0)
