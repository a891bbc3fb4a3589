"""Dicts whose keys are constants."""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable
from enum import Enum
from functools import partial
from typing import Any

from npgrad.compiler.loops import arrays, columns, inputs, scalars
from npgrad.compiler.loops.translation import Translation
from npgrad.compiler.loops.values import (
    FACTORY,
    IDENTITY,
    NONE,
    UNBOUND,
    Constant,
    Fork,
    Number,
    Object,
    Result,
    Row,
    Symbol,
    Then,
    Tuple,
    Unsupported,
)
from npgrad.core.values import SCALAR_TYPES

_KINDS = (dict, defaultdict, OrderedDict, Counter)
VIEWS: tuple[type, ...] = type({}.keys()), type({}.values()), type({}.items())
_KEYS, _VALUES, _ITEMS = VIEWS
_VARIES = "the key of a dict varies"


def is_mapping(x: Symbol) -> bool:
    return isinstance(x, Object | Row) and x.kind in _KINDS


def key_of(x: Symbol) -> Hashable:
    if isinstance(x, Tuple) and issubclass(x.kind, tuple):
        return tuple(map(key_of, x.items))
    if isinstance(x, Constant) and isinstance(x.value, str | bytes | type | Enum | None):
        return x.value
    if isinstance(x, Number) and x.value is not None:
        return x.value
    raise Unsupported(_VARIES)


def as_symbol(t: Translation, value: Any) -> Symbol:
    """A key, or a constant of the code."""
    if type(value) in (tuple, frozenset):
        return Tuple(tuple(as_symbol(t, item) for item in value))
    if type(value) is slice:
        return Tuple(tuple(as_symbol(t, x) for x in (value.start, value.stop, value.step)), slice)
    return t.literal(value) if type(value) in SCALAR_TYPES else Constant(value)


def keys(t: Translation, x: Object | Row) -> list[Hashable]:
    if isinstance(x, Row):
        raise Unsupported("it goes through a dict that is an item of a long list")
    before: tuple[Hashable, ...] = ()
    if x.source is not None:
        source = x.source.then("keys")
        before = t.surroundings[source]
        if len(before) > 4 * inputs.MAX_ITEMS:
            raise Unsupported(f"it goes through {x.source.name}, which is a long dict")
        t.require(source, lambda found: found == before)
    fields = t.state.heap.get(x, {})
    known = (key for key in dict.fromkeys([*before, *fields]) if key not in (IDENTITY, FACTORY))
    return [key for key in known if fields.get(key) is not UNBOUND]


def for_key(
    t: Translation, x: Object | Row, key: Symbol, use: Callable[[Hashable], Result]
) -> Result:
    """``use`` the key. For an int that varies, the path forks over those that the dict has."""
    if not isinstance(key, Number) or key.value is not None:
        return use(key_of(key))
    whole = [each for each in keys(t, x) if type(each) is int]
    if not 0 < len(whole) <= inputs.MAX_ITEMS:
        raise Unsupported(_VARIES)
    index = scalars.as_index(t, key)
    return Fork([(t.b.op("eq", index, each), partial(use, each)) for each in whole])


def get(t: Translation, x: Object | Row, key: Hashable) -> Result:
    """``UNBOUND`` if there is no such item."""
    if isinstance(x, Row):
        return columns.item(t, x.source.then("fields", key), x.index)
    return inputs.field(t, x, key)


def subscript(t: Translation, x: Object | Row, key: Hashable) -> Result:
    def or_default(found: Symbol, held: Any) -> Result:
        [this] = held
        if found is not UNBOUND:
            return found
        if this.kind is Counter:
            return t.integer(0)
        factory: Symbol = NONE
        if this.kind is defaultdict and isinstance(this, Object):
            factory = (
                inputs.load(t, this.source.then("getattr", "default_factory"))
                if this.source
                else t.state.heap[this][FACTORY]
            )
        t.guard(getattr(factory, "value", factory) is not None, "a dict has no such key")
        return Then(lambda: t.invoke(factory), stored, held)

    def stored(made: Symbol, held: Any) -> Result:
        set_(t, held[0], key, made)
        return made

    return Then(lambda: get(t, x, key), or_default, [x])


def set_(t: Translation, x: Object | Row, key: Hashable, value: Symbol) -> None:
    if isinstance(x, Row):
        columns.write(t, x.source.then("fields", key), x.index, value)
        return
    if x.source is not None:  # Python adds the keys, which keeps them in order.
        is_there = key in t.surroundings[x.source]
        if ("has key", x.source, key) not in t.loaded:
            t.loaded["has key", x.source, key] = True
            t.require(x.source, lambda found: (key in found) == is_there)
        if not is_there:
            raise Unsupported(f"it adds a key to {x.source.name}")
    t.set(x, key, arrays.stored(value))


def items(t: Translation, x: Symbol) -> dict[Any, Symbol]:
    if not isinstance(x, Object) or not is_mapping(x):
        raise Unsupported("it takes the items of something other than a dict")
    return {key: inputs.field(t, x, key) for key in keys(t, x)}


def viewed(t: Translation, view: Object) -> tuple[Symbol, ...]:
    """What ``keys()``, ``values()`` or ``items()`` shows now, since a view follows its dict."""
    if view.source is not None:
        raise Unsupported(f"{view.source.name} is a view of a dict")
    x = t.state.heap[view]["mapping"]
    if view.kind is _KEYS:
        return tuple(as_symbol(t, key) for key in keys(t, x))
    if view.kind is _VALUES:
        return tuple(items(t, x).values())
    return tuple(Tuple((as_symbol(t, key), value)) for key, value in items(t, x).items())
