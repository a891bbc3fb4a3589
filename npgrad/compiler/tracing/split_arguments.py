"""Splits duck arrays among the arguments into numbers, which are inputs, and guarded metadata."""

from __future__ import annotations

import itertools
from enum import Enum, auto
from typing import Any

import numpy as np

from npgrad.capture.object_contents import MISSING, attributes_of, slot_value, slots_of
from npgrad.compiler.tracing.arguments import flatten_arguments
from npgrad.core.adapters import adapter_of
from npgrad.core.parts import Parts, split
from npgrad.core.pytree import flatten
from npgrad.core.values import raw


class Splitting(Enum):
    """Which duck arrays are split. The others are constants, and are compared by identity."""

    NONE = auto()
    CHEAP = auto()
    ALL = auto()


def _varying(pytree: Any) -> list[tuple[Any, Any]]:
    pairs = [(x, adapter_of(x)) for x in flatten_arguments(pytree)[0]]
    return [(x, adapter) for x, adapter in pairs if adapter and adapter.varies(x)]


def costly_arguments(pytree: Any) -> list[int]:
    """Return the ids of the arguments that are worth splitting only if they keep being replaced."""
    return [id(x) for x, adapter in _varying(pytree) if adapter.is_costly(x)]


def split_arguments(pytree: Any, splitting: Splitting) -> Any:
    """Return a pytree with ``Parts`` in place of the arguments whose numbers are inputs."""
    if splitting is Splitting.NONE:
        return pytree
    pairs = _varying(pytree)
    chosen = [x for x, adapter in pairs if splitting is Splitting.ALL or not adapter.is_costly(x)]
    # Copies of two aliases would not see each other's new masks or labels.
    if not chosen or any(itertools.starmap(_are_aliases, itertools.combinations(chosen, 2))):
        return pytree
    return split(pytree, lambda x: any(x is other for other in chosen), into_holders=False)


def _are_aliases(a: Any, b: Any) -> bool:
    are_arrays = isinstance(a, np.ndarray) and isinstance(b, np.ndarray)
    return a is b or (are_arrays and np.may_share_memory(np.asarray(a), np.asarray(b)))


def has_changed(parts: Parts, handles: Parts, obj: Any) -> bool:
    """Return whether the object that was built from ``handles`` has new metadata or memory."""
    now = Parts(parts.metadata.adapter, obj)
    if now.metadata != parts.metadata:
        return True
    old, new = (list(map(raw, flatten(x)[0])) for x in (handles, now))
    return len(old) != len(new) or not all(map(_is_same_memory, old, new))


def _is_same_memory(a: Any, b: Any) -> bool:
    are_arrays = type(a) is type(b) is np.ndarray
    return a is b or (are_arrays and a.__array_interface__ == b.__array_interface__)


def copy_state(original: Any, clone: Any) -> None:
    """Give ``original`` the state of another object of its class."""
    for slot in slots_of(type(original)).values():
        if (value := slot_value(slot, clone)) is not MISSING:
            slot.__set__(original, value)
    attributes_of(original).clear()
    attributes_of(original).update(attributes_of(clone))
    if isinstance(original, np.ndarray) and original.shape != clone.shape:
        original.shape = clone.shape
