"""Marks *stamps*: the serial numbers, times and ids that a package takes for its own records.

A replay takes no new stamps. That is correct as long as they are only stored, advanced or turned
into text. So while a trace runs, stamps have classes of their own, which reveal any other use.
"""

from __future__ import annotations

import time
import uuid
from datetime import datetime
from types import BuiltinFunctionType
from typing import Any

from npgrad.capture.entered_functions import is_installed
from npgrad.errors import user_site


class Stamp:
    obstacle = "it depends on a clock or on a random id"


class Count(Stamp, int):
    obstacle = "it depends on a counter that it advances"

    def __add__(self, other: Any) -> Any:
        return Count(int(self) + other) if type(other) is int else int(self) + other


class _Seconds(Stamp, float):
    def __sub__(self, other: Any) -> Any:
        return _Seconds(float(self) - other) if type(other) is _Seconds else float(self) - other


class _Moment(Stamp, datetime):
    pass


class Identifier(Stamp, uuid.UUID):
    pass


_CLOCKS = {id(f): f for f in (time.time, time.perf_counter, time.monotonic, time.process_time)}


def stays_a_stamp(operator: str, a: Any, b: Any) -> bool:
    """Return whether an operation only advances a counter, or takes the time between readings."""
    if type(a) is Count:
        return operator == "add" and type(b) is int
    return operator == "sub" and type(a) is type(b) is _Seconds


def stamped(f: Any) -> Any:
    """Return a replacement for ``f`` that gives a stamp, or ``None`` if ``f`` needs none."""
    is_now = type(f) is BuiltinFunctionType and f.__self__ is datetime and f.__name__ == "now"
    if not (is_now or id(f) in _CLOCKS or f is uuid.uuid4) or not is_installed(user_site()[0]):
        return None
    if is_now:
        return _Moment.now
    return (lambda: Identifier(int=f().int)) if f is uuid.uuid4 else lambda: _Seconds(f())
