"""Finds the iterations of loops that a trace has unrolled, so that they can share their kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

MIN_LENGTH = 12  # Equations. The repetitions of a shorter loop body are fused instead.
_MIN_REPEATS = 3
_MAX_PERIOD = 2000
_WINDOW = 6  # This many operations have to recur before their distance is tried as a period.
_MAX_TRIES = 12


class Periods(NamedTuple):
    starts: set[int]  # The positions at which an iteration starts, or the last iteration ends.
    distinct: int  # The number of operations, counting each loop body once.


def find_periods(names: Sequence[str]) -> Periods:
    following, latest = [0] * len(names), dict[Sequence[str], int]()
    for i in reversed(range(len(names))):
        window = tuple(names[i : i + _WINDOW])
        following[i], latest[window] = latest.get(window, 0), i

    def period_at(start: int) -> int:
        other = start
        for _ in range(_MAX_TRIES):
            other = following[other]
            if not 0 < (n := other - start) <= _MAX_PERIOD:
                break
            if (
                n >= MIN_LENGTH
                and names[start : start + (_MIN_REPEATS - 1) * n]
                == names[other : start + _MIN_REPEATS * n]
            ):
                return n
        return 0

    starts, position, distinct = set(), 0, 0
    while position < len(names):
        period = period_at(position)
        distinct += period or 1
        if not period:
            position += 1
            continue
        body = names[position : position + period]
        starts.add(position)
        while names[position : position + period] == body:
            position += period
            starts.add(position)
    return Periods(starts, distinct)
