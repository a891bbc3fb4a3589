"""Writes the native code at each exit of a loop, and plans how Python rebuilds its objects."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np

from npgrad.capture.call_hooks import call
from npgrad.capture.context import running_session
from npgrad.compiler.loops import columns, inputs, keyed_dicts, merging, records, wording
from npgrad.compiler.loops.columns import Numbers
from npgrad.compiler.loops.computed_keys import KeyTable
from npgrad.compiler.loops.delivery import (
    Delivery,
    Exit,
    Fact,
    Facts,
    Make,
    assign,
    by_identity,
    changed_elements,
    list_of_numbers,
    list_of_parts,
    list_of_records,
    list_of_rows,
    view_of,
    with_aliases,
)
from npgrad.compiler.loops.layouts import Layout, Ragged
from npgrad.compiler.loops.outside_iterators import OutsideIterators
from npgrad.compiler.loops.sources import Source
from npgrad.compiler.loops.tables import Rows, Table
from npgrad.compiler.loops.translation import Translation
from npgrad.compiler.loops.values import (
    FACTORY,
    IDENTITY,
    IS_FLOAT,
    UNBOUND,
    UNCHANGED,
    Array,
    Constant,
    Function,
    Method,
    Number,
    Object,
    Row,
    Symbol,
    Tuple,
    Unsupported,
    tag_of,
)
from npgrad.compiler.native import elements
from npgrad.compiler.native.builder import Operand
from npgrad.compiler.native.plans import Output
from npgrad.compiler.native.program import INT64, Buffer, Instruction


class Exporter:
    """Writes the code for one exit, and collects the actions that Python takes after that exit."""

    def __init__(self, t: Translation, target: int | None, is_exhausted: bool) -> None:
        self._t = t
        self.exit = Exit(target, is_exhausted, Buffer(INT64, 0, "state"))
        self.buffers = [self.exit.facts]  # The buffers that Python reads after the run.
        self._objects: dict[Object, Make] = {}
        self._bases: dict[Buffer, Make] = {}
        self._views: dict[Buffer, list[Array]] = {}

    def run(self, iterators: OutsideIterators) -> Exit:
        t, actions = self._t, self.exit.actions
        kept = iterators.to_move_on(self.exit.target is not None or self.exit.is_exhausted)
        t.frame.stack[:] = kept
        flat = merging.Flat(t, t.pause())
        for x in (x for x in flat.leaves if isinstance(x, Array)):
            self._views.setdefault(x.buffer, []).append(x)
        for buffer in t.written_inputs:
            if buffer in t.interface.arrays:
                self._write_back(buffer, t.interface.arrays[buffer])
            else:
                self._write_rows_back(buffer, t.interface.rows[buffer])
        for source, column in t.interface.changed_columns.items():
            (self._write_column if isinstance(column, Numbers) else self._replace_rows)(
                source, column
            )
        for source, table in t.interface.grown_dicts.items():
            self._write_dict(source, table)
        frame = t.state.frames[0]
        live, grown = frame.flow.live[frame.position], []
        for obj, key in t.written:
            value = t.state.heap.get(obj, {}).get(key)
            if obj in t.tables:
                grown += [obj] * (obj not in grown)
            elif value not in (None, UNCHANGED) and (obj is not t.variables or key in live):
                if value is UNBOUND:
                    t.guard(inputs.initial(t, obj, key) is UNBOUND, f"it deletes {key} with del")
                elif t.origins.get(value) is None or value is not inputs.initial(t, obj, key):
                    actions.append(
                        partial(self._set_field, obj, obj is t.variables, key, self._export(value))
                    )
        actions += [*map(self._extend, grown), *iterators.moves(kept, self._export, self._fact)]
        return self.exit

    @staticmethod
    def _set_field(obj: Object, is_variable: bool, key: Any, make: Make, d: Delivery) -> None:
        assert obj.source is not None
        value, holder = make(d), d.surroundings[obj.source]
        if is_variable:
            d.variables[key] = value
        elif obj.kind is CellType:
            holder.cell_contents = value
            running_session().leftovers.note_cell(holder)
        elif obj.kind in (list, deque):
            assign(holder, "items", None, list(value))
        elif issubclass(obj.kind, dict) and "__builtins__" in holder:
            holder[key] = value
            running_session().leftovers.note_global(holder, key)
        else:
            assign(holder, "item" if issubclass(obj.kind, dict) else "attribute", key, value)

    def _fact(self, x: Operand) -> Fact:
        """Return a function that gives the value of an int at the exit, from the run's facts."""
        value = self._t.b.constant(x)
        if value.op == "constant":
            return lambda facts, n=value.data: n  # type: ignore[misc]
        return operator.itemgetter(self._store_fact(value))

    def _store_fact(self, x: Instruction) -> int:
        buffer = self.exit.facts
        assert buffer.size is not None
        self._t.b.store(buffer, buffer.size, x)
        buffer.size += 1
        return buffer.size - 1

    def _keep(self, buffer: Buffer) -> None:
        self.buffers.append(buffer)
        buffer.role = "state" if buffer.role == "temporary" else buffer.role

    def _output(self, buffer: Buffer, describe: Callable[[Facts, Sequence[Any]], Output]) -> Make:
        self._keep(buffer)
        self.exit.outputs.append(describe)
        position = len(self.exit.outputs) - 1
        return lambda d: d.results[position]

    def _input_output(self, buffer: Buffer) -> Make:
        """Export the final contents of an input buffer, in the shape of that input."""
        position = list(self._t.interface.inputs).index(buffer)
        return self._output(buffer, lambda facts, inputs: Output(buffer, inputs[position].shape))

    def _write_back(self, buffer: Buffer, source: Source) -> None:
        contents = self._input_output(buffer)

        def write(d: Delivery) -> None:
            new = contents(d)
            where: Any = ...
            if (old := d.snapshots.get(buffer)) is not None and type(new) is np.ndarray:
                where = changed_elements(old, new)
            call(
                operator.setitem, d.surroundings[source], where, new if where is ... else new[where]
            )

        self.exit.actions.append(write)

    def _write_rows_back(self, buffer: Buffer, source: Source) -> None:
        contents = self._input_output(buffer)

        def write(d: Delivery) -> None:
            new = contents(d)
            for i, array in enumerate(d.surroundings[source]):
                call(operator.setitem, array, ..., new[i])

        self.exit.actions.append(write)

    def _replace_rows(self, source: Source, column: Any) -> None:
        t, which, sources = self._t, len(self.exit.identity_columns), self._t.interface.identities
        contents, identities = self._input_output(column.values), columns.replacements(t, source)
        count = self._fact(t.integer_input(lambda s: len(s[source])))
        self.exit.identity_columns.append((identities, lambda facts: 0, count))
        self._keep(identities)

        def write(d: Delivery) -> None:
            new = with_aliases(d, list_of_rows(contents(d)), d.aliases[which], sources)
            old = d.surroundings[source]
            items = [old[i] if d.aliases[which].get(i) == 0 else x for i, x in enumerate(new)]
            columns.put_back(source, d.surroundings[source.parent], items, assign)  # type: ignore[index]

        self.exit.actions.append(write)

    def _write_column(self, source: Source, column: Numbers) -> None:
        values, tags = (
            self._input_output(column.values),
            column.tags and self._input_output(column.tags),
        )

        def write(d: Delivery) -> None:
            items = list_of_numbers(values(d), tags(d) if tags else None, column.kinds)
            columns.put_back(source, d.surroundings[source.parent], items, assign)  # type: ignore[index]

        self.exit.actions.append(write)

    def _head(self, buffer: Buffer, count: Fact, shape: tuple[int, ...] = ()) -> Make:
        """Export the first ``count`` rows of a buffer that grows."""
        return self._output(buffer, lambda facts, _: Output(buffer, (count(facts), *shape)))

    def _numbers(self, column: Numbers, count: Fact) -> Make:
        values, tags = (
            self._head(column.values, count),
            column.tags and self._head(column.tags, count),
        )
        if column.tags and column.values.type == "f":
            self.exit.tag_columns.append((column.tags, lambda facts: 0, count))
        return lambda d: list_of_numbers(values(d), tags(d) if tags else None, column.kinds)

    def _write_dict(self, source: Source, table: KeyTable) -> None:
        t = self._t
        count = self._fact(t.b.load(keyed_dicts.counter(t, source)))
        keys, values = (
            self._head(table.keys, count),
            self._numbers(keyed_dicts.growing_values(t, source), count),
        )

        def write(d: Delivery) -> None:
            holder = d.surroundings[source]
            new = table.unpacked(np.asarray(keys(d))[len(holder) :], d.surroundings)
            assign(holder, "values", None, dict(zip([*holder, *new], values(d), strict=True)))

        self.exit.actions.append(write)

    def _export(self, x: Symbol) -> Make:
        source = self._t.origins.get(x) or getattr(x, "source", None)
        if isinstance(x, Constant):
            return lambda d: x.value
        if isinstance(x, Row):
            index = self._fact(x.index)
            return lambda d: d.surroundings[x.source][index(d.facts)]
        if source is not None:
            return lambda d: d.surroundings[source]
        if isinstance(x, Number):
            return self._number(x)
        if isinstance(x, Array):
            return self._array(x)
        if isinstance(x, Object):
            if x not in self._objects:
                self._objects[x] = lambda d: d.made[x]  # In case the object refers to itself.
                self._objects[x] = self._object(x)
            return self._objects[x]
        if isinstance(x, Tuple) and x.kind not in (partial, super):
            parts, kind = list(map(self._export, x.items)), x.kind
            return lambda d: (kind if kind is not tuple else lambda *items: items)(
                *[part(d) for part in parts]
            )
        if isinstance(x, Method):
            function, this = self._export(x.function), self._export(x.this)
            return lambda d: (
                getattr(this(d), f) if type(f := function(d)) is str else MethodType(f, this(d))
            )
        if isinstance(x, Function) and not x.keyword_defaults:
            scope, cells = self._export(x.scope), self._export(Tuple(x.cells))
            defaults = self._export(x.defaults or Constant(None))
            return lambda d: FunctionType(x.code, scope(d), None, defaults(d), cells(d))
        raise Unsupported("it creates a function that is still in use after the loop")

    def _number(self, x: Number) -> Make:
        if (value := x.value) is not None:
            return lambda d: value
        slot, tag = Buffer(x.dtype, 1, "state"), self._fact(x.tag)
        kinds = {tag_of(kind): kind for kind in x.kinds}
        elements.store(self._t.b, slot, 0, x.x)

        def is_whole(facts: Facts) -> bool:
            return x.dtype.kind == "f" and not tag(facts) & IS_FLOAT

        result = self._output(
            slot, lambda facts, _: Output(slot, (), float if is_whole(facts) else kinds[tag(facts)])
        )
        return lambda d: kinds[tag(d.facts)](int(result(d))) if is_whole(d.facts) else result(d)

    def _base(self, buffer: Buffer) -> Make:
        """Export one array that covers all the reachable elements of a buffer."""
        t = self._t
        if buffer in t.interface.arrays:
            source = t.interface.arrays[buffer]
            return lambda d: d.surroundings[source]
        if not merging.is_movable(t, buffer):
            raise Unsupported(
                "it takes an array from a list, and that array is still in use after the loop"
            )
        if buffer not in self._bases:
            whole = next((x for x in self._views[buffer] if x.is_whole), None)
            if whole is not None:
                shape = list(map(self._fact, whole.shape))
            elif buffer.size is not None:
                shape = [self._fact(buffer.size)]
            else:
                b, end = t.b, t.b.constant(0)
                for x in self._views[buffer]:
                    steps = [
                        b.op("max", b.op("mul", b.op("sub", n, 1), step), 0)
                        for n, step in zip(x.shape, x.strides, strict=True)
                    ]
                    last = b.op("add", b.op("floordiv", b.sum([x.offset, *steps]), buffer.width), 1)
                    end = b.op(
                        "max", end, b.op("select", b.op("eq", b.product(x.shape), 0), 0, last)
                    )
                shape = [self._fact(end)]
            self._bases[buffer] = self._output(
                buffer, lambda facts, _: Output(buffer, tuple(n(facts) for n in shape))
            )
        return self._bases[buffer]

    def _array(self, x: Array) -> Make:
        base = self._base(x.buffer)
        if x.is_whole:
            is_own = x.buffer.role != "input" and x.buffer not in self._t.state.shared
            if not is_own:
                columns.leave_old_item_to_python(self._t, x)
            return base if is_own else self._identified(x.identity, base)
        if x.buffer.role != "input" and x.buffer in self._t.state.shared:
            self._t.separate()  # ``x`` may be a view of a copy, and not of the original.
        numbers = [self._fact(n) for n in (x.offset, *x.shape, *x.strides)]
        return self._identified(
            x.identity, lambda d: view_of(base(d), x, [n(d.facts) for n in numbers])
        )

    def _identified(self, identity: Instruction, make: Make) -> Make:
        """Wrap ``make`` so that symbols with equal identities become one Python object."""
        position, sources = self._store_fact(identity), self._t.interface.identities
        self.exit.identities.append(position)
        return lambda d: by_identity(d, d.facts[position], sources, make)

    def _object(self, x: Object) -> Make:
        t, kind = self._t, x.kind
        fields = {key: value for key, value in t.state.heap[x].items() if key is not IDENTITY}
        given: Make = self._export(Tuple(()))  # The arguments that create the empty container.
        parts: dict[Any, Make]
        if kind in records.MAKERS:
            table, at = self._export(fields["table"]), self._fact(fields["position"].x)
            return lambda d: d.made.setdefault(x, records.MAKERS[kind](table(d), at(d.facts)))
        if kind in (list, deque):
            items = (
                self._items(Table(t, x), None)
                if "stop" in fields
                else self._export(fields["items"])
            )
            given = self._export(Tuple((Tuple(()), fields["limit"]))) if kind is deque else given
            parts, how = {None: items}, "items"
        elif kind is CellType:
            contents = [self._export(each) for each in fields.values() if each is not UNBOUND]
            parts, how = {"cell_contents": contents[0]} if contents else {}, "attribute"
        elif isinstance(kind, type) and (kind.__module__ != "builtins" or kind is dict):
            given = self._export(Tuple((fields.pop(FACTORY),))) if FACTORY in fields else given
            parts = {key: self._export(value) for key, value in fields.items()}
            how = "item" if issubclass(kind, dict) else "attribute"
        else:
            raise Unsupported(
                f"it creates {wording.describe(x)} that is still in use after the loop"
            )

        def make(d: Delivery) -> Any:
            if x not in d.made:
                d.made[x] = kind.__new__(kind) if how == "attribute" else kind(*given(d))
                for key, part in parts.items():
                    assign(d.made[x], how, key, part(d))
            return d.made[x]

        if x not in t.state.shared:
            return make
        identity = t.state.heap[x][IDENTITY].x
        t.guard(
            elements.truth(t.b, identity),
            "it takes an item that a list had before the loop, and still refers to it afterwards",
        )
        return self._identified(identity, make)

    def _extend(self, obj: Object) -> Make:
        t, source = self._t, obj.source
        assert source is not None
        table, is_rewritten = Table(t, obj), obj in t.rewritten
        if is_rewritten and not table.holds_objects:
            whole = self._items(table, None)
            return lambda d: assign(d.surroundings[source], "items", None, whole(d))
        items = self._items(table, t.b.op("max", t.loaded[obj, "stop"].x, table.start))
        if is_rewritten:
            start = self._fact(table.start)

            def shift(d: Delivery) -> None:
                holder = d.surroundings[source]
                assign(holder, "items", None, [*list(holder)[start(d.facts) :], *items(d)])

            return shift
        return lambda d: call(d.surroundings[source].extend, items(d))

    def _items(self, table: Table, first: Instruction | None) -> Make:
        """Export the items of a table as a list, from position ``first`` if that is given."""
        start, stop = self._fact(first or table.start), self._fact(table.stop)
        rest, sources = iter(table.columns), self._t.interface.identities

        def part(buffer: Buffer, shape: tuple[int, ...] = ()) -> Make:
            whole = self._head(buffer, stop, shape)
            return lambda d: whole(d)[start(d.facts) :] if start(d.facts) else whole(d)

        def aliases(column: Any) -> Callable[[Delivery, list[Any]], list[Any]]:
            buffer, which = column.identities, len(self.exit.identity_columns)
            self.exit.identity_columns.append((buffer, start, stop))
            self._keep(buffer)
            return lambda d, items: with_aliases(d, items, d.aliases[which], sources)

        def ragged(kind: type) -> Make:
            aliased, ends, column = aliases(next(rest)), self._head(next(rest)[0], stop), next(rest)
            assert isinstance(column, Numbers)
            count = self._fact(table.elements_before(table.stop))
            whole = (
                self._numbers(column, count) if kind is list else self._head(column.values, count)
            )
            return lambda d: aliased(d, list_of_parts(whole(d), ends(d), start(d.facts)))

        def build(layout: Layout) -> Make:
            if layout.form is Ragged:
                return ragged(layout.detail)
            if layout.form is Constant:
                return lambda d: [layout.detail] * (stop(d.facts) - start(d.facts))
            if layout.form is Row:
                positions, source = part(next(rest)[0]), layout.detail[0]
                return lambda d: [
                    d.surroundings[source][i] for i in np.asarray(positions(d)).tolist()
                ]
            if layout.form not in (Number, Array):
                aliased = None if issubclass(layout.form, tuple) else aliases(next(rest))
                parts = list(map(build, layout.parts))

                def records(d: Delivery) -> list[Any]:
                    count = stop(d.facts) - start(d.facts)
                    made = list_of_records(layout, [each(d) for each in parts], count)
                    return aliased(d, made) if aliased else made

                return records
            column = next(rest)
            if isinstance(column, Rows):
                values, of_rows = part(column.values, column.shape), aliases(column)
                return lambda d: of_rows(d, list_of_rows(values(d)))
            assert isinstance(column, Numbers)
            values, tags = part(column.values), column.tags and part(column.tags)
            if column.tags and column.values.type == "f":
                self.exit.tag_columns.append((column.tags, start, stop))
            return lambda d: list_of_numbers(values(d), tags(d) if tags else None, column.kinds)

        return build(table.layout)
