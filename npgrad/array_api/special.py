"""The functions of `scipy.special`, for `npgrad.Array` arguments and results.

This module is not part of the array API standard. SciPy looks here when ``SCIPY_ARRAY_API=1`` is
set. Each function is created on first use, and ``dir`` lists those of the installed SciPy. A ufunc
that has no derivative rule is missing.
"""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np

from npgrad.array_api import _special_docs
from npgrad.array_api._results import call, standard
from npgrad.capture.session import differentiable
from npgrad.core.registry import lookup


def _implementation(name: str) -> Any:
    """Return a differentiable version of SciPy's function of this name, or ``None``."""
    from scipy import special

    public = getattr(special, name, None)
    if name not in special.__all__ or not callable(public) or isinstance(public, type):
        return None
    # With SCIPY_ARRAY_API=1 the public function is a wrapper, which would call this module.
    bare = inspect.unwrap(public)
    registered = next((func for func in (bare, public) if lookup(func) is not None), None)
    if registered is not None:

        def by_rule(*args: Any, **kwargs: Any) -> Any:
            return call(registered, *args, **kwargs)

        return by_rule
    # If a ufunc is missing here, SciPy falls back on its own array API version, if it has one.
    return None if isinstance(bare, np.ufunc) else differentiable(bare)


def __getattr__(name: str) -> Any:
    implementation = None if name.startswith("_") else _implementation(name)
    if implementation is None:
        raise AttributeError(f"npgrad has no derivative rule for scipy.special.{name}")
    from scipy import special

    original = inspect.unwrap(getattr(special, name))
    function: Any = standard(implementation)
    function.__name__ = function.__qualname__ = name
    function.__doc__ = _special_docs.docstring(name, original)
    function.__signature__ = _special_docs.signature(original)
    globals()[name] = function
    return function


def __dir__() -> list[str]:
    from scipy import special

    return [name for name in special.__all__ if _implementation(name) is not None]
