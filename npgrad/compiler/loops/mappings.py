"""Translates dicts and their views. Each item is a field, unless ``keyed_dicts.py`` stores it."""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable
from enum import Enum
from functools import partial
from typing import Any

from npgrad.compiler.loops import arrays, columns, computed_keys, inputs, keyed_dicts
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
from npgrad.compiler.native.program import Instruction
from npgrad.core.values import SCALAR_TYPES

_KINDS = (dict, defaultdict, OrderedDict, Counter)
VIEWS: tuple[type, ...] = type({}.keys()), type({}.values()), type({}.items())
_KEYS, _VALUES, _ITEMS = VIEWS
_VARIES = "it creates a dict whose keys vary between iterations"


def is_mapping(x: Symbol) -> bool:
    return isinstance(x, Object | Row) and x.kind in _KINDS


def _is_constant(x: Symbol) -> bool:
    if isinstance(x, Tuple):
        return all(map(_is_constant, x.items))
    return isinstance(x, Constant) or (isinstance(x, Number) and x.value is not None)


def key_of(x: Symbol) -> Hashable:
    if isinstance(x, Tuple) and issubclass(x.kind, tuple):
        return tuple(map(key_of, x.items))
    if isinstance(x, Constant) and isinstance(x.value, str | bytes | type | Enum | None):
        return x.value
    if isinstance(x, Number) and x.value is not None:
        return x.value
    raise Unsupported(_VARIES)


def as_symbol(t: Translation, value: Any) -> Symbol:
    """Convert a dict key, or a constant of the bytecode, to a symbol."""
    if type(value) in (tuple, frozenset):
        return Tuple(tuple(as_symbol(t, item) for item in value))
    if type(value) is slice:
        return Tuple(tuple(as_symbol(t, x) for x in (value.start, value.stop, value.step)), slice)
    return t.literal(value) if type(value) in SCALAR_TYPES else Constant(value)


def keys(t: Translation, x: Object | Row) -> list[Hashable]:
    if isinstance(x, Row):
        raise Unsupported("it iterates over a dict that is an item of a long list")
    before: tuple[Hashable, ...] = ()
    if x.source is not None:
        keyed_dicts.fix_keys(t, x.source)
        source = x.source.then("keys")
        before = t.surroundings[source]
        if len(before) > 4 * inputs.MAX_ITEMS:
            raise Unsupported(f"it iterates over {x.source.name}, which is a long dict")
        t.require(source, lambda found: found == before, keyed_dicts.hint_for(t, x.source))
    fields = t.state.heap.get(x, {})
    known = (key for key in dict.fromkeys([*before, *fields]) if key not in (IDENTITY, FACTORY))
    return [key for key in known if fields.get(key) is not UNBOUND]


def _fork_over_keys(
    t: Translation, x: Object | Row, key: Symbol, use: Callable[[Hashable], Result]
) -> list[tuple[Instruction, Callable[[], Result]]]:
    candidates, wanted = keys(t, x), computed_keys.key(t, key)
    if not 0 < len(candidates) <= inputs.MAX_ITEMS:
        raise Unsupported(_VARIES)
    return [
        (
            computed_keys.equal(t, wanted, computed_keys.key(t, as_symbol(t, each))),
            partial(use, each),
        )
        for each in candidates
    ]


def get(t: Translation, x: Object | Row, key: Hashable) -> Result:
    """Return the value for a constant key, or ``UNBOUND`` if the key is missing."""
    if isinstance(x, Row):
        return columns.item(t, x.source.then("fields", key), x.index)
    if source := keyed_dicts.source_of(t, x):
        return keyed_dicts.look_up(t, source, as_symbol(t, key))
    return inputs.field(t, x, key)


def look_up(t: Translation, x: Object | Row, key: Symbol) -> Result:
    """Return the value for a key that may vary, or ``UNBOUND`` if the key is missing."""
    if _is_constant(key):
        return get(t, x, key_of(key))
    computed_keys.key(t, key)  # Reject an unsupported key before restarting the translation.
    if source := keyed_dicts.source_or_retry(t, x, key_varies=True):
        return keyed_dicts.look_up(t, source, key)
    cases = _fork_over_keys(t, x, key, partial(get, t, x))
    return Fork([*cases, (t.b.constant(True), lambda: UNBOUND)])


