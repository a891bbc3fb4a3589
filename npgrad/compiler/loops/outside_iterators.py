"""Iterators and generators that exist before the loop.

Their positions are read at each entry, and the real objects are advanced after the run.
"""

from __future__ import annotations

import dis
import gc
import inspect
import itertools
import operator
import sys
from collections import deque
from collections.abc import Callable
from functools import partial
from types import CellType, CodeType, GeneratorType
from typing import Any, NamedTuple

import numpy as np

from npgrad.capture.call_hooks import call
from npgrad.capture.control_flow import Flow
from npgrad.capture.entered_functions import original_of
from npgrad.capture.hook_support import use
from npgrad.capture.iterator_state import iterators_in, parts_of, runs_code
from npgrad.compiler.loops import inputs, mappings, sequences, wording
from npgrad.compiler.loops.delivery import Delivery, Fact, Make, set_variables
from npgrad.compiler.loops.interpreter import flow_for
from npgrad.compiler.loops.iterators import BACKWARD, COUNTING, ENDED, FORWARD, OUTSIDE, fields_for
from npgrad.compiler.loops.sources import STEPS, Source
from npgrad.compiler.loops.translation import Requirement, Translation
from npgrad.compiler.loops.values import (
    NONE,
    UNBOUND,
    Constant,
    Fields,
    Frame,
    Object,
    Symbol,
    Tuple,
    Unsupported,
)
from npgrad.memory.elements import Elements

_OF_RANGES = type(iter(range(0)))
_FORWARD = {type(iter([])), type(iter(())), type(iter(np.empty(0))), type(iter(""))}
_BACKWARD = {type(reversed([])), reversed}
_EMPTY: dict[int, int] = {}
_OF_DICTS = {type(iter(x)): type(x) for x in (_EMPTY.keys(), _EMPTY.values(), _EMPTY.items())}
Export = Callable[[Symbol], Make]
_IS_SHARED = "something else holds the loop's iterator"


def _sequence_of(iterator: Any, key: None) -> Any:
    sequence = iterator.__reduce__()[1][0]
    return sequence.array if isinstance(sequence, Elements) else sequence


def _iterated_dict(iterator: Any, key: None) -> Any:
    return next((x for x in gc.get_referents(iterator) if isinstance(x, dict)), None)


def _generator_cells(generator: Any, key: None) -> dict[str, CellType] | None:
    code = generator.gi_code
    names = [x for x in code.co_varnames if x in code.co_cellvars]
    names += [x for x in (*code.co_cellvars, *code.co_freevars) if x not in names]
    cells = [x for x in gc.get_referents(generator) if type(x) is CellType]
    return dict(zip(names, cells, strict=True)) if len(names) == len(cells) else None


STEPS |= {
    "part": lambda iterator, i: iterator.__reduce__()[1][i],
    "sequence": _sequence_of,
    "iterated dict": _iterated_dict,
    "inner iterator": lambda generator, i: iterators_in(generator)[i],
    "generator variables": lambda generator, key: dict(generator.gi_frame.f_locals),
    "generator cells": _generator_cells,
}


class _Loaded(NamedTuple):
    obj: Object
    source: Source
    kind: type  # The type of the real iterator.
    fields: Fields  # The fields as they are before the loop.


