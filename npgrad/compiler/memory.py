"""Which writes can happen in place, and which values have to be copied for that."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from npgrad.compiler.fusion import Group, is_view
from npgrad.compiler.steps import Step

Unit = Step | Group


def reads(unit: Unit) -> Sequence[Step]:
    return unit.inputs if isinstance(unit, Group) else unit.parents


@dataclass
class MemoryPlan:
    last_use: dict[Step, int] = field(default_factory=dict)
    copied_targets: set[Step] = field(default_factory=set)  # Writes that work on a copy.
    copied_views: set[Step] = field(default_factory=set)  # Views that outlive a write.
    copied_outputs: list[bool] = field(default_factory=list)


def plan_memory(units: Sequence[Unit], outputs: Sequence[Step]) -> MemoryPlan:
    """A write is in place if nothing reads the old contents afterwards, or only small views do."""
    plan = MemoryPlan()
    last_use = plan.last_use
    for position, unit in enumerate(units):
        last_use.update(dict.fromkeys(reads(unit), position))
    last_use.update(dict.fromkeys(outputs, len(units)))

    root: dict[Step, Step] = {}
    views: defaultdict[Step, list[Step]] = defaultdict(list)
    for position, unit in enumerate(units):
        if isinstance(unit, Group) or unit.op is None:
            continue
        first = unit.parents[0]
        if is_view(unit):
            root[unit] = root.get(first, first)
            views[root[unit]].append(unit)
        elif unit.op.mutates:
            late = [view for view in views[first] if last_use.get(view, -1) > position]
            cheaper = sum(math.prod(view.shape) for view in late) <= math.prod(first.shape)
            if first.op is None or first in root or last_use[first] > position or not cheaper:
                if first.is_array:
                    plan.copied_targets.add(unit)
            else:
                plan.copied_views.update(late)

    claimed: set[Step] = set()
    for step in outputs:
        borrowed = step.op is None or step in root or step in claimed
        plan.copied_outputs.append(step.is_array and borrowed)
        claimed.add(step)
    return plan
