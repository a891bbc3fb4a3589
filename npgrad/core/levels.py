"""Levels of nesting. Each running transform is one, and so is a trace.

A value has one node for each level that tracks it, which is how transforms nest without confusing
their variables.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from npgrad.core.primitive import Primitive
    from npgrad.core.values import Value


class Tracker:
    """The base of the nodes by which a level tracks values."""

    __slots__ = ("level",)
    level: Level


class TraceNode(Tracker):
    """What the core may know of the node of a trace."""

    __slots__ = ("in_array",)
    in_array: bool  # Whether the value would be an ``Array`` if it were not traced.


class Level:
    """One layer of nesting. A level with a higher rank runs inside those with a lower one."""

    rank: int
    active: bool
    differentiates: bool

    def record(
        self,
        op: Primitive,
        operands: Sequence[Any],
        raws: list[Any],
        parents: Sequence[Tracker | None],
        options: dict[str, Any],
        outs: Sequence[Value],
    ) -> None:
        """Note an operation that has run, and add this level's node to each result.

        ``parents`` holds this level's node for each operand, or ``None`` if it has none.
        """
        raise NotImplementedError

    def escape(self, value: Value, how: str) -> None:
        """Called before the contents of ``value`` reach code that the level cannot follow."""