class OutsideIterators:
    """The outside iterators of one translation. Each is an object in the state, with its source."""

    def __init__(self, t: Translation) -> None:
        self._t = t
        self._loaded: dict[int, _Loaded] = {}  # By the id of the real iterator, inner ones first.
        self._of_loop = 0  # How many of them make up the iterator of the loop itself.

    def load_all(self, own: Source | None) -> Tuple:
        """Load the loop's own iterator, and the others that the loop is known to advance."""
        t = self._t
        if own is not None:
            self._load(own)
        self._of_loop = len(self._loaded)
        for source in t.hints.get(OUTSIDE, ()):
            try:
                is_there = hasattr(type(t.surroundings[source]), "__next__")
            except (AttributeError, LookupError, TypeError):
                is_there = False
            if is_there and source not in t.hints.setdefault((OUTSIDE, "refused"), set()):
                try:
                    self._load(source)
                except Unsupported:  # Only the paths that advance this iterator are left to Python.
                    t.retry((OUTSIDE, "refused"), t.hints[OUTSIDE, "refused"] | {source})
        sources = [x.source for x in self._loaded.values()]
        if len(sources) > 1:
            t.interface.requirements.append(
                Requirement(lambda s: len({id(s[x]) for x in sources}) == len(sources))
            )
        return Tuple(tuple(x.obj for x in self._loaded.values()))

    def _load(self, source: Source) -> Object:
        t, x = self._t, self._t.surroundings[source]
        if id(x) in self._loaded:
            t.require_both(source, self._loaded[id(x)].source, operator.is_)
        else:
            t.require(source, partial(_is_of, type(x)))
            kind, fields = self._state(source, x)
            obj = t.new(kind, {**fields, "source": Constant(source)})
            self._loaded[id(x)], t.origins[obj] = _Loaded(obj, source, type(x), fields), source
        t.loaded[source] = obj = self._loaded[id(x)].obj
        return obj

    def _state(self, source: Source, x: Any) -> tuple[Any, Fields]:
        t, kind = self._t, type(x)
        if kind in (zip, enumerate, map):
            return kind, self._of_combination(source, x)
        if kind is GeneratorType:
            return kind, self._of_generator(source, x)
        if kind is _OF_RANGES:
            return COUNTING, self._of_range(source)
        sequence: Symbol
        if kind in _OF_DICTS and _is_in_order(x):
            t.require(source, _is_in_order)
            whole = source.then("iterated dict")
            if not mappings.is_mapping(mapping := inputs.load(t, whole)):
                raise Unsupported(f"it iterates over {wording.describe(mapping)}")
            sequence = mappings.view(t, mapping, _OF_DICTS[kind])
            position = t.integer_input(lambda s: len(s[whole]) - s[source].__length_hint__())
            return FORWARD, fields_for(t, sequence, position)
        if kind not in _FORWARD | _BACKWARD:
            raise Unsupported(f"it iterates over {wording.instance_of(kind)}")
        sequence = inputs.load(t, source.then("sequence"))
        if not sequences.is_sequence(sequence):
            raise Unsupported(f"it iterates over {wording.describe(sequence)}")
        position = t.integer_input(lambda s: _position(s[source]))
        direction = BACKWARD if kind in _BACKWARD else FORWARD
        return direction, fields_for(t, sequence, position)

    def _of_range(self, source: Source) -> Fields:
        t, whole = self._t, source.then("sequence")
        t.require(whole, lambda found: abs(found.start) + abs(found.stop) < 2**62)
        return {
            "next": t.integer(t.integer_input(lambda s: s[whole][_position(s[source]) :].start)),
            "left": t.integer(t.integer_input(lambda s: s[source].__length_hint__())),
            "step": inputs.load(t, whole.then("getattr", "step")),
        }

    def _of_combination(self, source: Source, x: Any) -> Fields:
        t, kind, count, is_strict = self._t, type(x), len(parts_of(x)), len(x.__reduce__()) > 2
        if is_strict and kind is map:
            raise Unsupported("it iterates over map(..., strict=True)")
        t.require(
            source, lambda y: len(parts_of(y)) == count and (len(y.__reduce__()) > 2) == is_strict
        )
        parts = (self._load(source.then("part", (kind is map) + i)) for i in range(count))
        fields: dict[str, Symbol] = {"parts": Tuple(tuple(parts))}
        if kind is enumerate:
            return fields | {"count": t.integer(t.integer_input(lambda s: _count(s[source])))}
        if kind is zip:
            return fields | {"strict": NONE} if is_strict else fields
        function = source.then("part", 0)
        if getattr(t.surroundings[function], "func", None) is call:  # Capture has wrapped it.
            t.require(function, lambda y: getattr(y, "func", None) is call)
            function = function.then("getattr", "args").then("field", 0)
        return fields | {"function": inputs.load(t, function)}

    def _of_generator(self, source: Source, x: Any) -> Fields:
        t, code, place = self._t, x.gi_code, _place(x)
        original = original_of(code)
        if original is None or x.gi_running:
            raise Unsupported(
                "it iterates over a generator from a library, or one that was created outside "
                "the function being differentiated"
            )
        t.require(source, lambda y: y.gi_code is code and not y.gi_running and _place(y) == place)
        if place is None:
            return {}
        flow = flow_for(original)
        is_new = inspect.getgeneratorstate(x) == inspect.GEN_CREATED
        at, depth = _suspension(flow, code, None if is_new else place)
        variables, cells = source.then("generator variables"), source.then("generator cells")
        if t.surroundings[cells] is None:
            raise Unsupported("a nested function uses a variable of a comprehension in a generator")
        stack = [self._load(source.then("inner iterator", i - depth)) for i in range(depth)]
        frame = Frame(
            flow,
            inputs.load(t, source.then("getattr", "gi_frame").then("getattr", "f_globals")),
            {name: inputs.load(t, cells.then("field", name)) for name in t.surroundings[cells]},
            {},
            [*stack, NONE],
            at + 1,
        )
        assigned = {step.arg for step in flow.steps if step.name == "STORE_FAST"}
        for name in sorted(flow.live[at + 1] - frame.cells.keys()):
            variable = variables.then("field", name)
            if name in assigned:
                t.hints["varies", variable] = True
            is_iterator = hasattr(type(t.surroundings[variable]), "__next__")
            frame.variables[name] = (
                self._load(variable) if is_iterator else inputs.load(t, variable)
            )
        return {"frame": frame}

    def to_move_on(self, ends_loop: bool) -> list[Object]:
        """Return the iterators that the user's code can still advance after the current exit."""
        t, privacy = self._t, Source("is private")
        is_dropped = ends_loop and t.surroundings[privacy] and _IS_SHARED not in t.hints
        if is_dropped and self._of_loop:
            t.require(privacy, bool, _IS_SHARED)
        return [x.obj for x in self._loaded.values()][self._of_loop * is_dropped :]

    def moves(
        self, objects: list[Object], export: Export, fact: Callable[[Any], Fact]
    ) -> list[Make]:
        """Return the actions that advance the real iterators to their positions in this state.

        An ``enumerate`` comes before the iterators inside it, since advancing it moves them too.
        """
        found = [self._move(x, export, fact) for x in self._loaded.values() if x.obj in objects]
        return [move for move in reversed(found) if move is not None]

    def _move(self, x: _Loaded, export: Export, fact: Callable[[Any], Fact]) -> Make | None:
        t, source = self._t, x.source
        fields = t.state.heap[x.obj]
        if x.kind is GeneratorType:
            return self._move_generator(x, fields.get("frame"), export)
        if x.kind in (zip, map):
            return None
        if x.kind is enumerate:
            if runs_code(t.surroundings[source]):
                raise Unsupported(
                    "it stops partway through an enumerate of a generator or a map that may be "
                    "used again"
                )
            t.require(source, lambda y: not runs_code(y))
        name = "count" if x.kind is enumerate else "left" if x.kind is _OF_RANGES else "next"
        if x.obj.kind in (FORWARD, BACKWARD):
            b, at = t.b, fields[name].x
            is_inside = b.op(
                "le",
                at,
                b.op("sub", sequences.length(t, fields["sequence"]), int(x.obj.kind == BACKWARD)),
            )
            t.guard(
                b.op("or", is_inside, b.op("eq", at, ENDED)),
                "an iterator is past the end of its list",
            )
        goal = fact(fields[name].x)
        return lambda d: _move_to(d.surroundings[source], goal(d.facts))

    def _move_generator(self, x: _Loaded, frame: Frame | None, export: Export) -> Make:
        source, old = x.source, x.fields.get("frame")
        if frame is None:
            return lambda d: d.surroundings[source].close()
        assert old is not None
        if (frame.position, frame.stack) != (old.position, old.stack):
            raise Unsupported(
                "it stops with a generator paused at another yield than the one it started from"
            )
        changed = {
            name: new
            for name, before in old.variables.items()
            if (new := frame.variables.get(name, UNBOUND)) is not before
        }
        if UNBOUND in changed.values():
            raise Unsupported("a generator deletes a variable")
        makers = {name: export(new) for name, new in changed.items()}

        def move(d: Delivery) -> None:
            values = {name: make(d) for name, make in makers.items()}
            set_variables(d.surroundings[source].gi_frame, values)

        return move


