"""Replaces the tracked values that a function leaves in objects by plain ones when it ends."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from npgrad.capture.cache_keys import KeyBytes
from npgrad.capture.shadow_buffers import INERT, may_be_tracked
from npgrad.core.adapters import StandIn
from npgrad.core.levels import TraceNode
from npgrad.core.storage import link_of
from npgrad.core.tape import AMBIENT
from npgrad.core.values import Value, is_array
from npgrad.memory.elements import LazyElement, is_read

_MAX_DEPTH = 4
_MAX_SEARCHED = 32


def may_be_left_over(value: Any) -> bool:
    """Return whether a stored value may contain tracked values.

    A long container counts without a search, since a search at each store would be too slow.
    """
    is_long = isinstance(value, (list, dict, deque)) and len(value) > _MAX_SEARCHED
    return is_long or may_be_tracked(value, _MAX_DEPTH)


def _remains_an_array(x: Any) -> bool:
    """Return whether a value has to remain an ``Array`` after the call."""
    on_tape = any(node.level is AMBIENT for node in x._nodes)
    only_traced = all(isinstance(node, TraceNode) and node.in_array for node in x._nodes)
    return on_tape or only_traced or x.device != "cpu"


class Leftovers:
    """The containers and objects into which captured code has put tracked values."""

    def __init__(self) -> None:
        self._containers: dict[int, tuple[Any, int]] = {}
        self._attributes: dict[tuple[int, str], Any] = {}
        self._globals: dict[tuple[int, str], dict[str, Any]] = {}
        self._cells: dict[int, Any] = {}
        self._cleaned: dict[int, Any] = {}  # Many objects may hold the same list.
        self._actions: list[Callable[[], None]] = []

    def on_close(self, action: Callable[[], None]) -> None:
        """Register an action that runs before any other cleanup. After Ctrl-C it may run twice."""
        self._actions.append(action)

    def note_container(self, container: Any, start: int = 0) -> None:
        """Record a container to clean from index ``start`` on, which skips a log's old entries."""
        known = self._containers.get(id(container))
        if known is None or start < known[1]:
            self._containers[id(container)] = container, start

    def note_attribute(self, obj: Any, name: str) -> None:
        self._attributes[id(obj), name] = obj

    def note_names(self, f: Any, names: set[str], nonlocals: set[str]) -> None:
        """Record the globals and the closure cells that ``f`` is about to assign to."""
        self._globals.update({(id(f.__globals__), name): f.__globals__ for name in names})
        cells = zip(f.__code__.co_freevars, f.__closure__ or (), strict=True)
        self._cells.update({id(cell): cell for name, cell in cells if name in nonlocals})

    def note_global(self, scope: dict[str, Any], name: str) -> None:
        self._globals[id(scope), name] = scope

    def note_cell(self, cell: Any) -> None:
        self._cells[id(cell)] = cell

    def make_plain(self) -> None:
        for action in self._actions:
            action()
        if not (self._containers or self._attributes or self._globals or self._cells):
            return
        self._cleaned.clear()
        for (_, name), scope in self._globals.items():
            self._clean(scope, {name} & scope.keys())
        for cell in self._cells.values():
            with suppress(ValueError):  # The cell is empty.
                cell.cell_contents = self._plain(cell.cell_contents)
        for container, start in self._surviving_containers():
            is_dict = isinstance(container, dict)
            self._clean(container, list(container) if is_dict else range(start, len(container)))
        for (_, name), obj in self._attributes.items():
            if name in getattr(obj, "__dict__", ()):
                self._clean(vars(obj), [name])
            elif type(getattr(type(obj), name, None)).__name__ == "member_descriptor":
                if hasattr(obj, name):
                    object.__setattr__(obj, name, self._plain(getattr(obj, name)))

    def _surviving_containers(self) -> list[tuple[Any, int]]:
        """Return the recorded containers that something other than this object still refers to."""
        entries: list[tuple[Any, int]] = [([], 0), *self._containers.values()]
        counts = [sys.getrefcount(entry[0]) for entry in entries]
        return [entry for entry, count in zip(entries, counts, strict=True) if count > counts[0]]

    def _plain(self, obj: Any, depth: int = _MAX_DEPTH) -> Any:
        """Return a value as plain data. Lists and dicts change in place, as they may be shared."""
        if (
            isinstance(obj, LazyElement)
            and not is_read(obj)
            and not _remains_an_array(obj._batch.array)
        ):
            return obj._batch.plain_item(obj._position)
        if isinstance(obj, Value):
            if _remains_an_array(obj):
                return obj
            if is_array(obj._raw):
                link_of(obj).storage.allow_plain_alias()
            return obj._raw
        if type(obj) is KeyBytes:
            obj.was_kept = True
            return obj.plain
        if isinstance(obj, StandIn):
            return obj._with_arrays(self._plain)
        if depth and isinstance(obj, tuple):
            items = [self._plain(item, depth - 1) for item in obj]
            if any(new is not old for new, old in zip(items, obj, strict=True)):
                return getattr(obj, "_make", type(obj))(items)
        elif depth and isinstance(obj, list | deque | dict) and id(obj) not in self._cleaned:
            self._cleaned[id(obj)] = obj
            is_dict = isinstance(obj, dict)
            if not INERT.issuperset(map(type, obj.values() if is_dict else obj)):  # type: ignore[union-attr]
                self._clean(obj, list(obj) if is_dict else range(len(obj)), depth - 1)
        return obj

    def _clean(self, container: Any, keys: Any, depth: int = _MAX_DEPTH) -> None:
        for key in keys:
            old = container[key]
            if (new := self._plain(old, depth)) is not old:
                container[key] = new
