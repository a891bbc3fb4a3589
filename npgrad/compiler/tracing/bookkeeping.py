"""What an installed package does for its own records, which a replay may leave undone.

Packages number their objects, fill their caches and time their steps. None of that is guarded, so
the first replay of a function that does it is held against a real call.
"""

from __future__ import annotations

import dis
import time
import uuid
from datetime import datetime
from types import BuiltinFunctionType
from typing import Any

import numpy as np

from npgrad.capture.entered_functions import is_installed
from npgrad.compiler.tracing.outside_state import Outside
from npgrad.compiler.tracing.watch import Subject
from npgrad.core.adapters import numbers_of
from npgrad.core.pytree import flatten
from npgrad.core.values import SCALAR_TYPES, is_array, on_host, raw
from npgrad.errors import Site, user_site

_STAMPS = {
    id(f): f for f in (time.time, time.perf_counter, time.monotonic, time.process_time, uuid.uuid4)
}


def takes_a_stamp(f: Any) -> bool:
    """Return whether an installed package is about to read a fine clock, or to draw an id."""
    is_now = type(f) is BuiltinFunctionType and f.__self__ is datetime and f.__name__ == "now"
    return (is_now or id(f) in _STAMPS) and is_installed(user_site()[0])


def is_bookkeeping(change: Subject, outside: Outside, site: Site | None) -> bool:
    """Return whether a package has advanced a counter of its own, or added to a dict of its own."""
    if site is None or not is_installed(site[0]) or change.holder not in outside.of_packages:
        return False
    before, now = outside.watch.readings(change)
    if change.part is iter:
        return isinstance(
            holder := outside.of_packages[change.holder], dict
        ) and outside.has_only_grown(holder)
    is_compared = any(step.opname == "COMPARE_OP" for step in dis.get_instructions(site[0]))
    return type(before) is type(now) is int and now > before and not is_compared


def are_equal(replayed: Any, called: Any) -> bool:
    """Return whether a replay has given what a call has, up to rounding."""
    first, second = (flatten(numbers_of(result))[0] for result in (replayed, called))
    return len(first) == len(second) and all(map(_are_close, first, second))


def _are_close(a: Any, b: Any) -> bool:
    if not (is_array(raw(a)) or type(raw(a)) in SCALAR_TYPES):
        return type(a) is type(b) and (not isinstance(a, str | bytes) or a == b)
    a, b = on_host(a), on_host(b)
    if a.dtype.kind not in "fc" or a.shape != b.shape:
        return np.array_equal(a, b)
    scale = np.max(np.abs(b), initial=0, where=np.isfinite(b))
    return np.allclose(a, b, 0, np.finfo(a.dtype).eps ** 0.7 * scale, equal_nan=True)
