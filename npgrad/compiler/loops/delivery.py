"""Describes the exits of a compiled loop, and turns the results of a run into Python objects."""

from __future__ import annotations

import ctypes
import itertools
import math
import operator
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from npgrad.capture.call_hooks import call
from npgrad.capture.context import running_session
from npgrad.compiler.loops.layouts import Layout
from npgrad.compiler.loops.sources import Source, Surroundings
from npgrad.compiler.loops.values import (
    IS_FLOAT,
    Array,
    Kinds,
    tag_of,
)
from npgrad.compiler.native.plans import Output
from npgrad.compiler.native.program import Buffer
from npgrad.compiler.native.routine import Run
from npgrad.core.values import PYTHON_NUMBERS, Value, raw
from npgrad.memory.elements import Batch

Facts = Sequence[int]
Fact = Callable[[Facts], int]
Make = Callable[["Delivery"], Any]


@dataclass
class Delivery:
    """The results of one run, and the Python objects that have been rebuilt from them so far."""

    surroundings: Surroundings
    facts: Facts
    results: Sequence[Any]
    aliases: Sequence[dict[int, int]]  # The result of ``Exit.aliases``.
    snapshots: dict[Buffer, np.ndarray]  # The old contents of written arrays, if other threads run.
    made: dict[Hashable, Any] = field(default_factory=dict)
    variables: dict[str, Any] = field(default_factory=dict)


@dataclass
class Exit:
    """One exit of a compiled loop.

    Attributes
    ----------
    target
        The position of the exit among those of the loop's site, or ``None`` if Python resumes the
        loop.
    facts
        The ints that decide which objects to rebuild: lengths, tags and identities.
    identities
        The positions of the identities among the facts.
    varying
        The outputs that have been seen to differ between replays.
    """

    target: int | None
    is_exhausted: bool
    facts: Buffer
    identities: list[int] = field(default_factory=list)
    identity_columns: list[tuple[Buffer, Fact, Fact]] = field(default_factory=list)
    tag_columns: list[tuple[Buffer, Fact, Fact]] = field(default_factory=list)
    outputs: list[Callable[[Facts, Sequence[Any]], Output]] = field(default_factory=list)
    actions: list[Make] = field(default_factory=list)
    varying: set[int] = field(default_factory=set)

    def facts_of(self, run: Run) -> list[int]:
        memory = run.memory.get(self.facts)
        return [] if memory is None else memory.tolist()

    def aliases(self, run: Run, facts: Facts) -> list[dict[int, int]]:
        """Return, for each column of objects, a dict from row to identity.

        It lists the rows that existed before the loop, and those whose object is also referred to
        from elsewhere.
        """
        found, referenced = [], [facts[i] for i in self.identities]
        parts = [
            run.memory[buffer][start(facts) : stop(facts)] if stop(facts) else np.zeros(0, int)
            for buffer, start, stop in self.identity_columns
        ]
        if parts:
            values, counts = np.unique(np.concatenate(parts), return_counts=True)
            referenced += values[(counts > 1) | (values < 0)].tolist()
        for ids in parts:
            rows = np.flatnonzero(np.isin(ids, [*referenced, 0]))
            found.append(dict(zip(rows.tolist(), ids[rows].tolist(), strict=True)))
        return found

    def signature(self, run: Run) -> object:
        """Return a key that is equal for runs whose objects have the same types and aliasing."""
        facts, labels = self.facts_of(run), dict[int, int]()
        aliases = self.aliases(run, facts) if self.identity_columns else []
        has_floats = [
            bool((run.memory[tags][start(facts) : stop(facts)] & IS_FLOAT).any())
            for tags, start, stop in self.tag_columns
            if stop(facts)
        ]

        def label(identity: int) -> int:
            return identity if identity <= 0 else labels.setdefault(identity, len(labels))

        for i in self.identities:
            facts[i] = label(facts[i])
        return facts, [{row: label(x) for row, x in rows.items()} for rows in aliases], has_floats


def assign(holder: Any, how: str, key: Any, value: Any) -> None:
    if how == "attribute":
        call(object.__setattr__, holder, key, value)
        running_session().note_attribute(holder, key)
    elif how == "items":
        holder.clear()
        call(holder.extend, value)
    elif how == "values":  # ``Counter.update`` would add the values to the old ones.
        call(dict.update.__get__(holder) if type(holder) is Counter else holder.update, value)
    else:
        call(operator.setitem, holder, key, value)


