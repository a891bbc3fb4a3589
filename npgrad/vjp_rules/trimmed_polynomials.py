"""Support for polynomials whose highest coefficients NumPy drops for being 0.

A dropped coefficient still has a derivative. So the *short* array has NumPy's length, and this
module remembers the *whole* array that it was cut from. The rules of the polynomial functions
compute with the whole array. Any other use of the short array gives a ``GradientWarning``.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

import numpy as np

from npgrad.autodiff.masked_pass import warn_if_used
from npgrad.core import registry
from npgrad.core.storage import link_of
from npgrad.dispatch import Op
from npgrad.numpy_api.rule_support import needs_derivative

End = Literal["front", "back"]

_REASON = (
    "leaves out a leading coefficient, which NumPy dropped from the result because it is exactly "
    "0. Start from a nonzero value, or use a function that keeps zeros, such as np.convolve."
)
# For the id of each short array: the end that was cut, its storage's version, and the whole array.
_wholes: dict[int, tuple[End, int, Any]] = registry.annotated
_keeping = ContextVar("keeping zeros", default=False)


def _mark(view: bool) -> Op:
    # Only the dropped part gets the NaN that starts the masked pass, so dropping a constant 0 does
    # not warn.
    return Op(
        "trimmed_view" if view else "trimmed_copy",
        lambda kept, dropped: kept[...],
        lambda g: g,
        lambda g: 0 * np.sum(warn_if_used(g, True, _REASON)),
        label="np.trim_zeros" if view else "NumPy's polynomial arithmetic",
        view=view,
    )


_marked_copy, _marked_view = _mark(view=False), _mark(view=True)
_count_leading = Op(
    "leading_zeros",
    lambda p, *, tol: np.argmin(np.append(abs(p[:-1]) <= tol, False)),
    label="leading zeros removal in NumPy's polynomial arithmetic",
    host_only=True,
)


def leading_zeros(p: Any, tol: float = 0.0) -> int:
    """Return how many leading coefficients are within ``tol`` of 0, never counting the last."""
    return int(_count_leading(p, tol=tol))


def shortened(full: Any, length: int, end: End, view: bool = False) -> Any:
    """Cut the last axis of ``full`` to ``length`` at one end, and remember the whole array."""
    cut = full.shape[-1] - length
    if cut <= 0:
        return full
    parts = (
        (slice(cut, None), slice(cut)) if end == "front" else (slice(length), slice(length, None))
    )
    kept, dropped = (full[..., part] for part in parts)
    if not needs_derivative(full):
        return kept
    short = (_marked_view if view else _marked_copy)(kept, np.sum(dropped))
    _wholes[id(short)] = end, link_of(short).storage.version, full.copy()
    weakref.finalize(short, _wholes.pop, id(short)).atexit = False
    return short


def whole(p: Any, end: End) -> Any:
    """Return ``p`` with the part that was cut at this end, unless ``p`` has since been changed."""
    found = _wholes.get(id(p))
    if found is None or found[:2] != (end, link_of(p).storage.version):
        return p
    return found[2].copy() if needs_derivative(p) else p


def is_shortened(p: Any) -> bool:
    """Return whether ``p`` is a short array whose whole array is remembered."""
    return whole(p, "front") is not p or whole(p, "back") is not p


@contextmanager
def keeping_zeros() -> Iterator[None]:
    """Turn off NumPy's own trimming, while a rule runs NumPy's polynomial code."""
    token = _keeping.set(True)
    try:
        yield
    finally:
        _keeping.reset(token)


def keeps_zeros() -> bool:
    """Return whether the caller runs inside ``keeping_zeros``."""
    return _keeping.get()
