"""Iterators over ranges, sequences and dicts, and ``zip``, ``enumerate`` and ``map`` of those."""

from __future__ import annotations

import itertools
import sys
from collections import deque
from collections.abc import Sequence
from types import GeneratorType
from typing import Any

import numpy as np

from npgrad.capture.call_hooks import call
from npgrad.capture.loop_hooks import parts_of
from npgrad.compiler.loops import inputs, scalars, sequences
from npgrad.compiler.loops.sources import STEPS, Source
from npgrad.compiler.loops.translation import Translation
from npgrad.compiler.loops.values import (
    UNBOUND,
    Fork,
    Number,
    Object,
    Result,
    Resume,
    Symbol,
    Then,
    Tuple,
    Unsupported,
)
from npgrad.compiler.native.program import Instruction
from npgrad.memory.elements import Elements

COUNTING, FORWARD, BACKWARD = "range iterator", "iterator", "reversed iterator"
_OF_RANGES = type(iter(range(0)))
_FORWARD = {type(iter([])), type(iter(())), type(iter(np.empty(0)))}
_BACKWARD = {type(reversed([])), reversed}
_KINDS = (COUNTING, FORWARD, BACKWARD, zip, enumerate, map, GeneratorType)


def is_iterator(x: Symbol) -> bool:
    return isinstance(x, Object) and x.source is None and x.kind in _KINDS


def over(t: Translation, x: Symbol, backward: bool = False) -> Object:
    """``iter`` or ``reversed`` of a sequence."""
    b = t.b
    if isinstance(x, Tuple) and x.kind is range:
        (start, _, step), count = (
            (scalars.as_index(t, each) for each in x.items),
            sequences.length(t, x),
        )
        if backward:
            start, step = (
                b.op("add", start, b.op("mul", b.op("sub", count, 1), step)),
                b.op("sub", 0, step),
            )
        return t.new(
            COUNTING, {"next": t.integer(start), "left": t.integer(count), "step": t.integer(step)}
        )
    first = b.op("sub", sequences.length(t, x), 1) if backward else 0
    return t.new(BACKWARD if backward else FORWARD, {"sequence": x, "next": t.integer(first)})


def combined(t: Translation, kind: type, parts: Sequence[Symbol], **more: Symbol) -> Object:
    """A ``zip``, an ``enumerate`` or a ``map`` of iterators."""
    return t.new(kind, {"parts": Tuple(tuple(parts)), **more})


def _get(t: Translation, iterator: Object, name: str) -> Any:
    found = t.state.heap[iterator][name]
    return found.x if isinstance(found, Number) else found.items if name == "parts" else found


def remaining(t: Translation, iterator: Symbol) -> int | None:
    """How many items are left, if that is a constant."""
    if not isinstance(iterator, Object) or not is_iterator(iterator):
        return None
    if iterator.kind == COUNTING:
        return _get(t, iterator, "left").value
    if iterator.kind in (FORWARD, BACKWARD):
        position = _get(t, iterator, "next")
        if iterator.kind == BACKWARD:
            return t.b.op("add", position, 1).value
        return t.b.op("sub", sequences.length(t, _get(t, iterator, "sequence")), position).value
    if iterator.kind is GeneratorType:
        frame = t.state.heap[iterator].get("frame")
        if frame is None:
            return 0
        inner = [x for x in (*frame.stack, *frame.variables.values()) if is_iterator(x)]
        counts = {remaining(t, x) for x in inner[:1]} if ".0" in frame.flow.names else {None}
        return counts.pop() if len(frame.flow.loops) == 1 and counts else None
    known = [n for part in _get(t, iterator, "parts") if (n := remaining(t, part)) is not None]
    return min(known, default=None)


def holds_objects(t: Translation, iterator: Symbol) -> bool:
    """Whether it goes through a short sequence whose items could not share a variable."""
    if (
        not isinstance(iterator, Object)
        or not is_iterator(iterator)
        or iterator.kind in (COUNTING, GeneratorType)
    ):
        return False
    if iterator.kind in (FORWARD, BACKWARD):
        return sequences.known_items(t, _get(t, iterator, "sequence")) is not None
    return any(holds_objects(t, part) for part in _get(t, iterator, "parts"))


def advance(t: Translation, iterator: Symbol) -> Result:
    """The next item, or ``UNBOUND``."""
    if not isinstance(iterator, Object) or not is_iterator(iterator):
        raise Unsupported(f"it steps {sequences.describe(iterator)}")
    b, kind = t.b, iterator.kind
    if kind is GeneratorType:
        return Resume(iterator)
    if kind in (zip, enumerate, map):
        return _gather(t, iterator, [])
    position: Instruction = _get(t, iterator, "next")

    def take() -> Result:
        if kind == COUNTING:
            t.set(iterator, "next", t.integer(b.op("add", position, _get(t, iterator, "step"))))
            t.set(iterator, "left", t.integer(b.op("sub", _get(t, iterator, "left"), 1)))
            return t.integer(position)
        t.set(iterator, "next", t.integer(b.op("add", position, 1 if kind == FORWARD else -1)))
        return sequences.item(t, _get(t, iterator, "sequence"), position)

    if kind == COUNTING:
        has_more = b.op("lt", 0, _get(t, iterator, "left"))
    else:
        has_more = b.op("below", position, sequences.length(t, _get(t, iterator, "sequence")))
    return Fork([(has_more, take), (b.constant(True), lambda: UNBOUND)])


