"""Dict and set keys that vary between iterations: ints, strings and short tuples of those.

A string is represented by an int code that equal strings share. At each entry, the keys of an
outside dict or set are put into a hash table, to which the loop may add.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from npgrad.compiler.loops import columns
from npgrad.compiler.loops.sources import Source, Surroundings
from npgrad.compiler.loops.translation import Translation
from npgrad.compiler.loops.values import Constant, Number, Row, Symbol, Tuple, Unsupported
from npgrad.compiler.native.program import INT64, Buffer, Instruction

_MAX_PARTS = 4
_FACTORS = (1_000_003, 998_244_353, 19_260_817)  # A hash is a sum over the parts of a key.
_ROOM = 1 << 14  # The least number of chains in a table that grows.
_WHOLE = frozenset({int, np.int64, np.int32})
_TEXT = frozenset({str, np.str_})
Form = tuple[type, ...] | type  # ``int``, ``str``, or a tuple of those.


class Key(NamedTuple):
    form: Form
    codes: tuple[Instruction, ...]
    types: tuple[type, ...] | None  # The exact types of its parts, if they are known.


def is_text(x: Symbol) -> bool:
    return (x.kind if isinstance(x, Row) else type(getattr(x, "value", None))) in _TEXT


def code_of_text(t: Translation, x: Any) -> Instruction:
    if isinstance(x, Constant):
        return columns.text_code(t, x.value)
    return t.b.load(columns.text_codes(t, x.source), x.index)


def key(t: Translation, x: Symbol) -> Key:
    if is_text(x):
        return Key(str, (code_of_text(t, x),), (x.kind if isinstance(x, Row) else type(x.value),))  # type: ignore[union-attr]
    if isinstance(x, Number) and x.kinds <= _WHOLE and isinstance(x.x, Instruction):
        return Key(int, (x.x,), tuple(x.kinds) if len(x.kinds) == 1 else None)
    parts: Sequence[Any] = ()
    if isinstance(x, Tuple) and issubclass(x.kind, tuple):
        parts = x.items
    elif isinstance(x, Row) and issubclass(x.kind, tuple):
        count = columns.extent(t, x.source, x.index)[1].value or 0
        parts = [columns.item(t, x.source.then("fields", i), x.index) for i in range(count)]
    keys = [key(t, part) for part in parts if isinstance(part, Number | Constant | Row)]
    if not 0 < len(keys) == len(parts) <= _MAX_PARTS or any(
        isinstance(k.form, tuple) for k in keys
    ):
        raise Unsupported(
            "it computes a dict or set key that is not an int, a string or a short tuple of those"
        )
    forms, types = [k.form for k in keys], [k.types[0] for k in keys if k.types]
    is_known = len(types) == len(keys) and getattr(x, "kind", None) is tuple
    return Key(tuple(forms), tuple(k.codes[0] for k in keys), tuple(types) if is_known else None)  # type: ignore[arg-type]


def equal(t: Translation, a: Key, b: Key) -> Instruction:
    pairs = zip(a.codes, b.codes, strict=False)
    return t.all_of([a.form == b.form, *(t.b.op("eq", *pair) for pair in pairs)])


def _parts(form: Form, keys: Collection[Any]) -> Iterator[tuple[Any, Collection[Any]]]:
    if isinstance(form, tuple):
        return zip(
            form, zip(*keys, strict=True) if len(keys) else itertools.repeat(()), strict=False
        )
    return iter([(form, keys)])


def _bits(form: Form) -> int:
    """Return the number of bits for each part of a key, so that all the parts fit in one int."""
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


def _weights(form: Form) -> tuple[int, ...]:
    return (1, *_FACTORS)[: len(form) if isinstance(form, tuple) else 1]


def _chains(source: Source, form: Form, room: int, s: Surroundings) -> tuple[Any, Any, Any]:
    """Build the contents of a ``KeyTable``'s buffers: the chain heads, the links and the keys."""
    keys, bits = s[source], _bits(form)
    packed, hashes = np.zeros((2, len(keys)), INT64)
    for weight, (kind, part) in zip(_weights(form), _parts(form, keys), strict=True):
        codes = s.codes_of(part) if kind is str else np.fromiter(part, INT64, len(keys))
        packed = (packed << bits) + codes + (1 << bits - 1)
        # A code that is too large can never be found: ``_hashed`` guards against it.
        packed[(codes >= 1 << bits - 1) | (packed < 0)] = -1
        hashes += weight * (codes + (1 << bits - 1))
    heads, links = np.full(max(2 * len(keys), room) | 1, -1), np.full(len(keys), -1)
    hashes %= len(heads)
    order = np.argsort(hashes)
    follows = hashes[order[1:]] == hashes[order[:-1]]
    links[order[1:][follows]] = order[:-1][follows]
    lasts = order[np.append(~follows, True)] if len(keys) else order
    heads[hashes[lasts]] = lasts
    return heads, links, packed


