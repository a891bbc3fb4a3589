"""Refuses an ndarray subclass where its class cannot be kept, instead of ignoring the class."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from npgrad.core.context import context
from npgrad.core.escape_guards import remember
from npgrad.errors import NonDifferentiableError, describe_site, user_site

# A subclass may replace these and still compute exactly as an ndarray does.
_WITHOUT_EFFECT = frozenset({
    "__new__", "__init__", "__init_subclass__", "__class_getitem__", "__array_finalize__",
    "__array_priority__", "__doc__", "__module__", "__hash__", "__repr__", "__str__", "__format__",
    "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__copy__", "__deepcopy__",
    "__dir__", "__setattr__", "__delattr__",
})  # fmt: skip
_BEHAVIOUR = frozenset(dir(np.ndarray)) - _WITHOUT_EFFECT | {"__getattr__"}
_AS_NDARRAY = {np.ndarray, np.memmap, np.recarray, object}


class UnknownArrayType(NonDifferentiableError):
    """An array type with arithmetic of its own has met an ``Array`` where capture cannot see it."""


@lru_cache(maxsize=256)
def _replaces_behaviour(kind: type) -> bool:
    return any(_BEHAVIOUR & vars(base).keys() for base in kind.__mro__ if base not in _AS_NDARRAY)


def is_unknown_array(obj: Any) -> bool:
    """Return whether this is an ndarray subclass with its own methods, such as a masked array."""
    kind: Any = type(obj)
    return kind is not np.ndarray and isinstance(obj, np.ndarray) and _replaces_behaviour(kind)


def unknown_array_error(obj: Any, what: str = "met an npgrad array") -> Exception:
    """Say why an array type is refused here, and what to write in its place."""
    if isinstance(obj, np.ma.MaskedArray):
        plain = "m.filled(0) and m.mask"
    else:
        plain = "plain numbers in one unit" if hasattr(obj, "unit") else "np.asarray(m)"
    remedy = "Write" if context.capture else "Wrap the function in npgrad.differentiable, or write"
    return remember(
        UnknownArrayType(
            f"at {describe_site(user_site())}, a {type(obj).__name__} {what}, and its special "
            f"arithmetic would be ignored. {remedy} the computation with {plain}."
        )
    )
