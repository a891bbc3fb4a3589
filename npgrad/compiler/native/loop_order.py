"""Schedules the loops of a kernel: their order, which one is vectorised, and register tiling."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from npgrad.compiler.native import inline_math
from npgrad.compiler.native.elements import is_multiplied_out
from npgrad.compiler.native.formulas import LIBM, formula_of, functions_in
from npgrad.compiler.native.llvm_values import INSTRUCTIONS
from npgrad.compiler.native.program import ACCUMULATES, LOADS, WRITES, Instruction, Kernel
from npgrad.compiler.native.target import target

MAX_SHUFFLED_STEP = 4  # Loads with a stride up to this become wide loads and shuffles.
_UNKNOWN_LENGTH = 500
_INLINE_COST, _CALL_COST = 25, 100  # The costs of a math function, in vector instructions.
_LANES_OF_A_CALL = 32  # This many lanes repay the overhead of calling a ufunc's inner loop.
_MIN_PAIRWISE = 8
_CACHED_ELEMENTS = 1 << 16
_IN_ORDER = frozenset({"call", "sample", "reserve", "swap", "call_if_not_finite"})

# The stride of each value that depends on an index: how much the value grows when the index grows
# by 1. It is ``None`` if that is not constant.
Steps = dict[Instruction, int | None]


class Plan(NamedTuple):
    """The schedule of a kernel's loops.

    Attributes
    ----------
    order
        The indices, outermost first.
    vector
        The vectorised index, which advances by ``lanes`` with one element in each lane.
    tiled
        The index that advances by ``tile``. The body is repeated for each value in a tile, and the
        copies share the loads that do not depend on this index.
    avoids_masks
        Whether repeating the body for the last elements costs less than a masked store.
    """

    order: Sequence[Instruction]
    vector: Instruction | None = None
    lanes: int = 1
    tiled: Instruction | None = None
    tile: int = 1
    avoids_masks: bool = False

    def narrower_vectors(self, count: int) -> list[int]:
        """Return the widths of vectors that cover ``count`` elements. The last may need a mask."""
        if self.avoids_masks:
            return [1 << bit for bit in reversed(range(count.bit_length())) if count >> bit & 1]
        return [1 << (count - 1).bit_length()] if count else []


def step_of(op: str, args: Sequence[Instruction], steps: Sequence[int | None]) -> int | None:
    """Return the stride of an operation's result, given the strides of its arguments."""
    if None in steps:
        return None
    first, last = steps[0] or 0, steps[-1] or 0
    if not any(steps):
        return 0
    if op in ("add", "sub"):
        return first + last if op == "add" else first - last
    return first * args[1].data if op == "mul" and args[1].op == "constant" else None


def steps_along(index: Instruction, body: Sequence[Instruction]) -> Steps:
    steps: Steps = {index: 1}
    for x in body:
        if any(arg in steps for arg in x.args):
            steps[x] = step_of(x.op, x.args, [steps.get(arg, 0) for arg in x.args])
    return steps


def weight(x: Instruction) -> int:
    """Estimate the cost of an instruction, in simple vector instructions."""
    if x.op != "apply":
        return 20 if x.op in ("floordiv", "mod") else int(x.type != "i" and x.op != "to_single")
    if is_multiplied_out(x):
        return 4
    formula = formula_of(x.data.primitive)
    if formula is None:
        return _CALL_COST * (x.data.primitive.ufunc is not None)
    return sum(map(weight_of_function, functions_in(formula)))


def weight_of_function(name: str) -> int:
    """Estimate the cost of a function of the formula language, in simple vector instructions."""
    if name in LIBM and name not in INSTRUCTIONS:
        return _INLINE_COST if name in inline_math.ULP else _CALL_COST
    return 4 if name in ("divide", "sqrt") else 1


def is_short_sum(kernel: Kernel, extents: Sequence[Instruction]) -> bool:
    """Return whether a kernel is a sum so short that NumPy would add its terms one by one.

    Adding in the same order costs little, and gives NumPy's result bit for bit.
    """
    count = math.prod(n.value or _UNKNOWN_LENGTH for n in extents)
    if count >= _MIN_PAIRWISE:
        return False
    moving = {x for index in kernel.indices for x in steps_along(index, kernel.body)}
    return any(x.op == "add_to" and x.args[0] not in moving for x in kernel.body)


def plan(kernel: Kernel, extents: Sequence[Instruction], singles: Collection[Instruction]) -> Plan:
    if (
        kernel.ordered
        or is_short_sum(kernel, extents)
        or any(x.op in _IN_ORDER for x in kernel.body)
    ):
        return Plan(kernel.indices)
    is_light = sum(map(weight, kernel.body)) <= _INLINE_COST
    best = _Planner(kernel, extents, singles).best()
    return best._replace(avoids_masks=is_light and target().vector_bytes < 64)


