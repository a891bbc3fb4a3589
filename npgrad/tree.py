"""Nested containers: tuples, lists, dicts, named tuples and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from npgrad.values import is_array, raw

_SEQUENCES = (tuple, list)


class Tree(NamedTuple):
    """The structure of a nest. A leaf is ``None``."""

    container: Any  # The original, for its type and whatever it holds beside its children.
    keys: tuple[Any, ...]
    children: tuple[Tree | None, ...]


def _items(obj: Any) -> tuple[Iterable[Any], Iterable[Any]] | None:
    if isinstance(obj, _SEQUENCES):
        return getattr(obj, "_fields", range(len(obj))), obj
    if isinstance(obj, dict):
        return obj.keys(), obj.values()
    if hasattr(type(obj), "__dataclass_fields__"):
        names = [field.name for field in dataclasses.fields(obj) if hasattr(obj, field.name)]
        return names, [getattr(obj, name) for name in names]
    return None


def flatten(obj: Any) -> tuple[list[Any], Tree | None]:
    """The leaves of a nest, and its structure."""
    leaves: list[Any] = []
    return leaves, _flatten(obj, leaves)


def _flatten(obj: Any, leaves: list[Any]) -> Tree | None:
    items = None if type(obj) is np.ndarray else _items(obj)
    if items is None:
        leaves.append(obj)
        return None
    return Tree(obj, tuple(items[0]), tuple([_flatten(child, leaves) for child in items[1]]))


def unflatten(tree: Tree | None, leaves: Iterable[Any]) -> Any:
    """A nest with this structure and these leaves."""
    return _build(tree, iter(leaves))


def builder(tree: Tree | None) -> Callable[[list[Any]], Any]:
    """``unflatten`` for one structure, quick for a single leaf and for a plain tuple of them."""
    if tree is None:
        return operator.itemgetter(0)
    if type(tree.container) is tuple and not any(tree.children):
        return tuple
    return functools.partial(unflatten, tree)


def _build(tree: Tree | None, leaves: Iterator[Any]) -> Any:
    if tree is None:
        return next(leaves)
    original = tree.container
    children = [_build(child, leaves) for child in tree.children]
    if isinstance(original, _SEQUENCES):
        make: Any = getattr(original, "_make", type(original))
        return make(children)
    # A copy, so that no constructor runs: it might validate, or derive other fields.
    result = copy.copy(original)
    for key, child in zip(tree.keys, children, strict=True):
        if isinstance(result, dict):
            result[key] = child
        else:
            object.__setattr__(result, key, child)
    return result


def extras(tree: Tree) -> dict[str, Any]:
    """The attributes that a container holds beside its children."""
    attributes = getattr(tree.container, "__dict__", {})
    return {name: value for name, value in attributes.items() if name not in tree.keys}


def is_changed(tree: Tree | None, leaves: list[Any]) -> bool:
    """Whether the containers of a nest no longer hold the leaves that they were flattened to."""
    now, structure = flatten(tree and tree.container)
    return paths(structure, "") != paths(tree, "") or not all(map(_is_same, now, leaves))


def _is_same(now: Any, before: Any) -> bool:
    # Capture unwraps what was stored in a container, as by ``state["x"] += 1``.
    return now is before or (is_array(now) and now is raw(before))


def write_back(original: Tree | None, copied: Tree | None, convert: Callable[[Any], Any]) -> None:
    """Make the containers of a nest hold what those of its copy hold now, converted."""
    pairs = list(zip(_containers(original), _containers(copied), strict=True))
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
            for key, child in zip(*_items(twin) or (), strict=True):
                object.__setattr__(container, key, restore(child))


def _containers(tree: Tree | None) -> Iterator[Any]:
    if tree is not None:
        yield tree.container
        for child in tree.children:
            yield from _containers(child)


def skeleton(tree: Tree | None) -> Tree | None:
    """The same structure, no longer keeping the original's leaves alive."""
    if tree is None:
        return None
    emptied = _build(tree, itertools.repeat(None))
    return _flatten(emptied, [])


def map_leaves(fn: Callable[[Any], Any], obj: Any) -> Any:
    """The same nest, with ``fn`` applied to each leaf."""
    leaves, tree = flatten(obj)
    return unflatten(tree, map(fn, leaves))


def _step(tree: Tree, key: Any) -> str:
    indexed = isinstance(tree.container, dict) or isinstance(key, int)
    return f"[{key!r}]" if indexed else f".{key}"


def paths(tree: Tree | None, root: str) -> list[str]:
    """For each leaf, an expression that reaches it."""
    if tree is None:
        return [root]
    pairs = zip(tree.keys, tree.children, strict=True)
    return [path for key, child in pairs for path in paths(child, root + _step(tree, key))]


def flatten_like(tree: Tree | None, obj: Any, what: str) -> list[Any]:
    """The parts of ``obj`` that stand where ``tree`` has its leaves."""
    if tree is None:
        return [obj]
    items = _items(obj)
    if items is None and getattr(obj, "ndim", 0) > 0 and isinstance(tree.container, tuple | list):
        items = range(len(obj)), obj
    parts = {} if items is None else dict(zip(*items, strict=True))
    if isinstance(tree.container, tuple | list) and len(parts) == len(tree.keys):
        parts = dict(zip(tree.keys, parts.values(), strict=True))
    if items is None or parts.keys() != set(tree.keys):
        raise ValueError(
            f"{what} has to be a {type(tree.container).__name__} with the entries "
            f"{list(tree.keys)}, as its value is; got {type(obj).__name__} with {list(parts)}"
        )
    pairs = zip(tree.keys, tree.children, strict=True)
    return [
        x for key, child in pairs for x in flatten_like(child, parts[key], what + _step(tree, key))
    ]
