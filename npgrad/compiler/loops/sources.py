"""Routes to the objects that exist before a loop, so that each entry can find them again."""

from __future__ import annotations

import builtins
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from types import MemberDescriptorType
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from npgrad.capture.context import context
from npgrad.capture.entered_functions import special_method
from npgrad.capture.loop_hooks import Visit
from npgrad.capture.object_contents import MISSING, attributes_of, cell_value, slots_of
from npgrad.capture.shadow_buffers import owner_of, resolve
from npgrad.core.storage import link_of
from npgrad.core.values import SCALAR_TYPES, Value, raw
from npgrad.memory.indexing import root_of


class Source:
    """A route to an object: it leads to ``STEPS[step](the object of parent, key)``.

    A source without a parent starts from the ``Visit``. Sources are interned, so that they hash by
    identity, since each entry into a loop looks up dozens of them.
    """

    __slots__ = ("__weakref__", "key", "parent", "step")
    step: str
    parent: Source | None
    key: Any

    def __new__(cls, step: str, parent: Source | None = None, key: Any = None) -> Source:
        made = object.__new__(cls)
        made.step, made.parent, made.key = step, parent, key
        return _sources.setdefault((step, parent, id(key) if step == "fixed" else key), made)

    def then(self, step: str, key: Any = None) -> Source:
        return Source(step, self, key)

    @property
    def name(self) -> str:
        """The last variable, attribute or key on the route, for messages."""
        if self.step == "stack":
            return "the sequence that it iterates over"
        if self.step == "getattr" and self.key == "__closure__":
            return "a variable of an enclosing function"
        if self.parent is None or (isinstance(self.key, str) and not self.key.startswith("__")):
            return str(self.key)
        return self.parent.name


_sources: WeakValueDictionary[Hashable, Source] = WeakValueDictionary()


def fixed(obj: Any) -> Source:
    """Return a source that always leads to ``obj``, such as a class that is guarded elsewhere."""
    return Source("fixed", None, obj)


def own_attribute(obj: Any, name: str) -> Any:
    """Return an attribute from the slots or the ``__dict__`` of an instance, or ``MISSING``."""
    if context.trace is not None:
        context.trace.observer.reads_attribute(obj, name)
    slot = special_method(type(obj), name)
    if type(slot) is MemberDescriptorType:
        try:
            return slot.__get__(obj)
        except AttributeError:
            return MISSING
    has_dict = type(obj).__dictoffset__
    return object.__getattribute__(obj, "__dict__").get(name, MISSING) if has_dict else MISSING


def _class_attribute(cls: type, name: str) -> Any:
    if context.trace is not None:
        context.trace.observer.reads_attribute(cls, name)
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), MISSING)


def _scope(function: Any, key: None) -> Any:
    if context.trace is not None:
        context.trace.observer.enters(function)
    return function.__globals__


def _module_scope(module: Any, name: str) -> Any:
    if context.trace is not None:
        context.trace.observer.reads_attribute(module, name)
    return vars(module)


def _field(obj: Any, key: Any) -> Any:
    """Return ``obj[key]``, bypassing a dict subclass so that a defaultdict adds no item."""
    return dict.get(obj, key, MISSING) if isinstance(obj, dict) else obj[key]


def _attributes(objects: list[Any], name: str) -> list[Any]:
    return [own_attribute(obj, name) for obj in objects]


def _fields(objects: list[Any], key: Any) -> list[Any]:
    if objects and isinstance(objects[0], dict):
        return list(map(dict.get, objects, itertools.repeat(key), itertools.repeat(MISSING)))
    return list(map(operator.itemgetter(key), objects))


def _owner(array: Any, key: None) -> Any:
    if isinstance(array, Value):
        return root_of(link_of(array))
    return owner_of(array)[0]


def category(x: Any) -> Any:
    """Return a key that is equal for items of a list which can share compiled code."""
    kind = type(raw(x))
    if kind in SCALAR_TYPES:
        return bool if kind in (bool, np.bool_) else float
    if x is None or x is MISSING or kind is str or callable(x):
        return (x,)
    return kind


def _like(objects: list[Any], wanted: Any) -> list[Any]:
    """Return the objects, with each one outside the ``wanted`` category replaced by one inside."""
    fits = [category(x) == wanted for x in objects]
    filler = objects[fits.index(True)] if any(fits) else None
    return [
        x if is_fit else filler
        for x, is_fit in zip(objects, fits, strict=True)
        if filler is not None
    ]


# ``outside_iterators.py`` and ``records.py`` add further steps.
STEPS: dict[str, Callable[[Any, Any], Any]] = {
    "fixed": lambda visit, obj: obj,
    "variables": lambda visit, key: dict(visit.frame.f_locals),
    "globals": lambda visit, key: visit.frame.f_globals,
    "stack": lambda visit, i: visit.stack[i],
    "is private": lambda visit, key: visit.is_private,
    "cell": lambda visit, name: visit.cells[visit.site.cells.index(name)],
    "consumer": lambda visit, key: context.capture and context.capture.consumers.get(visit.frame),
    "builtin": lambda visit, name: vars(builtins).get(name, MISSING),
    "field": _field,
    "attribute": own_attribute,
    "getattr": getattr,  # For functions, methods and other built-in objects.
    "class": lambda obj, key: type(obj),
    "class attribute": _class_attribute,
    "contents": lambda cell, key: cell_value(cell),
    "scope": _scope,
    "module scope": _module_scope,
    "length": lambda sequence, key: len(sequence),
    "keys": lambda mapping, key: tuple(mapping),
    "positions": lambda keys, key: dict(zip(keys, itertools.count())),
    "attribute names": lambda obj, key: (*attributes_of(obj), *slots_of(type(obj))),
    "owner": _owner,
    # The steps below give lists, from which columns are gathered.
    "items": lambda sequence, key: list(sequence),
    "values": lambda mapping, key: list(mapping.values()),
    "all items": lambda sequences, key: list(itertools.chain.from_iterable(sequences)),
    "fields": _fields,
    "attributes": _attributes,
    "like": _like,
}


class Surroundings(dict[Source, Any]):
    """The objects to which the sources lead at one visit of a loop, looked up on demand.

    They are the objects that the user's code holds, so a shadowed buffer is a plain array here.
    ``operand`` gives its tracked value.
    """

    def __init__(self, visit: Visit) -> None:
        self.visit = visit
        # The contents of the hash tables of ``computed_keys.py``.
        self.chains: dict[Hashable, Any] = {}
        self.text_codes: dict[str, int] = defaultdict(itertools.count().__next__)

    def __missing__(self, source: Source) -> Any:
        holder = self.visit if source.parent is None else self[source.parent]
        found = self[source] = STEPS[source.step](holder, source.key)
        return found

    def codes_of(self, texts: Collection[str]) -> np.ndarray:
        return np.fromiter(map(self.text_codes.__getitem__, texts), np.int64, len(texts))

    def operand(self, source: Source) -> Any:
        return resolve(self[source], depth=0)
