"""Stores a long outside list as columns: one array for each field of its items."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from npgrad.capture.hook_support import hand_over
from npgrad.capture.object_contents import MISSING
from npgrad.capture.shadow_buffers import resolve
from npgrad.compiler.loops import arrays, inputs, scalars
from npgrad.compiler.loops.sources import Source, Surroundings, category
from npgrad.compiler.loops.translation import Translation
from npgrad.compiler.loops.values import (
    NONE,
    Array,
    Constant,
    Fork,
    Kinds,
    Number,
    Result,
    Row,
    Symbol,
    Unsupported,
    dtype_of,
    family,
    tag_of,
)
from npgrad.compiler.native import elements
from npgrad.compiler.native.program import INT64, Buffer, Instruction
from npgrad.core.operands import as_operand
from npgrad.core.values import SCALAR_TYPES, raw
from npgrad.memory.elements import kinds_of

MAX_CATEGORIES = 16
COPIES_ITEMS = "it replaces the arrays of some column, so it reads them as copies"
# With up to this many distinct strings the path forks on each. With more, a string has no known
# value during translation.
MAX_TEXTS = 6


class Numbers(NamedTuple):
    """A column of numbers. It has ``tags`` if they may be of several types."""

    values: Buffer
    tags: Buffer | None
    kinds: Kinds

    def read(self, t: Translation, index: Instruction) -> Number:
        x = elements.load(t.b, self.values, t.b.op("mul", index, self.values.width))
        return (
            Number(x, self.kinds, t.b.load(self.tags, index))
            if self.tags
            else t.number(x, *self.kinds)
        )

    def write(self, t: Translation, index: Instruction, x: Number) -> None:
        at = t.b.op("mul", index, self.values.width)
        elements.store(t.b, self.values, at, scalars.widened(t, x, self.kinds))
        if self.tags:
            t.b.store(self.tags, index, x.tag)


class Arrays(NamedTuple):
    """A column of arrays, some of which the loop replaces."""

    values: Buffer


def _as_array(items: list[Any], dtype: np.dtype[Any]) -> Any:
    if SCALAR_TYPES.issuperset(map(type, items)):
        return np.array(items, dtype)
    return as_operand(resolve(items)).astype(dtype, copy=False)


def _fit(kinds: Kinds, items: list[Any]) -> bool:
    found = set(kinds_of(items))
    if not found <= kinds:
        return False
    if found.isdisjoint({int, np.int64, np.uint64}):
        return True
    whole = (
        items
        if found == {int} and set(map(type, items)) == {int}
        else [raw(x) for x in items if isinstance(raw(x), int | np.integer)]
    )
    limit = 2**63 if dtype_of(kinds).kind in "iu" else 2**53
    is_tracked = dtype_of(kinds).kind in "iu" and any(
        map(inputs.is_differentiated, items if whole is not items else ())
    )
    return -limit < min(whole, default=0) and max(whole, default=0) < limit and not is_tracked


def numbers(t: Translation, source: Source, more: Kinds = frozenset()) -> Numbers:
    """Return the column for a source that leads to a list of numbers.

    The column can also hold numbers of the types in ``more``.
    """
    if ("column", source) not in t.loaded:
        items = t.surroundings[source]
        kinds = frozenset(kinds_of(items)) | t.hints.get(("kinds", source), frozenset()) | more
        if ("varies", source) in t.hints:
            kinds = inputs.carried_kinds(kinds)
        if len(set(map(family, kinds))) != 1 or not kinds <= SCALAR_TYPES or not _fit(kinds, items):
            raise Unsupported(
                f"the items of {source.name} are not all real numbers, all complex or all booleans"
            )
        dtype, tags = dtype_of(kinds), {kind: tag_of(kind) for kind in kinds}
        if not elements.is_supported(dtype):
            raise Unsupported(f"{source.name} holds numbers of type {dtype}")
        t.require(source, partial(_fit, kinds), ("varies", source))
        values = t.input(dtype, None, lambda s: _as_array(s[source], dtype), is_array=True)
        column = Numbers(values, None, kinds)
        if len(kinds) > 1:
            get = lambda s: np.fromiter(map(tags.__getitem__, kinds_of(s[source])), np.int8)  # noqa: E731
            column = column._replace(tags=t.input(np.int8, None, get, is_array=True))
        t.loaded["column", source] = column
    return t.loaded["column", source]


def _are_plain(items: list[Any]) -> bool:
    return all(map(inputs.is_plain_array, items))


def stacked(t: Translation, source: Source, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Buffer:
    """Return the column for a source that leads to a list of arrays of one shape and dtype."""

    def fit(items: list[Any]) -> bool:
        return _are_plain(items) and all(
            x.shape == shape and x.dtype == dtype for x in map(raw, items)
        )

    if ("column", source) not in t.loaded:
        if not fit(t.surroundings[source]) or not elements.is_supported(dtype):
            raise Unsupported(
                f"the arrays in {source.name} do not all have the same shape and dtype"
            )
        t.require(source, fit)
        t.interface.stacked.append(source)
        t.loaded["column", source] = t.input(
            dtype, None, lambda s: _as_array(s[source], dtype), is_array=True
        )
        t.interface.rows[t.loaded["column", source]] = source
    return t.loaded["column", source]


def row_of(t: Translation, buffer: Buffer, index: Instruction, shape: Any) -> Array:
    """Return a read-only view of one array in a column. It has no link to the original object."""
    whole = arrays.whole(t, buffer, shape, 0)
    offset = t.b.product([index, buffer.width, *shape])
    return replace(arrays.view(whole, offset, whole.shape, whole.strides), is_writable=False)


def concatenated(
    t: Translation, source: Source, dtype: np.dtype[Any], rest: tuple[int, ...]
) -> Buffer:
    """Return the column for a source that leads to arrays which differ in their first length."""

    def fit(items: list[Any]) -> bool:
        return _are_plain(items) and all(
            x.ndim and (x.shape[1:], x.dtype) == (rest, dtype) for x in map(raw, items)
        )

    def get(s: Surroundings) -> Any:
        return np.concatenate(resolve(s[source])) if s[source] else np.zeros(0, dtype)

    if ("concatenated", source) not in t.loaded:
        if not fit(t.surroundings[source]) or not elements.is_supported(dtype):
            raise Unsupported(
                f"the arrays in {source.name} differ in dtype, or in more than their first axis"
            )
        t.require(source, fit)
        t.interface.stacked.append(source)
        t.loaded["concatenated", source] = t.input(dtype, None, get, is_array=True)
    return t.loaded["concatenated", source]


def part_of(
    t: Translation, buffer: Buffer, start: Instruction, length: Instruction, rest: Any
) -> Array:
    """Return a read-only view of one array in a column that ``concatenated`` has made."""
    first, whole = row_of(t, buffer, start, rest), arrays.whole(t, buffer, [length, *rest], 0)
    return arrays.view(first, first.offset, whole.shape, whole.strides)


def extent(t: Translation, source: Source, index: Instruction) -> tuple[Instruction, Instruction]:
    """Return the start and the length of one sequence in the concatenation of many."""
    b, lengths = t.b, set(map(len, t.surroundings[source]))
    if len(lengths) == 1 and ("ragged", source) not in t.hints:
        if ("extents", source) not in t.loaded:
            t.loaded["extents", source] = True
            t.require(source, lambda items: set(map(len, items)) <= lengths, ("ragged", source))
        return b.op("mul", index, *lengths), b.constant(*lengths)
    if ("extents", source) not in t.loaded:
        t.loaded["extents", source] = t.input(
            INT64, None, lambda s: np.cumsum([0, *map(len, s[source])]), is_array=True
        )
    start = b.load(t.loaded["extents", source], index)
    return start, b.op("sub", b.load(t.loaded["extents", source], b.op("add", index, 1)), start)


def _categories(items: list[Any]) -> list[Any]:
    kinds = dict.fromkeys(kinds_of(items))
    if all(kind in SCALAR_TYPES or kind in (tuple, list, dict, np.ndarray) for kind in kinds):
        return list(
            dict.fromkeys(category(kind(0)) if kind in SCALAR_TYPES else kind for kind in kinds)
        )
    return list(dict.fromkeys(map(category, items)))


def _text_type(items: list[Any]) -> type | None:
    """Return ``str`` or ``np.str_`` if all the items have that type, and otherwise ``None``."""
    kinds = set(map(type, items))
    if kinds not in ({str}, {np.str_}):
        return None
    hand_over(items)  # Under jit, a string may have been formatted from a traced number.
    return kinds.pop()


def text_codes(t: Translation, source: Source) -> Buffer:
    """Return the column for a list of strings. It holds an int code that equal strings share."""
    if ("text", source) not in t.loaded:
        t.loaded["text", source] = t.input(INT64, None, lambda s: s.codes_of(s[source]), True)
    return t.loaded["text", source]


def text_code(t: Translation, text: str) -> Instruction:
    if ("text", text) not in t.loaded:
        t.loaded["text", text] = t.integer_input(lambda s: s.text_codes[text])
    return t.loaded["text", text]


def _text(t: Translation, source: Source, index: Instruction, kind: type) -> Result:
    texts, hint = dict.fromkeys(t.surroundings[source]), ("texts vary", source)
    is_few = len(texts) <= MAX_TEXTS and hint not in t.hints and kind is str
    if ("texts", source) not in t.loaded:
        t.loaded["texts", source] = True
        t.require(source, lambda items: _text_type(items) is kind)
        if is_few:
            t.require(source, lambda items: texts.keys() >= set(items), hint)
    if not is_few:
        return Row(source, index, kind)
    code = t.b.load(text_codes(t, source), index)
    return Fork([(t.b.op("eq", code, text_code(t, x)), partial(Constant, x)) for x in texts])


def item(t: Translation, source: Source, index: Instruction) -> Result:
    """Return an item of the list at ``source``. The path forks if the items differ in category."""
    if (
        (items := t.surroundings[source])
        and isinstance(items[0], str)
        and (kind := _text_type(items))
    ):
        return _text(t, source, index, kind)
    if ("categories", source) not in t.loaded:
        found = t.loaded["categories", source] = _categories(t.surroundings[source])
        if found != [float]:  # The column of numbers has a stricter test.
            t.require(source, lambda items: set(_categories(items)) <= set(found))
    found = t.loaded["categories", source]
    if not 0 < len(found) <= MAX_CATEGORIES:
        raise Unsupported(
            f"{source.name} holds items of too many different types"
            if found
            else f"{source.name} is empty"
        )
    if len(found) == 1:
        return _item_of(t, source, index, found[0])
    if ("codes", source) not in t.loaded:
        codes = {each: code for code, each in enumerate(found)}
        get = lambda s: np.fromiter(map(codes.__getitem__, map(category, s[source])), np.int8)  # noqa: E731
        t.loaded["codes", source] = t.input(np.int8, None, get, is_array=True)
    code = t.b.load(t.loaded["codes", source], index)
    return Fork(
        [
            (t.b.op("eq", code, i), partial(_item_of, t, source.then("like", each), index, each))
            for i, each in enumerate(found)
        ]
    )


def _item_of(t: Translation, source: Source, index: Instruction, sort: Any) -> Symbol:
    if sort in (float, bool):
        return numbers(t, source).read(t, index)
    if not t.surroundings[source] and sort != (None,):
        raise Unsupported(f"{source.name} is empty")
    if sort == (None,):
        return NONE
    if isinstance(sort, tuple):  # All items of this category are the same object.
        return inputs.load(
            t, Source("fixed", None, sort[0]) if sort[0] is MISSING else source.then("field", 0)
        )
    if sort is np.ndarray:
        first, shapes = raw(t.surroundings[source][0]), {x.shape for x in t.surroundings[source]}
        if len(shapes) > 1:
            buffer = concatenated(t, source, first.dtype, first.shape[1:])
            return part_of(t, buffer, *extent(t, source, index), first.shape[1:])
        return _array_at(t, source, index)
    if source not in t.interface.row_sources and not issubclass(sort, tuple):
        t.interface.row_sources.append(source)
    t.classes_in_use.add(sort)
    return Row(source, index, sort)


def _array_at(t: Translation, source: Source, index: Instruction) -> Array:
    """Return an array of a column. It is a writable view, unless the loop replaces such arrays."""
    first = raw(t.surroundings[source][0])
    row = row_of(t, stacked(t, source, first.dtype, first.shape), index, first.shape)
    if ("is replaced", source) not in t.hints:
        is_filled_in = any(step.step == "like" for step in _ancestors(source))
        return replace(row, is_writable=not is_filled_in)
    copy = arrays.stored(arrays.copy(t, row))
    t.state.shared |= {copy.buffer}
    return replace(copy, identity=t.b.load(replacements(t, source), index))


def leave_old_item_to_python(t: Translation, x: Array) -> None:
    """Guard that ``x`` is not the copy of an original item, which cannot replace that item."""
    if COPIES_ITEMS in t.hints:
        t.guard(
            elements.truth(t.b, x.identity),
            "it stores an array that it took from a list whose arrays it also replaces",
        )


def replacements(t: Translation, source: Source) -> Buffer:
    """Return a buffer of the identities of the arrays in a column. The original ones have 0."""
    if ("replacements", source) not in t.loaded:
        none = lambda s: np.zeros(len(s[source]), INT64)  # noqa: E731
        t.loaded["replacements", source] = t.input(INT64, None, none, is_array=True)
    return t.loaded["replacements", source]


def _write_array(t: Translation, source: Source, index: Instruction, x: Array) -> None:
    first = raw(t.surroundings[source][0])
    row = row_of(t, stacked(t, source, first.dtype, first.shape), index, first.shape)
    if arrays.is_same_view(x, row):  # The last step of ``body.speed += change``.
        return
    if not x.is_whole or (x.dtype, tuple(n.value for n in x.shape)) != (first.dtype, first.shape):
        raise Unsupported(
            f"it stores a view, or an array of another shape or dtype, in {source.name}"
        )
    if ("is replaced", source) not in t.hints:
        t.hints[COPIES_ITEMS] = True
        t.retry(("is replaced", source))
    leave_old_item_to_python(t, x)
    t.share(x.buffer)
    t.interface.changed_columns[source] = Arrays(row.buffer)
    arrays.initialize(t, row, arrays.stored(x))
    t.b.store(replacements(t, source), index, x.identity)
    t.b.writes += 1


def write(t: Translation, source: Source, index: Instruction, value: Symbol) -> None:
    """Set an item of the list at ``source``. The Python list itself is updated after the run."""
    if any(step.step == "like" for step in _ancestors(source)):
        raise Unsupported(
            f"it changes an item of {source.name}, whose items are of different types"
        )
    sorts = _categories(t.surroundings[source])
    if isinstance(value, Array) and sorts == [np.ndarray]:
        return _write_array(t, source, index, value)
    if not isinstance(value, Number) or sorts not in ([float], [bool]):
        raise Unsupported(
            f"it replaces an item of {source.name}, and the old and new items are not both "
            "numbers or both arrays"
        )
    column = numbers(t, source)
    if not value.kinds <= column.kinds:
        if family(*list(value.kinds)[:1]) != family(*list(column.kinds)[:1]):
            raise Unsupported(
                f"it stores a number of another type than the others in {source.name}"
            )
        t.retry(("kinds", source), inputs.carried_kinds(column.kinds | value.kinds))
    t.interface.changed_columns[source] = column
    t.b.writes += 1
    column.write(t, index, value)


def _ancestors(source: Source | None) -> list[Source]:
    return [source, *_ancestors(source.parent)] if source else []


def put_back(source: Source, holders: Any, values: list[Any], assign: Callable[..., None]) -> None:
    """Write the new values of a column back into the objects from which it was gathered."""
    if source.step == "items":
        assign(holders, "items", None, values)
    elif source.step == "values":
        assign(holders, "values", None, dict(zip(holders, values, strict=True)))
    elif source.step == "all items":
        rest = iter(values)
        for holder in holders:
            assign(holder, "items", None, list(itertools.islice(rest, len(holder))))
    else:
        for holder, value in zip(holders, values, strict=True):
            assign(
                holder, "attribute" if source.step == "attributes" else "item", source.key, value
            )
