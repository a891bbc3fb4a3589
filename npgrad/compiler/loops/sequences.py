"""Translates lists, tuples, deques and ranges, in whichever form the translator stores them.

A short sequence is stored as separate items, a long outside one as columns, and one that grows as a
table.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from npgrad.compiler.loops import (
    arrays,
    columns,
    indexing,
    inputs,
    mappings,
    records,
    scalars,
    tables,
    wording,
)
from npgrad.compiler.loops.layouts import united_items
from npgrad.compiler.loops.sources import Source, fixed
from npgrad.compiler.loops.tables import Table
from npgrad.compiler.loops.translation import Translation
from npgrad.compiler.loops.values import (
    IS_FLOAT,
    NONE,
    Array,
    Constant,
    Fork,
    Kinds,
    Number,
    Object,
    Result,
    Row,
    Symbol,
    Tuple,
    Unsupported,
    family,
    tag_of,
)
from npgrad.compiler.native import elements
from npgrad.compiler.native.program import BOOL, Buffer, Instruction

MAX_ITEMS = 64  # A longer list that the loop builds becomes a table.


def is_sequence(x: Symbol) -> bool:
    if isinstance(x, Tuple):
        return x.kind is range or issubclass(x.kind, tuple)
    if isinstance(x, Object) and records.is_sequence(x):
        return True
    if isinstance(x, Object | Row) and isinstance(x.kind, type):
        return x.kind in (list, deque, *mappings.VIEWS) or issubclass(x.kind, tuple)
    return isinstance(x, Array) or (isinstance(x, Constant) and type(x.value) is str)


def _is_long(t: Translation, x: Object) -> bool:
    if x.source is None or tables.is_table(t, x):
        return False
    is_long = len(t.surroundings[x.source]) > inputs.MAX_ITEMS or ("long", x.source) in t.hints
    return is_long or issubclass(x.kind, tuple)


def new_list(
    t: Translation, items: Sequence[Symbol], kind: type = list, limit: Symbol = NONE
) -> Object:
    more = {"limit": limit} if kind is deque else {}
    layout = t.hints.get(("table", t.origin))
    if layout is None:
        return t.new(kind, {"items": Tuple(tuple(map(arrays.stored, items))), **more})
    made = tables.new_table(t, kind, layout, more)
    for x in items:
        append(t, made, x)
    return made


def known_items(t: Translation, x: Symbol) -> tuple[Symbol, ...] | None:
    """Return the items of a sequence that is stored as separate items, and otherwise ``None``."""
    if isinstance(x, Tuple):
        return x.items if issubclass(x.kind, tuple) else None
    if isinstance(x, Constant) and type(x.value) is str:
        return tuple(map(Constant, x.value))
    if isinstance(x, Object) and x.kind in mappings.VIEWS:
        return mappings.viewed(t, x)
    if (
        isinstance(x, Object)
        and x.kind in (list, deque)
        and not tables.is_table(t, x)
        and not _is_long(t, x)
    ):
        items = inputs.field(t, x, "items")
        assert isinstance(items, Tuple)
        return items.items
    return None


def all_items(t: Translation, x: Symbol) -> Sequence[Symbol]:
    """Return the items of a short sequence of constant length, however it is stored."""
    if not is_sequence(x):
        raise Unsupported("it unpacks something other than a list, a tuple or an array")
    count = length(t, x).value
    if count is None or count > MAX_ITEMS:
        raise Unsupported("it unpacks a sequence that is long, or whose length varies")
    found = [item(t, x, t.b.constant(i)) for i in range(count)]
    if not all(isinstance(each, Symbol) for each in found):
        raise Unsupported("it unpacks a sequence whose items are of different types")
    return found  # type: ignore[return-value]


def range_length(t: Translation, x: Tuple) -> Instruction:
    b = t.b
    start, stop, step = (scalars.as_index(t, each) for each in x.items)
    t.guard(elements.truth(b, step), "the step of a range is 0")
    sign = b.op("select", b.op("lt", step, 0), -1, 1)
    gap, size = b.op("mul", elements.checked(b, "sub", stop, start), sign), b.op("mul", step, sign)
    count = gap if size.value == 1 else b.op("add", b.op("floordiv", b.op("sub", gap, 1), size), 1)
    return b.op("max", count, 0)


def length(t: Translation, x: Symbol) -> Instruction:
    if (items := known_items(t, x)) is not None:
        return t.b.constant(len(items))
    if isinstance(x, Array):
        t.guard(x.ndim > 0, "a 0-d array has no length")
        return x.shape[0]
    if isinstance(x, Tuple):
        return range_length(t, x)
    if isinstance(x, Row):
        return columns.extent(t, x.source, x.index)[1]
    assert isinstance(x, Object)
    if x.kind in mappings.VIEWS:
        return mappings.length(t, mappings.viewed_dict(t, x))
    if records.is_sequence(x):
        return records.length(t, x)
    if tables.is_table(t, x):
        return Table(t, x).length
    assert x.source is not None
    if (x, len) not in t.loaded:
        t.loaded[x, len] = inputs.lengths(t, x.source, lambda y: (len(y),))[0]
    return t.loaded[x, len]


def _column(t: Translation, x: Object | Row, index: Instruction) -> tuple[Source, Instruction]:
    """Return the source of the list that contains an item, and the item's position in that list."""
    assert x.source is not None
    if isinstance(x, Object):
        return x.source.then("items"), index
    if issubclass(x.kind, tuple) and index.value is not None and length(t, x).value is not None:
        return x.source.then("fields", index.value), x.index
    return x.source.then("all items"), t.b.op("add", columns.extent(t, x.source, x.index)[0], index)


