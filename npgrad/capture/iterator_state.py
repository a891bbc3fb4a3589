"""Finds what built-in iterators and generators contain, and whether anything else shares it."""

from __future__ import annotations

import gc
import sys
from collections import Counter
from collections.abc import Sequence
from types import FrameType, GeneratorType
from typing import Any

from npgrad.capture.python_loops import ENDLESS


def parts_of(iterator: Any) -> Sequence[Any]:
    """Return the iterators inside a ``zip``, an ``enumerate`` or a ``map``."""
    kind = type(iterator)
    if kind not in (zip, enumerate, map):
        return ()
    given = iterator.__reduce__()[1]
    return list(given if kind is zip else given[:1] if kind is enumerate else given[1:])


def runs_code(iterator: Any) -> bool:
    """Return whether advancing an iterator may call a function."""
    return type(iterator) in (map, GeneratorType) or any(map(runs_code, parts_of(iterator)))


def items_left(iterator: Any) -> int | None:
    """Return how many items an iterator has left, or ``None`` if that is unknown or infinite."""
    kind = type(iterator)
    if parts := parts_of(iterator):
        return min((n for part in parts if (n := items_left(part)) is not None), default=None)
    if kind.__module__ != "builtins" or not hasattr(kind, "__length_hint__"):
        return None
    count = int(iterator.__length_hint__())
    return count if count < ENDLESS >> 20 else None


def iterators_in(generator: GeneratorType[Any, Any, Any]) -> list[Any]:
    """Return the iterators in a generator's variables, then those of its running ``for`` loops.

    The innermost loop comes last. Only the garbage collector can see the iterators of loops.
    """
    return [x for x in gc.get_referents(generator) if hasattr(type(x), "__next__")]


def _snapshot(frame: FrameType | None) -> list[Any]:
    """Return the extra references that reading ``f_locals`` leaves, before Python 3.13."""
    return list(frame.f_locals.values()) if frame and sys.version_info < (3, 13) else []


def _held_by(iterator: Any) -> Sequence[Any]:
    if type(iterator) is not GeneratorType:
        return parts_of(iterator)
    copies = [x for x in _snapshot(iterator.gi_frame) if hasattr(type(x), "__next__")]
    return [*iterators_in(iterator), *copies]


def _inner_references(iterator: Any) -> tuple[dict[int, Any], Counter[int]]:
    found: dict[int, Any] = {}
    counts, todo = Counter[int](), [iterator]
    while todo:
        for part in _held_by(todo.pop()):
            todo += [part] * (id(part) not in found)
            found[id(part)] = part
            counts[id(part)] += 1
    return found, counts


def _other_references(iterator: Any) -> list[int]:
    found, counts = _inner_references(iterator)
    return [sys.getrefcount(found[key]) - counts[key] for key in found]


[_REFERENCES_WHILE_COUNTING] = _other_references(zip(iter(()), strict=False))


def has_private_parts(iterator: Any) -> bool:
    """Return whether the iterators inside this one can be reached in no other way."""
    if type(iterator) not in (zip, enumerate, map, GeneratorType):
        return True
    return all(n <= _REFERENCES_WHILE_COUNTING for n in _other_references(iterator))
