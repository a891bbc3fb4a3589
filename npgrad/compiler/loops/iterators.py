"""Iterators over ranges, sequences and dicts, and ``zip``, ``enumerate`` and ``map`` of those."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from types import GeneratorType
from typing import Any

from npgrad.compiler.loops import mappings, scalars, sequences, wording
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
from npgrad.compiler.native.builder import Operand
from npgrad.compiler.native.program import Instruction

COUNTING, FORWARD, BACKWARD = "range iterator", "iterator", "reversed iterator"
ENDED = 1 << 62  # The position of an iterator that has ended, even if its list grows again.
OUTSIDE = "the sources of the outside iterators that the loop steps"
_KINDS = (COUNTING, FORWARD, BACKWARD, zip, enumerate, map, GeneratorType)


def is_iterator(x: Symbol) -> bool:
    return isinstance(x, Object) and x.source is None and x.kind in _KINDS


def _take_over(t: Translation, x: Symbol) -> None:
    """If ``x`` is an outside iterator, restart the translation with it as part of the state."""
    if isinstance(x, Object) and x.source is not None and hasattr(x.kind, "__next__"):
        known = t.hints.get(OUTSIDE, {})
        if x.source not in known:
            t.retry(OUTSIDE, {**known, x.source: None})


def over(t: Translation, x: Symbol, backward: bool = False) -> Object:
    """Return ``iter(x)`` for a sequence, or ``reversed(x)`` if ``backward`` is true."""
    b = t.b
    if not sequences.is_sequence(x):
        _take_over(t, x)
        raise Unsupported(f"it iterates over {wording.describe(x)}")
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
    return t.new(BACKWARD if backward else FORWARD, fields_for(t, x, first))


def fields_for(t: Translation, sequence: Symbol, position: Operand) -> dict[str, Symbol]:
    """Return the fields of an iterator that is at ``position`` in a sequence."""
    fields = {"sequence": sequence, "next": t.integer(position)}
    if getattr(sequence, "kind", None) in (
        deque,
        *mappings.VIEWS,
    ):  # Python raises if it changes meanwhile.
        fields["length"] = t.integer(sequences.length(t, sequence))
    return fields


def combined(t: Translation, kind: type, parts: Sequence[Symbol], **more: Symbol) -> Object:
    """Return a ``zip``, an ``enumerate`` or a ``map`` of iterators."""
    return t.new(kind, {"parts": Tuple(tuple(parts)), **more})


def _get(t: Translation, iterator: Object, name: str) -> Any:
    found = t.state.heap[iterator][name]
    return found.x if isinstance(found, Number) else found.items if name == "parts" else found


def remaining(t: Translation, iterator: Symbol) -> int | None:
    """Return how many items an iterator has left, or ``None`` if that is not a constant."""
    if not isinstance(iterator, Object) or not is_iterator(iterator):
        return None
    if iterator.kind == COUNTING:
        return _get(t, iterator, "left").value
    if iterator.kind in (FORWARD, BACKWARD):
        position = _get(t, iterator, "next")
        if position.value == ENDED:
            return 0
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
    """Return whether an iterator runs over a short sequence that is stored as separate items.

    Such items may be unable to share a variable, so a loop over them is unrolled.
    """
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
    """Return the next item, or ``UNBOUND`` if the iterator is exhausted."""
    if not isinstance(iterator, Object) or not is_iterator(iterator):
        _take_over(t, iterator)
        raise Unsupported(f"it takes the next item of {wording.describe(iterator)}")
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
        length = sequences.length(t, _get(t, iterator, "sequence"))
        if "length" in t.state.heap[iterator]:
            t.guard(
                b.op("eq", length, _get(t, iterator, "length")),
                "it changes the length of a deque or a dict while iterating over it",
            )
        has_more = b.op("below", position, length)

    def end() -> Result:
        if kind != COUNTING:
            t.set(iterator, "next", t.integer(ENDED))
        return UNBOUND

    return Fork([(has_more, take), (b.constant(True), end)])


def _gather(t: Translation, iterator: Object, taken: Sequence[Symbol]) -> Result:
    parts = _get(t, iterator, "parts")
    if len(taken) < len(parts):

        def go_on(x: Symbol, saved: Sequence[Symbol]) -> Result:
            this: Any = saved[0]
            if x is not UNBOUND:
                return _gather(t, this, [*saved[1:], x])
            return _ended(t, this, len(saved) - 1) if "strict" in t.state.heap[this] else UNBOUND

        return Then(lambda: advance(t, parts[len(taken)]), go_on, [iterator, *taken])
    if iterator.kind is map:
        return t.invoke(_get(t, iterator, "function"), *taken)
    if iterator.kind is zip:
        return Tuple(tuple(taken)) if taken else UNBOUND
    count = t.state.heap[iterator]["count"]
    t.set(iterator, "count", t.integer(t.b.op("add", count.x, 1)))
    return Tuple((count, *taken))


def _ended(t: Translation, iterator: Object, position: int, checked: int = 1) -> Result:
    """End a strict ``zip``, and guard that all its iterators end together."""
    parts = _get(t, iterator, "parts")
    t.guard(position == 0, "the arguments of zip(..., strict=True) differ in length")
    if checked == len(parts):
        return UNBOUND

    def go_on(x: Symbol, saved: Sequence[Any]) -> Result:
        return _ended(t, saved[0], int(x is not UNBOUND), checked + 1)

    return Then(lambda: advance(t, parts[checked]), go_on, [iterator])
