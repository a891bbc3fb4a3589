"""Translates the calls that create lists, deques, dicts and iterators, and their methods."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

from npgrad.compiler.loops import (
    arrays,
    indexing,
    inputs,
    iterators,
    mappings,
    operators,
    records,
    scalars,
    sequences,
)
from npgrad.compiler.loops.handlers import Keywords, handles
from npgrad.compiler.loops.translation import Translation
from npgrad.compiler.loops.values import (
    FACTORY,
    NONE,
    UNBOUND,
    Number,
    Object,
    Result,
    Symbol,
    Then,
    Tuple,
    Unsupported,
)


def _rearranged(t: Translation, x: Object, change: Callable[[Any], Any]) -> Symbol | None:
    if (items := sequences.known_items(t, x)) is None:
        return None
    changed = list(items) if x.kind is list else deque(items, sequences.limit_of(t, x))
    try:
        change(changed)
    except IndexError:
        return None
    sequences.replace_items(t, x, list(changed))
    return NONE


def _insert(t: Translation, x: Object, index: Symbol, item: Symbol, /) -> Result | None:
    at = scalars.as_index(t, index).value
    done = None if at is None else _rearranged(t, x, lambda items: items.insert(at, item))
    return done or (t.stand_in("insert", x, index, item) if x.kind is list else None)


def _append_left(t: Translation, x: Object, item: Symbol, /) -> Result:
    done = _rearranged(t, x, lambda items: items.appendleft(item))
    return done or t.stand_in("append_left", x, item)


def _rotate(t: Translation, x: Object, count: Symbol | None = None, /) -> Symbol | None:
    steps = scalars.as_index(t, count).value if count else 1
    return None if steps is None else _rearranged(t, x, lambda items: items.rotate(steps))


def _append(t: Translation, x: Object, item: Symbol, /) -> Result:
    sequences.append(t, x, item)
    return NONE


LIST_METHODS: dict[str, Any] = {
    "append": _append,
    "extend": lambda t, x, items, /: None if x is items else t.stand_in("extend", x, items),
    "pop": lambda t, x, index=None, /: sequences.pop(
        t, x, scalars.as_index(t, index) if index else t.b.constant(-1)
    ),
    "popleft": lambda t, x, /: sequences.pop(t, x, t.b.constant(0)),
    "appendleft": _append_left,
    "reverse": lambda t, x, /: _rearranged(t, x, lambda items: items.reverse()),
    "clear": lambda t, x, /: _rearranged(t, x, lambda items: items.clear()),
    "insert": _insert,
    "rotate": _rotate,
    "copy": lambda t, x, /: _list(t, x) if x.kind is list else None,
}


def _dict_get(t: Translation, x: Any, key: Symbol, default: Symbol = NONE, /) -> Result:
    return Then(
        lambda: mappings.look_up(t, x, key),
        lambda found, saved: saved[0] if found is UNBOUND else found,
        [default],
    )


def _dict_update(t: Translation, x: Any, other: Symbol | None = None, /, **named: Symbol) -> Result:
    if x.kind is Counter:
        raise Unsupported("it calls .update() of a Counter")
    for key, value in ((mappings.items(t, other) if other else {}) | named).items():
        mappings.set_(t, x, key, value)
    return NONE


@handles(dict)
def _dict(t: Translation, other: Symbol | None = None, /, **named: Symbol) -> Result:
    made = t.new(dict, {})
    if other is None or mappings.is_mapping(other):
        _dict_update(t, made, other, **named)
        return made
    return t.stand_in("dict_of", other, t.new(dict, dict(named)))


DICT_METHODS: dict[str, Any] = {
    "get": _dict_get,
    "setdefault": lambda t, x, key, default=NONE, /: t.stand_in("setdefault", x, key, default),
    "update": _dict_update,
    "copy": lambda t, x, /: _dict(t, x) if x.kind is dict else None,
    "keys": lambda t, x, /: mappings.view(t, x),
    "values": lambda t, x, /: mappings.view(t, x, type({}.values())),
    "items": lambda t, x, /: mappings.view(t, x, type({}.items())),
}


@handles(defaultdict)
def _defaultdict(t: Translation, factory: Symbol, /) -> Result:
    return t.new(defaultdict, {FACTORY: factory})


@handles(len)
def _len(t: Translation, x: Symbol, /) -> Result:
    return operators.length(t, x)


@handles(range)
def range_(
    t: Translation, first: Symbol, second: Symbol | None = None, step: Symbol | None = None, /
) -> Result:
    bounds = (
        (first, second, step or t.integer(1)) if second else (t.integer(0), first, t.integer(1))
    )
    return Tuple(tuple(t.integer(indexing.as_integer(t, x)) for x in bounds), range)


@handles(slice)
def _slice(
    t: Translation, first: Symbol, second: Symbol | None = None, step: Symbol = NONE, /
) -> Result:
    return Tuple((first, second, step) if second else (NONE, first, NONE), slice)


@handles(iter)
def _iter(t: Translation, x: Symbol, /) -> Result:
    return operators.iterate(t, x)


@handles(next)
def _next(t: Translation, iterator: Symbol, default: Symbol = UNBOUND, /) -> Result:
    def or_default(x: Symbol, saved: Sequence[Symbol]) -> Result:
        t.guard(
            x is not UNBOUND or saved[0] is not UNBOUND, "it calls next on an exhausted iterator"
        )
        return saved[0] if x is UNBOUND else x

    return Then(lambda: iterators.advance(t, iterator), or_default, [default])


@handles(reversed)
def _reversed(t: Translation, x: Symbol, /) -> Result | None:
    if not sequences.is_sequence(x) or records.is_record(x):
        return None
    return iterators.over(t, arrays.stored(x), backward=True)


def _combine(
    t: Translation, kind: type, more: Keywords, given: Sequence[Symbol], count: int = 0
) -> Result:
    """Build a ``zip``, ``enumerate`` or ``map``. The first ``count`` of ``given`` are iterators."""
    if count == len(given):
        return iterators.combined(t, kind, given, **more)

    def go_on(iterator: Symbol, saved: Sequence[Symbol]) -> Result:
        parts = [*saved[:count], iterator, *saved[count + 1 : len(given)]]
        return _combine(
            t, kind, dict(zip(more, saved[len(given) :], strict=True)), parts, count + 1
        )

    return Then(lambda: operators.iterate(t, given[count]), go_on, [*given, *more.values()])


@handles(zip)
def _zip(t: Translation, *iterables: Symbol, strict: Any = None) -> Result | None:
    if strict is not None and getattr(strict, "value", None) is None:
        return None
    return _combine(t, zip, {"strict": NONE} if strict and strict.value else {}, iterables)


@handles(enumerate)
def _enumerate(t: Translation, iterable: Symbol, start: Symbol | None = None) -> Result:
    return _combine(
        t, enumerate, {"count": t.integer(scalars.as_index(t, start) if start else 0)}, [iterable]
    )


@handles(map)
def _map(t: Translation, function: Symbol, first: Symbol, /, *rest: Symbol) -> Result:
    return _combine(t, map, {"function": function}, [first, *rest])


def _define_combinations(function: Any) -> None:
    @handles(function)
    def combine(t: Translation, *args: Symbol, **keywords: Any) -> Result | None:
        """List the combinations if there are only a few, so that a loop over them is unrolled."""
        given = [x.value if isinstance(x, Number) else sequences.known_items(t, x) for x in args]
        counts = {name: getattr(x, "value", None) for name, x in keywords.items()}
        if None in given or None in counts.values():
            return None
        found = list(itertools.islice(function(*given, **counts), inputs.MAX_ITEMS + 1))
        return (
            iterators.over(t, Tuple(tuple(map(Tuple, found))))
            if len(found) <= inputs.MAX_ITEMS
            else None
        )


for _function in itertools.product, itertools.combinations, itertools.permutations:
    _define_combinations(_function)


@handles(list)
def _list(t: Translation, x: Symbol = Tuple(()), /) -> Result:  # noqa: B008
    items = sequences.known_items(t, x)
    return t.stand_in("list_", x) if items is None else sequences.new_list(t, items)


@handles(tuple)
def _tuple(t: Translation, x: Symbol = Tuple(()), /) -> Result:  # noqa: B008
    return (
        Tuple(tuple(sequences.all_items(t, x)))
        if sequences.is_sequence(x)
        else t.stand_in("tuple_", x)
    )


@handles(deque)
def _deque(t: Translation, iterable: Symbol = Tuple(()), maxlen: Symbol = NONE) -> Result:  # noqa: B008
    made = sequences.new_list(t, [], deque, maxlen)
    return Then(lambda: t.stand_in("extend", made, iterable), lambda _, saved: saved[0], [made])