def _is_of(kind: type, iterator: Any) -> bool:
    use(iterator)
    return type(iterator) is kind


def _is_in_order(iterator: Any) -> bool:
    """Return whether a dict iterator has items left, and as many as its length hint says."""
    try:
        return bool(0 < len(iterator.__reduce__()[1][0]) == iterator.__length_hint__())
    except RuntimeError:
        return False


def _place(generator: Any) -> int | None:
    return generator.gi_frame and generator.gi_frame.f_lasti


def _suspension(flow: Flow, hooked_code: CodeType, offset: int | None) -> tuple[int, int]:
    """Return the step at which a generator is paused, and the number of ``for`` loops around it."""
    names = [step.name for step in flow.steps]
    if offset is None:
        return names.index("RETURN_GENERATOR"), 0
    passed = sum(
        x.opname == "YIELD_VALUE" and x.offset <= offset for x in dis.get_instructions(hooked_code)
    )
    at = [i for i, name in enumerate(names) if name == "YIELD_VALUE"][passed - 1]
    depth = sum(at in loop.body and names[head] == "FOR_ITER" for head, loop in flow.loops.items())
    heights = flow.stack_heights(names.index("RESUME"), flow.rank)
    if flow.is_in_try(at) or heights.get(at) != depth + 1:
        raise Unsupported(
            "a generator yields inside a try or with statement, or inside an expression"
        )
    return at, depth


