"""The names of ``scipy.special``, without the wrappers that ``SCIPY_ARRAY_API=1`` gives ufuncs."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np
from scipy import special


def __getattr__(name: str) -> Any:
    if name not in special.__all__:
        raise AttributeError(f"scipy.special has no function {name!r}")
    public = getattr(special, name)
    bare = inspect.unwrap(public)
    found = globals()[name] = bare if isinstance(bare, np.ufunc) else public
    return found