def item(t: Translation, x: Symbol, index: Instruction) -> Result:
    """Return the item at an index that is known to be in range and not negative."""
    b = t.b
    if isinstance(x, Constant) and index.value is None and len(set(x.value)) > columns.MAX_TEXTS:
        return columns.item(t, fixed(x.value).then("items"), index)
    if (items := known_items(t, x)) is not None:
        return items[index.value] if index.value is not None else _one_of(t, items, index)
    if isinstance(x, Array):
        part = arrays.row(t, x, index)
        return part if part.ndim else arrays.scalar(t, part)
    if isinstance(x, Tuple):
        start, _, step = (scalars.as_index(t, each) for each in x.items)
        return t.integer(b.op("add", start, b.op("mul", index, step)))
    assert isinstance(x, Object | Row)
    if isinstance(x, Object) and x.kind in mappings.VIEWS:
        return mappings.viewed_item(t, x, index)
    if isinstance(x, Object) and records.is_sequence(x):
        return records.item(t, x, index)
    if isinstance(x, Object) and tables.is_table(t, x):
        return Table(t, x).read(index)
    return columns.item(t, *_column(t, x, index))


def _are_alike(items: Sequence[Symbol]) -> bool:
    """Return whether the items are all numbers that can share a variable."""
    families = {family(kind) for x in items if isinstance(x, Number) for kind in x.kinds}
    return len(families) == 1 and all(isinstance(x, Number) for x in items)


def _one_of(t: Translation, items: Sequence[Any], index: Instruction) -> Result:
    tests = [t.b.op("eq", index, i) for i in range(len(items))]
    if _are_alike(items):
        chosen = items[0]
        for test, x in zip(tests[1:], items[1:], strict=True):
            chosen = scalars.select(t, test, x, chosen)
        return chosen
    if all(isinstance(x, Constant) and type(x.value) is str for x in items):
        texts, codes = np.unique([x.value for x in items], return_inverse=True)
        code = t.b.load(arrays.from_data(t, codes).buffer, index)
        return Fork(
            [
                (t.b.op("eq", code, i), partial(Constant, text))
                for i, text in enumerate(texts.tolist())
            ]
        )
    sizes = {
        len(x.items) if isinstance(x, Tuple) and x.kind is items[0].kind else None
        for x in items
        if isinstance(items[0], Tuple)
    }
    if len(sizes) == 1 and None not in sizes:
        parts = list(zip(*[x.items for x in items], strict=True))
        if all(map(_are_alike, parts)):
            return Tuple(tuple(_one_of(t, part, index) for part in parts), items[0].kind)  # type: ignore[misc]
    return Fork([(test, partial(lambda x: x, x)) for test, x in zip(tests, items, strict=True)])