def subscript(t: Translation, x: Object | Row, key: Symbol) -> Result:
    def or_default(found: Symbol, saved: Any) -> Result:
        this = saved[0]
        if found is not UNBOUND:
            return found
        if this.kind is Counter:
            return t.integer(0)
        factory: Symbol = NONE
        if this.kind is defaultdict and isinstance(this, Object):
            outside = this.source and this.source.then("getattr", "default_factory")
            factory = inputs.load(t, outside) if outside else t.state.heap[this][FACTORY]
        t.guard(getattr(factory, "value", factory) is not None, "a dict has no such key")
        return Then(lambda: t.invoke(factory), stored, saved)

    def stored(made: Symbol, saved: Any) -> Result:
        return Then(lambda: store(t, saved[0], saved[1], made), lambda _, saved: saved[0], [made])

    return Then(lambda: look_up(t, x, key), or_default, [x, key])


def store(t: Translation, x: Object | Row, key: Symbol, value: Symbol) -> Result:
    """Translate ``x[key] = value``."""

    def set_one(constant: Hashable) -> Symbol:
        set_(t, x, constant, value)
        return NONE

    if _is_constant(key):
        return set_one(key_of(key))
    computed_keys.key(t, key)
    if source := keyed_dicts.source_or_retry(t, x, key_varies=True):
        return keyed_dicts.store(t, source, key, value)
    return Fork(_fork_over_keys(t, x, key, set_one))


def set_(t: Translation, x: Object | Row, key: Hashable, value: Symbol) -> None:
    if isinstance(x, Row):
        columns.write(t, x.source.then("fields", key), x.index, value)
        return
    if source := keyed_dicts.source_of(t, x):
        keyed_dicts.store(t, source, as_symbol(t, key), value)
        return
    if x.source is not None:  # New keys are left to Python, which keeps them in order.
        is_there = key in t.surroundings[x.source]
        if ("has key", x.source, key) not in t.loaded:
            t.loaded["has key", x.source, key] = True
            t.require(x.source, lambda found: (key in found) == is_there)
        if not is_there:
            if (
                isinstance(value, Number)
                and type(key) in (str, int)
                and (hint := keyed_dicts.hint_for(t, x.source))
            ):
                t.retry(hint)
            raise Unsupported(f"it adds a key to {x.source.name}")
    t.set(x, key, arrays.stored(value))


def items(t: Translation, x: Symbol) -> dict[Any, Symbol]:
    if not isinstance(x, Object) or not is_mapping(x):
        raise Unsupported("it uses something other than a plain dict as a mapping")
    if (source := keyed_dicts.source_of(t, x)) is None:
        return {key: inputs.field(t, x, key) for key in keys(t, x)}
    value = partial(keyed_dicts.item, t, source, "values")
    found = {key: value(t.b.constant(i)) for i, key in enumerate(keys(t, x))}
    if not all(isinstance(each, Symbol) for each in found.values()):
        raise Unsupported(f"{source.name} holds values of different types")
    return found  # type: ignore[return-value]


def length(t: Translation, x: Object | Row) -> Instruction:
    if source := keyed_dicts.source_or_retry(t, x, key_varies=False):
        return t.b.load(keyed_dicts.counter(t, source))
    return t.b.constant(len(keys(t, x)))


def view(t: Translation, x: Symbol, kind: type = _KEYS) -> Object:
    return t.new(kind, {"mapping": x})


def viewed_dict(t: Translation, view: Object) -> Any:
    if view.source is not None:
        raise Unsupported(
            f"{view.source.name} is the keys(), values() or items() of a dict, taken before the "
            "loop"
        )
    return t.state.heap[view]["mapping"]


def viewed(t: Translation, view: Object) -> tuple[Symbol, ...] | None:
    """Return the current items of a dict view, or ``None`` if the dict is stored as columns."""
    x = viewed_dict(t, view)
    if keyed_dicts.source_or_retry(t, x, key_varies=False):
        return None
    if view.kind is _KEYS:
        return tuple(as_symbol(t, key) for key in keys(t, x))
    if view.kind is _VALUES:
        return tuple(items(t, x).values())
    return tuple(Tuple((as_symbol(t, key), value)) for key, value in items(t, x).items())


def viewed_item(t: Translation, view: Object, index: Instruction) -> Result:
    """Return one item of a view of a dict that ``keyed_dicts.py`` stores."""
    item = partial(keyed_dicts.item, t, viewed_dict(t, view).source)
    if view.kind is not _ITEMS:
        return item("items" if view.kind is _KEYS else "values", index)

    def with_value(key: Symbol, saved: Any) -> Result:
        value = partial(item, "values", saved[0].x)
        return Then(value, lambda found, saved: Tuple((saved[0], found)), [key])

    return Then(lambda: item("items", index), with_value, [t.integer(index)])
