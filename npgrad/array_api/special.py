"""``scipy.special``, for an ``Array``. SciPy looks here when ``SCIPY_ARRAY_API=1`` is set."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np

from npgrad.array_api._results import call, standard
from npgrad.capture.session import differentiable
from npgrad.core.registry import lookup


def _implementation(name: str) -> Any:
    """What differentiates SciPy's function of this name, or ``None``."""
    from scipy import special

    public = getattr(special, name, None)
    if name not in special.__all__ or not callable(public) or isinstance(public, type):
        return None
    # With SCIPY_ARRAY_API=1 the public function is a wrapper, which would come back here.
    bare = inspect.unwrap(public)
    for func in (bare, public):
        if lookup(func) is not None:
            return lambda *args, **kwargs: call(func, *args, **kwargs)  # noqa: B023
    # A missing ufunc lets SciPy fall back on its own version for the standard, if it has one.
    return None if isinstance(bare, np.ufunc) else differentiable(bare)


def __getattr__(name: str) -> Any:
    implementation = None if name.startswith("_") else _implementation(name)
    if implementation is None:
        raise AttributeError(f"npgrad has no derivative rule for scipy.special.{name}")
    function = globals()[name] = standard(implementation)
    function.__name__ = function.__qualname__ = name
    return function


def __dir__() -> list[str]:
    from scipy import special

    return [name for name in special.__all__ if _implementation(name) is not None]
