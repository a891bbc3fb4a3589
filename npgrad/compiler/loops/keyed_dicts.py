"""Outside dicts that are long or have computed keys. Their values are stored as a column."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial

from npgrad.compiler.loops import columns, computed_keys, inputs
from npgrad.compiler.loops.columns import Numbers
from npgrad.compiler.loops.computed_keys import grows
from npgrad.compiler.loops.sources import Source, category
from npgrad.compiler.loops.translation import Translation
from npgrad.compiler.loops.values import (
    NONE,
    UNBOUND,
    Constant,
    Fork,
    Number,
    Object,
    Result,
    Symbol,
    Unsupported,
)
from npgrad.compiler.native.program import INT64, Buffer, Instruction

# With up to this many objects as values the path forks on the key, which supports more operations
# than a column does.
_MAX_FORKED = 4


def source_of(t: Translation, x: Symbol) -> Source | None:
    """Return the source of a dict that this module stores, or ``None`` for anything else."""
    source = x.source if isinstance(x, Object) else None
    return source if ("has computed keys", source) in t.hints else None


def source_or_retry(t: Translation, x: Symbol, key_varies: bool) -> Source | None:
    """Return ``source_of(x)``, but first restart the translation if this module should store ``x``.

    It should if the dict is long, or if the key varies and the values are alike.
    """
    if isinstance(x, Object) and x.source is not None and source_of(t, x) is None:
        values = t.surroundings[x.source].values()
        is_long = len(values) > (1 if key_varies else 4) * inputs.MAX_ITEMS
        sorts = set(map(category, values))
        are_alike = sorts <= {float} or (len(sorts) == 1 and len(values) > _MAX_FORKED)
        if is_long or (key_varies and are_alike):
            t.retry(("has computed keys", x.source))
    return source_of(t, x)


def hint_for(t: Translation, source: Source) -> Hashable:
    """Return the hint to use if the keys change, or ``None`` unless the values are numbers."""
    has_numbers = set(map(category, t.surroundings[source].values())) <= {float}
    return ("has computed keys", source) if has_numbers else None


def fix_keys(t: Translation, source: Source) -> None:
    """Leave the adding of keys to Python, because the loop iterates over the keys."""
    if grows(t, source):
        del t.hints["gains keys", source]
        t.retry(("keys are read", source))


def counter(t: Translation, source: Source) -> Buffer:
    if ("count", source) not in t.loaded:
        t.loaded["count", source] = t.input(INT64, 1, lambda s: len(s[source]), grows(t, source))
    return t.loaded["count", source]


def growing_values(t: Translation, source: Source) -> Numbers:
    return columns.numbers(t, source.then("values"), t.hints["gains keys", source])


def _position(t: Translation, source: Source, key: Symbol) -> Instruction:
    is_constant = isinstance(key, Constant) or getattr(key, "value", None) is not None
    if is_constant and not grows(t, source):
        return computed_keys.position_of_constant(t, source, key.value)  # type: ignore[union-attr]
    return computed_keys.position(t, source, key)


def look_up(t: Translation, source: Source, key: Symbol) -> Result:
    """Return the value for a key, or ``UNBOUND`` if the key is missing."""
    at = _position(t, source, key)
    value = partial(columns.item, t, source.then("values"), at)
    found = (lambda: growing_values(t, source).read(t, at)) if grows(t, source) else value
    return Fork([(t.b.op("le", 0, at), found), (t.b.constant(True), lambda: UNBOUND)])


def store(t: Translation, source: Source, key: Symbol, value: Symbol) -> Symbol:
    """Set the value for a key. Unless the dict is empty, assume at first that the key exists."""
    b, hint, is_new = t.b, ("gains keys", source), ("it adds keys", source)
    may_add = isinstance(value, Number) and ("keys are read", source) not in t.hints
    if not grows(t, source) and not (may_add and (is_new in t.hints or not t.surroundings[source])):
        at = _position(t, source, key)
        t.guard(b.op("le", 0, at), f"it adds a key to {source.name}", is_new if may_add else None)
        columns.write(t, source.then("values"), at, value)
        return NONE
    if not isinstance(value, Number):
        raise Unsupported(f"it adds something other than a number to {source.name}")
    if not value.kinds <= t.hints.get(hint, frozenset()):
        t.retry(hint, inputs.carried_kinds(value.kinds | t.hints.get(hint, frozenset())))
    wanted, column, count = computed_keys.key(t, key), growing_values(t, source), counter(t, source)
    table = t.interface.grown_dicts[source] = computed_keys.table_of(t, source, wanted.form)
    table.expect(wanted)
    found, end = table.find(t, wanted), b.load(count)
    with b.when(b.op("lt", found, 0)):
        table.add(t, wanted, end)
        for buffer in filter(None, column[:2]):
            b.reserve(buffer, b.op("add", end, 1))
        b.store(count, 0, b.op("add", end, 1))
    b.writes += 1
    column.write(t, b.op("select", b.op("lt", found, 0), end, found), value)
    return NONE


def item(t: Translation, source: Source, step: str, index: Instruction) -> Result:
    """Return the key at a position if ``step`` is ``"items"``, and otherwise the value."""
    if step != "values":
        fix_keys(t, source)
    if not grows(t, source):
        return columns.item(t, source.then(step), index)
    return growing_values(t, source).read(t, index)
