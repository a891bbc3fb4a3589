"""Recognises the counters and caches of installed packages, which a replay need not update."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from npgrad.capture.entered_functions import is_installed_module
from npgrad.capture.object_contents import module_name, parts_of
from npgrad.capture.stamps import Count
from npgrad.compiler.tracing.watch import same
from npgrad.core.values import is_array


def is_namespace_of_a_package(holder: Any) -> bool:
    """Return whether this is a class, or the globals of a module, of an installed package."""
    if isinstance(holder, type):
        return is_installed_module(module_name(holder))
    name = holder.get("__name__") if type(holder) is dict else None
    return isinstance(name, str) and is_installed_module(name) and vars(sys.modules[name]) is holder


def is_same_value(a: Any, b: Any, depth: int = 4) -> bool:
    """Return whether two items are the same, or are equal value objects of an installed package.

    A package may rebuild a hashable object that it keeps, which is not a change.
    """
    if same(a, b):
        return True
    if type(a) is not type(b) or not depth:
        return False
    if type(a) is str:
        return bool(a == b)
    is_container = depth < 4 and isinstance(a, dict | tuple)
    if not is_container:
        is_value = type(a).__hash__ not in (None, object.__hash__) and not is_array(a)
        if not (is_value and is_installed_module(module_name(type(a))) and hash(a) == hash(b)):
            return False
    parts = [list(parts_of(x)) for x in (a, b)]
    return len(parts[0]) == len(parts[1]) and all(
        is_same_value(x, y, depth - 1) for x, y in zip(*parts, strict=True)
    )


class Counters:
    """The ints in packages' classes and modules that have increased during earlier traces."""

    def __init__(self) -> None:
        self._places: dict[tuple[int, Any], Any] = {}

    def __contains__(self, place: tuple[int, Any]) -> bool:
        return place in self._places

    def add(self, holder: Any, name: Any) -> None:
        self._places[id(holder), name] = holder

    @contextmanager
    def marked(self) -> Iterator[None]:
        """Replace each counter by a ``Count`` in a block, so that a trace sees how it is used."""
        self._convert(int, Count)
        try:
            yield
        finally:
            self._convert(Count, int)

    def _convert(self, old: type, new: type) -> None:
        for (_, name), holder in self._places.items():
            value = (vars(holder) if isinstance(holder, type) else holder).get(name)
            if type(value) is old:
                (setattr if isinstance(holder, type) else dict.__setitem__)(
                    holder, name, new(value)
                )
