"""Walks the objects that a module holds, and copies a module with some of its arrays replaced."""

from __future__ import annotations

import copy
import functools
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np

from npgrad.capture.entered_functions import owner_of_module
from npgrad.core.pytree import Holder
from npgrad.core.values import SCALAR_TYPES, Value
from npgrad.core.wrapper import Wrapper

COLLECTIONS = (Holder, dict, list, tuple, deque)
_ATOMS = frozenset({*SCALAR_TYPES, str, bytes, type(None)})


def _is_record(obj: Any) -> bool:
    """Return whether ``obj`` is one of the user's own objects, whose attributes may be layers."""
    module = type(obj).__module__
    own = owner_of_module(module) == "entered" and not module.startswith("npgrad")
    return (own or type(obj) is SimpleNamespace) and type(getattr(obj, "__dict__", None)) is dict


def _cells(f: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is empty.
            yield name, cell.cell_contents


def children(obj: Any) -> dict[Any, Any]:
    """Return the items, attributes or closure variables that an object holds directly."""
    if isinstance(obj, Value | np.ndarray | type):
        return {}
    if isinstance(obj, dict):
        return obj
    if isinstance(obj, list | tuple | deque):
        return dict(enumerate(obj))
    if isinstance(obj, MethodType):
        return {"__self__": obj.__self__}
    if isinstance(obj, FunctionType):
        return {**dict(_cells(obj)), "__defaults__": obj.__defaults__}
    if isinstance(obj, functools.partial):
        return {"func": obj.func, "args": obj.args, "keywords": obj.keywords}
    if isinstance(obj, Wrapper):
        return {"_f": obj._f}
    return vars(obj) if isinstance(obj, Holder) or _is_record(obj) else {}


def walk(obj: Any, through: Any = object) -> Iterator[tuple[str, Any]]:
    """Yield an object and everything inside it, once each, with dotted names.

    Only instances of ``through`` are searched for children.
    """
    seen: dict[int, Any] = {}
    stack = [("", obj)]
    while stack:
        path, obj = stack.pop()
        if id(obj) not in seen:
            seen[id(obj)] = obj
            yield path, obj
            items = children(obj).items() if isinstance(obj, through) else ()
            below = [
                (f"{path}.{k}".removeprefix("."), x) for k, x in items if type(x) not in _ATOMS
            ]
            stack += reversed(below)


def replaced(obj: Any, new: dict[int, Any]) -> Any:
    """Return ``obj`` with the objects whose ids are keys of ``new`` replaced by their values.

    Modules are always copied, and other containers only if something in them changes. ``new`` also
    serves as the memo, so it gains an entry for each object that is visited.
    """
    if type(obj) in _ATOMS or id(obj) in new:
        return new.get(id(obj), obj)
    if isinstance(obj, Holder):
        clone = new[id(obj)] = object.__new__(type(obj))
        vars(clone).update({name: replaced(child, new) for name, child in vars(obj).items()})
        return clone
    new[id(obj)] = obj  # This ends the recursion if the object holds itself.
    old = children(obj)
    items = {key: replaced(child, new) for key, child in old.items()}
    if any(items[key] is not child for key, child in old.items()):
        new[id(obj)] = _rebuilt(obj, items)
    return new[id(obj)]


def _rebuilt(obj: Any, items: dict[Any, Any]) -> Any:
    if isinstance(obj, list | tuple | deque):
        return getattr(obj, "_make", type(obj))(items.values())
    if isinstance(obj, MethodType):
        return MethodType(obj.__func__, items["__self__"])
    if isinstance(obj, functools.partial):
        return functools.partial(items["func"], *items["args"], **items["keywords"])
    if isinstance(obj, FunctionType):
        old, pairs = (
            children(obj),
            zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True),
        )
        cells = [cell if items.get(n) is old.get(n) else CellType(items[n]) for n, cell in pairs]
        f = FunctionType(obj.__code__, obj.__globals__, None, items["__defaults__"], tuple(cells))
        f.__kwdefaults__ = obj.__kwdefaults__
        return f
    clone = copy.copy(obj)
    (clone if isinstance(clone, dict) else vars(clone)).update(items)
    return clone


def settings(module: Holder) -> list[Any]:
    """Return a flat description of everything in a module except its parameters' values.

    It lists the objects that a copy would share with the module, and the paths and types of those
    that would be copied.
    """
    copies: dict[int, Any] = {id(x): object() for x in module._held().values()}
    replaced(module, copies)
    copied = [(path, x) for path, x in walk(module) if copies.get(id(x), x) is not x]
    paths = {id(x): path for path, x in copied}
    found: list[Any] = []
    for path, obj in copied:
        # List a closure itself, since its code and its globals are not among its children.
        found += [path, obj if isinstance(obj, FunctionType | Wrapper) else type(obj)]
        found += [obj.__func__] if isinstance(obj, MethodType) else []
        for key, child in children(obj).items():
            found += [key, paths.get(id(child), child)]
    return found
