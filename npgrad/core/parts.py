"""Splits the other array types in a pytree into numbers and metadata, and joins them again."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from npgrad.core.adapters import Adapter, adapter_of
from npgrad.core.pytree import Tree, flatten, refilled, unflatten
from npgrad.core.values import Duck


class Metadata:
    """All of an object but its numbers, such as its unit. Its adapter decides what is equal."""

    def __init__(self, adapter: Adapter, rest: Any) -> None:
        self.adapter, self.rest = adapter, rest

    def __hash__(self) -> int:
        return id(self.adapter)

    def __eq__(self, other: object) -> bool:
        is_alike = isinstance(other, Metadata) and other.adapter is self.adapter
        return is_alike and self.adapter.is_same(self.rest, other.rest)  # type: ignore[attr-defined]

    def join(self, numbers: Any) -> Any:
        return self.adapter.join(numbers, self.rest)

    def join_gradient(self, numbers: Any, loss: Metadata | None = None) -> Any:
        is_alike = loss is not None and loss.adapter is self.adapter
        return self.adapter.join_gradient(
            numbers, self.rest, loss.rest if loss and is_alike else None
        )


@dataclass(init=False, eq=False)
class Parts:
    """An object that has been split. In a pytree, it is a container of its numbers alone."""

    numbers: Any

    def __init__(self, adapter: Adapter, obj: Any) -> None:
        self.numbers, rest = adapter.split(obj)
        self.metadata = Metadata(adapter, rest)


def split(
    pytree: Any, wanted: Callable[[Any], bool] | None = None, into_holders: bool = True
) -> Any:
    """Return a pytree with ``Parts`` in place of the ``wanted`` leaves that have an adapter."""
    if isinstance(pytree, Duck):
        return pytree
    leaves, tree = flatten(pytree, into_holders)
    adapters = [adapter_of(leaf) for leaf in leaves]
    if not any(adapters):
        return pytree
    parts = [
        Parts(adapter, leaf) if adapter and (wanted is None or wanted(leaf)) else leaf
        for adapter, leaf in zip(adapters, leaves, strict=True)
    ]
    return unflatten(tree, parts) if any(type(x) is Parts for x in parts) else pytree


def holds_parts(tree: Tree | None) -> bool:
    if tree is None:
        return False
    return type(tree.container) is Parts or any(map(holds_parts, tree.children))


def joined(pytree: Any, join: Callable[[Metadata, Any], Any] = Metadata.join) -> Any:
    """Return a pytree with objects in place of its ``Parts``. Containers without any are kept."""
    if isinstance(pytree, Duck):
        return pytree
    leaves, tree = flatten(pytree, into_holders=False)
    return _joined(tree, iter(leaves), join) if holds_parts(tree) else pytree


def _joined(tree: Tree | None, leaves: Any, join: Callable[[Metadata, Any], Any]) -> Any:
    if tree is None:
        return next(leaves)
    children = [_joined(child, leaves, join) for child in tree.children]
    if type(tree.container) is Parts:
        return join(tree.container.metadata, *children)
    return refilled(tree, children) if holds_parts(tree) else tree.container


def unflatten_and_join(tree: Tree | None, leaves: Iterable[Any]) -> Any:
    return joined(unflatten(tree, leaves))


def numbers_of(pytree: Any) -> Any:
    """Return a pytree with only the numbers of each object that has an adapter."""
    return joined(split(pytree), lambda metadata, numbers: numbers)
