"""Which writes can happen in place, what has to be copied for that, and when memory is free."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from npgrad.compiler.ir.graph import Equation, Var
from npgrad.compiler.ir.schedule import Group, Unit
from npgrad.core.values import duplicate

_MAX_USES_OF_A_RESULT = 8


@dataclass
class MemoryPlan:
    last_use: dict[Var, int] = field(default_factory=dict)  # The position of the last reader.
    copied_targets: set[Equation] = field(default_factory=set)  # Writes that work on a copy.
    copied_views: set[Var] = field(default_factory=set)  # Views that outlive a write.
    copied_outputs: list[bool] = field(default_factory=list)
    # For views and writes in place: the variable for which their memory was allocated.
    allocator: dict[Var, Var] = field(default_factory=dict)


def plan_memory(units: Sequence[Unit], outputs: Sequence[Var]) -> MemoryPlan:
    """A write is in place if nothing reads the old contents afterwards, or only small views do."""
    plan = MemoryPlan()
    last_use, allocator = plan.last_use, plan.allocator
    computed: set[Var] = set()  # The memory of the others belongs to the caller, or to constants.
    for position, unit in enumerate(units):
        computed.update(unit.outputs)
        for var in unit.inputs:
            last_use[var] = position
    last_use.update(dict.fromkeys(outputs, len(units)))

    root: dict[Var, Var] = {}
    views: defaultdict[Var, list[Var]] = defaultdict(list)
    for position, unit in enumerate(units):
        if isinstance(unit, Group):
            continue
        first = unit.inputs[0]
        if unit.is_view:
            root[unit.out] = root.get(first, first)
            views[root[unit.out]].append(unit.out)
            allocator[unit.out] = allocator.get(first, first)
        elif unit.op.mutates and first.is_array:
            late = [view for view in views[first] if last_use.get(view, -1) > position]
            if _may_be_overwritten(unit, root) and unit.inputs[1] not in late:
                late.append(unit.inputs[1])
            cheaper = sum(math.prod(view.shape) for view in late) <= math.prod(first.shape)
            if first not in computed or first in root or last_use[first] > position or not cheaper:
                plan.copied_targets.add(unit)
            else:
                plan.copied_views.update(late)
                allocator[unit.out] = allocator.get(first, first)

    claimed: set[Var] = set()
    uses = Counter(allocator.values())
    for var in outputs:
        # One copy at the end is cheaper than many views and launches on memory that moves.
        busy = var in allocator and uses[allocator[var]] > _MAX_USES_OF_A_RESULT
        borrowed = var not in computed or var in root or var in claimed or busy
        plan.copied_outputs.append(var.is_array and borrowed)
        claimed.add(var)
    return plan


def _may_be_overwritten(write: Equation, root: dict[Var, Var]) -> bool:
    """NumPy assigns a row to a column that it crosses without copying it first."""
    target, value = write.inputs[:2]
    is_row = bool(value.shape) and math.prod(value.shape) == value.shape[-1]
    return write.op.name == "put" and is_row and root.get(value) is target


def writable_copy(x: Any) -> Any:
    """A copy for a write. Of a broadcast array, order ``"K"`` would give a strange layout."""
    return duplicate(x, "C" if 0 in x.strides else "K")
