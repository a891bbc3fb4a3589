"""Signatures: hashable keys for all that a trace depends on in the arguments of a call."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from npgrad.compiler.ir.graph import Type
from npgrad.compiler.tracing.arguments import OpenedModules, flatten_arguments, is_input
from npgrad.core.parts import Metadata
from npgrad.core.pytree import Tree, extras
from npgrad.core.tape import AMBIENT, node_on
from npgrad.core.values import SCALAR_TYPES, Value, is_array, is_differentiated, raw
from npgrad.device.registry import device_of

ndarray = np.ndarray
_INEXACT = frozenset(kind for kind in SCALAR_TYPES if np.dtype(kind).kind in "fc")
_SETTINGS = SCALAR_TYPES - _INEXACT | {str, bytes, type(None)}


def signature(leaves: Sequence[Any], tree: Tree | None) -> Hashable:
    """Return a key for all that a trace depends on in the arguments, except input values."""
    parts: list[Any] = [_structure(tree)]
    for leaf in leaves:
        data = raw(leaf)
        if not is_input(leaf):
            parts.append(_static(data))
            continue
        kind = type(data), isinstance(leaf, Value), node_on(AMBIENT, leaf) is None
        if is_array(data):
            memory = data.strides, getattr(data.flags, "writeable", True)
            parts.append((kind, data.shape, data.dtype, memory, device_of(data)))
        else:
            parts.append(kind)
    return tuple(parts)


def signature_without_lengths(args: Any, kwargs: Any) -> Hashable:
    """Return the signature of a call without the length of each ndarray's first axis."""
    leaves, tree = flatten_arguments((args, kwargs))
    return signature(
        [x[:0] if type(x) is ndarray and x.ndim and is_input(x) else x for x in leaves], tree
    )


def nested_signature(leaves: Sequence[Any], tree: Tree | None, opened: OpenedModules) -> Hashable:
    """Return the signature of a call inside a transform, which says which inputs are tracked."""
    places = tuple(i for i, leaf in enumerate(leaves) if leaf in opened) if opened.modules else ()
    others = [None if i in places else leaf for i, leaf in enumerate(leaves)] + opened.parameters
    settings = tuple(map(_static, opened.settings))
    return signature(others, tree), places, settings, tuple(map(is_differentiated, others))


def type_signature(leaves: Sequence[Any], tree: Tree | None) -> Hashable:
    """Return a signature that ignores the memory layout of the inputs, and who tracks them."""
    return _structure(tree), *[Type.of(raw(x)) if is_input(x) else _static(raw(x)) for x in leaves]


def _static(data: Any) -> object:
    is_value = type(data) in SCALAR_TYPES or isinstance(data, str | bytes)
    return (type(data), data) if is_value else _Identity(data)


def plain_signature(args: Any, kwargs: dict[str, Any]) -> tuple[Hashable, list[Any]] | None:
    """Return a signature and the inputs of a call, at a tenth of the cost of ``signature``.

    This handles ndarrays, numbers and strings in plain tuples, lists and dicts. For other arguments
    it returns ``None``.
    """
    parts: list[Any] = []
    inputs: list[Any] = []
    if _describe((args, kwargs) if kwargs else args, parts, inputs):
        return (bool(kwargs), *parts), inputs
    return None


def _describe(items: Iterable[Any], parts: list[Any], inputs: list[Any]) -> bool:
    for x in items:
        kind = type(x)
        if kind is ndarray and (dtype := x.dtype).kind in "fibcu":
            parts.append((x.shape, dtype, x.strides, x.flags.writeable))
            inputs.append(x)
        elif kind in _INEXACT:
            parts.append(kind)
            inputs.append(x)
        elif kind is tuple or kind is list or kind is dict:
            parts.append((kind, tuple(x) if kind is dict else len(x)))
            if not _describe(x.values() if kind is dict else x, parts, inputs):
                return False
        elif kind in _SETTINGS:
            parts.append((kind, x))
        else:
            return False
    return True


class _Identity:
    """Compares by ``is``, and keeps the object alive so that its id is not reused."""

    def __init__(self, obj: Any) -> None:
        self.obj = obj

    def __hash__(self) -> int:
        return id(self.obj)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.obj is self.obj


def _structure(tree: Tree | None) -> Hashable:
    if tree is None:
        return None
    kind: Any = type(tree.container)
    attributes = () if kind in (tuple, list, dict) else extras(tree).items()
    others = [(name, x if type(x) is Metadata else _Identity(x)) for name, x in attributes]
    return kind, tree.keys, *map(_structure, tree.children), *others