def _gather(t: Translation, iterator: Object, taken: Sequence[Symbol]) -> Result:
    parts = _get(t, iterator, "parts")
    if len(taken) < len(parts):

        def go_on(x: Symbol, held: Sequence[Symbol]) -> Result:
            this: Any = held[0]
            if x is not UNBOUND:
                return _gather(t, this, [*held[1:], x])
            return _ended(t, this, len(held) - 1) if "strict" in t.state.heap[this] else UNBOUND

        return Then(lambda: advance(t, parts[len(taken)]), go_on, [iterator, *taken])
    if iterator.kind is map:
        return t.invoke(_get(t, iterator, "function"), *taken)
    if iterator.kind is zip:
        return Tuple(tuple(taken)) if taken else UNBOUND
    count = t.state.heap[iterator]["count"]
    t.set(iterator, "count", t.integer(t.b.op("add", count.x, 1)))
    return Tuple((count, *taken))


def _ended(t: Translation, iterator: Object, position: int, checked: int = 1) -> Result:
    """A strict ``zip`` raises unless all its parts end together."""
    parts = _get(t, iterator, "parts")
    t.guard(position == 0, "the parts of a zip differ in length")
    if checked == len(parts):
        return UNBOUND

    def go_on(x: Symbol, held: Sequence[Any]) -> Result:
        return _ended(t, held[0], int(x is not UNBOUND), checked + 1)

    return Then(lambda: advance(t, parts[checked]), go_on, [iterator])


def _sequence(iterator: Any) -> Any:
    return STEPS["sequence"](iterator, None)


def _position(iterator: Any) -> int:
    return int(STEPS["position"](iterator, None))


def _leaves(iterator: Any) -> list[Any]:
    return [leaf for part in parts_of(iterator) for leaf in _leaves(part)] or [iterator]


def _contains(iterator: Any, kind: type) -> bool:
    return type(iterator) is kind or any(_contains(part, kind) for part in parts_of(iterator))


def load(t: Translation, source: Source) -> Object:
    """The iterator of the loop itself."""
    x = t.surroundings[source]
    kind = type(x)
    t.require(source, lambda y: type(y) is kind)
    if kind in (zip, enumerate, map):
        return _load_combined(t, source, x)
    if kind is _OF_RANGES:
        step = inputs.load(t, source.then("sequence").then("getattr", "step"))
        t.require(source, lambda y: abs(_sequence(y).start) + abs(_sequence(y).stop) < 2**62)
        first = t.integer_input(lambda s: _sequence(s[source])[_position(s[source]) :].start)
        left = t.integer_input(lambda s: s[source].__length_hint__())
        return t.new(COUNTING, {"next": t.integer(first), "left": t.integer(left), "step": step})
    if kind not in _FORWARD and kind not in _BACKWARD:
        raise Unsupported(f"it iterates over a {kind.__name__}")
    sequence = inputs.load(t, source.then("sequence"))
    if not sequences.is_sequence(sequence):
        raise Unsupported(f"it iterates over {sequences.describe(sequence)}")
    position = t.integer(t.integer_input(lambda s: _position(s[source])))
    return t.new(
        FORWARD if kind in _FORWARD else BACKWARD, {"sequence": sequence, "next": position}
    )


def _load_combined(t: Translation, source: Source, x: Any) -> Object:
    kind, count = type(x), len(parts_of(x))
    if len(x.__reduce__()) > 2 and kind is map or (_contains(x, enumerate) and _contains(x, map)):
        raise Unsupported("it iterates over a strict map, or an enumerate of a map")
    if any(_contains(part, map) for part in parts_of(x)[:-1]):
        # Python repeats the step at which a later part ends, and would call the function again.
        raise Unsupported("it zips a map with something else")
    t.require(
        source,
        lambda y: len(parts_of(y)) == count and len(set(map(id, ends := _leaves(y)))) == len(ends),
    )
    first = int(kind is map)
    parts = [load(t, source.then("part", first + i)) for i in range(count)]
    if kind is enumerate:
        return combined(
            t, kind, parts, count=t.integer(t.integer_input(lambda s: s[source].__reduce__()[1][1]))
        )
    if kind is zip:
        return combined(
            t, kind, parts
        )  # Python itself takes the last step, which a strict one checks.
    function = source.then("part", 0)
    if getattr(t.surroundings[function], "func", None) is call:  # Capture has wrapped it.
        t.require(function, lambda y: getattr(y, "func", None) is call)
        function = function.then("getattr", "args").then("field", 0)
    return combined(t, kind, parts, function=inputs.load(t, function))


def skip(iterator: Any, count: int, is_finished: bool) -> None:
    """Move a real iterator on. If nothing will step it again, an enumerate need not count along."""
    if type(iterator) is enumerate and not is_finished:
        _count_along(iterator, count)
    elif parts := parts_of(iterator):
        for part in parts:
            skip(part, count, is_finished)
    elif type(iterator) is _OF_RANGES and sys.version_info >= (3, 12):
        iterator.__setstate__(count)
    elif count:
        iterator.__setstate__(
            _position(iterator) + (-count if type(iterator) in _BACKWARD else count)
        )


class _Blank(Elements):
    __slots__ = ()

    def __getitem__(self, i: int) -> None:
        return None


def _count_along(iterator: Any, count: int) -> None:
    """An enumerate can only be stepped. Its arrays are stepped without reading them."""
    held = [x for leaf in _leaves(iterator) if isinstance(x := leaf.__reduce__()[1][0], Elements)]
    kinds = list(map(type, held))
    try:
        for x in held:
            x.__class__ = _Blank
        deque(itertools.islice(iterator, count), 0)
    finally:
        for x, kind in zip(held, kinds, strict=True):
            x.__class__ = kind
