"""Which writes can happen in place, what has to be copied for that, and when memory is free."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from npgrad.compiler.ir.graph import Group, Step, Unit, is_view
from npgrad.memory import regions

_MAX_USES_OF_A_RESULT = 8


def reads(unit: Unit) -> Sequence[Step]:
    return unit.inputs if isinstance(unit, Group) else unit.parents


@dataclass
class MemoryPlan:
    last_use: dict[Step, int] = field(default_factory=dict)
    copied_targets: set[Step] = field(default_factory=set)  # Writes that work on a copy.
    copied_views: set[Step] = field(default_factory=set)  # Views that outlive a write.
    copied_outputs: list[bool] = field(default_factory=list)
    # For views and writes in place: the step that allocated their memory.
    allocator: dict[Step, Step] = field(default_factory=dict)


def plan_memory(units: Sequence[Unit], outputs: Sequence[Step]) -> MemoryPlan:
    """A write is in place if nothing reads the old contents afterwards, or only small views do."""
    plan = MemoryPlan()
    last_use, allocator = plan.last_use, plan.allocator
    for position, unit in enumerate(units):
        for step in reads(unit):
            last_use[step] = position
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
            allocator[unit] = allocator.get(first, first)
        elif unit.op.mutates and first.is_array:
            late = [view for view in views[first] if last_use.get(view, -1) > position]
            if _may_be_overwritten(unit, root) and unit.parents[1] not in late:
                late.append(unit.parents[1])
            cheaper = sum(math.prod(view.shape) for view in late) <= math.prod(first.shape)
            if first.op is None or first in root or last_use[first] > position or not cheaper:
                plan.copied_targets.add(unit)
            else:
                plan.copied_views.update(late)
                allocator[unit] = allocator.get(first, first)

    claimed: set[Step] = set()
    uses = Counter(allocator.values())
    for step in outputs:
        # One copy at the end is cheaper than many views and launches on memory that moves.
        busy = step in allocator and uses[allocator[step]] > _MAX_USES_OF_A_RESULT
        borrowed = step.op is None or step in root or step in claimed or busy
        plan.copied_outputs.append(step.is_array and borrowed)
        claimed.add(step)
    return plan


def _may_be_overwritten(write: Step, root: dict[Step, Step]) -> bool:
    """NumPy assigns a row to a column that it crosses without copying it first."""
    target, value = write.parents[:2]
    is_row = bool(value.shape) and math.prod(value.shape) == value.shape[-1]
    return write.op is regions.put and is_row and root.get(value) is target


class Workspace:
    """Buffers that last from one replay to the next, shared by values that do not overlap in time.

    Fresh large arrays cost more in page faults than in arithmetic, and fixed addresses make
    views and kernel launches free.
    """

    def __init__(self, plan: MemoryPlan, outputs: Sequence[Step]) -> None:
        self._end: dict[Step, int] = {}
        for step, position in plan.last_use.items():
            owner = plan.allocator.get(step, step)
            self._end[owner] = max(self._end.get(owner, 0), position)
        pairs = zip(outputs, plan.copied_outputs, strict=True)
        self._returned = {plan.allocator.get(step, step) for step, copied in pairs if not copied}
        self._free: list[Any] = []
        self._ending: defaultdict[int, list[Any]] = defaultdict(list)

    def allocate(self, step: Step, order: Sequence[int] | None = None) -> Any:
        """A buffer for a step, or ``None`` if the caller gets its memory."""
        if step in self._returned:
            return None
        size = math.prod(step.shape) * step.dtype.itemsize
        fitting = [i for i, block in enumerate(self._free) if size <= block.size <= 2 * size]
        if fitting:
            block = self._free.pop(fitting[-1])  # The latest is the likeliest to be in the cache.
        else:
            block = np.empty(size + size // 16 + 64, np.uint8)
            block = block[-block.ctypes.data % 64 :]
        self._ending[self._end.get(step, -1)].append(block)
        order = order or range(len(step.shape))
        buffer = block[:size].view(step.dtype).reshape([step.shape[axis] for axis in order])
        return buffer.transpose(np.argsort(order))

    def passed(self, position: int) -> None:
        """Take back the buffers whose last use was at this position."""
        if position in self._ending:
            self._free += self._ending.pop(position)
