"""Ints, text and tuples of those, as keys that differ from one iteration to the next.

Text is a number that equal strings share. A key is found by a binary search among the keys of an
outside dict or set, which are sorted at each entry.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from npgrad.compiler.loops import arrays, columns, reductions
from npgrad.compiler.loops.sources import Source, Surroundings
from npgrad.compiler.loops.translation import Translation
from npgrad.compiler.loops.values import Constant, Number, Row, Symbol, Tuple, Unsupported
from npgrad.compiler.native.program import INT64, Instruction

_MAX_PARTS = 4
_WHOLE = frozenset({int, np.int64, np.int32})
_TEXT = frozenset({str, np.str_})
Form = tuple[type, ...] | type  # ``int``, ``str``, or a tuple of those.


class Key(NamedTuple):
    form: Form
    codes: tuple[Instruction, ...]


def is_text(x: Symbol) -> bool:
    return (x.kind if isinstance(x, Row) else type(getattr(x, "value", None))) in _TEXT


def _codes(s: Surroundings, texts: Collection[str]) -> np.ndarray:
    return np.fromiter(map(s.text_codes.__getitem__, texts), INT64, len(texts))


def code_of_text(t: Translation, x: Any) -> Instruction:
    if isinstance(x, Constant):
        if ("text", x.value) not in t.loaded:
            t.loaded["text", x.value] = t.integer_input(lambda s: s.text_codes[x.value])
        return t.loaded["text", x.value]
    if ("text", x.source) not in t.loaded:
        t.loaded["text", x.source] = t.input(INT64, None, lambda s: _codes(s, s[x.source]), True)
    return t.b.load(t.loaded["text", x.source], x.index)


def key(t: Translation, x: Symbol) -> Key:
    if is_text(x):
        return Key(str, (code_of_text(t, x),))
    if isinstance(x, Number) and x.kinds <= _WHOLE and isinstance(x.x, Instruction):
        return Key(int, (x.x,))
    parts: Sequence[Any] = ()
    if isinstance(x, Tuple) and issubclass(x.kind, tuple):
        parts = x.items
    elif isinstance(x, Row) and issubclass(x.kind, tuple):
        count = columns.extent(t, x.source, x.index)[1].value or 0
        parts = [columns.item(t, x.source.then("fields", i), x.index) for i in range(count)]
    keys = [key(t, part) for part in parts if isinstance(part, Number | Constant | Row)]
    if not 0 < len(keys) == len(parts) <= _MAX_PARTS or any(len(k.codes) > 1 for k in keys):
        raise Unsupported("a key that varies is not an int, text or a short tuple of those")
    return Key(tuple(k.form for k in keys), tuple(k.codes[0] for k in keys))  # type: ignore[arg-type]


def equal(t: Translation, a: Key, b: Key) -> Instruction:
    pairs = zip(a.codes, b.codes, strict=False)
    return t.all_of([a.form == b.form, *(t.b.op("eq", *pair) for pair in pairs)])


def _parts(form: Form, keys: Collection[Any]) -> Iterator[tuple[Any, Collection[Any]]]:
    if isinstance(form, tuple):
        return zip(form, zip(*keys, strict=True) if len(keys) else itertools.repeat(()), strict=False)
    return iter([(form, keys)])


def _bits(form: Form) -> int:
    """For each part of a key, so that all of them make one integer."""
    return 62 // (len(form) if isinstance(form, tuple) else 1)


def _fit(form: Form, keys: Collection[Any]) -> bool:
    if isinstance(form, tuple) and not all(type(x) is tuple and len(x) == len(form) for x in keys):
        return False
    limit = 1 << _bits(form) - 1
    return all(
        _TEXT.issuperset(map(type, part))
        if kind is str
        else _WHOLE.issuperset(map(type, part))
        and -limit <= min(part, default=0) <= max(part, default=0) < limit
        for kind, part in _parts(form, keys)
    )


def _table(source: Source, form: Form, s: Surroundings) -> np.ndarray:
    """The sorted keys, each as one integer, above their positions. A last one ends each search."""
    keys, bits = s[source], _bits(form)
    packed = np.zeros(len(keys), INT64)
    for kind, part in _parts(form, keys):
        codes = _codes(s, part) if kind is str else np.fromiter(part, INT64, len(keys))
        packed = (packed << bits) + codes + (1 << bits - 1)
    order = np.argsort(packed)
    return np.array([np.append(packed[order], np.iinfo(INT64).max), np.append(order, -1)])


def position(t: Translation, source: Source, x: Symbol) -> Instruction:
    """Where a key is among those of an outside collection, or -1."""
    b, (form, codes) = t.b, key(t, x)
    if ("keys", source, form) not in t.loaded:
        if not _fit(form, t.surroundings[source]):
            raise Unsupported(f"the keys of {source.name} are not all like the one that it is given")
        t.require(source, partial(_fit, form))
        t.loaded["keys", source, form] = (
            t.input(INT64, None, partial(_table, source, form), is_array=True),
            t.integer_input(lambda s: len(s[source]) + 1),
        )
    (table, count), bits, packed = t.loaded["keys", source, form], _bits(form), b.constant(0)
    for code in codes:
        shifted = b.op("add", code, 1 << bits - 1)
        t.guard(b.op("below", shifted, 1 << bits), "a key is too large")
        packed = b.op("add", b.op("mul", packed, 1 << bits), shifted)
    at = reductions.count_before(t, arrays.whole(t, table, [count], 0), packed, True)
    is_found = b.op("eq", b.load(table, at), packed)
    return b.op("select", is_found, b.load(table, b.op("add", count, at)), -1)


def position_of_constant(t: Translation, source: Source, wanted: Hashable) -> Instruction:
    if ("position", source, wanted) not in t.loaded:
        positions = source.then("positions")
        t.loaded["position", source, wanted] = t.integer_input(lambda s: s[positions].get(wanted, -1))
    return t.loaded["position", source, wanted]
