"""Other libraries' array types. One that computes in its own way is refused, never stripped."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from npgrad.core.context import context
from npgrad.errors import NonDifferentiableError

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
    """An array type with arithmetic of its own has met an ``Array``."""


@lru_cache(maxsize=256)
def _replaces_behaviour(kind: type) -> bool:
    return any(_BEHAVIOUR & vars(base).keys() for base in kind.__mro__ if base not in _AS_NDARRAY)


def is_unknown_array(obj: Any) -> bool:
    """Whether this is an ndarray subclass, such as a masked array, that has its own methods."""
    kind: Any = type(obj)
    return kind is not np.ndarray and isinstance(obj, np.ndarray) and _replaces_behaviour(kind)


def why_unknown(obj: Any) -> str:
    """Why an array type is refused, and what to write in its place."""
    if isinstance(obj, np.ma.MaskedArray):
        plain = "m.filled(0) and m.mask"
    else:
        plain = "plain numbers in one unit" if hasattr(obj, "unit") else "np.asarray(m)"
    return (
        f"a {type(obj).__name__} met an npgrad array, and its special arithmetic would be "
        f"ignored. Write the computation with {plain}"
    )


def note_stripped(array: Any) -> None:
    """A subclass is about to be taken as an ndarray, so results will lack its attributes."""
    if context.capture is not None:
        kind = type(array)
        if kind not in context.capture.stripped:
            context.capture.stripped[kind] = set(dir(array)) - set(dir(np.ndarray))


def stripped_class(*, attribute: str = "", among: Any = ()) -> type | None:
    """A subclass that results have lost in this call, if it has the attribute or is ``among``."""
    stripped = context.capture.stripped if context.capture is not None else {}
    for kind, names in stripped.items():
        if attribute in names and not attribute.startswith("__"):
            return kind
        if among and issubclass(kind, among) and not issubclass(np.ndarray, among):
            return kind
    return None