def set_variables(frame: FrameType, variables: dict[str, Any]) -> None:
    if variables:
        frame.f_locals.update(variables)
        if sys.version_info < (3, 13):
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def by_identity(d: Delivery, identity: int, sources: Sequence[Source], make: Make) -> Any:
    if identity < 0:
        return d.surroundings[sources[-1 - identity]]
    if not identity or identity not in d.made:
        d.made[identity] = make(d)
    return d.made[identity]


def view_of(base: Any, like: Array, numbers: Sequence[int]) -> Any:
    """Return the view of ``base`` whose offset and strides the program computed in C order."""
    offset, shape, strides = numbers[0], numbers[1 : 1 + like.ndim], numbers[1 + like.ndim :]
    if not math.prod(shape):
        return np.empty(shape, like.dtype)
    width, base = like.buffer.width, base if base.ndim else base[None]

    def position(address: int) -> Any:
        return np.array(np.unravel_index(address // width, base.shape))

    steps = [
        int((position(offset + step * (n > 1)) - position(offset)) @ base.strides)
        for n, step in zip(shape, strides, strict=True)
    ]
    first = base[tuple(slice(i, i + 1) for i in position(offset).tolist())]
    if like.dtype != like.buffer.dtype:
        first = first.imag if offset % 2 else first.real
    return call(as_strided, first, shape, steps, writeable=like.is_writable)


def list_of_numbers(values: Any, tags: Any, kinds: Kinds) -> list[Any]:
    by_tag = {tag_of(kind): kind for kind in kinds}
    if not len(values):
        return []
    found = [by_tag[tag] for tag in np.unique(raw(tags)).tolist()] if tags is not None else [*kinds]
    if isinstance(values, Value) and (
        raw(values).dtype.kind == "c" or any(tag_of(kind) & IS_FLOAT for kind in found)
    ):
        return Batch(values, found[0] if tags is None else tags, by_tag).handles()
    if raw(values) is not values and values.dtype.kind == "f":  # The floats represent ints.
        values = values.astype(np.int64)
    values = np.asarray(values)
    if len(found) == 1:
        values = values.astype(found[0], copy=False)
        return values.tolist() if found[0] in PYTHON_NUMBERS else list(values)
    return [
        by_tag[tag](x) for tag, x in zip(np.asarray(tags).tolist(), values.tolist(), strict=True)
    ]


def list_of_rows(values: Any) -> list[Any]:
    if isinstance(values, Value):
        return Batch(values, np.ndarray).handles()
    return [values[i, ...].copy() for i in range(len(values))]


def list_of_parts(whole: Any, ends: Any, first: int) -> list[Any]:
    """Split ``whole`` into lists or arrays at ``ends``, and return those from ``first`` on."""
    bounds = [0, *np.asarray(ends).tolist()][first:]
    return [whole[start:stop].copy() for start, stop in itertools.pairwise(bounds)]


def with_aliases(
    d: Delivery, items: list[Any], aliases: dict[int, int], sources: Sequence[Source]
) -> list[Any]:
    for row, identity in aliases.items():
        if identity:
            items[row] = by_identity(d, identity, sources, lambda d: items[row])  # noqa: B023
    return items


def list_of_records(layout: Layout, parts: Sequence[list[Any]], count: int) -> list[Any]:
    kind, rows = layout.form, zip(*parts, strict=True) if parts else [()] * count
    if issubclass(kind, tuple | list):
        return list(rows) if kind is tuple else list(map(getattr(kind, "_make", kind), rows))
    fields = [dict(zip(layout.detail, row, strict=False)) for row in rows]
    if kind is dict:
        return fields
    made = [kind.__new__(kind) for _ in range(count)]
    for obj, values in zip(made, fields, strict=True):
        for key, value in values.items():
            object.__setattr__(obj, key, value)
            running_session().note_attribute(obj, key)
    return made


def changed_elements(old: np.ndarray, new: np.ndarray) -> Any:
    """Return a mask of the elements whose bits differ."""
    before, after = (np.ascontiguousarray(x).view(f"V{x.itemsize}") for x in (old, new))
    return (before != after).reshape(new.shape)