def _position(iterator: Any) -> int:
    parts = iterator.__reduce__()
    return (parts[2] or 0) if len(parts) > 2 else 0


def _count(iterator: Any) -> int:
    return int(iterator.__reduce__()[1][1])


def _step(iterator: Any, count: int) -> None:
    deque(itertools.islice(iterator, count), 0)


def _move_to(iterator: Any, goal: int) -> None:
    kind = type(iterator)
    if kind is enumerate:
        _count_along(iterator, goal - _count(iterator))
    elif kind is _OF_RANGES:  # For a range, ``goal`` is the number of items left.
        start = _position(iterator) if sys.version_info < (3, 12) else 0
        iterator.__setstate__(start + iterator.__length_hint__() - goal)
    elif kind in _OF_DICTS:
        left = iterator.__length_hint__()
        _step(iterator, left and goal - len(_iterated_dict(iterator, None)) + left)
    elif goal == ENDED:
        iterator.__setstate__(-1 if kind in _BACKWARD else ENDED)
        next(iterator, None)
    else:
        iterator.__setstate__(goal)


class _Blank(Elements):
    __slots__ = ()

    def __getitem__(self, i: int) -> None:
        return None


def _arrays_in(iterator: Any) -> list[Elements]:
    if parts := parts_of(iterator):
        return [x for part in parts for x in _arrays_in(part)]
    inner = iterator.__reduce__()[1][0] if type(iterator) in _FORWARD else None
    return [inner] if isinstance(inner, Elements) else []


def _count_along(iterator: Any, count: int) -> None:
    """Advance an ``enumerate``, whose count cannot be set, without reading the arrays in it."""
    inner = _arrays_in(iterator)
    kinds = list(map(type, inner))
    try:
        for x in inner:
            x.__class__ = _Blank
        _step(iterator, count)
    finally:
        for x, kind in zip(inner, kinds, strict=True):
            x.__class__ = kind
