"""Lists and deques whose length changes from one iteration to the next.

Such a list is stored as a *table*, which has a growing buffer for each number or array in an item.
The current items are those from position ``start`` to ``stop``. The items that an outside list
already has are loaded only if the loop reads them.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from npgrad.capture.known_callees import is_python_class
from npgrad.compiler.loops import arrays, columns, inputs, wording
from npgrad.compiler.loops.columns import Numbers
from npgrad.compiler.loops.layouts import Layout, Ragged, as_ragged, ragged, united_items
from npgrad.compiler.loops.sources import Source
from npgrad.compiler.loops.translation import Translation
from npgrad.compiler.loops.values import (
    IDENTITY,
    Array,
    Constant,
    Number,
    Object,
    Row,
    Symbol,
    Tuple,
    Unsupported,
    dtype_of,
)
from npgrad.compiler.native.builder import Operand
from npgrad.compiler.native.program import INT64, Buffer, Instruction
from npgrad.core.values import raw


class Rows(NamedTuple):
    """A column of arrays, with the identity of each."""

    values: Buffer
    identities: Buffer
    shape: tuple[int, ...]


class Records(NamedTuple):
    """A column of the identities of lists, dicts or instances. The original items have 0."""

    identities: Buffer


Column = Numbers | Rows | Records


def parts_of(t: Translation, x: Symbol) -> tuple[Any, Any, tuple[Symbol, ...]]:
    """Return the class, the keys and the parts of a small container."""
    if isinstance(x, Tuple) and issubclass(x.kind, tuple):  # Slices and ranges are ``Tuple`` too.
        return x.kind, None, x.items
    is_known = isinstance(x, Object) and (
        x.kind in (list, dict) or is_python_class(x.kind) or x.kind is SimpleNamespace
    )
    if not isinstance(x, Object) or not is_known or (x.kind is list and is_table(t, x)):
        raise Unsupported(
            f"it appends {wording.describe(x)} to a list, and compiled code cannot store that"
        )
    t.classes_in_use.add(x.kind)
    keys = tuple(key for key in t.state.heap.get(x, ()) if key is not IDENTITY)
    if x.source is not None:
        names = x.source.then(
            "keys" if x.kind is dict else "length" if x.kind is list else "attribute names"
        )
        keys = found = t.surroundings[names]
        if (
            any(obj is x for obj, _ in t.written)
            or (found if x.kind is list else len(found)) > inputs.MAX_ITEMS
        ):
            raise Unsupported(
                f"it appends {x.source.name} to a list, and that object is large or is changed in "
                "the loop"
            )
        t.require(names, lambda now: now == found)
    if x.kind is list:
        return list, None, inputs.field(t, x, "items").items  # type: ignore[union-attr]
    return x.kind, keys, tuple(inputs.field(t, x, key) for key in keys)


def layout_of_item(t: Translation, x: Symbol) -> Layout:
    if isinstance(x, Array) and x.size is None and x.ndim == 1:
        return as_ragged(Layout(Array, (x.dtype, (None,))))
    if isinstance(x, Object) and x.kind is list and x.source is None and is_table(t, x):
        if (element := Table(t, x).layout).form is Number:
            return ragged(list, element)
    return layout_of(t, x)


def layout_of(t: Translation, x: Symbol) -> Layout:
    if isinstance(x, Number):
        return Layout(Number, x.kinds)
    if isinstance(x, Array):
        if x.size is None:
            raise Unsupported("it appends arrays of varying shape to a list")
        return Layout(Array, (x.dtype, tuple(n.value for n in x.shape)))
    if isinstance(x, Constant):
        return Layout(Constant, x.value)
    if isinstance(x, Row):
        return Layout(Row, (x.source, x.kind))
    kind, keys, parts = parts_of(t, x)
    return Layout(kind, keys, tuple(layout_of(t, part) for part in parts))


def hint_for(obj: Object) -> Hashable:
    return "table", obj.source or obj.origin


def is_table(t: Translation, obj: Object) -> bool:
    return hint_for(obj) in t.hints if obj.source else "stop" in t.state.heap[obj]


def _leaves(layout: Layout, source: Source | None) -> Iterator[tuple[Layout, Any]]:
    """Yield the layout and the source of each part of an item that has a column."""
    if layout.form is Row:  # A row is stored as its position in the list that it came from.
        yield Layout(Number, frozenset({int})), None
    elif layout.form is not Constant and not issubclass(layout.form, tuple):
        yield layout, source
    for i, part in enumerate(layout.parts):
        step = "fields" if issubclass(layout.form, tuple | list | dict) else "attributes"
        key = i if layout.detail is None else layout.detail[i]
        yield from _leaves(part, source and source.then(step, key))


def _buffers(column: Column) -> list[Buffer]:
    return [x for x in column[:2] if isinstance(x, Buffer)]


def _new_column(leaf: Layout, role: Any) -> Column:
    if leaf.form not in (Number, Array):
        return Records(Buffer(INT64, None, role))
    if leaf.form is Array:
        return Rows(Buffer(leaf.detail[0], None, role), Buffer(INT64, None, role), leaf.detail[1])
    tags = Buffer(np.dtype(np.int8), None, role) if len(leaf.detail) > 1 else None
    return Numbers(Buffer(dtype_of(leaf.detail), None, role), tags, leaf.detail)


def _are_lists(items: list[Any]) -> bool:
    return {list}.issuperset(map(type, items))


def _differ_in_length(items: list[Any]) -> bool:
    return (
        len({len(x) for x in map(raw, items) if type(x) is list or getattr(x, "ndim", 0) == 1}) > 1
    )


class Table:
    """Reads and changes one table in the current state."""

    def __init__(self, t: Translation, obj: Object) -> None:
        self._t, self._obj = t, obj
        self.is_read = obj.source is None or ("is read", obj.source) in t.hints
        if obj.source is not None and obj not in t.tables:
            t.tables[obj] = self._take_in(obj.source)
        self.layout: Layout = (
            t.hints[hint_for(obj)] if obj.source else t.state.heap[obj]["layout"].value
        )
        self.columns: list[Column] = t.tables[obj] if obj.source else self._own_columns()

    def _take_in(self, source: Source) -> list[Column]:
        t, obj = self._t, self._obj
        layout, rows = t.hints[hint_for(obj)], source.then("items")
        length = t.integer_input(lambda s: len(s[source]))
        t.loaded[obj, "start"] = t.integer(0 if self.is_read else t.b.op("sub", 0, length))
        t.loaded[obj, "stop"] = t.integer(length if self.is_read else 0)
        if not self.is_read:
            return [_new_column(leaf, "state") for leaf, _ in _leaves(layout, None)]
        if layout != as_ragged(layout) and _differ_in_length(t.surroundings[rows]):
            t.retry(hint_for(obj), as_ragged(layout))
        if layout.form is Ragged:
            return self._take_in_ragged(layout, rows)
        self._require_shape(layout, rows)
        found: list[Column] = []
        for leaf, path in _leaves(layout, rows):
            if leaf.form is Number:
                found.append(columns.numbers(t, path, inputs.carried_kinds(leaf.detail)))
            else:
                none = t.input(
                    INT64, None, lambda s: np.zeros(len(s[source]), INT64), is_array=True
                )
                is_array = leaf.form is Array
                t.interface.row_sources += [] if is_array else [path]
                found.append(
                    Rows(columns.stacked(t, path, *leaf.detail), none, leaf.detail[1])
                    if is_array
                    else Records(none)
                )
        return found

    def _take_in_ragged(self, layout: Layout, rows: Source) -> list[Column]:
        t, kinds = self._t, layout.parts[1].detail
        if layout.detail is list:
            if not _are_lists(t.surroundings[rows]):
                raise Unsupported(f"{rows.name} holds items of different types")
            t.require(rows, _are_lists)
            t.interface.row_sources.append(rows)
            found = columns.numbers(t, rows.then("all items"), inputs.carried_kinds(kinds))
        else:
            found = Numbers(columns.concatenated(t, rows, dtype_of(kinds), ()), None, kinds)
        none = t.input(INT64, None, lambda s: np.zeros(len(s[rows]), INT64), is_array=True)
        ends = t.input(INT64, None, lambda s: np.cumsum(list(map(len, s[rows])), dtype=INT64), True)
        return [Records(none), Numbers(ends, None, frozenset({int})), found]

    def _require_shape(self, layout: Layout, source: Source) -> None:
        def fits(items: list[Any]) -> bool:
            if layout.form is Constant:
                return all(x is layout.detail for x in items)
            is_sized = issubclass(layout.form, tuple | list | dict)
            return all(
                type(x) is layout.form and (not is_sized or len(x) == len(layout.parts))
                for x in items
            )

        if layout.form is Row:
            raise Unsupported(f"it reads {source.name}, and fills it with items of another list")
        if layout.form not in (Number, Array):
            if not fits(self._t.surroundings[source]):
                raise Unsupported(f"{source.name} holds items of different types")
            self._t.require(source, fits)
        for i, part in enumerate(layout.parts):
            step = "fields" if issubclass(layout.form, tuple | list | dict) else "attributes"
            self._require_shape(
                part, source.then(step, i if layout.detail is None else layout.detail[i])
            )

    def _own_columns(self) -> list[Column]:
        buffers = iter(x.buffer for x in self._t.state.heap[self._obj]["buffers"].items)
        found: list[Column] = []
        for leaf, _ in _leaves(self.layout, None):
            if leaf.form is Array:
                found.append(Rows(next(buffers), next(buffers), leaf.detail[1]))
            elif leaf.form is not Number:
                found.append(Records(next(buffers)))
            else:
                found.append(
                    Numbers(
                        next(buffers), next(buffers) if len(leaf.detail) > 1 else None, leaf.detail
                    )
                )
        return found

    def _end(self, name: str) -> Instruction:
        end = inputs.field(self._t, self._obj, name)
        assert isinstance(end, Number) and isinstance(end.x, Instruction)
        return end.x

    @property
    def start(self) -> Instruction:
        return self._end("start")

    @property
    def stop(self) -> Instruction:
        return self._end("stop")

    @property
    def length(self) -> Instruction:
        return self._t.b.op("sub", self.stop, self.start)

    def move(self, name: str, to: Operand) -> None:
        self._t.set(self._obj, name, self._t.integer(to))

    def for_reading(self) -> None:
        if not self.is_read:
            self._t.retry(("is read", self._obj.source))

    def for_rewriting(self) -> None:
        """Prepare for dropping items from the start, including those from before the loop."""
        self.for_reading()
        self._t.rewritten.add(self._obj)

    def for_replacing(self) -> None:
        """Prepare for replacing items, which is refused where the identity of old items matters."""
        if (self._obj.source is not None and self.holds_objects) or self.layout.form is Ragged:
            raise Unsupported(
                "it replaces or pops an array, a list, a dict or an object in a long list"
            )
        self.for_rewriting()

    @property
    def holds_objects(self) -> bool:
        return not all(isinstance(column, Numbers) for column in self.columns)

    def _fitted(self, x: Symbol) -> None:
        wider = united_items(self.layout, layout_of_item(self._t, x))
        if wider != self.layout:
            hint = hint_for(self._obj)
            self._t.retry(hint, united_items(self._t.hints.get(hint), wider))

    def elements_before(self, at: Instruction) -> Instruction:
        """Return how many numbers the items of a ragged table hold before position ``at``."""
        b, count = self._t.b, Buffer(INT64)
        b.store(count, 0, 0)
        with b.when(b.op("lt", 0, at)):
            b.store(count, 0, b.load(self.columns[1][0], b.op("sub", at, 1)))
        return b.load(count)

    def _read_ragged(self, at: Instruction) -> Symbol:
        t, (records, ends, column) = self._t, self.columns
        assert isinstance(column, Numbers)
        start, stop = self.elements_before(at), t.b.load(ends[0], at)
        if self.layout.detail is np.ndarray:
            return columns.part_of(t, column.values, start, t.b.op("sub", stop, start), ())
        fields = {
            IDENTITY: t.integer(t.b.load(records[0], at)),
            "start": t.integer(start),
            "stop": t.integer(stop),
            "layout": Constant(Layout(Number, column.kinds)),
            "buffers": _as_arrays(t, [column]),
        }
        made = t.new(list, fields)
        t.state.shared |= {made}
        return made

    def _append_ragged(self, at: Instruction, x: Any) -> None:
        t, b, (records, ends, column) = self._t, self._t.b, self.columns
        assert isinstance(column, Numbers)
        if isinstance(x, Array) and not x.is_whole:
            raise Unsupported("it appends a view of an array to a list")
        inner = Table(t, x) if isinstance(x, Object) and is_table(t, x) else None
        items = () if inner or isinstance(x, Array) else parts_of(t, x)[2]
        count = (
            inner.length
            if inner
            else x.shape[0]
            if isinstance(x, Array)
            else b.constant(len(items))
        )
        start, identity = self.elements_before(at), self._shared(x)
        for buffer, value in (records[0], identity), (ends[0], b.op("add", start, count)):
            b.reserve(buffer, b.op("add", at, 1))
            b.store(buffer, at, value)
        for buffer in _buffers(column):
            b.reserve(buffer, b.op("add", start, count))
        if isinstance(x, Array):
            arrays.initialize(t, columns.part_of(t, column.values, start, count, ()), x)
        elif inner:
            with t.counted(count) as i:
                column.write(t, b.op("add", start, i), inner.read(i))  # type: ignore[arg-type]
        for k, item in enumerate(items):
            column.write(t, b.op("add", start, k), item)  # type: ignore[arg-type]

    def _shared(self, x: Array | Object) -> Operand:
        """Return the identity of an object to be copied into the table, and forbid changing it."""
        t = self._t
        if isinstance(x, Array):
            columns.leave_old_item_to_python(t, x)
            t.share(x.buffer)
            return x.identity
        t.state.shared |= {x} if x.source is None else set()
        t.shared_inputs |= {x} if x.source else set()
        identity = t.input_identity(x.source) if x.source else t.state.heap[x][IDENTITY].x
        t.guard(
            t.b.op("not", t.b.op("eq", identity, 0)),
            "it appends an item that was in a list before the loop",
        )
        return identity

    def read(self, index: Instruction) -> Symbol:
        self.for_reading()
        t, rest, at = self._t, iter(self.columns), self._t.b.op("add", self.start, index)
        if self.layout.form is Ragged:
            return self._read_ragged(at)

        def build(layout: Layout) -> Symbol:
            if layout.form is Constant:
                return Constant(layout.detail)
            if issubclass(layout.form, tuple):
                return Tuple(tuple(map(build, layout.parts)), layout.form)
            column = next(rest)
            if layout.form is Row:
                return Row(layout.detail[0], t.b.load(column[0], at), layout.detail[1])
            if isinstance(column, Numbers):
                return column.read(t, at)
            if isinstance(column, Rows):
                return columns.row_of(t, column.values, at, column.shape)
            parts = tuple(map(build, layout.parts))
            fields: dict[Any, Symbol] = (
                {"items": Tuple(parts)}
                if layout.form is list
                else dict(zip(layout.detail, parts, strict=True))
            )
            fields[IDENTITY] = t.integer(t.b.load(column.identities, at))
            made = t.new(layout.form, fields)
            t.state.shared |= {made}
            return made

        return build(self.layout)

    def write(self, at: Instruction, x: Symbol, is_new: bool) -> None:
        self._fitted(x)
        if self.layout.form is Ragged:
            return self._append_ragged(at, x)
        t, b, rest = self._t, self._t.b, iter(self.columns)

        def put(x: Any) -> None:
            column = None if isinstance(x, Constant | Tuple) else next(rest)
            for buffer in _buffers(column) if column and is_new else ():
                shape = column.shape if isinstance(column, Rows) and buffer is column.values else ()
                b.reserve(buffer, b.product([b.op("add", at, 1), *shape]))
            if isinstance(column, Numbers):
                column.write(t, at, t.integer(x.index) if isinstance(x, Row) else x)
            elif isinstance(column, Rows):
                self._put_array(column, at, x, is_new)
            elif isinstance(column, Records):
                b.store(column.identities, at, self._shared(x))
            for part in parts_of(t, x)[2] if isinstance(x, Tuple | Object) else ():
                put(part)

        put(x)
        b.writes += not is_new

    def _put_array(self, column: Rows, at: Instruction, x: Array, is_new: bool) -> None:
        t = self._t
        if not is_new or not x.is_whole:
            raise Unsupported(
                "it appends a view of an array to a list"
                if is_new
                else "it replaces an array in a growing list"
            )
        t.b.store(column.identities, at, self._shared(x))
        arrays.initialize(t, columns.row_of(t, column.values, at, column.shape), x)

    def append(self, x: Symbol, limit: int | None) -> None:
        b = self._t.b
        self.write(self.stop, x, is_new=True)
        self.move("stop", b.op("add", self.stop, 1))
        if limit is not None:
            self.move("start", b.op("max", self.start, b.op("sub", self.stop, limit)))

    def as_array(self) -> tuple[Array, Buffer | None] | None:
        """Return a view of the items and their tags if they are numbers or arrays."""
        self.for_reading()
        if self.layout.form not in (Number, Array):
            return None
        [column] = self.columns
        assert not isinstance(column, Records)
        shape = column.shape if isinstance(column, Rows) else ()
        first = columns.row_of(self._t, column.values, self.start, shape)
        whole = arrays.whole(self._t, column.values, [self.length, *shape], 0)
        tags = column.tags if isinstance(column, Numbers) else None
        return arrays.view(first, first.offset, whole.shape, whole.strides), tags


def _as_arrays(t: Translation, found: list[Column]) -> Tuple:
    buffers = (x for column in found for x in _buffers(column))
    return Tuple(tuple(replace(arrays.whole(t, x, [], 0), is_whole=False) for x in buffers))


def new_table(t: Translation, kind: type, layout: Layout, more: dict[str, Symbol]) -> Object:
    """Return an empty table. Its buffers are arrays in the state, so that merges move them too."""
    made = [_new_column(leaf, "temporary") for leaf, _ in _leaves(layout, None)]
    ends = {"start": t.integer(0), "stop": t.integer(0)}
    return t.new(kind, {**ends, "layout": Constant(layout), "buffers": _as_arrays(t, made), **more})
