"""Plans which writes can happen in place, what they need copied, and when memory is freed."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from npgrad.compiler.ir.graph import Equation, Var
from npgrad.compiler.ir.schedule import Group, Unit
from npgrad.core.values import duplicate


@dataclass
class MemoryPlan:
    last_use: dict[Var, int] = field(default_factory=dict)  # The position of the last reader.
    copied_targets: set[Equation] = field(default_factory=set)  # Writes that work on a copy.
    copied_views: set[Var] = field(default_factory=set)  # Views that outlive a write.
    copied_outputs: list[bool] = field(default_factory=list)
    # For each group, the inputs that it may overwrite.
    donated: dict[Group, set[Var]] = field(default_factory=dict)


def plan_memory(units: Sequence[Unit], outputs: Sequence[Var]) -> MemoryPlan:
    """Plan the copies that running some units needs.

    A write is in place if nothing reads the old contents afterwards, or only small views do.
    """
    plan = MemoryPlan()
    last_use = plan.last_use
    computed: set[Var] = set()  # Other variables' memory belongs to the caller or to constants.
    for position, unit in enumerate(units):
        computed.update(unit.outputs)
        for var in unit.inputs:
            last_use[var] = position
    last_use.update(dict.fromkeys(outputs, len(units)))

    root: dict[Var, Var] = {}
    views: defaultdict[Var, list[Var]] = defaultdict(list)
    for position, unit in enumerate(units):
        if isinstance(unit, Group):
            targets = {e.inputs[0] for e in unit.members if e.op.mutates}.intersection(unit.inputs)
            plan.donated[unit] = {
                x
                for x in targets
                if x in computed and x not in root and last_use[x] == position
                if all(last_use.get(view, -1) < position for view in views[x])
            }
            continue
        first = unit.inputs[0]
        if unit.is_view:
            root[unit.out] = root.get(first, first)
            views[root[unit.out]].append(unit.out)
        elif unit.op.mutates and first.is_array:
            late = [view for view in views[first] if last_use.get(view, -1) > position]
            if _may_be_overwritten(unit, root) and unit.inputs[1] not in late:
                late.append(unit.inputs[1])
            cheaper = sum(math.prod(view.shape) for view in late) <= math.prod(first.shape)
            if first not in computed or first in root or last_use[first] > position or not cheaper:
                plan.copied_targets.add(unit)
            else:
                plan.copied_views.update(late)

    claimed: set[Var] = set()
    for var in outputs:
        borrowed = var not in computed or var in root or var in claimed
        plan.copied_outputs.append(var.is_array and borrowed)
        claimed.add(var)
    return plan


def _may_be_overwritten(write: Equation, root: dict[Var, Var]) -> bool:
    """Return whether a write may overwrite its own source, which then has to be copied.

    NumPy assigns a row to a column that it crosses without copying the row first.
    """
    target, value = write.inputs[:2]
    is_row = bool(value.shape) and math.prod(value.shape) == value.shape[-1]
    return write.op.name == "put" and is_row and root.get(value) is target


def writable_copy(x: Any) -> Any:
    """Return a copy to write to. It keeps the memory order, unless ``x`` is a broadcast array."""
    return duplicate(x, "C" if 0 in x.strides else "K")