def subscript(t: Translation, x: Symbol, index: Symbol) -> Result:
    if getattr(x, "kind", None) in mappings.VIEWS:
        raise Unsupported("it indexes the keys(), values() or items() of a dict")
    if not (isinstance(index, Tuple) and index.kind is slice):
        return item(t, x, indexing.position(t, indexing.as_integer(t, index), length(t, x)))
    kind = getattr(x, "kind", None)
    if kind not in (list, tuple):
        raise Unsupported(f"it slices {wording.describe(x)}")
    start, count, step = indexing.span(t, index.items, length(t, x))
    if count.value is not None and count.value <= inputs.MAX_ITEMS:
        found = [
            item(t, x, t.b.op("add", start, t.b.op("mul", step, i))) for i in range(count.value)
        ]
        if all(isinstance(each, Symbol) for each in found):
            return Tuple(tuple(found)) if kind is tuple else new_list(t, found)  # type: ignore[arg-type]
    if kind is tuple:
        raise Unsupported("it takes a long slice of a tuple")
    bounds = start, t.b.op("add", start, t.b.op("mul", count, step)), step
    return t.stand_in("items_at", x, Tuple(tuple(map(t.integer, bounds)), range))


def set_item(t: Translation, x: Object | Row, index: Symbol, value: Symbol) -> None:
    if isinstance(index, Tuple) and index.kind is slice:
        return _set_slice(t, x, index, value)
    at = indexing.position(t, indexing.as_integer(t, index), length(t, x))
    if isinstance(x, Object) and (items := known_items(t, x)) is not None:
        if at.value is not None:
            return replace_items(t, x, [*items[: at.value], value, *items[at.value + 1 :]])
        if not _are_alike([*items, value]):
            raise Unsupported(
                "it assigns to a list at a varying index, and the items are not all numbers"
            )
        chosen = [scalars.select(t, t.b.op("eq", at, i), value, old) for i, old in enumerate(items)]  # type: ignore[arg-type]
        return replace_items(t, x, chosen)
    if isinstance(x, Object) and tables.is_table(t, x):
        table = Table(t, x)
        table.for_replacing()
        table.move("stop", table.stop)
        return table.write(t.b.op("add", table.start, at), value, is_new=False)
    if x.kind is not list:
        raise Unsupported("it assigns to an item of a long deque")
    return columns.write(t, *_column(t, x, at), value)


def _set_slice(t: Translation, x: Object | Row, index: Tuple, value: Symbol) -> None:
    items, bounds = known_items(t, x), [getattr(each, "value", ...) for each in index.items]
    is_constant = all(
        bound is not None or isinstance(each, Constant)
        for bound, each in zip(bounds, index.items, strict=True)
    )
    if items is None or not is_constant or bounds[2] is not None or not isinstance(x, Object):
        raise Unsupported("it assigns to a slice of a long list")
    changed = list(items)
    changed[slice(*bounds)] = all_items(t, value)  # type: ignore[arg-type]
    replace_items(t, x, changed)


def replace_items(t: Translation, x: Object, items: Sequence[Symbol]) -> None:
    if len(items) > MAX_ITEMS:
        grow(t, x, items)
    t.set(x, "items", Tuple(tuple(map(arrays.stored, items))))


def grow(t: Translation, x: Object, items: Sequence[Symbol]) -> None:
    """Restart the translation, with this list stored as a table of such items."""
    layout = None
    for each in items:
        layout = united_items(layout, tables.layout_of_item(t, each))
    if layout is None or t.hints.get(tables.hint_for(x)) == layout:
        raise Unsupported("a list changes its length in a way that npgrad cannot compile")
    t.retry(tables.hint_for(x), layout)


def limit_of(t: Translation, x: Object) -> int | None:
    if x.kind is not deque:
        return None
    limit = (
        inputs.load(t, x.source.then("getattr", "maxlen")) if x.source else t.state.heap[x]["limit"]
    )
    if isinstance(limit, Number) and limit.value is None:
        raise Unsupported("the maxlen of a deque varies between iterations")
    return limit.value  # type: ignore[union-attr]


def append(t: Translation, x: Object, value: Symbol) -> None:
    limit = limit_of(t, x)
    if tables.is_table(t, x):
        Table(t, x).append(value, limit)
    elif (items := known_items(t, x)) is None:
        grow(t, x, [value])
    else:
        replace_items(t, x, list(deque([*items, value], limit)))