class KeyTable:
    """A chained hash table of the keys of an outside dict or set, each packed into one int.

    Attributes
    ----------
    types
        The types of the parts of the keys that the loop adds.
    """

    def __init__(self, t: Translation, source: Source, form: Form) -> None:
        if not _fit(form, t.surroundings[source]):
            raise Unsupported(
                f"the keys of {source.name} are not all of the same type as the key that it looks "
                "up"
            )
        t.require(source, partial(_fit, form))
        self.form, self.types = form, tuple[type, ...]()
        room = _ROOM if grows(t, source) else 0

        def contents(i: int, s: Surroundings) -> Any:
            if (source, form) not in s.chains:
                s.chains[source, form] = _chains(source, form, room, s)
            return s.chains[source, form][i]

        buffers = (t.input(INT64, None, partial(contents, i), is_array=True) for i in range(3))
        self.heads, self.links, self.keys = buffers
        self.size = t.integer_input(lambda s: len(contents(0, s)))

    def _hashed(self, t: Translation, x: Key) -> tuple[Instruction, Instruction]:
        b, bits, packed, total = t.b, _bits(self.form), t.b.constant(0), t.b.constant(0)
        for weight, code in zip(_weights(self.form), x.codes, strict=True):
            t.guard(b.op("le", -(1 << bits - 1), code), "a dict or set key is too large an integer")
            t.guard(b.op("lt", code, 1 << bits - 1), "a dict or set key is too large an integer")
            shifted = b.op("add", code, 1 << bits - 1)
            packed = b.op("add", b.op("mul", packed, 1 << bits), shifted)
            total = b.op("add", total, b.op("mul", shifted, weight))
        return packed, b.op("mod", total, self.size)

    def find(self, t: Translation, x: Key) -> Instruction:
        b, (packed, chain), found = t.b, self._hashed(t, x), Buffer(INT64, 2)
        b.store(found, 0, b.load(self.heads, chain))
        b.store(found, 1, -1)
        with t.repeat() as go_on_if:
            at = b.load(found, 0)
            go_on_if(b.op("le", 0, at))
            is_equal = b.op("eq", b.load(self.keys, at), packed)
            b.store(found, 0, b.op("select", is_equal, -1, b.load(self.links, at)))
            b.store(found, 1, b.op("select", is_equal, at, -1))
        return b.load(found, 1)

    def expect(self, x: Key) -> None:
        if x.types is None or self.types not in ((), x.types):
            raise Unsupported("it adds keys of several types to a dict")
        self.types = x.types

    def add(self, t: Translation, x: Key, at: Instruction) -> None:
        """Add a new key at position ``at``, which is the end of the table."""
        b, (packed, chain) = t.b, self._hashed(t, x)
        t.guard(
            b.op("lt", at, b.op("mul", self.size, 4)),
            "a dict has outgrown the space that was reserved for it",
        )
        for buffer, value in (self.keys, packed), (self.links, b.load(self.heads, chain)):
            b.reserve(buffer, b.op("add", at, 1))
            b.store(buffer, at, value)
        b.store(self.heads, chain, at)

    def unpacked(self, packed: np.ndarray, s: Surroundings) -> list[Hashable]:
        """Convert the packed keys that the loop has added to Python objects."""
        bits, texts, parts = _bits(self.form), list(s.text_codes), []
        for i, kind in enumerate(reversed(self.types)):
            codes = ((packed >> bits * i & (1 << bits) - 1) - (1 << bits - 1)).tolist()
            items = map(texts.__getitem__, codes) if kind in _TEXT else codes
            parts.append(list(map(kind, items)))
        return (
            list(zip(*parts[::-1], strict=True)) if isinstance(self.form, tuple) else sum(parts, [])
        )


def grows(t: Translation, source: Source | None) -> bool:
    return ("gains keys", source) in t.hints


def table_of(t: Translation, source: Source, form: Form) -> KeyTable:
    known = t.loaded.setdefault(("keys", source), {})
    if form not in known:
        if known and grows(t, source):
            raise Unsupported(f"it uses keys of several types with {source.name}")
        known[form] = KeyTable(t, source, form)
    return known[form]


def position(t: Translation, source: Source, x: Symbol) -> Instruction:
    """Return the position of a key among the keys of an outside dict or set, or -1."""
    wanted = key(t, x)
    return table_of(t, source, wanted.form).find(t, wanted)


def position_of_constant(t: Translation, source: Source, wanted: Hashable) -> Instruction:
    if ("position", source, wanted) not in t.loaded:
        positions = source.then("positions")
        t.loaded["position", source, wanted] = t.integer_input(
            lambda s: s[positions].get(wanted, -1)
        )
    return t.loaded["position", source, wanted]
