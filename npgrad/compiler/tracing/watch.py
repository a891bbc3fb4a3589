"""Stores readings of outside state, and checks quickly that all of them still hold.

A *reading* is a function without arguments, its reader, with the value that it gave when tracing.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from npgrad.compiler.ir.guards import same_bits
from npgrad.core.values import SCALAR_TYPES

Reader = Callable[[], Any]


class Subject(NamedTuple):
    """Identifies the state that a reading covers."""

    name: str  # For messages.
    holder: int  # The id of the object that is read.
    part: Hashable = None  # Which reading of that object it is, such as the name of an attribute.
    array: Any = None  # The array, if the reading is of its contents.
    may_be_a_cache: bool = False  # Whether the state is a dict, or holds nothing yet.


def same(a: Any, b: Any) -> bool:
    return a is b or (type(a) in SCALAR_TYPES and same_bits(a, b))


class Watch:
    """A set of readings. If all the readers are C functions, a check runs no Python code."""

    def __init__(self) -> None:
        self._identical: tuple[list[Reader], list[Any], list[Subject]] = [], [], []
        self._equal: tuple[list[Reader], list[Any], list[Subject]] = [], [], []
        self._watched: set[tuple[int, Hashable]] = set()

    def __contains__(self, reading: tuple[int, Hashable]) -> bool:
        """Return whether the pair of a subject's ``holder`` and ``part`` is watched."""
        return reading in self._watched

    def identical(self, subject: Subject, read: Reader, value: Any) -> None:
        """Expect ``read`` to return the same object, or a number with the same bits."""
        self._add(self._identical, subject, read, value)

    def equal(self, subject: Subject, read: Reader, value: Any = None) -> None:
        """Expect ``read`` to return something equal to ``value``, by default its current value."""
        self._add(self._equal, subject, read, read() if value is None else value)

    def _add(self, lists: Any, subject: Subject, read: Reader, value: Any) -> None:
        self._watched.add((subject.holder, subject.part))
        for column, item in zip(lists, (read, value, subject), strict=True):
            column.append(item)

    def drop(self, is_dropped: Callable[[Subject], bool]) -> None:
        """Stop comparing some readings."""
        for lists in self._identical, self._equal:
            for i in reversed([i for i, subject in enumerate(lists[2]) if is_dropped(subject)]):
                for column in lists:
                    del column[i]

    def readings(self, subject: Subject) -> tuple[Any, Any]:
        """Return the stored and the current value of a subject."""
        rows = (*zip(*self._identical, strict=True), *zip(*self._equal, strict=True))
        return next((value, read()) for read, value, other in rows if other is subject)

    def changes(self) -> list[Subject]:
        """Return the subjects whose values have changed."""
        readers, values, _ = self._identical
        try:
            if all(map(operator.is_, map(operator.call, readers), values)):
                if list(map(operator.call, self._equal[0])) == self._equal[1]:
                    return []
        except Exception:  # noqa: BLE001 - the search below finds the reading that raised.
            pass
        return [
            subject
            for lists, test in ((self._identical, same), (self._equal, operator.eq))
            for read, value, subject in zip(*lists, strict=True)
            if not _holds(read, value, test)
        ]


def _holds(read: Reader, value: Any, test: Callable[[Any, Any], Any]) -> bool:
    try:
        return bool(test(read(), value))
    except Exception:  # noqa: BLE001 - it did not raise when it was first read.
        return False
