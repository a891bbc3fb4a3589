"""The unit in which npgrad counts work, so that no decision has to read a clock.

One unit is one recorded NumPy call on a scalar, which takes a few microseconds.
"""

from __future__ import annotations

ELEMENTS_PER_UNIT = 4096  # Each time this many elements, a call takes one more unit.
CALLS_PER_NODE = 3  # For each node of a tape: the operation, and two calls in its rules.


def work_of(calls: int, elements: int) -> float:
    """Return the work of some NumPy calls whose results have this many elements in all."""
    return calls + elements / ELEMENTS_PER_UNIT