def pop(t: Translation, x: Object, index: Instruction) -> Symbol:
    if (items := known_items(t, x)) is not None and index.value is not None:
        t.guard(-len(items) <= index.value < len(items), indexing.OUT_OF_RANGE)
        rest = list(items)
        taken = rest.pop(index.value)
        replace_items(t, x, rest)
        return taken
    if index.value not in (0, -1):
        raise Unsupported("it pops from the middle of a list")
    at = indexing.position(t, index, length(t, x))
    if not tables.is_table(t, x):
        first = item(t, x, at)
        grow(t, x, [first] if isinstance(first, Symbol) else [])
    table = Table(t, x)
    table.for_rewriting()
    taken = table.read(at)
    if index.value:
        if any(isinstance(column, tables.Rows) for column in table.columns):
            raise Unsupported("it pops an array from the end of a list")
        table.for_replacing()
        table.move("stop", t.b.op("sub", table.stop, 1))
        t.b.writes += 1  # The next append overwrites the item.
    else:
        table.move("start", t.b.op("add", table.start, 1))
    return taken


def as_numeric(t: Translation, x: Symbol, is_cast: bool = False) -> Number | Array:
    """Convert an array-like to a number or an array. ``is_cast`` means that a cast will follow."""
    if isinstance(x, Number | Array):
        return x
    is_view = getattr(x, "kind", None) in mappings.VIEWS
    if not is_sequence(x) or isinstance(x, Constant) or is_view or records.is_record(x):
        raise Unsupported(f"it uses {wording.describe(x)} as a number or an array")
    if isinstance(x, Tuple) and x.kind is range:
        start, _, step = (scalars.as_index(t, each) for each in x.items)
        return arrays.generate(
            t,
            np.dtype(int),
            [length(t, x)],
            lambda at: t.b.op("add", start, t.b.op("mul", at[0], step)),
        )
    is_short = (
        isinstance(x, Row)
        and length(t, x).value is not None
        and length(t, x).data <= inputs.MAX_ITEMS
    )
    if is_short or known_items(t, x) is not None:
        return _stacked(t, [as_numeric(t, each, is_cast) for each in all_items(t, x)], is_cast)
    assert isinstance(x, Object | Row)
    if isinstance(x, Object) and tables.is_table(t, x):
        table = Table(t, x)
        if (found := table.as_array()) is None:
            raise Unsupported("it converts a growing list of tuples, lists or objects to an array")
        t.guard(t.b.op("lt", 0, table.length), "it converts an empty list to an array")
        return _without_ints(t, *found, table.start, table.layout.detail)
    source, start = (
        _column(t, x, t.b.constant(0))
        if isinstance(x, Object)
        else (x.source.then("all items"), columns.extent(t, x.source, x.index)[0])
    )
    column = columns.numbers(t, source)
    whole = arrays.whole(t, column.values, [length(t, x)], 0)
    part = arrays.view(whole, t.b.op("mul", start, column.values.width), whole.shape, whole.strides)
    return _without_ints(t, part, column.tags, start, column.kinds)


def _without_ints(
    t: Translation, values: Array, tags: Buffer | None, start: Instruction, kinds: Kinds
) -> Array:
    """Copy a column. If it may mix ints and floats, guard that at least one item is a float."""
    b = t.b
    if (
        tags is not None
        and values.dtype.kind == "f"
        and any(not tag_of(kind) & IS_FLOAT for kind in kinds)
    ):
        found = arrays.stored(arrays.filled(t, BOOL, [], False))
        with b.kernel(values.shape) as [i]:
            is_float = elements.truth(b, b.op("and", b.load(tags, b.op("add", start, i)), IS_FLOAT))
            b.accumulate("max_to", found.buffer, 0, is_float)
        t.guard(
            b.load(found.buffer),
            "it converts a list to an array, and the list holds only ints where floats were "
            "expected",
        )
    return arrays.copy(t, values)


def _stacked(t: Translation, xs: Sequence[Number | Array], is_cast: bool) -> Array:
    dtype = np.result_type(*[x.dtype for x in xs]) if xs else np.dtype(float)
    if (
        dtype.kind == "f"
        and all(isinstance(x, Number) or x.dtype.kind != "f" for x in xs)
        and not is_cast
    ):
        floats = [
            scalars.has_bit(t, x, IS_FLOAT)
            for x in xs
            if isinstance(x, Number) and x.dtype.kind == "f"
        ]
        if floats and not any(
            all(tag_of(kind) & IS_FLOAT for kind in x.kinds) for x in xs if isinstance(x, Number)
        ):
            t.guard(
                t.b.op("not", t.all_of([t.b.op("not", x) for x in floats])),
                "it builds an array from ints where floats were expected",
            )
    return arrays.stack(t, xs, dtype)
