"""The arguments of a traced call. It gets copies of their containers, which it may change."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from npgrad.core.pytree import Holder, Tree, containers, flatten, items_of, map_leaves, paths
from npgrad.core.tape import in_transform
from npgrad.core.values import SCALAR_TYPES, is_array, is_differentiated, raw


def flatten_arguments(nest: Any) -> tuple[list[Any], Tree | None]:
    """A ``Module`` is a leaf here: like any other object, it is watched and not copied."""
    return flatten(nest, into_holders=False)


def repeats(inputs: Sequence[Any]) -> tuple[tuple[int, int], ...]:
    """For each array that is given a second time: its position, and that of the first."""
    first: dict[int, int] = {}
    pairs = [(i, first.setdefault(id(x), i)) for i, x in enumerate(inputs) if is_array(raw(x))]
    return tuple(pair for pair in pairs if pair[0] != pair[1])


def is_changed(tree: Tree | None, leaves: list[Any]) -> bool:
    """Whether the containers of a nest no longer hold the leaves that they were flattened to."""
    now, structure = flatten_arguments(tree and tree.container)
    return paths(structure, "") != paths(tree, "") or not all(map(_is_same, now, leaves))


def _is_same(now: Any, before: Any) -> bool:
    # Capture unwraps what was stored in a container, as by ``state["x"] += 1``.
    return now is before or (is_array(now) and now is raw(before))


def write_back(original: Tree | None, copied: Tree | None, convert: Callable[[Any], Any]) -> None:
    """Make the containers of a nest hold what those of its copy hold now, converted."""
    pairs = list(zip(containers(original), containers(copied), strict=True))
    originals = {id(twin): container for container, twin in pairs}

    def restore(child: Any) -> Any:
        return originals[id(child)] if id(child) in originals else map_leaves(convert, child)

    for container, twin in pairs:
        if isinstance(twin, list):
            container[:] = map(restore, twin)
        elif isinstance(twin, dict):
            container.clear()
            container.update({key: restore(child) for key, child in twin.items()})
        elif not isinstance(twin, tuple):
            for key, child in zip(*items_of(twin) or (), strict=True):
                object.__setattr__(container, key, restore(child))


def is_input(leaf: Any) -> bool:
    """Whether a leaf of the arguments may vary between replays; the rest are guarded."""
    data = raw(leaf)
    if is_array(data):
        is_subclass = isinstance(data, np.ndarray) and type(data) not in (np.ndarray, np.memmap)
        return not is_subclass and data.dtype.kind in "fibcu"
    if type(data) is int:
        return is_differentiated(leaf)
    return isinstance(data, float | complex | np.inexact) and type(data) in SCALAR_TYPES


def is_differentiated_module(leaf: Any) -> bool:
    """Whether this is a copy of a module, which a transform makes anew on each call."""
    return isinstance(leaf, Holder) and any(map(in_transform, leaf._held().values()))


class OpenedModules:
    """The differentiated modules among some leaves, which are known by their contents."""

    def __init__(self, leaves: Sequence[Any]) -> None:
        self.modules: list[Holder] = list(filter(is_differentiated_module, leaves))
        self.parameters = [x for module in self.modules for x in module._held().values()]
        self.settings = [x for module in self.modules for x in module._settings()]

    def __contains__(self, leaf: Any) -> bool:
        return any(leaf is module for module in self.modules)

    def has_changed(self) -> bool:
        """Whether an attribute of one of the modules has been set since."""
        now = OpenedModules(self.modules)
        old, new = self.parameters + self.settings, now.parameters + now.settings
        return len(old) != len(new) or not all(map(_is_same_setting, old, new))


def _is_same_setting(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in (str, int) and a == b)
