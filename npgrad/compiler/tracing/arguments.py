"""Helpers for the arguments of a traced call.

The function gets copies of the containers among its arguments, and may change those copies.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from npgrad.core.pytree import Holder, Tree, containers, flatten, items_of, map_leaves, paths
from npgrad.core.tape import in_transform
from npgrad.core.values import SCALAR_TYPES, is_array, is_differentiated, raw


def flatten_arguments(pytree: Any) -> tuple[list[Any], Tree | None]:
    """Flatten a pytree, with each ``Module`` as a leaf, since modules are watched, not copied."""
    return flatten(pytree, into_holders=False)


def repeats(inputs: Sequence[Any]) -> tuple[tuple[int, int], ...]:
    """Return ``(position, first position)`` for each array that occurs again among the inputs."""
    first: dict[int, int] = {}
    pairs = [(i, first.setdefault(id(x), i)) for i, x in enumerate(inputs) if is_array(raw(x))]
    return tuple(pair for pair in pairs if pair[0] != pair[1])


def is_changed(tree: Tree | None, leaves: list[Any]) -> bool:
    """Return whether the containers of a pytree have changed since it was flattened."""
    now, structure = flatten_arguments(tree and tree.container)
    return paths(structure, "") != paths(tree, "") or not all(map(_is_same, now, leaves))


def _is_same(now: Any, before: Any) -> bool:
    # Capture unwraps what was stored in a container, as by ``state["x"] += 1``.
    return now is before or (is_array(now) and now is raw(before))


def write_back(original: Tree | None, copied: Tree | None, convert: Callable[[Any], Any]) -> None:
    """Fill the containers of a pytree with the converted contents of its copy's containers."""
    pairs = list(zip(containers(original), containers(copied), strict=True))
    originals = {id(clone): container for container, clone in pairs}

    def restore(child: Any) -> Any:
        return originals[id(child)] if id(child) in originals else map_leaves(convert, child)

    for container, clone in pairs:
        if isinstance(clone, list):
            container[:] = map(restore, clone)
        elif isinstance(clone, dict):
            container.clear()
            container.update({key: restore(child) for key, child in clone.items()})
        elif not isinstance(clone, tuple):
            for key, child in zip(*items_of(clone) or (), strict=True):
                object.__setattr__(container, key, restore(child))


def is_input(leaf: Any) -> bool:
    """Return whether a leaf of the arguments is an input. Other leaves are guarded by value."""
    data = raw(leaf)
    if is_array(data):
        is_subclass = isinstance(data, np.ndarray) and type(data) not in (np.ndarray, np.memmap)
        return not is_subclass and data.dtype.kind in "fibcu"
    if type(data) is int:
        return is_differentiated(leaf)
    return isinstance(data, float | complex | np.inexact) and type(data) in SCALAR_TYPES


def is_differentiated_module(leaf: Any) -> bool:
    """Return whether a leaf is the copy of a module that a transform makes on each call."""
    return isinstance(leaf, Holder) and any(map(in_transform, leaf._held().values()))


class OpenedModules:
    """The differentiated modules among some leaves, taken apart into parameters and settings.

    Such a module is a new copy on each call, so it is compared by contents and not by identity.
    """

    def __init__(self, leaves: Sequence[Any]) -> None:
        self.modules: list[Holder] = list(filter(is_differentiated_module, leaves))
        self.parameters = [x for module in self.modules for x in module._held().values()]
        self.settings = [x for module in self.modules for x in module._settings()]

    def __contains__(self, leaf: Any) -> bool:
        return any(leaf is module for module in self.modules)

    def has_changed(self) -> bool:
        """Return whether an attribute of a module has been set since this object was made."""
        now = OpenedModules(self.modules)
        old, new = self.parameters + self.settings, now.parameters + now.settings
        return len(old) != len(new) or not all(map(_is_same_setting, old, new))


def _is_same_setting(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in (str, int) and a == b)
