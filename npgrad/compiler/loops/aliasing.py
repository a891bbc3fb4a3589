"""Requires that nothing which a loop changes has an alias that the translation does not know."""

from __future__ import annotations

from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from npgrad.capture.shadow_buffers import resolve
from npgrad.compiler.loops.sources import Source, Surroundings
from npgrad.compiler.loops.translation import Requirement, Translation
from npgrad.core.values import raw
from npgrad.memory.view_geometry import is_writeable


def require_no_aliases(t: Translation) -> None:
    interface, s = t.interface, t.surroundings
    sources = interface.arrays
    written = [sources[buffer] for buffer in t.written_inputs if buffer in sources]
    pairs = [
        (a, b) for i, a in enumerate(written) for b in sources.values() if b not in written[: i + 1]
    ]
    clashing = {x for pair in pairs if _overlap(s, *pair) for x in pair if x.step != "owner"}
    if unknown := [x for x in clashing if ("overlaps", x) not in t.hints]:
        t.hints.update({("overlaps", x): True for x in unknown})
        t.retry(("overlaps", unknown[0]))
    for source in written:
        t.require(
            source,
            lambda y: is_writeable(data := raw(y)) and (data.flags.forc or 0 not in data.strides),
        )
        for rows in interface.stacked:
            interface.requirements.append(Requirement(partial(_is_apart, source, rows)))
    for buffer in t.written_inputs.keys() & interface.rows.keys():
        rows = interface.rows[buffer]
        others = [x for x in dict.fromkeys(interface.stacked) if x is not rows]
        interface.requirements.append(
            Requirement(partial(_rows_are_apart, rows, others, [*sources.values()]))
        )
    if pairs:
        interface.requirements.append(
            Requirement(lambda s: not any(_overlap(s, *pair) for pair in pairs))
        )
    changed = [obj.source for obj in {obj for obj, _ in t.written} | t.tables.keys() if obj.source]
    whole = (x for x in interface.changed_columns if x.step in ("items", "values"))
    changed += [*(x.parent for x in whole if x.parent), *interface.grown_dicts]
    objects = [obj.source for obj in interface.objects.values() if obj.source]
    if set(changed) - {t.variables.source} or interface.changed_columns:
        holders = {x.parent for x in interface.changed_columns}
        interface.requirements.append(
            Requirement(partial(_are_distinct, objects, changed, interface.row_sources, holders))
        )


def _overlap(s: Surroundings, a: Source, b: Source) -> bool:
    x, y = raw(s.operand(a)), raw(s.operand(b))
    if not np.may_share_memory(x, y):
        return False
    try:
        return bool(np.shares_memory(x, y, 1000))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _is_apart(source: Source, rows: Source, s: Surroundings) -> bool:
    written = raw(s[source])
    return not any(np.may_share_memory(written, raw(row)) for row in s[rows])


def _rows_are_apart(
    rows: Source, lists: list[Source], arrays: list[Source], s: Surroundings
) -> bool:
    """Return whether the arrays of ``rows`` are writable and overlap no other array."""
    written = list(map(raw, s[rows]))
    if not all(is_writeable(x) and (x.flags.forc or 0 not in x.strides) for x in written):
        return False
    others = [*(x for source in lists for x in s[source]), *(s[source] for source in arrays)]
    starts, ends = np.array(sorted(map(_bounds, s[rows]))).T
    spans = np.array([(0, 0), *map(_bounds, others)]).T
    overlapped = np.searchsorted(starts, spans[1]) - np.searchsorted(ends, spans[0], "right")
    return bool(np.all(starts[1:] >= ends[:-1]) and np.all(overlapped <= 0))


def _bounds(array: Any) -> tuple[int, int]:
    return byte_bounds(raw(resolve(array, depth=0)))


def _state_of(obj: Any) -> int:
    """Return an id that is equal for an instance and for its ``__dict__``."""
    is_instance = type(obj).__dictoffset__ and not isinstance(obj, ModuleType | type)
    return id(object.__getattribute__(obj, "__dict__") if is_instance else obj)


def _are_distinct(
    objects: list[Source],
    changed: list[Source],
    rows: list[Source],
    changed_rows: Any,
    s: Surroundings,
) -> bool:
    ids = [_state_of(s[source]) for source in objects]
    if any(ids.count(_state_of(s[source])) > 1 for source in changed):
        return False
    seen = {_state_of(s[source]) for source in changed}
    groups = {
        source: set(map(id if {list, dict} >= set(map(type, s[source])) else _state_of, s[source]))
        for source in rows
    }
    for source, group in groups.items():
        if not seen.isdisjoint(group):
            return False
        if source in changed_rows:
            others = [other for key, other in groups.items() if key != source] + [set(ids)]
            if len(group) < len(s[source]) or not all(map(group.isdisjoint, others)):
                return False
    return True