class _Planner:
    def __init__(
        self, kernel: Kernel, extents: Sequence[Instruction], singles: Collection[Instruction]
    ) -> None:
        self._indices, self._body = kernel.indices, kernel.body
        pairs = list(zip(kernel.indices, extents, strict=True))
        self._lengths = {index: n.value or _UNKNOWN_LENGTH for index, n in pairs}
        self._is_static = {index: n.value is not None for index, n in pairs}
        self._steps = {index: steps_along(index, kernel.body) for index in kernel.indices}
        self._accesses = [x for x in kernel.body if x.op in LOADS or x.op in WRITES]
        self._writes = [x for x in self._accesses if x.op in WRITES]
        self._weights = {x: weight(x) for x in kernel.body}
        self._width = target().vector_bytes // (4 if singles else 8)
        self._scanned = kernel.indices[-1] if any(x.op == "scan" for x in kernel.body) else None

    def _step(self, access: Instruction, index: Instruction) -> int | None:
        return self._steps[index].get(access.args[0], 0)

    def _can_fill_vectors(self, index: Instruction) -> bool:
        loaded = {x.data for x in self._accesses if x.op in LOADS}
        updates = [x for x in self._writes if x.data in loaded]
        return index is not self._scanned and all(self._step(x, index) for x in updates)

    def _cost(self, index: Instruction) -> float:
        """Estimate the cost for each element if this index is vectorised."""
        width, n, steps = self._width, self._lengths[index], self._steps[index]
        each_vector = sum(cost for x, cost in self._weights.items() if x in steps) + 1.0
        each_row = sum(cost for x, cost in self._weights.items() if x not in steps) / 2 + 2
        for access in self._accesses:
            step, is_load = self._step(access, index), access.op in LOADS
            if step == 0:
                each_row += 6 * (access.op in ACCUMULATES)
            elif step is not None and is_load and 1 < step <= MAX_SHUFFLED_STEP:
                each_vector += step
            elif step not in (1, -1):
                is_far = step is not None and abs(step) > 64
                each_vector += width * (1 + (not is_load) / 2 + is_far)
        return (each_vector * math.ceil(n / width) + each_row) / n

    def _distance(self, index: Instruction) -> float:
        """Return how far one step of an index moves through memory, summed over all accesses."""
        steps = [self._step(access, index) for access in self._accesses]
        return math.inf if None in steps else sum(abs(step or 0) for step in steps)

    def best(self) -> Plan:
        order = sorted(self._indices, key=lambda i: (i is self._scanned, -self._distance(i)))
        candidates = [index for index in order[::-1] if self._can_fill_vectors(index)]
        vector = min(candidates, key=self._cost, default=None)
        total = sum(self._weights.values())
        if vector is None or self._cost(vector) > total * 0.7 + 1:
            return Plan(order)
        order.remove(vector)
        if self._scanned is not None:
            return Plan([*order[:-1], vector, self._scanned], vector, self._lanes(vector, 2))
        if reduction := self._reduction(order, vector, total):
            return reduction
        # With two registers for each value, the operations on one hide the latency of the other.
        has_calls = any(cost >= _CALL_COST for cost in self._weights.values())
        count = max(_LANES_OF_A_CALL // self._width, 2) if has_calls else 2
        if not has_calls and total > 4 * _INLINE_COST and target().registers <= 16:
            count = 1  # A body this long hides its own latency, and would spill twice as much.
        return Plan([*order, vector], vector, self._lanes(vector, count))

    def _lanes(self, vector: Instruction, count: int) -> int:
        """Return the number of lanes in ``count`` registers, or fewer if the loop is short."""
        return min(count * self._width, 1 << (self._lengths[vector] - 1).bit_length())

    def _reduction(self, others: list[Instruction], vector: Instruction, total: int) -> Plan | None:
        """Plan a kernel that only accumulates, so that each total stays in a register to the end.

        Return ``None`` if the kernel is not suited to that.
        """
        summed = {
            frozenset(i for i in self._indices if x.args[0] not in self._steps[i])
            for x in self._writes
        }
        is_light = total <= _INLINE_COST and all(x.op in ACCUMULATES for x in self._writes)
        if not is_light or len(summed) != 1 or not (inner := summed.pop()):
            return None
        kept, reduced = ([i for i in others if (i in inner) == side] for side in (False, True))
        loads = [x for x in self._accesses if x.op in LOADS and x in self._steps[vector]]
        sharing = [i for i in kept if any(x not in self._steps[i] for x in loads)]
        tiled = max(sharing, key=self._lengths.__getitem__, default=None)
        registers = target().registers // 2
        if tiled is None:
            is_cached = math.prod(self._lengths.values()) <= _CACHED_ELEMENTS
            lanes = self._lanes(vector, 4)
            if vector in inner:
                return Plan([*kept, *reduced, vector], vector, lanes)
            if is_cached or (not kept and self._lengths[vector] <= 4 * lanes):
                return Plan([*kept, vector, *reduced], vector, lanes)
            return None
        kept.remove(tiled)
        lanes = self._lanes(vector, 2)
        most = min(registers // max(lanes // self._width, 1), 4 if vector in inner else 8)
        n = self._lengths[tiled]
        tile = math.ceil(n / math.ceil(n / most)) if self._is_static[tiled] else most
        order = [tiled, *reduced, vector] if vector in inner else [vector, tiled, *reduced]
        return Plan([*kept, *order], vector, lanes, tiled, tile)
