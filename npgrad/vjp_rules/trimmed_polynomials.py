"""Polynomials that lost their highest coefficients for being 0, though those have a derivative.

The array has NumPy's length, and remembers the whole one. The functions of polynomials work on
that. To use the short array in any other way gives a ``GradientWarning``.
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
    "leaves out a leading coefficient, which was dropped for being 0. Start from a value that is "
    "not exactly 0, or use a function that keeps its length, such as np.convolve."
)
# By the id of the short array: the end that was cut, the version of its storage, the whole array.
_wholes: dict[int, tuple[End, int, Any]] = registry.annotated
_keeping = ContextVar("keeping zeros", default=False)


def _mark(view: bool) -> Op:
    # Only what was dropped gets the NaN that starts the masked pass, so a constant 0 is quiet.
    return Op(
        "trimmed_view" if view else "trimmed_copy",
        lambda kept, dropped: kept[...],
        lambda g: g,
        lambda g: 0 * np.sum(warn_if_used(g, True, _REASON)),
        label="a trimmed array",
        view=view,
    )


_marked_copy, _marked_view = _mark(view=False), _mark(view=True)
_count_leading = Op(
    "leading_zeros",
    lambda p, *, tol: np.argmin(np.append(abs(p[:-1]) <= tol, False)),
    label="leading zeros",
    host_only=True,
)


def leading_zeros(p: Any, tol: float = 0.0) -> int:
    """How many of the first coefficients are negligible, not counting the last one."""
    return int(_count_leading(p, tol=tol))


def shortened(full: Any, length: int, end: End, view: bool = False) -> Any:
    """``full``, with its last axis cut to ``length`` at one end."""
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
    """``p`` with what was cut at this end, unless it has been written to since."""
    found = _wholes.get(id(p))
    if found is None or found[:2] != (end, link_of(p).storage.version):
        return p
    return found[2].copy() if needs_derivative(p) else p


def is_shortened(p: Any) -> bool:
    """Whether ``p`` remembers a whole array."""
    return whole(p, "front") is not p or whole(p, "back") is not p


@contextmanager
def keeping_zeros() -> Iterator[None]:
    """Have the libraries' own trimming do nothing, while a rule follows their code."""
    token = _keeping.set(True)
    try:
        yield
    finally:
        _keeping.reset(token)


def keeps_zeros() -> bool:
    """Whether this runs inside ``keeping_zeros``."""
    return _keeping.get()
