"""The counters and caches of installed packages, which a replay may leave as they are."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from npgrad.capture.entered_functions import is_installed_module
from npgrad.capture.object_contents import module_name
from npgrad.capture.stamps import Count


def is_namespace_of_a_package(holder: Any) -> bool:
    """Return whether this is a class, or the globals of a module, of an installed package."""
    if isinstance(holder, type):
        return is_installed_module(module_name(holder))
    name = holder.get("__name__") if type(holder) is dict else None
    return isinstance(name, str) and is_installed_module(name) and vars(sys.modules[name]) is holder


class Counters:
    """The ints in such namespaces that earlier traces of a function have seen rise."""

    def __init__(self) -> None:
        self._places: dict[tuple[int, Any], Any] = {}

    def __contains__(self, place: tuple[int, Any]) -> bool:
        return place in self._places

    def add(self, holder: Any, name: Any) -> None:
        self._places[id(holder), name] = holder

    @contextmanager
    def marked(self) -> Iterator[None]:
        """Make each a ``Count`` for a while, so that a trace notices if it depends on one."""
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
