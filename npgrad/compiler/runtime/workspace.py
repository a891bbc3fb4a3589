"""The memory in which a replay keeps its large temporaries."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from npgrad.compiler.ir.buffer_plan import MemoryPlan
from npgrad.compiler.ir.graph import Var


class Workspace:
    """Buffers that last from one replay to the next, shared by values that do not overlap in time.

    Fresh large arrays cost more in page faults than in arithmetic, and fixed addresses make
    views and kernel launches free.
    """

    def __init__(self, plan: MemoryPlan, outputs: Sequence[Var]) -> None:
        self._end: dict[Var, int] = {}
        for var, position in plan.last_use.items():
            owner = plan.allocator.get(var, var)
            self._end[owner] = max(self._end.get(owner, 0), position)
        pairs = zip(outputs, plan.copied_outputs, strict=True)
        self._returned = {plan.allocator.get(var, var) for var, copied in pairs if not copied}
        self._free: list[Any] = []
        self._ending: defaultdict[int, list[Any]] = defaultdict(list)

    def allocate(self, var: Var, order: Sequence[int] | None = None) -> Any:
        """A buffer for a variable, or ``None`` if the caller gets its memory."""
        if var in self._returned:
            return None
        size = math.prod(var.shape) * var.dtype.itemsize
        fitting = [i for i, block in enumerate(self._free) if size <= block.size <= 2 * size]
        if fitting:
            block = self._free.pop(fitting[-1])  # The latest is the likeliest to be in the cache.
        else:
            block = np.empty(size + size // 16 + 64, np.uint8)
            block = block[-block.ctypes.data % 64 :]
        self._ending[self._end.get(var, -1)].append(block)
        order = order or range(len(var.shape))
        buffer = block[:size].view(var.dtype).reshape([var.shape[axis] for axis in order])
        return buffer.transpose(np.argsort(order))

    def passed(self, position: int) -> None:
        """Take back the buffers whose last use was at this position."""
        if position in self._ending:
            self._free += self._ending.pop(position)
