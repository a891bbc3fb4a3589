"""Readings of outside state, and a fast test that all of them still hold."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from npgrad.compiler.steps import same_bits
from npgrad.values import SCALAR_TYPES

Reader = Callable[[], Any]


class Subject(NamedTuple):
    """What a reading is about, for messages."""

    name: str
    holder: Any = None


def same(a: Any, b: Any) -> bool:
    return a is b or (type(a) in SCALAR_TYPES and same_bits(a, b))


class Watch:
    """Readers are best made of C functions: then a whole check runs no Python at all."""

    def __init__(self) -> None:
        self._identical: tuple[list[Reader], list[Any], list[Subject]] = [], [], []
        self._equal: tuple[list[Reader], list[Any], list[Subject]] = [], [], []

    def identical(self, subject: Subject, read: Reader) -> Any:
        """Expect the same object, or a number with the same bits. Returns it."""
        return self._add(self._identical, subject, read, read())

    def equal(self, subject: Subject, read: Reader, value: Any = None) -> None:
        """Expect something that compares equal to ``value``, by default to what is read now."""
        self._add(self._equal, subject, read, read() if value is None else value)

    @staticmethod
    def _add(lists: tuple[list[Any], ...], subject: Subject, read: Reader, value: Any) -> Any:
        for column, item in zip(lists, (read, value, subject), strict=True):
            column.append(item)
        return value

    def drop(self, holder: Any) -> None:
        """Stop comparing what was read from an object."""
        for i in reversed([i for i, s in enumerate(self._equal[2]) if s.holder is holder]):
            for column in self._equal:
                del column[i]

    def changes(self) -> list[Subject]:
        """What is no longer as it was."""
        readers, values, _ = self._identical
        try:
            if all(map(operator.is_, map(operator.call, readers), values)):
                if list(map(operator.call, self._equal[0])) == self._equal[1]:
                    return []
        except (LookupError, ValueError):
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
    except (LookupError, ValueError):  # An item has gone, or a cell has been emptied.
        return False
