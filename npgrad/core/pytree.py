"""Pytrees: nested tuples, lists, dicts, named tuples, dataclasses and modules, with leaves."""

from __future__ import annotations

import copy
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from npgrad.core.pickle_names import permanent
from npgrad.core.values import SCALAR_TYPES, Duck, wrap

_SEQUENCES = (tuple, list)
_ARRAYS = (np.ndarray, Duck)


class Holder:
    """An object that lists the arrays it holds by itself, as ``nn.Module`` does."""

    def _held(self) -> dict[str, Any]:
        raise NotImplementedError

    def _holding(self, arrays: Sequence[Any]) -> Any:
        """Return a copy of the object that holds these arrays in place of its own."""
        raise NotImplementedError

    def _settings(self) -> list[Any]:
        """Return all else that the object holds.

        Its copies return the very same objects, except that strings need only be equal.
        """
        raise NotImplementedError

    def _take_over(self, clone: Holder) -> None:
        """Take over the attributes that a function has set on a copy from ``_holding``."""
        raise NotImplementedError


@permanent("_Tree")
class Tree(NamedTuple):
    """The structure of a pytree. A leaf is ``None``."""

    container: Any  # The original, for its type and whatever it holds beside its children.
    keys: tuple[Any, ...]
    children: tuple[Tree | None, ...]


def items_of(obj: Any) -> tuple[Iterable[Any], Iterable[Any]] | None:
    """Return the keys and the children of a container, or ``None`` for a leaf."""
    if isinstance(obj, _SEQUENCES):
        return getattr(obj, "_fields", range(len(obj))), obj
    if isinstance(obj, dict):
        return obj.keys(), obj.values()
    if isinstance(obj, Holder):
        arrays = obj._held()
        return arrays.keys(), arrays.values()
    if hasattr(type(obj), "__dataclass_fields__"):
        names = [field.name for field in dataclasses.fields(obj) if hasattr(obj, field.name)]
        return names, [getattr(obj, name) for name in names]
    return None


def flatten(obj: Any, into_holders: bool = True) -> tuple[list[Any], Tree | None]:
    """Return the leaves of a pytree, and its structure."""
    leaves: list[Any] = []
    return leaves, _flatten(obj, leaves, _ARRAYS if into_holders else (*_ARRAYS, Holder))


def _flatten(obj: Any, leaves: list[Any], whole: Any) -> Tree | None:
    items = None if type(obj) in SCALAR_TYPES or isinstance(obj, whole) else items_of(obj)
    if items is None:
        leaves.append(obj)
        return None
    return Tree(obj, tuple(items[0]), tuple([_flatten(x, leaves, whole) for x in items[1]]))


@permanent("_unflatten")  # The function that ``nn.ravel`` returns refers to it.
def unflatten(tree: Tree | None, leaves: Iterable[Any]) -> Any:
    """Return a pytree with this structure and these leaves."""
    return _build(tree, iter(leaves))


def builder(tree: Tree | None) -> Callable[[list[Any]], Any]:
    """Return ``unflatten`` for one structure, with shortcuts for a leaf and for a flat tuple."""
    if tree is None:
        return operator.itemgetter(0)
    if type(tree.container) is tuple and not any(tree.children):
        return tuple
    return functools.partial(unflatten, tree)


def _build(tree: Tree | None, leaves: Iterator[Any]) -> Any:
    if tree is None:
        return next(leaves)
    children = [next(leaves) if child is None else _build(child, leaves) for child in tree.children]
    return refilled(tree, children)


def refilled(tree: Tree, children: list[Any]) -> Any:
    """Return a container like the tree's own, with these children."""
    original = tree.container
    kind = type(original)
    if kind is tuple or kind is list:
        return kind(children)
    if kind is dict:
        return original | dict(zip(tree.keys, children, strict=True))
    if isinstance(original, Holder):
        return original._holding(children)
    if isinstance(original, _SEQUENCES):
        make: Any = getattr(original, "_make", kind)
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
    """Return the attributes that a container has beside its children."""
    attributes = getattr(tree.container, "__dict__", None)
    if not attributes or isinstance(tree.container, Holder):
        return {}
    return {name: value for name, value in attributes.items() if name not in tree.keys}


def containers(tree: Tree | None) -> Iterator[Any]:
    """Yield the containers of a pytree, outermost first."""
    if tree is not None:
        yield tree.container
        for child in tree.children:
            if child is not None:
                yield from containers(child)


def skeleton(tree: Tree | None) -> Tree | None:
    """Return a copy of a structure that does not keep the original's leaves alive."""
    if tree is None:
        return None
    children = tuple(map(skeleton, tree.children))
    blanks: list[Any] = [child and child.container for child in children]
    if isinstance(tree.container, Holder):  # It knows its arrays by their type.
        blanks = [wrap(np.empty(0)) for _ in children]
    return Tree(refilled(tree, blanks), tree.keys, children)


def map_leaves(fn: Callable[[Any], Any], obj: Any) -> Any:
    """Return a pytree of the same structure, with ``fn`` applied to each leaf."""
    leaves, tree = flatten(obj)
    return fn(obj) if tree is None else unflatten(tree, map(fn, leaves))


def _step(tree: Tree, key: Any) -> str:
    indexed = isinstance(tree.container, dict) or isinstance(key, int)
    return f"[{key!r}]" if indexed else f".{key}"


def paths(tree: Tree | None, root: str) -> list[str]:
    """Return, for each leaf, the text of an expression that reaches it from ``root``."""
    if tree is None:
        return [root]
    pairs = zip(tree.keys, tree.children, strict=True)
    return [path for key, child in pairs for path in paths(child, root + _step(tree, key))]


def flatten_like(tree: Tree | None, obj: Any, what: str) -> list[Any]:
    """Return the parts of ``obj`` that stand where ``tree`` has its leaves."""
    if tree is None:
        return [obj]
    items = items_of(obj)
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
